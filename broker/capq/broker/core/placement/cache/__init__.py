"""What engines are believed to have cached.

tree.py       every prompt that is remembered
nodes.py      the tree's records; holders.py says which caches have each
model.py      how deep each prompt has sunk in one engine's cache; lru.py has their order at each depth
match.py      who has how much of a prompt
hits.py       what a match at each depth is worth, as a pool has learned it
counters.py   compares the model with an engine's own counters
"""
