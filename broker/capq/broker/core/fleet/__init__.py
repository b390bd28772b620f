"""Which pools and replicas exist, and how many requests each replica may run.

registry.py       makes them match the settings
evidence.py       takes what probes and requests show of a replica
states.py         derives each replica's state from both, and collects the changes
members.py        the records of a pool and of a replica; work.py has what each lease asks of one
health.py         whether a replica should get requests; stall.py and model_health.py are parts of that
limiter.py        how many; where nobody says, learning.py finds out, from gauges.py or from timings.py
pace.py           how fast it makes tokens; slowness.py says whether that is far behind its peers
allowance.py      what a provider has said that it will still take
rooms.py          how many for each model, and how many fit in a context that they share
cache_hits.py     how much of its prompts it had cached
announcements.py  what frontends are told of them
"""
