"""The broker's gRPC service. Its methods have their names in the protocol.

server.py           the server, and its checks of each caller
sessions.py         the Session stream; batch_gap.py paces its batches
leases.py           unary leases
administration.py   changes to pools and replicas
registration.py     replicas that put themselves in a pool
roster.py           tenants and keys
arguments.py        checks that several calls share

The calls that only read are in observe/methods.py.
"""
