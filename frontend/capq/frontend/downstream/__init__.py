"""Connections from clients. HTTP/1.1 and HTTP/2 both come down to the two protocols of interface.py."""
