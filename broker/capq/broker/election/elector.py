"""Takes and renews the election lease, and reports each renewal to the core."""

from __future__ import annotations

import logging
import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

import anyio

from capq.broker.changes.record import Unreadable
from capq.broker.changes.storage import StoreError
from capq.broker.changes.stored import StoredChanges
from capq.broker.core import Broker
from capq.broker.election.etcd import EtcdStore
from capq.broker.election.kubernetes import KubernetesStore
from capq.broker.election.state import ElectionState
from capq.broker.election.store import ElectionStore
from capq.broker.overlay import Overlay
from capq.config.broker import BrokerConfig
from capq.config.election import election_target
from capq.net.addresses import join

# These fractions of the lease leave time to repeat an unanswered renewal before the core stands by.
RENEW_EVERY = 1 / 4
CALL_TIMEOUT = 1 / 3

POLL_S = 0.25
SYNC_S = 1.0
RESIGN_S = 2.0
MAX_CAUSES_LOGGED = 3  # The limit is for one outage of the store.

log = logging.getLogger(__name__)


def open_store(settings: BrokerConfig) -> ElectionStore:
    target, lease_s = election_target(settings.elect or ""), int(settings.elect_lease)
    host = socket.gethostname() if settings.host in ("0.0.0.0", "::") else settings.host or "127.0.0.1"
    identity = f"{join(host, settings.port)}/{secrets.token_hex(6)}"
    if target.kind == "etcd":
        return EtcdStore(target, settings.etcd, identity, lease_s, CALL_TIMEOUT * lease_s)
    return KubernetesStore(target, identity, lease_s, CALL_TIMEOUT * lease_s)


class Elector:
    """Tries for the lease in rounds, and keeps the stored run-time changes in step meanwhile."""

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
        """Takes part in the election until it is cancelled, and then resigns."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._sync_changes)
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

    def log_leadership(self) -> None:
        """Logs a change of leadership. The runtime calls this, as the core may see the lease end first."""
        if not self._core.is_standby:
            log.info("Elected; this broker leads, and grants after its recovery window")
        elif self._is_resigning:
            log.info("Resigning, so that a standby can lead at once")
        else:
            log.warning("The election lease is lost; closed all sessions, and standing by")

    async def _round(self) -> float:
        """Makes one attempt at the lease, and returns the time from its start to the next attempt."""
        try:
            await self._take_or_renew()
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

    async def _take_or_renew(self) -> None:
        core, sent_at = self._core, monotonic()
        holder = await self._store.claim()
        self._election.leader = "" if holder.is_us else holder.name[:300].partition("/")[0]
        if holder.is_us:
            if not core.leads(monotonic()):
                await self._take_over()
            core.election_renewed(sent_at, self._lease_s, monotonic())
            self._other_leader = ""
        elif holder.name:  # No name means that our write lost a race. The next round finds the winner.
            core.stand_by(monotonic())
        self._flush()
        if not holder.is_us and holder.name not in ("", self._other_leader):
            self._other_leader = holder.name
            log.info("Standing by: the lease is held by %r", holder.name[:200])

    async def _take_over(self) -> None:
        self._flush()  # The end of the previous term may not have been acted on yet.
        try:
            await self.changes.take_over()
        except StoreError:
            with suppress(StoreError):
                await self._store.resign()  # Another broker may be able to load the changes.
            raise

    async def _sync_changes(self) -> None:
        while True:
            with suppress(StoreError, Unreadable):  # `_round` and `StoredChanges` log these.
                await (self.changes.follow() if self._core.is_standby else self.changes.repair())
            await anyio.sleep(SYNC_S)
