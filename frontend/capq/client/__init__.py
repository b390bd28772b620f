"""Slots for programs that call replicas themselves. See docs/python-client.md.

Only the names below are public.
"""

import os

# gRPC's own handlers restart its threads in a forked child, where they crash. It reads this at its first use.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from capq.client.api import Client, Lease, Refused

__all__ = ["Client", "Lease", "Refused"]
