"""What the inspection calls answer. Nothing here changes the core.

observer.py   samples the core on a timer, and shares one status among all watchers
status.py     pools, replicas and tenants as the messages of GetStatus
activity.py   what happened between two readings of the core's counters
findings.py   whether slowness is the queue, a replica, a tenant or the cache
listings.py   requests and frontends, page by page
explain.py    why one request waited, and why it went where it did
"""
