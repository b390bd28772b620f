"""One frontend process: what its connections and exchanges share, their timers, and its start and end."""

from __future__ import annotations

import asyncio
import itertools
import logging
import re
import secrets
import socket
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

import anyio

from capq.client.driver import SessionDriver, Transport
from capq.config.frontend import FrontendConfig
from capq.frontend.access_log import AccessLog
from capq.frontend.certificate import Certificate
from capq.frontend.connection import Connection
from capq.frontend.drain import Drain
from capq.frontend.errors import HttpError
from capq.frontend.exchange import Exchange
from capq.frontend.http import Opener, Request
from capq.frontend.http1 import Http1Connection
from capq.frontend.large_bodies import LargeBodies
from capq.frontend.metrics import Metrics
from capq.frontend.origins import Origins
from capq.frontend.outside_router import OutsideRouter
from capq.frontend.own_routes import OwnRoutes
from capq.frontend.retries import Retries
from capq.frontend.uploads import BodyBudget
from capq.frontend.writes import Writes
from capq.protocol.addresses import BACKLOG

if TYPE_CHECKING:
    from capq.frontend.tracing import Tracing

SWEEP_S = 0.25
POLL_S = 0.02
HANDOVER_S = 2.0  # for busy clients to be told to reconnect, before idle connections are closed

log = logging.getLogger(__name__)
_USABLE_ID = re.compile(rb"[!-~]{1,200}")


@dataclass(frozen=True)
class Adapter:
    """Names a module whose `opener(worker, settings)` stands between client connections and exchanges."""

    module: str
    settings: str


@dataclass
class Stop:
    asked: anyio.Event = field(default_factory=anyio.Event)
    has_successor: bool = False

    def hand_over(self) -> None:
        self.has_successor = True
        self.asked.set()


