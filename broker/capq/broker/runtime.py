"""Runs the core on the event loop: gives it the time, and does what each `Ready` says."""

from __future__ import annotations

import asyncio
import logging
import math
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from time import monotonic, time
from typing import NamedTuple

import anyio
from grpc import StatusCode

from capq.broker import exposure
from capq.broker.changes.folder import ChangesInFolder
from capq.broker.core import TICK_S, Broker, FinishedLease, Link, protocol_needed
from capq.broker.discovery import Discovery
from capq.broker.election.elector import Elector
from capq.broker.errors import RpcError, no_store
from capq.broker.observe.methods import usage_table
from capq.broker.observe.observer import Observer
from capq.broker.observe.replica_log import ReplicaLog
from capq.broker.overlay import Overlay
from capq.broker.pacer import give_way
from capq.broker.pool_steps import next_step
from capq.broker.probes.actions import Actions
from capq.broker.probes.scheduler import Probes
from capq.broker.store.keeper import Keeper
from capq.broker.wakeups import keep_up_with_grpc
from capq.config.broker import BrokerConfig
from capq.config.pools import PoolConfig
from capq.config.tenants import TenantConfig
from capq.net.addresses import replica_key
from capq.protocol.messages import BrokerMessage, FrontendMessage, UsageAnswer, UsageQuestion, UsageTable

MAX_REFUSALS_REMEMBERED = 1024
MAX_OPEN_QUESTIONS = 64
MAX_ANSWER_ROWS = 10_000  # An answer is encoded on the event loop.
STORE_NAME = "store.db"

log = logging.getLogger(__name__)

Send = Callable[[list[BrokerMessage]], None]


class _Peer(NamedTuple):
    send: Send
    close: Callable[[], None]


