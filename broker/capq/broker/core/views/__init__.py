"""Read-only copies of what is inside the core.

fleet.py      pools, replicas and tenants
devices.py    who has each device; turns.py says that a request waits for one
lag.py        which replicas are silent, or far slower than their peers
requests.py   lists of requests and sessions
explain.py    why a request went where it did; waits.py says why it waited, and endings.py how it ended
"""
