"""Claims the election lease again and again, and tells the core each time that it is ours."""

from __future__ import annotations

import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import anyio

from capq.broker.change_record import Unreadable
from capq.broker.core import Broker
from capq.broker.election.changes import StoredChanges
from capq.broker.election.etcd import EtcdStore
from capq.broker.election.kubernetes import KubernetesStore
from capq.broker.election.state import ElectionState
from capq.broker.election.store import Store, StoreError
from capq.broker.overlay import Overlay
from capq.config.broker import BrokerConfig
from capq.config.election import election_target
from capq.net.addresses import join

# As parts of the lease. A renewal that gets no answer leaves time for another before the core stands by.
RENEW_EVERY = 1 / 4
CALL_TIMEOUT = 1 / 3

POLL_S = 0.25
SYNC_S = 1.0
RESIGN_S = 2.0
MAX_CAUSES_LOGGED = 3  # for one absence of the store, each once

log = logging.getLogger(__name__)


def open_store(settings: BrokerConfig) -> Store:
    where, lease_s = election_target(settings.elect or ""), int(settings.elect_lease)
    identity = f"{_own_address(settings)}/{secrets.token_hex(6)}"
    if where.kind == "etcd":
        return EtcdStore(where, settings.etcd, identity, lease_s, CALL_TIMEOUT * lease_s)
    return KubernetesStore(where, identity, lease_s, CALL_TIMEOUT * lease_s)


def _own_address(settings: BrokerConfig) -> str:
    host = settings.host or "127.0.0.1"
    return join(socket.gethostname() if host in ("0.0.0.0", "::") else host, settings.port)


class Elector:
    def __init__(
        self,
        settings: BrokerConfig,
        core: Broker,
        overlay: Overlay,
        apply_overlay: Callable[[], object],
        flush: Callable[[], None],
        election: ElectionState,
    ) -> None:
        self._store = open_store(settings)
        self.changes = StoredChanges(self._store, overlay, lambda: core.leads(monotonic()), apply_overlay)
        self._lease_s = settings.elect_lease
        self._core = core
        self._flush = flush
        self._election = election
        self._is_resigning = False
        self._other_leader = ""
        self._troubles: set[str] = set()

    async def run(self) -> None:
        """Resigns when it is cancelled."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_changes_in_step)
                while True:
                    began_at = monotonic()
                    every_s = await self._round()
                    await anyio.sleep(max(0.0, began_at + every_s - monotonic()))
        finally:
            self._is_resigning = True
            self._core.stand_by(monotonic())
            self._flush()
            with anyio.move_on_after(RESIGN_S, shield=True), suppress(StoreError):
                await self._store.resign()
            with anyio.CancelScope(shield=True):
                await self._store.close()

    def log_role(self) -> None:
        """Called when it has changed. The core may be the first to see that, since it watches the clock."""
        if not self._core.is_standby:
            log.info("Elected; this broker leads, and grants after its recovery window")
        elif self._is_resigning:
            log.info("Resigning, so that a standby can lead at once")
        else:
            log.warning("The election lease is lost; closed all sessions, and election by")

    async def _round(self) -> float:
        """Returns how long after its start the next is due."""
        try:
            await self._claim()
        except StoreError as error:
            self._election.leader, self._election.trouble = "", str(error)
            if str(error) not in self._troubles and len(self._troubles) < MAX_CAUSES_LOGGED:
                self._troubles.add(str(error))
                log.warning("The election cannot be held: %s", error)
            return SYNC_S if self._core.is_standby else POLL_S
        self._election.trouble = ""
        if self._troubles:
            self._troubles.clear()
            log.info("The election's store answers again")
        return POLL_S if self._core.is_standby else RENEW_EVERY * self._lease_s

    async def _claim(self) -> None:
        core, sent_at = self._core, monotonic()
        holder = await self._store.claim()
        self._election.leader = "" if holder.is_us else holder.name[:300].partition("/")[0]
        if holder.is_us:
            if not core.leads(monotonic()):
                await self._take_over()
            core.election_renewed(sent_at, self._lease_s, monotonic())
            self._other_leader = ""
        elif holder.name:  # else a write lost a race, and the next round tells to whom
            core.stand_by(monotonic())
        self._flush()
        if not holder.is_us and holder.name not in ("", self._other_leader):
            self._other_leader = holder.name
            log.info("ElectionState by: the lease is held by %r", holder.name[:200])

    async def _take_over(self) -> None:
        self._flush()  # the end of the last term, if that is news
        try:
            await self.changes.take_over()
        except StoreError:
            with suppress(StoreError):
                await self._store.resign()  # another broker may have better luck
            raise

    async def _keep_changes_in_step(self) -> None:
        while True:
            with suppress(StoreError, Unreadable):  # both are logged elsewhere
                await (self.changes.follow() if self._core.is_standby else self.changes.repair())
            await anyio.sleep(SYNC_S)
