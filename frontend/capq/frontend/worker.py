"""One frontend process: what its connections and exchanges share, their timers, and the drain."""

from __future__ import annotations

import asyncio
import itertools
import logging
import re
import secrets
import socket
from collections.abc import Sequence
from pathlib import Path
from time import monotonic

import anyio

from capq.client.driver import SessionDriver, Transport
from capq.config.schema import FrontendConfig
from capq.frontend.connection import Connection
from capq.frontend.errors import HttpError, over_limit
from capq.frontend.exchange import Exchange
from capq.frontend.http import Request
from capq.frontend.http1 import Http1Connection
from capq.frontend.metrics import Metrics
from capq.frontend.origins import Origins
from capq.frontend.own_routes import OwnRoutes
from capq.frontend.retries import Retries
from capq.frontend.uploads import BodyBudget

SWEEP_S = 0.25
BACKLOG = 4096

log = logging.getLogger(__name__)
_USABLE_ID = re.compile(rb"[!-~]{1,200}")


class Worker:
    def __init__(
        self, settings: FrontendConfig, transport: Transport, shared_folder: Path | None = None
    ) -> None:
        self.settings = settings
        self.driver = SessionDriver(transport, settings.on_broker_loss, frontend=True)
        self.driver.on_routes = self._routes_changed
        self.routes = self.driver.session.routes
        self.active_replicas = self.driver.session.active_replicas
        self.origins = Origins(self.routes)
        self.retries = Retries(self.routes)
        self.bodies = BodyBudget(settings.limits)
        self.metrics = Metrics(shared_folder)
        self.own_routes = OwnRoutes(self)
        self.connections: set[Connection] = set()
        self.unrouted: dict[Exchange, None] = {}  # waiting for the broker's routes
        self.is_ready = True
        self.is_draining = False
        self._exchanges: set[Exchange] = set()
        self._id_prefix = secrets.token_hex(6).encode()
        self._ids = itertools.count()

    def reconfigure(self, settings: FrontendConfig) -> None:
        """Limits and timers take effect at once."""
        self.settings, self.bodies.limits = settings, settings.limits

    async def serve(self, sockets: Sequence[socket.socket], stop: anyio.Event) -> None:
        """Serves until `stop` is set and the drain is done. The port stays open to say so."""
        loop = asyncio.get_running_loop()
        servers = [
            await loop.create_server(lambda: Http1Connection(self), sock=each, backlog=BACKLOG)
            for each in sockets
        ]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.driver.run)
            tasks.start_soon(self._sweep)
            try:
                await stop.wait()
                await self._drain()
            finally:
                for server in servers:
                    server.close()
                with anyio.CancelScope(shield=True):
                    await self._cut_the_rest()
            await self.driver.leave()
            tasks.cancel_scope.cancel()

    # For connections and exchanges.

    def add_connection(self, connection: Connection) -> None:
        self.connections.add(connection)
        if len(self.connections) > (most := self.settings.limits.connections):
            raise over_limit(503, "connections", "too many connections are open", most)

    def request_id(self, request: Request) -> bytes:
        given = request.fields.get(b"x-request-id")
        return (
            given if given and _USABLE_ID.fullmatch(given) else b"%b-%x" % (self._id_prefix, next(self._ids))
        )

    def admit(self, exchange: Exchange) -> None:
        if self.is_draining:
            raise HttpError(503, "draining", "this frontend is shutting down")
        self._exchanges.add(exchange)

    def retire(self, exchange: Exchange) -> None:
        self._exchanges.discard(exchange)
        self.unrouted.pop(exchange, None)

    def render_metrics(self) -> bytes:
        return self.metrics.render(self._gauges())

    def _gauges(self) -> dict[str, float]:
        session = self.driver.session
        return {
            "requests_in_flight": len(session.running),
            "requests_waiting": len(session.waiting) + len(self.unrouted),
            "connections": len(self.connections),
            "body_bytes": self.bodies.held_bytes,
            "workers": 1,
            "workers_in_touch": session.in_touch,
        }

    def _routes_changed(self) -> None:
        self.origins.routes_changed()
        unrouted, self.unrouted = self.unrouted, {}
        for exchange in unrouted:
            exchange.route()

    async def _sweep(self) -> None:
        swept_at = monotonic()
        while True:
            await anyio.sleep(SWEEP_S)
            now = monotonic()
            was_stalled, swept_at = now - swept_at > 4 * SWEEP_S, now
            if was_stalled:  # read what has arrived before blaming anyone for silence
                await anyio.sleep(SWEEP_S / 10)
            for exchange in list(self._exchanges):
                exchange.check_timers(now)
            for connection in list(self.connections):
                connection.check_timers(now)
            self.origins.sweep(now)
            self.metrics.share(self._gauges())

    async def _drain(self) -> None:
        self.is_ready = False
        if self._exchanges:
            log.info("Draining: %d requests are open. Signal again to stop at once", len(self._exchanges))
        await anyio.sleep(self.settings.drain_delay)
        self.is_draining = True
        for connection in list(self.connections):
            connection.drain()
        with anyio.move_on_after(self.settings.drain_timeout):
            while any(connection.is_busy for connection in self.connections):
                await anyio.sleep(0.02)

    async def _cut_the_rest(self) -> None:
        if self._exchanges:
            log.warning("Cutting %d open requests", len(self._exchanges))
        for exchange in list(self._exchanges):
            exchange.fail(HttpError(503, "draining", "this frontend shut down before the answer ended"))
        await anyio.sleep(0.02)  # for the errors to be written, and the sockets to close
        for connection in list(self.connections):
            connection.transport.abort()
