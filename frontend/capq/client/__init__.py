"""Slots for programs that call replicas themselves. See docs/python-client.md.

Only the names below are public.
"""

from capq.client.api import Client, Lease, Refused

__all__ = ["Client", "Lease", "Refused"]
