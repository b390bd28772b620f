"""Asks replicas how they are: scheduler.py says when, and http_probe.py and grpc_probe.py say how."""
