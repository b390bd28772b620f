"""Which pools and replicas exist, and how many requests each replica may run.

registry.py       makes them match the settings, and derives each replica's state
members.py        the records of a pool and of a replica
health.py         whether a replica should get requests
limiter.py        how many
announcements.py  what frontends are told of them
"""
