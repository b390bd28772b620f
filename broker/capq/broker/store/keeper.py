"""Keeps the core and the store in step. It is the only writer, and does its work in threads."""

from __future__ import annotations

import asyncio
import logging
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic, time
from typing import TypeVar

import anyio
from sqlalchemy import Connection

from capq.broker.changes.storage import StoreError
from capq.broker.core import Broker, ReplicaView, StoreContents, Write
from capq.broker.store import memories, reports, roster, usage
from capq.broker.store.database import Database
from capq.broker.store.roster import RosterNews
from capq.config.tenants import TenantConfig
from capq.protocol.messages import UsageQuery, UsageTable

LOOK_S = 1.0  # Between looks for another broker's changes, and between tries after a failure.
FOLD_S = 600.0
PATIENCE_S = 10.0  # A store that takes longer over one call counts as away.
READ_PATIENCE_S = 60.0  # For a report, which may be long.
LAST_WRITE_S = 3.0
READERS = 2

log = logging.getLogger(__name__)
T = TypeVar("T")


class Keeper:
    """Reads the store when its broker begins to lead, and from then on writes what the core asks for."""

    def __init__(
        self,
        place: str,
        run_dir: Path | None,
        core: Broker,
        on_roster: Callable[[], None],
        flush: Callable[[], None],
    ) -> None:
        self.database = Database(place)
        self.tenants: dict[str, TenantConfig] = {}  # Those of the roster.
        self.has_keys = False
        self._failure = ""
        # A store that is lost or damaged cannot tell that keys are needed. This file does.
        file = self.database.file or (run_dir and run_dir / "store")
        self._needs_keys_file = file and file.with_name(f"{file.name}-needs-keys")
        self._had_tenants = False
        self._core, self._on_roster, self._flush = core, on_roster, flush
        self._roster_change: int | None = None
        self._write: Write | None = None
        self._slots: dict[str, int] = {}  # As the store has them, or is about to.
        self._unwritten_slots: dict[str, int] = {}
        self._looked_at = self._folded_at = -math.inf
        self._one_at_a_time, self._readers = anyio.Lock(), anyio.Semaphore(READERS)
        self._has_work = asyncio.Event()

    @property
    def may_lack_tenants(self) -> bool:
        """Whether tenants were added that it does not have, since the store is unread or has been lost."""
        if self._core.lacks_store:  # Another broker may have added the first to a database.
            return self._had_tenants or not self.database.file
        return self._had_tenants and not self.tenants

    @property
    def trouble(self) -> str:
        """Says why the store cannot be used, or that it is not the one that had the tenants."""
        if self._failure or self._core.lacks_store or not self.may_lack_tenants:
            return self._failure
        afresh = f"delete {self._needs_keys_file} and restart" if self._needs_keys_file else "restart"
        return f"it has lost its tenants; restore it, add one, or {afresh} to need no keys"

    async def run(self) -> None:
        try:
            while True:
                self._has_work.clear()
                await self.catch_up()
                with anyio.move_on_after(LOOK_S):
                    await self._has_work.wait()
        finally:
            with anyio.move_on_after(LAST_WRITE_S, shield=True):
                with suppress(StoreError):
                    await self._write_all()
                await _in_thread(self.database.close)

    def leadership_changed(self) -> None:
        self._has_work.set()
        if self._failure:  # Frontends should not wait for it to fail once more.
            asyncio.get_running_loop().call_soon(self._go_on_unread)

    def write(self, write: Write) -> None:
        self._write = write
        self._has_work.set()

    def replica_changed(self, replica: ReplicaView) -> None:
        """Notes what was learned of a replica, or reminds the core of it."""
        stored = self._slots.get(replica.url, 0)
        if replica.learned_slots not in (0, stored):
            self._slots[replica.url] = self._unwritten_slots[replica.url] = replica.learned_slots
        elif stored and not replica.learned_slots:
            self._core.recall_slots(replica.url, self._slots.pop(replica.url), monotonic())

    async def change_roster(self, change: Callable[[Connection], T]) -> T:
        """Stores a change, and gives the core the roster as it then is. Raises StoreError."""
        async with self._one_at_a_time:
            result = await self._call(self.database.write, change)
            await self._follow_roster()
            return result

    async def ask(self, question: Callable[[Connection], T]) -> T:
        """Reads beside the writer. Raises StoreError."""
        with anyio.move_on_after(LOOK_S if self._failure else READ_PATIENCE_S):
            async with self._readers:
                return await _in_thread(partial(self.database.read, question))
        raise StoreError(self._failure or f"it has not answered in {READ_PATIENCE_S:g} s")

    async def write_all(self) -> None:
        """Stores all that the core has so far, unless the store is known to be in trouble."""
        if not self._failure:
            with suppress(StoreError):
                await self._write_all()

    async def report(self, query: UsageQuery) -> UsageTable:
        """Adds up usage, with all that the core has so far. Raises StoreError or BadQuery."""
        await self.write_all()
        if self._failure and self._core.views.unstored_requests():
            raise StoreError(f"it lacks the latest usage: {self._failure}")
        return await self.ask(lambda connection: reports.report(connection, query, int(time())))

    async def catch_up(self) -> None:
        """Does what is due. A failure shows in `trouble`."""
        try:
            async with self._one_at_a_time:
                if self._core.lacks_store and not self._core.is_standby:
                    await self._read_all()
                elif self._failure or monotonic() >= self._looked_at + LOOK_S:
                    await self._follow_roster()
                await self._write_one()
                # After a failure, only a write shows that all is well again.
                if (self._failure or monotonic() >= self._folded_at + FOLD_S) and not self._core.is_standby:
                    await self._fold()
                if self._failure:
                    self._failure = ""
                    log.info("The store works again")
        except StoreError:
            self._go_on_unread()

    def _go_on_unread(self) -> None:
        if self._core.lacks_store and not self._core.is_standby:
            self._on_roster()
            self._core.store_failed(monotonic())

    async def _read_all(self) -> None:
        core, term, at = self._core, self._core.term, int(time())

        def read(connection: Connection) -> tuple[StoreContents, RosterNews, dict[str, int]]:
            pins = memories.latest_pins(connection, core.max_pins)
            contents = StoreContents(usage.spent(connection, at), usage.latest_marks(connection), pins)
            return contents, roster.news(connection, None), memories.learned_slots(connection)

        if self._needs_keys_file:
            self._had_tenants |= await _in_thread(partial(os.path.exists, self._needs_keys_file))
        contents, news, self._slots = await self._call(self.database.read, read)
        await self._take_tenants(news)
        if core.term == term:
            core.store_read(contents, monotonic())
            self._tell_core(news)
            for replica in core.views.replicas(monotonic()):
                self.replica_changed(replica)

    async def _follow_roster(self) -> None:
        self._looked_at = monotonic()
        news = await self._call(self.database.read, partial(roster.news, known_change=self._roster_change))
        if news.change != self._roster_change:
            await self._take_tenants(news)
            self._tell_core(news)
        elif self.tenants:  # A cleaner of temporary files may have taken the note.
            await self._note_tenants(had_some=True)

    async def _take_tenants(self, news: RosterNews) -> None:
        tenants = ({} if news.is_whole else self.tenants) | news.tenants
        kept = {name: each for name, each in tenants.items() if each}
        if tenants:  # A store that has no trace of any, not even of their removal, may be a new one.
            await self._note_tenants(had_some=bool(kept))
        self.tenants, self._roster_change = kept, news.change
        self.has_keys = any(each.packed for each in news.shards) or (self.has_keys and not news.is_whole)

    async def _note_tenants(self, *, had_some: bool) -> None:
        self._had_tenants = had_some
        if self._needs_keys_file:
            file = anyio.Path(self._needs_keys_file)
            with suppress(OSError):
                if had_some != await file.exists():
                    await (file.touch() if had_some else file.unlink())

    def _tell_core(self, news: RosterNews) -> None:
        if not self._core.lacks_store:
            self._on_roster()
            self._core.configure_keys(news.shards)
            self._flush()

    async def _write_all(self) -> None:
        """Stores the write that is under way, and then one with all that has come since."""
        async with self._one_at_a_time:
            await self._write_one()
            self._core.hurry_write(monotonic())
            self._flush()
            await self._write_one()

    async def _write_one(self) -> None:
        write, slots, at = self._write, dict(self._unwritten_slots), int(time())

        def store(connection: Connection) -> None:
            if write:
                usage.add(connection, write.reports, at)
                memories.write_pins(connection, write.pins, at)
            memories.write_slots(connection, slots, at)

        if write or slots:
            await self._call(self.database.write, store)
            self._unwritten_slots = dict(self._unwritten_slots.items() - slots.items())
        if write:
            self._write = None
            self._core.stored(monotonic())
            self._flush()

    async def _fold(self) -> None:
        def fold(connection: Connection) -> bool:
            memories.forget_old(connection, int(time()))
            return usage.fold_some(connection, int(time()))

        if await self._call(self.database.write, fold):
            self._folded_at = monotonic()

    async def _call(
        self, transaction: Callable[[Callable[[Connection], T]], T], work: Callable[[Connection], T]
    ) -> T:
        """Runs a transaction, and notes a failure. One that is given up may still land, which is harmless."""
        try:
            with anyio.fail_after(PATIENCE_S):
                return await _in_thread(partial(transaction, work))
        except (StoreError, TimeoutError) as error:
            cause = str(error) or f"it has not answered in {PATIENCE_S:g} s"
            if not self._failure:
                log.error("The store %s cannot be used: %s", self.database.shown, cause)
            self._failure = cause
            raise StoreError(cause) from None


async def _in_thread(work: Callable[[], T]) -> T:
    """Runs work in a daemon thread. One of anyio's, if a frozen store held it, would block the exit."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, name="store", daemon=True).start()
    return await asyncio.wrap_future(result)
