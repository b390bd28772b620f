"""What an election needs from etcd or Kubernetes. Every call ends in bounded time, or raises StoreError."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from capq.broker.changes.storage import Storage


class Holder(NamedTuple):
    """The broker that has the election lease."""

    name: str  # empty if the store did not say
    is_us: bool = False


class ElectionStore(Storage, Protocol):
    async def claim(self) -> Holder:
        """Takes the lease if it is free, and renews it if it is ours."""

    async def resign(self) -> None:
        """Frees the lease, if it is ours."""

    async def close(self) -> None: ...
