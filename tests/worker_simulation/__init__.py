"""A seeded simulation of a real worker and a real broker core, between toy clients and toy replicas.

    python -m tests.worker_simulation --seeds 20000
    python -m tests.worker_simulation --seed 17          # replays one, with its scenario and its trace

scenario.py  what a seed stands for: pools, replicas, tenants, requests and faults
targets.py   adds to some seeds names with targets, a provider, and servers that have only chat
world.py     one run: the worker, the broker, and what happens to the fleet
clients.py   a client that sends one request, and may be slow or leave
replicas.py  the toy model server behind HTTP, with its handovers and its faults
checker.py   the promises; it sees only bytes, the broker's views and a few counters of the worker
liveness.py  says when a request has no excuse for failing
census.py    counts what the seeds have crossed
loop.py      an event loop with virtual time, and connections in memory
mutants.py   shortcuts that the checker must catch
"""
