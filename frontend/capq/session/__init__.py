"""A worker's or a client's session with the broker.

machine.py         the session as a state machine without I/O, with its leases.py
routes.py          its copy of the pools and replicas
shares.py, history.py, unreachable.py   how it chooses replicas while the broker is away or unaware
usage.py           tenants' usage that the broker may not have yet
driver.py          runs the machine on the event loop, over grpc_transport.py or in memory
"""