class Runtime:
    """The shell around the core: its links, its timer, and the tasks that feed it."""

    def __init__(
        self, settings: BrokerConfig, overlay: Overlay, *, recover: bool, run_dir: Path | None = None
    ) -> None:
        place = (settings.store or (run_dir and str(run_dir / STORE_NAME))) if settings.has_store else None
        self.overlay = overlay
        self._settings = settings
        self._left_out: set[str] = set()
        self.core = Broker(
            secrets.token_hex(8), settings, self._pools(), monotonic(), recover=recover, has_store=bool(place)
        )
        self.core.set_clock(time(), monotonic())
        self._keeper = Keeper(place, run_dir, self.core, self._apply_tenants, self.flush) if place else None
        self._apply_tenants()
        self._apply_names()
        self.discovery = Discovery(overlay, self.core.views, self.apply_overlay)
        self.observer = Observer(self.core, discovery_troubles=self.discovery.troubles)
        self.observer.keeper = self._keeper
        self._answers: set[asyncio.Task[None]] = set()
        self.leadership_changed = asyncio.Event()  # The task that waits for it clears it.
        self.on_finished: Callable[[FinishedLease], None] = lambda _: None
        self._elector = (
            Elector(settings, self.core, overlay, self.apply_overlay, self.flush, self.observer.election)
            if settings.elect
            else None
        )
        self._in_folder = (
            ChangesInFolder(run_dir, overlay, self.apply_overlay) if run_dir and not settings.elect else None
        )
        self.changes_place = str(run_dir) if self._in_folder else ""
        self._was_standby = self.core.is_standby
        self._loop = asyncio.get_running_loop()
        keep_up_with_grpc(self._loop)
        self._probes = Probes(self.core, self._flush_if_changed)
        self._actions = Actions(self.core, self.flush)
        self._peers: dict[Link, _Peer] = {}
        self._replica_log = ReplicaLog()
        self._warn_once = lru_cache(MAX_REFUSALS_REMEMBERED)(log.warning)  # A refused peer keeps trying.
        self._timer: asyncio.TimerHandle | None = None
        self._has_steps_left = asyncio.Event()  # A large change of the pools is under way.
        self._timer_at = -math.inf  # Outside `run`, this value keeps `flush` from setting a timer.
        self._no_tick_before = 0.0
        self._is_closing = self._will_flush = False

    @property
    def store(self) -> Keeper:
        """The keeper of the store. Raises RpcError if there is none."""
        if not self._keeper:
            raise no_store()
        return self._keeper

    def tenants(self) -> dict[str, TenantConfig]:
        """Gives the tenants in force. One in the configuration wins over one that was added at run time."""
        keeper = self._keeper
        return (keeper.tenants if keeper and not self.core.lacks_store else {}) | self.overlay.config.tenants

    async def load(self) -> None:
        """Loads the run dir's run-time changes, and tries the store. Raises StoreError for the former."""
        if self._in_folder:
            await self._in_folder.follow()
        if self._keeper and not self.core.is_standby:
            await self._keeper.catch_up()

    async def run(self) -> None:
        """Ticks and probes until it is cancelled."""
        self._tick()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.discovery.run)
                tasks.start_soon(self.observer.run)
                tasks.start_soon(self._actions.run)
                tasks.start_soon(self._take_remaining_steps)
                if self._elector:
                    tasks.start_soon(self._elector.run)
                if self._in_folder:
                    tasks.start_soon(self._in_folder.run)
                if self._keeper:
                    tasks.start_soon(self._keeper.run)
                await self._probes.run()
            raise RuntimeError("the broker's tasks ended unasked")  # It must not stop silently.
        finally:
            self._timer_at = -math.inf
            self._has_steps_left.clear()
            if self._timer:
                self._timer.cancel()

    def close_links(self) -> None:
        self._is_closing = True
        self.observer.close()
        for peer in self._peers.values():
            peer.close()

    def reload(self) -> None:
        self._apply_tenants()
        self.apply_overlay()
        self._apply_names()
        self.flush()

    def _apply_tenants(self) -> None:
        config, keeper = self.overlay.config, self._keeper
        self._require_protocol(self.core.views.pool_settings())
        # Tenants of the configuration may have keys in the store too.
        lacks_some = self.core.lacks_store if config.tenants else bool(keeper and keeper.may_lack_tenants)
        self.core.configure_issuers(config.issuers)
        self.core.configure_tenants(self.tenants(), monotonic(), lacks_some=lacks_some)

    def _apply_names(self) -> None:
        self.core.configure_prices(self.overlay.config.prices)
        self.core.configure_models(self.overlay.config.models)

    def _require_protocol(self, pools: dict[str, PoolConfig]) -> None:
        keeper = self._keeper
        has_roster = bool(keeper and (keeper.tenants or keeper.has_keys))
        self.core.require_protocol(
            protocol_needed(self.overlay.config, pools, has_roster=has_roster), monotonic()
        )

    async def change(self, change: Callable[[Overlay], None]) -> bool:
        """Makes a run-time change, and says whether it had any effect.

        Raises Exposed, or as `StoredChanges.make`.
        """
        self._check_exposure(change)
        if stored := self._elector.changes if self._elector else self._in_folder:
            await stored.make(change)
        else:
            change(self.overlay)
        has_changed = self.apply_overlay()
        await self.until_applied()
        return has_changed

    async def until_applied(self) -> None:
        """Waits for the last step of a large change."""
        while self._has_steps_left.is_set():
            await give_way()

    def apply_overlay(self) -> bool:
        """Gives the core the pools as they are now, and says whether that changed anything.

        Of a very large change it makes only the first step, and the others follow by themselves.
        """
        current, wanted = self.core.views.pool_settings(), self._pools()
        self._require_protocol(wanted)
        pools, is_last = next_step(current, wanted)
        (self._has_steps_left.clear if is_last else self._has_steps_left.set)()
        if list(pools.items()) == list(current.items()):
            return False
        self.core.configure(pools, monotonic())
        self._probes.follow_fleet()
        self.discovery.follow_pools()
        self.flush()
        return True

    async def _take_remaining_steps(self) -> None:
        while await self._has_steps_left.wait():
            await give_way()
            self.apply_overlay()

    def _check_exposure(self, change: Callable[[Overlay], None]) -> None:
        """Refuses only what the change adds, so that a fleet with older changes can still be managed."""
        change(draft := self.overlay.draft())
        if (after := self._exposures(draft)) and (added := after - self._exposures(self.overlay)):
            raise exposure.Exposed(min(added))

    def _exposures(self, overlay: Overlay) -> set[str]:
        found = set(exposure.of_pools(self._settings, overlay.pools()))
        return found | set(exposure.of_stored_changes(self._settings, overlay))

    def _pools(self) -> dict[str, PoolConfig]:
        """Gives the overlay's pools, without the discovered replicas whose keys would be exposed."""
        pools, causes = self.overlay.pools(), set[str]()
        for name, pool in pools.items():
            if (found := self.overlay.discovered(name)) and exposure.has_keys(pool):
                exposed = {
                    each.url: cause
                    for each in pool.replicas
                    if replica_key(each.url) in found
                    and (cause := exposure.of_replica(self._settings, pool, each))
                }
                causes.update(exposed.values())
                kept = tuple(each for each in pool.replicas if each.url not in exposed)
                pools[name] = pool.model_copy(update={"replicas": kept})
        for cause in sorted(causes - self._left_out):
            log.error("Leaving out a discovered replica: %s", cause)
        self._left_out = causes
        return pools

    @contextmanager
    def link(self, send: Send, on_close: Callable[[], None]) -> Iterator[Link]:
        link = Link()
        self._peers[link] = _Peer(send, on_close)
        if self._is_closing:
            on_close()
        try:
            yield link
        finally:
            del self._peers[link]
            self.core.disconnect(link, monotonic())
            self._flush_soon()

    def receive(self, link: Link, messages: list[FrontendMessage]) -> None:
        self.core.receive(link, messages, monotonic())
        self._flush_soon()

    async def carry_in_memory(
        self, opened: Callable[[Callable[[list[FrontendMessage]], None]], Send]
    ) -> None:
        """Serves as the transport of a frontend in this process."""
        closed = anyio.Event()
        with self.link(lambda messages: deliver(messages), closed.set) as link:
            deliver = opened(lambda messages: self.receive(link, messages))
            await closed.wait()

    def _flush_if_changed(self) -> None:
        """Asks for an early tick if a probe has changed something.

        A change costs a pass over its whole pool, so it is not flushed at once. Ticks pause after a long one,
        and the next takes together all the replicas that have changed meanwhile.
        """
        if self.core.has_queue_work and (now := monotonic()) < self._timer_at:
            self._set_timer(now)

    def _flush_soon(self) -> None:
        """Flushes now, unless a queue needs a pass. Inputs that arrive together then share one flush."""
        if not self.core.has_queue_work:
            self.flush()
        elif not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        self._will_flush = False
        ready = self.core.flush(monotonic())
        if ready.wake_at < self._timer_at:
            self._set_timer(ready.wake_at)
        for link, messages in ready.messages.items():
            if peer := self._peers.get(link):
                peer.send(messages)
        for link in ready.closed:
            if link.refusal:
                self._warn_once("Refusing the session of %r: %s", link.peer, link.refusal)
            if peer := self._peers.get(link):
                peer.close()
        for replica in ready.changed_replicas:
            self._replica_log.changed(replica)
            if self._keeper:
                self._keeper.replica_changed(replica)
        if ready.write:
            self.store.write(ready.write)
        for link, question in ready.questions:
            task = self._loop.create_task(self._answer(link, question))
            self._answers.add(task)
            task.add_done_callback(self._answers.discard)
        for url in ready.to_probe:
            self._probes.hurry(url)
        for action in ready.actions:
            self._actions.start(action)
        for lease in ready.finished:
            self.on_finished(lease)
        if self._elector and self.core.is_standby != self._was_standby:
            self._was_standby = self.core.is_standby
            self.leadership_changed.set()
            self._elector.log_leadership()
            if self._keeper:
                self._keeper.leadership_changed()

    async def _answer(self, link: Link, question: UsageQuestion) -> None:
        answer = UsageAnswer(question.number, UsageTable())
        try:
            if len(self._answers) > MAX_OPEN_QUESTIONS:
                raise RpcError(StatusCode.RESOURCE_EXHAUSTED, "too many reports are being made; try again")
            answer.table = await usage_table(self.observer, question.query)
            if len(answer.table.rows) > MAX_ANSWER_ROWS:
                cause = f"that would be over {MAX_ANSWER_ROWS:,} rows; ask for fewer buckets or groups"
                raise RpcError(StatusCode.INVALID_ARGUMENT, cause)
        except RpcError as error:
            answer = UsageAnswer(
                question.number, UsageTable(), str(error), error.code is StatusCode.INVALID_ARGUMENT
            )
        if peer := self._peers.get(link):
            peer.send([answer])

    def _tick(self) -> None:
        core = self.core
        was_recovering, started_at = core.recovering, monotonic()
        self._timer_at = math.inf
        try:
            core.set_clock(time(), started_at)
            core.tick(started_at)
            self.flush()
        finally:
            # A session is read only once in a few iterations of the loop. If each had a long tick, as when a
            # queue is granted in steps, its beats would fall further and further behind.
            now = monotonic()
            self._no_tick_before = now + min(now - started_at, TICK_S)
            self._set_timer(min(self._timer_at, now + TICK_S))
        if was_recovering and not (core.recovering or core.is_standby):
            log.info("The recovery window is over; granting slots")

    def _set_timer(self, at: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at = at
        self._timer = self._loop.call_later(
            max(0.001, max(at, self._no_tick_before) - monotonic()), self._tick
        )
