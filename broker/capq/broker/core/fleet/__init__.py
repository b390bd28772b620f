"""Which pools and replicas exist, and how many requests each replica may run.

registry.py       makes them match the settings, and derives each replica's state
members.py        the records of a pool and of a replica
health.py         whether a replica should get requests; stall.py and model_health.py are parts of that
limiter.py        how many; where nobody says, learning.py finds out, from the engine or from occupancy.py
cache_hits.py     how much of its prompts it had cached
announcements.py  what frontends are told of them
"""