class Worker:
    def __init__(
        self,
        settings: FrontendConfig,
        transport: Transport,
        folder: Path | None,
        adapter: Adapter | None = None,
    ) -> None:
        """`folder` is shared with the other workers on the port, if there can be any."""
        self.settings = settings
        self.driver = SessionDriver(transport, settings.on_broker_loss, frontend=True, zone=settings.zone)
        self.driver.on_routes = self._routes_changed
        self.routes = self.driver.session.routes
        self.active_replicas = self.driver.session.active_replicas
        self._exchanges: set[Exchange] = set()
        self.writes = Writes(self._exchanges)
        self.origins = Origins(self.routes, self.writes)
        self.retries = Retries(self.routes)
        self.outside_router = OutsideRouter(self.routes)
        self.bodies = BodyBudget(settings.limits)
        self.large_bodies = LargeBodies(self.routes)
        self.metrics = Metrics(folder)
        self.drain = Drain(folder)
        self._certificate = Certificate(settings.tls.files) if settings.tls.cert else None
        self.own_routes = OwnRoutes(self)
        self.connections: set[Connection] = set()
        self.unrouted: dict[Exchange, None] = {}  # waiting for the broker's routes
        self._background: set[asyncio.Task[None]] = set()
        self.root_path = settings.root_path.rstrip("/").encode()
        self._ids = map((secrets.token_hex(6).encode() + b"-%x").__mod__, itertools.count())
        self.access_log = AccessLog(settings.access_log) if settings.access_log else None
        self.tracing: Tracing | None = (
            import_module("capq.frontend.tracing").Tracing() if settings.traces else None
        )
        self.open_exchange: Opener = partial(Exchange, self)
        if adapter:
            self.open_exchange = import_module(adapter.module).opener(self, adapter.settings)

    def reconfigure(self, settings: FrontendConfig) -> None:
        """Limits and timers take effect at once."""
        self.settings = settings
        self.bodies.set_limits(settings.limits)

    async def serve(
        self, sockets: Sequence[socket.socket], stop: Stop, *, is_successor: bool = False
    ) -> None:
        """Serves until it is asked to stop and has drained. A successor accepts only once it can grant."""
        servers = []
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.driver.run)
            tasks.start_soon(self._sweep)
            try:
                while is_successor and not (self.driver.session.in_touch or stop.asked.is_set()):
                    await anyio.sleep(POLL_S)
                for each in () if stop.asked.is_set() else sockets:
                    servers.append(await self._accept_on(each))
                await stop.asked.wait()
                await (self._hand_over(servers) if stop.has_successor else self._stop_being_ready())
                await self._finish_open_requests()
            finally:
                for server in servers:
                    server.close()
                with anyio.CancelScope(shield=True):
                    await self._cut_the_rest()
            await self.driver.leave()
            tasks.cancel_scope.cancel()

    # For connections and exchanges.

    def request_id(self, request: Request) -> bytes:
        given = request.fields.get(b"x-request-id")
        return given if given and _USABLE_ID.fullmatch(given) else next(self._ids)

    def admit(self, exchange: Exchange) -> None:
        if self.drain.refuses:
            raise HttpError(503, "draining", "this frontend is being drained")
        self._exchanges.add(exchange)

    def retire(self, exchange: Exchange) -> None:
        self._exchanges.discard(exchange)
        if self.unrouted:
            self.unrouted.pop(exchange, None)

    def finish_before_exit(self, work: Awaitable[None]) -> asyncio.Task[None]:
        """Runs it in the background. A drain waits for it."""
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    def render_metrics(self) -> bytes:
        return self.metrics.render(self._gauges())

    async def _accept_on(self, listener: socket.socket) -> asyncio.Server:
        create = partial(
            asyncio.get_running_loop().create_server, self._accept, sock=listener, backlog=BACKLOG
        )
        if self._certificate is None:
            return await create()
        return await create(ssl=self._certificate.context, ssl_handshake_timeout=self.settings.timeouts.head)

    def _accept(self) -> Connection:
        return Http1Connection(self)

    def _gauges(self) -> dict[str, float]:
        session = self.driver.session
        return {
            "requests_in_flight": len(session.running),
            "requests_waiting": len(session.waiting) + len(self.unrouted),
            "requests_open": len(self._exchanges),
            "connections": len(self.connections),
            "body_bytes": self.bodies.held_bytes,
            "workers": 1,
            "workers_in_touch": int(session.in_touch),
        }

    def _routes_changed(self) -> None:
        self.origins.routes_changed()
        unrouted, self.unrouted = self.unrouted, {}
        for exchange in unrouted:
            exchange.route()

    async def _sweep(self) -> None:
        swept_at = monotonic()
        while True:
            now = monotonic()
            was_stalled, swept_at = now - swept_at > 4 * SWEEP_S, now
            if was_stalled:  # read what has arrived before blaming anyone for silence
                await anyio.sleep(SWEEP_S / 10)
            timed: list[Exchange | Connection] = [*self._exchanges, *self.connections]
            for each in timed:
                try:
                    each.check_timers(now)
                except Exception:  # a fault in one request must not end every other stream
                    log.exception("Checking a request's timers failed")
            if self.driver.is_turned_away:
                for exchange in list(self.unrouted):
                    exchange.fail(
                        HttpError(503, "no_broker", "the broker refuses this frontend, whose log says why")
                    )
            if self.drain.check_marker(self.settings.drain_delay + self.settings.drain_timeout):
                self._cut_requests()
            if self._certificate:
                self._certificate.refresh()
            self.origins.sweep(now)
            self.metrics.share(self._gauges())
            await anyio.sleep(SWEEP_S)

    # The end.

    async def _stop_being_ready(self) -> None:
        """The port stays open, so that probes learn why."""
        self.drain.is_stopping = True
        if self._exchanges:
            log.info("Draining: %d requests are open. Signal again to stop at once", len(self._exchanges))
        await anyio.sleep(self.settings.drain_delay)
        self.drain.closes_connections = self.drain.refuses = True

    async def _hand_over(self, servers: list[asyncio.Server]) -> None:
        """Closing a connection that only seems idle would lose the request that is on its way."""
        for server in servers:
            server.close()
        self.drain.closes_connections = True
        await anyio.sleep(HANDOVER_S)

    async def _finish_open_requests(self) -> None:
        for connection in list(self.connections):
            connection.drain()
        with anyio.move_on_after(self.settings.drain_timeout):
            while self._background or any(connection.is_busy for connection in self.connections):
                await anyio.sleep(POLL_S)

    def _cut_requests(self) -> None:
        if self._exchanges:
            log.warning("Cutting %d open requests", len(self._exchanges))
        for exchange in list(self._exchanges):
            exchange.fail(HttpError(503, "draining", "this frontend stopped before the answer ended"))

    async def _cut_the_rest(self) -> None:
        self._cut_requests()
        for task in self._background:
            task.cancel()
        await anyio.sleep(POLL_S)  # for the errors to be written, and the sockets to close
        for connection in list(self.connections):
            connection.transport.abort()
        self.large_bodies.close()
        await self.outside_router.close()
        if self.access_log:
            await self.access_log.close()
        if self.tracing:
            await self.tracing.close()
        self.metrics.share({})
