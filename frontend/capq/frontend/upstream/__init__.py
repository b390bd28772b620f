"""Connections to replicas. HTTP/1.1 and HTTP/2 both report to the `Listener` of connection.py."""
