"""Keeps the overlay's run-time changes in the election's store. A change is stored first, and then made."""

from __future__ import annotations

import logging
from collections.abc import Callable

import anyio

from capq.broker import change_record
from capq.broker.change_record import Unreadable
from capq.broker.election.store import Store, StoreError
from capq.broker.overlay import Overlay

MAX_RECORD_BYTES = 700 << 10  # under 1 MiB in base64, which both stores take
MAX_TRIES = 3  # a write loses only to one that was under way already
MAX_NAMED = 10
_DEPOSED = "this broker has lost the election lease"

log = logging.getLogger(__name__)


class TooLarge(Exception):
    pass


class StoredChanges:
    def __init__(
        self, store: Store, overlay: Overlay, leads: Callable[[], bool], on_restored: Callable[[], object]
    ) -> None:
        self._store = store
        self._overlay = overlay
        self._leads = leads
        self._on_restored = on_restored
        self._stored: bytes | None = None  # what the store is known to hold, if the overlay has it too
        self._unreadable = b""  # the last that was logged
        self._in_turn = anyio.Lock()

    async def make(self, change: Callable[[Overlay], None]) -> None:
        """Raises StoreError, Unreadable, TooLarge or what `change` raises, and then changes nothing."""
        async with self._in_turn:
            change(draft := self._overlay.draft())
            if len(data := change_record.encode(draft)) > MAX_RECORD_BYTES:
                raise TooLarge(f"all run-time changes together may take {MAX_RECORD_BYTES >> 10} KiB")
            await self._save(data)
            change(self._overlay)

    async def take_over(self) -> None:
        """For a broker that was just elected. Its write voids any that the last leader has under way."""
        async with self._in_turn:
            for _ in range(MAX_TRIES):
                stored = await self._store.read()
                if not self._restore(stored.data) or await self._store.write(*stored):
                    return
            raise StoreError(_DEPOSED)

    async def follow(self) -> None:
        """For a standby, so that it probes the replicas that were added too."""
        async with self._in_turn:
            if (data := (await self._store.read()).data) != self._stored:
                self._restore(data)

    async def repair(self) -> None:
        """For the leader. A reload or discovery may drop changes, and a write that failed may have landed."""
        async with self._in_turn:
            await self._save(change_record.encode(self._overlay))

    async def _save(self, data: bytes) -> None:
        if data == self._stored:
            return
        ours, self._stored = self._stored, None
        for _ in range(MAX_TRIES):
            found = await self._store.read()
            if not self._leads():
                break  # the lease may be ours again, but we have not taken over what was stored meanwhile
            if found.data != ours:
                self._check(found.data)
            if await self._store.write(data, found.version):
                self._stored = data
                return
        raise StoreError(_DEPOSED)

    def _restore(self, data: bytes) -> bool:
        """False if the record cannot be read. The overlay then stays as it is."""
        try:
            self._check(data)
        except Unreadable:
            self._stored = None
            return False
        left_out = change_record.restore(data, self._overlay)
        if left_out and data != self._stored:
            more = f" and {len(left_out) - MAX_NAMED} more" if len(left_out) > MAX_NAMED else ""
            names = ", ".join(left_out[:MAX_NAMED]) + more
            log.warning("The configuration has changed, and wins over run-time changes to %s", names)
        self._stored = data
        self._on_restored()
        return True

    def _check(self, data: bytes) -> None:
        try:
            change_record.restore(data, self._overlay.draft())
        except Unreadable as error:
            if data != self._unreadable:
                log.error("The stored run-time changes are left alone, and not applied: %s", error)
            self._unreadable = data
            raise
