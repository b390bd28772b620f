"""What an election needs from etcd or Kubernetes. Every call ends in bounded time, or raises StoreError."""

from __future__ import annotations

from typing import NamedTuple, Protocol


class StoreError(Exception):
    """A call to the store failed, though a write may still have landed. The message holds no credential."""


class Holder(NamedTuple):
    name: str  # empty if the store did not say
    is_us: bool = False


class Stored(NamedTuple):
    data: bytes  # empty if there is none
    version: str


class Record(Protocol):
    """Where run-time changes are stored."""

    async def read(self) -> Stored:
        """Reads the record of run-time changes."""

    async def write(self, data: bytes, version: str) -> bool:
        """Replaces the record if it still has `version` and the lease is ours. The version always changes."""


class Store(Record, Protocol):
    async def claim(self) -> Holder:
        """Takes the lease if it is free, and renews it if it is ours."""

    async def resign(self) -> None:
        """Frees the lease, if it is ours."""

    async def close(self) -> None: ...
