"""Which model has each device, where there are more models than fit at once.

turns.py     gives devices to the models that are wanted, and keeps them moving
swaps.py     the rule: when a swap pays, and which one does the least harm
wants.py     who waits for which model
sleepers.py  a device that replicas share, and the actions that put them to sleep and wake them
loaders.py   a replica that loads its models on demand, which is a device for those
device.py    what both kinds have in common
"""
