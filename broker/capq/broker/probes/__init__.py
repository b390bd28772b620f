"""Asks replicas how they are.

scheduler.py   when to probe each, and to read its facts; loads.py says when to read its load
http_probe.py  what to ask over HTTP, and what the answers mean; grpc_probe.py is the same for gRPC
requests.py    how an HTTP request is sent
"""
