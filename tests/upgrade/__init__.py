"""Draining a node, and handing its port to a successor."""
