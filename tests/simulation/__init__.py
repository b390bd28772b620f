"""A seeded fault simulation of the two real state machines: the broker's core and the client's session.

    python -m tests.simulation --seeds 100000     # or --minutes 20
    python -m tests.simulation --seed 17          # replays one, with its trace

world.py        one run: a random fleet under load, faults, and then the audit; for every fifth seed,
                one replica's capacity is learned, and so moves; for another fifth, prefill is split off;
                for every third, a tenant pays, and the pools have a fallback server;
                for almost half, there is a store of usage, and a tenant with a budget;
                for three in ten, replicas share devices;
                for three in eleven, half the requests are batch work
faults.py       what can go wrong
election.py     for every fourth seed: a store, two brokers that claim its lease, and their own faults
store.py        the store of usage, the shell's calls to it, and its own faults
devices.py      engines that sleep and wake, the shell's actions, their faults and their promises
bookkeeper.py   the promises of usage and budgets
checker.py      the promise; it sees only the wire and the replicas
broker_host.py  the broker's shell
worker_host.py  a frontend worker's driver, its spool and its requests
network.py      streams that are slow, held up or broken
timeline.py     simulated time, and processes that stall and die
mutants.py      shortcuts that the checker must catch
"""
