"""Stand-ins for a fleet: a simulator that runs the real broker in virtual time, and a mock replica.

workload.py      requests as users send them
trace.py         workloads from trace files
synthetic.py     workloads from a seed
engine.py        a timing model of one engine
replay.py        sends a workload through a router, in virtual time
routers.py       the published rules, as baselines
broker_router.py capq's broker as a router
score.py         what the requests met
contest.py       all of those together
sizing.py        the fewest replicas that meet a target
report.py        tables and plots
mock_replica.py  a model server over HTTP, for the demo
"""
