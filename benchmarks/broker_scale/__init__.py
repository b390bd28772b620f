"""One broker with a thousand replicas, a hundred frontends and ten thousand waiters.

    python -m benchmarks.broker_scale [--only core|process]

traffic.py  chats, and the engines that answer them, as session messages
core.py     CPU for each grant, and memory, of the core in virtual time
process.py  how long a real `capq broker` leaves a heartbeat unanswered, and its CPU
"""
