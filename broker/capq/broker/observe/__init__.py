"""What the broker tells about itself. It reads only the core's views, and changes nothing.

observer.py      samples the core on a timer, and shares one status among all watchers
methods.py       the calls that only read
status.py        pools, replicas and tenants as the messages of GetStatus
activity.py      what happened between two views
findings.py      what looks wrong in each pool, and what to do about it
crowding.py      which tenant causes a queue; device_findings.py says when swaps do
budget_findings.py, store_findings.py   the findings that belong to no pool
autoscaling.py   how many replicas each pool wants
scaler.py, scaler_port.py   the same for KEDA, and the port on which the leader tells it
admin_http.py    the port of the dashboard/ and of metrics.py, whose text exposition.py writes
replica_log.py, recorder.py   the log of replicas' states, and the trace for `capq simulate`
"""
