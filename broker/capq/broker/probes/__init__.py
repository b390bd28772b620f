"""Asks replicas how they are, and swaps those that share a device.

scheduler.py   when to probe each, and to read its facts; loads.py says when to read its load
http_probe.py  what to ask over HTTP, and what the answers mean; grpc_probe.py is the same for gRPC
actions.py     how a replica is put to sleep and woken
requests.py    how an HTTP request is sent
"""
