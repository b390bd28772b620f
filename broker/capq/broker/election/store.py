"""What an election needs from etcd or Kubernetes. Every call ends in bounded time, or raises StoreError."""

from __future__ import annotations

from typing import NamedTuple, Protocol


class StoreError(Exception):
    """Its text is for people, and holds no credential. A write that raises it may still have happened."""


class Holder(NamedTuple):
    name: str  # empty if the store did not say
    is_us: bool = False


class Stored(NamedTuple):
    data: bytes  # empty if there is none
    version: str


class Store(Protocol):
    async def claim(self) -> Holder:
        """Takes the lease if it is free, and renews it if it is ours."""

    async def resign(self) -> None:
        """Frees the lease, if it is ours."""

    async def read(self) -> Stored:
        """The record of run-time changes."""

    async def write(self, data: bytes, version: str) -> bool:
        """Replaces the record and changes its version, but only if that is `version` and the lease ours."""

    async def close(self) -> None: ...
