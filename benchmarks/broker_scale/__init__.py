"""One broker with a thousand replicas, a hundred frontends and ten thousand waiters.

    python -m benchmarks.broker_scale [--only core|process]

core.py     CPU for each grant, and memory, of the core in virtual time
process.py  how long a real `capq broker` leaves a heartbeat unanswered, and its CPU
engines.py  the replicas that it probes
"""
