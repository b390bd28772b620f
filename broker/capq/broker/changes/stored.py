"""Keeps the overlay's run-time changes in a store. A change is stored first, and then made."""

from __future__ import annotations

import logging
from collections.abc import Callable

import anyio

from capq.broker.changes import record
from capq.broker.changes.record import Unreadable
from capq.broker.changes.storage import Storage, StoreError
from capq.broker.overlay import Overlay

MAX_RECORD_BYTES = 700 << 10  # In base64 this is under 1 MiB, which both stores accept.
MAX_TRIES = 3  # A write can only conflict with one that was already under way, so few tries are needed.
MAX_NAMED = 10
_DEPOSED = "this broker has lost the election lease"

log = logging.getLogger(__name__)


class TooLarge(Exception):
    """The run-time changes would not fit in the store."""


class StoredChanges:
    """Keeps the overlay and the stored record in step. Only a broker that leads writes the record."""

    max_record_bytes = MAX_RECORD_BYTES

    def __init__(
        self, store: Storage, overlay: Overlay, leads: Callable[[], bool], on_restored: Callable[[], object]
    ) -> None:
        self._store = store
        self._overlay = overlay
        self._leads = leads
        self._on_restored = on_restored
        self._stored: bytes | None = None  # The record, while the store and the overlay are known to agree.
        self._unreadable = b""  # The last unreadable record, kept so that it is logged only once.
        self._lock = anyio.Lock()

    async def make(self, change: Callable[[Overlay], None]) -> None:
        """Stores a change, then applies it. Raises StoreError, Unreadable, TooLarge or `change`'s error."""
        async with self._lock:
            change(draft := self._overlay.draft())
            if len(data := record.encode(draft)) > self.max_record_bytes:
                raise TooLarge(f"all run-time changes together may take {self.max_record_bytes >> 10} KiB")
            await self._save(data)
            change(self._overlay)

    async def take_over(self) -> None:
        """Loads the changes after an election. Writing them back voids any late write by the last leader."""
        async with self._lock:
            for _ in range(MAX_TRIES):
                stored = await self._store.read()
                if not self._restore(stored.data) or await self._store.write(*stored):
                    return
            raise StoreError(_DEPOSED)

    async def follow(self) -> None:
        """Loads the changes. A standby keeps doing so, and so probes the replicas that were added."""
        async with self._lock:
            if (data := (await self._store.read()).data) != self._stored:
                self._restore(data)

    async def repair(self) -> None:
        """Stores the leader's changes again. Reloads and discovery drop some, and a failed write may land."""
        async with self._lock:
            await self._save(record.encode(self._overlay))

    async def _save(self, data: bytes) -> None:
        if data == self._stored:
            return
        ours, self._stored = self._stored, None
        for _ in range(MAX_TRIES):
            found = await self._store.read()
            if not self._leads():
                break  # Even if the lease is ours again, `take_over` must first load the newer record.
            if found.data != ours:
                self._check(found.data)
            if await self._store.write(data, found.version):
                self._stored = data
                return
        raise StoreError(_DEPOSED)

    def _restore(self, data: bytes) -> bool:
        """Loads a record into the overlay. Returns False, and changes nothing, if it is unreadable."""
        try:
            self._check(data)
        except Unreadable:
            self._stored = None
            return False
        left_out = record.restore(data, self._overlay)
        if left_out and data != self._stored:
            more = f" and {len(left_out) - MAX_NAMED} more" if len(left_out) > MAX_NAMED else ""
            names = ", ".join(left_out[:MAX_NAMED]) + more
            log.warning("The configuration has changed, and wins over run-time changes to %s", names)
        self._stored = data
        self._on_restored()
        return True

    def _check(self, data: bytes) -> None:
        try:
            record.restore(data, self._overlay.draft())
        except Unreadable as error:
            if data != self._unreadable:
                log.error("The stored run-time changes are left alone, and not applied: %s", error)
            self._unreadable = data
            raise
