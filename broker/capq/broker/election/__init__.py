"""Several brokers, of which one leads. etcd or Kubernetes decides which; the core enforces the lease's end.

elector.py takes and renews the election lease in an `ElectionStore`, which etcd.py and kubernetes.py
implement. The same store keeps the run-time changes for the next leader.
"""
