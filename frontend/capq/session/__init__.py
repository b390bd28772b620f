"""A worker's or a client's session with the broker.

machine.py         the session as a state machine without I/O, with its state.py and leases.py
alone.py           what it starts by itself while the broker is away, within the tenants' limits.py
routes.py          its copy of the pools and replicas, and of the keys.py
shares.py, history.py, unreachable.py   how it chooses replicas while the broker is away or unaware
usage.py           usage that the store may not have yet, and spool.py, which keeps that on disk
driver.py          runs the machine on the event loop
connector.py       keeps its stream open, over grpc_transport.py or in memory
"""
