"""Asks replicas how they are. scheduler.py and loads.py say when; http_probe.py and grpc_probe.py say how."""
