"""The broker as a state machine: it takes messages and the time, and says what to send.

broker.py         sessions: who may speak, and when their leases end
shares.py         the tokens that each worker may use without the broker
dispatcher.py     the life of a lease: wait, grant, release
pool.py           a pool's queue, which is made of lanes.py; patience.py keeps it useful in overload
placement/        who goes next, and where; pins.py knows where stored responses are
tenants.py        limits and usage, with the buckets of rates.py; fairness.py says whose turn it is
fleet.py          which pools and replicas exist; health.py says how many requests each should get
announcements.py  what frontends are told of them
ledger.py         the records that all of these share, and timings.py their histograms
"""
