"""Several brokers, of which one leads. etcd or Kubernetes decides which; the core enforces the lease's end.

elector.py     claims and renews the lease, and tells the core
changes.py     keeps run-time changes in the store, for the next leader
record.py      their format there
standing.py    who leads, or why none can, for inspection
store.py       what both need from a store; etcd.py and kubernetes.py give it
"""
