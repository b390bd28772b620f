"""Read-only copies of what is inside the core.

fleet.py      pools and replicas; tenants.py has the tenants, and shapes.py what these views hold
batches.py    how far each batch has come; batch_load.py counts the requests of that class apart
devices.py    who has each device; turns.py says that a request waits for one
lag.py        which replicas are silent, or far slower than their peers
requests.py   lists of requests and sessions
explain.py    why a request went where it did; waits.py says why it waited, and endings.py how it ended
"""
