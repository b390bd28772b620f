"""What run-time changes need from the place where they are stored."""

from __future__ import annotations

from typing import NamedTuple, Protocol


class StoreError(Exception):
    """A call to the store failed, though a write may still have landed. The message holds no credential."""


class Stored(NamedTuple):
    """The record as it was read, with the version that a write over it must name."""

    data: bytes  # empty if there is none
    version: str


class Storage(Protocol):
    async def read(self) -> Stored:
        """Reads the record of run-time changes."""

    async def write(self, data: bytes, version: str) -> bool:
        """Replaces the record if it still has `version` and this broker leads. The version always changes."""
