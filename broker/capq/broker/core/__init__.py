"""The broker as a state machine: it takes messages and the time, and says what to send.

broker.py      sessions: who may speak, and when their leases end
dispatcher.py  the life of a lease: wait, grant, release
fleet.py       which pools and replicas exist, and in what state
pool.py        a pool's queue, which is made of lanes.py
tenants.py     rate limits and usage; fairness.py says whose turn it is
    placement/     who goes next, and where
ledger.py      the records that all of them share
"""
