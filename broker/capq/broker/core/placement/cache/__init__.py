"""What engines are believed to have cached.

tree.py       every prompt that is remembered
model.py      how deep each prompt has sunk in one engine's cache
match.py      who has how much of a prompt
hits.py       what a match at each depth is worth, as a pool has learned it
counters.py   compares the model with an engine's own counters
"""
