"""Runs the core on the event loop: gives it the time, and delivers what it has to send."""

from __future__ import annotations

import asyncio
import logging
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

import anyio

from capq.broker.autoscaling import follow_demand
from capq.broker.core.broker import TICK_S, Broker
from capq.broker.core.ledger import Link
from capq.broker.discovery import Discovery
from capq.broker.election.elector import Elector
from capq.broker.inspection.observer import Observer
from capq.broker.overlay import Overlay
from capq.broker.probes import Probes
from capq.broker.replica_log import ReplicaLog
from capq.config.broker import BrokerConfig
from capq.protocol.messages import BrokerMessage, FrontendMessage
from capq.protocol.wakeups import keep_up_with_grpc

log = logging.getLogger(__name__)

Send = Callable[[list[BrokerMessage]], None]


class Runtime:
    def __init__(self, settings: BrokerConfig, overlay: Overlay, *, recover: bool) -> None:
        self.overlay = overlay
        self.core = Broker(secrets.token_hex(8), settings, overlay.pools(), monotonic(), recover=recover)
        self.core.configure_tenants(overlay.tenants, monotonic())
        self.discovery = Discovery(overlay, self.core.fleet, self.apply_overlay)
        self.observer = Observer(self.core)
        self.role_changed = asyncio.Event()  # whoever follows it clears it
        self._elector = (
            Elector(settings, self.core, overlay, self.apply_overlay, self.flush, self.observer.standing)
            if settings.elect
            else None
        )
        self._was_standby = self.core.is_standby
        self._loop = asyncio.get_running_loop()
        keep_up_with_grpc(self._loop)
        self._probes = Probes(self.core.fleet, self._flush_soon)
        self._peers: dict[Link, tuple[Send, Callable[[], None]]] = {}
        self._replica_log = ReplicaLog()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = self._no_tick_before = 0.0
        self._is_closing = self._will_flush = False

    async def run(self) -> None:
        """Ticks and probes until it is cancelled."""
        self._tick()
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.discovery.run)
                tasks.start_soon(self.observer.run)
                tasks.start_soon(follow_demand, self.core)
                if self._elector:
                    tasks.start_soon(self._elector.run)
                await self._probes.run()
            raise RuntimeError("the broker's tasks ended unasked")  # else it would stop in silence
        finally:
            self._timer_at = 0.0
            if self._timer:
                self._timer.cancel()

    def close_links(self) -> None:
        self._is_closing = True
        self.observer.close()
        for _, close in self._peers.values():
            close()

    def reload(self) -> None:
        self.core.configure_tenants(self.overlay.tenants, monotonic())
        self.apply_overlay()
        self.flush()

    async def change(self, change: Callable[[Overlay], None]) -> bool:
        """Says whether it changed anything. With an election, raises as `StoredChanges.make` does."""
        if self._elector:
            await self._elector.changes.make(change)
        else:
            change(self.overlay)
        return self.apply_overlay()

    def apply_overlay(self) -> bool:
        """Says whether that changed anything."""
        pools = self.overlay.pools()
        if list(pools.items()) == [(name, pool.settings) for name, pool in self.core.fleet.pools.items()]:
            return False
        self.core.configure(pools, monotonic())
        self._probes.follow_fleet()
        self.discovery.follow_pools()
        self.flush()
        return True

    @contextmanager
    def link(self, send: Send, on_close: Callable[[], None]) -> Iterator[Link]:
        link = Link()
        self._peers[link] = send, on_close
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
        """The transport of a frontend in this process."""
        closed = anyio.Event()
        with self.link(lambda messages: deliver(messages), closed.set) as link:
            deliver = opened(lambda messages: self.receive(link, messages))
            await closed.wait()

    def _flush_soon(self) -> None:
        """A queue is dispatched once for all that arrives together, so a busier broker does less for each."""
        fleet = self.core.fleet
        if not (fleet.to_dispatch or fleet.to_regroup):
            self.flush()
        elif not self._will_flush:
            self._will_flush = True
            self._loop.call_soon(self.flush)

    def flush(self) -> None:
        core, self._will_flush = self.core, False
        for link in core.flush(monotonic()):
            messages, link.outbox = link.outbox, []
            if peer := self._peers.get(link):
                if link.closed:
                    peer[1]()
                else:
                    peer[0](messages)
        if self._elector and core.is_standby != self._was_standby:
            self._was_standby = core.is_standby
            self.role_changed.set()
            self._elector.log_role()
        if core.changes:
            changes, core.changes = core.changes, []
            for replica in changes:
                self._replica_log.changed(replica)
        if core.fleet.to_probe:
            self._probes.hurry()
        if core.placement.wake_at < self._timer_at:
            self._set_timer()

    def _tick(self) -> None:
        core = self.core
        was_recovering, started_at = core.recovering, monotonic()
        try:
            core.tick(started_at)
            self.flush()
        finally:
            # A session is read only once in a few turns of the loop. If each turn had a long tick, as when
            # a queue is granted in steps, its beats would fall further and further behind.
            now = monotonic()
            self._no_tick_before = now + min(now - started_at, TICK_S)
            self._set_timer()
        if was_recovering and core.dispatcher.granting:
            log.info("The recovery window is over; granting tokens")

    def _set_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_at = self.core.wake_at
        due_at = max(self._timer_at, self._no_tick_before)
        self._timer = self._loop.call_later(max(0.001, due_at - monotonic()), self._tick)
