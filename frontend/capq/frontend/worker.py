"""One frontend process: it wires the parts together, runs their timers, and starts and drains them."""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic

import anyio
from anyio import to_thread

from capq.admission.admission import Admission
from capq.admission.bodies import BodyBudget
from capq.admission.issuers import Issuers
from capq.admission.usage_reports import UsageReports
from capq.apis.errors import HttpError, internal_error
from capq.config.frontend import OPEN_FRONTEND, FrontendConfig
from capq.frontend.downstream.certificate import Certificate
from capq.frontend.downstream.connection import Connection, ServerState
from capq.frontend.downstream.http1 import Http1Connection
from capq.frontend.downstream.interface import OpenHandler
from capq.frontend.downstream.tls_listener import TlsListener
from capq.frontend.drain import Drain
from capq.frontend.exchange import Exchange, Services
from capq.frontend.filters.cors import Origins
from capq.frontend.jwks import fetch_keys
from capq.frontend.large_bodies import LargeBodies
from capq.frontend.model_lists import ask_for_models
from capq.frontend.outside_router import OutsideRouter
from capq.frontend.own_call import OwnApi
from capq.frontend.own_routes import OwnRoutes
from capq.frontend.retry import RetryBudget
from capq.frontend.telemetry.metrics import WorkerMetrics, WorkerStatus
from capq.frontend.telemetry.records import Telemetry
from capq.frontend.upstream.replicas import ReplicaClients
from capq.frontend.writes import WriteCoalescer
from capq.net import http2_machine
from capq.net.addresses import BACKLOG
from capq.session.connector import Transport
from capq.session.driver import SessionDriver
from capq.session.spool import UsageSpool

SWEEP_S = 0.25
POLL_S = 0.02
LAST_SHARE_S = 2.0
MAKE_WAY_S = 2.0  # For busy clients to be told to reconnect, before idle connections are closed.

log = logging.getLogger(__name__)

Application = Callable[[Services], OpenHandler]
"""Makes what opens a handler for each request. It is pickled for worker processes."""


def proxy(services: Services) -> OpenHandler:
    """The usual application, in which each request is an exchange."""
    return partial(Exchange, services)


@dataclass
class Stop:
    """Asks a worker to wind down."""

    asked: anyio.Event = field(default_factory=anyio.Event)
    has_successor: bool = False

    def make_way(self) -> None:
        """Asks it to leave its sockets to a successor."""
        self.has_successor = True
        self.asked.set()


class Worker:
    """Serves HTTP on its sockets, through one session with the broker."""

    def __init__(
        self,
        settings: FrontendConfig,
        transport: Transport,
        folder: Path | None,
        application: Application = proxy,
        spool: Path | None = None,
        own_api: Callable[[Services], OwnApi] | None = None,
    ) -> None:
        """`folder` is shared with the other workers on the port, if there can be any. So is `spool`."""
        self.driver = SessionDriver(transport, settings.on_broker_loss, frontend=True, zone=settings.zone)
        self.driver.on_routes = self._routes_changed
        self.routes = routes = self.driver.session.routes
        self._settings = settings
        self._exchanges: set[Exchange] = set()
        self._background: set[asyncio.Task[object]] = set()
        self._has_ended = self._withholds_keys = False
        self._spool = UsageSpool(spool, self.driver.session, transport)
        self._drain = Drain(folder)
        self._metrics = WorkerMetrics(folder)
        self._large_bodies = LargeBodies()
        self._outside_router = OutsideRouter(routes)
        self._certificate = Certificate(settings.tls.files) if settings.tls.cert else None
        writes = WriteCoalescer(self._exchanges)
        replicas = ReplicaClients(routes, writes)
        self.services = Services(
            Admission(
                self.driver,
                settings,
                self._large_bodies.summarize,
                self._outside_router.choose,
                partial(ask_for_models, replicas),
                self._start_task,
                Issuers(routes, fetch_keys),
                UsageReports(self.driver),
            ),
            replicas,
            RetryBudget(),
            BodyBudget(settings.limits),
            OwnRoutes(routes, self._drain, lambda then: self._start_task(self._scrape(then))),
            Origins(routes, replicas, self._start_task),
            self._drain,
            Telemetry(settings, self._metrics),
            settings.root_path.rstrip("/").encode(),
            self._exchanges,
        )
        if own_api and application is proxy:
            self.services.own_api = own_api(self.services)
        self.server = ServerState(
            settings, writes, application(self.services), partial(self._metrics.error, "")
        )

    def reconfigure(self, settings: FrontendConfig) -> None:
        """Applies new limits and timers at once."""
        self._settings = self.server.settings = self.services.admission.settings = settings
        self.services.bodies.limits = settings.limits

    async def serve(
        self, sockets: Sequence[socket.socket], stop: Stop, *, is_successor: bool = False
    ) -> None:
        """Serves until it is asked to stop and has drained. A successor accepts only once it can grant."""
        listeners = []
        http2_machine.warn_unless_attached()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self.driver.connector.run)
            tasks.start_soon(self._spool.run)
            tasks.start_soon(self._sweep)
            tasks.start_soon(self._follow_files)
            if self.services.own_api:
                tasks.start_soon(self.services.own_api.run, stop.asked.is_set)
            try:
                while is_successor and not (self.driver.session.in_touch or stop.asked.is_set()):
                    await anyio.sleep(POLL_S)
                for each in () if stop.asked.is_set() else sockets:
                    listeners.append(await self._accept_on(each))
                await stop.asked.wait()
                await (self._make_way(listeners) if stop.has_successor else self._stop_being_ready())
                await self._finish_open_requests()
            finally:
                for listener in listeners:
                    listener.close()
                with anyio.CancelScope(shield=True):
                    await self._cut_the_rest()
            await self.driver.connector.leave()
            tasks.cancel_scope.cancel()

    def _start_task(self, work: Awaitable[object]) -> asyncio.Task[object]:
        """Runs work in the background. A drain waits for it."""
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)
        return task

    async def _accept_on(self, listener: socket.socket) -> asyncio.Server | TlsListener:
        if self._certificate:
            return TlsListener(listener, self._certificate.context, self.server)
        return await asyncio.get_running_loop().create_server(
            lambda: Http1Connection(self.server).as_protocol(), sock=listener, backlog=BACKLOG
        )

    async def _scrape(self, then: Callable[[bytes], None]) -> None:
        then(await self._metrics.render(self._status()))

    def _status(self) -> WorkerStatus:
        session = self.driver.session
        return WorkerStatus(
            requests_in_flight=len(session.running),
            requests_waiting=len(session.waiting) + len(self.services.admission.awaiting_routes),
            requests_open=len(self._exchanges),
            connections=len(self.server.connections),
            body_bytes=self.services.bodies.held_bytes,
            workers=1,
            workers_in_touch=int(session.in_touch),
        )

    def _routes_changed(self) -> None:
        self.services.replicas.routes_changed()
        self.services.admission.routes_changed()

    def _log_withheld_keys(self) -> None:
        routes = self.routes
        is_open = self._settings.lets_anyone_in and not routes.tenants
        withholds = is_open and any(routes.facts(pool).adds_keys for pool in routes.pools.values())
        if withholds and not self._withholds_keys:
            log.error("Refusing requests to pools that have keys: %s", OPEN_FRONTEND)
        self._withholds_keys = withholds

    async def _sweep(self) -> None:
        swept_at = monotonic()
        while True:
            now = monotonic()
            was_stalled, swept_at = now - swept_at > 4 * SWEEP_S, now
            if was_stalled:  # What has arrived must be read before anyone is blamed for silence.
                await anyio.sleep(SWEEP_S / 10)
            timed: list[Exchange | Connection] = [*self._exchanges, *self.server.connections]
            for each in timed:
                try:
                    each.check_timers(now)
                except Exception:  # A fault in one request must not end every other stream.
                    log.exception("Checking a request's timers failed")
                    if isinstance(each, Exchange):
                        with suppress(Exception):
                            each.fail(internal_error())
            self.server.seats.review()
            self.services.admission.slotless.room = self.server.seats.affordable
            self.services.replicas.sweep(now)
            self._metrics.count_samples()
            self._log_withheld_keys()
            await anyio.sleep(SWEEP_S)

    async def _follow_files(self) -> None:
        """Does all that needs a disk, in threads and apart from the sweep, since a disk may hang."""
        while True:
            if await self._drain.check_marker(self._settings.drain_delay + self._settings.drain_timeout):
                self._cut_requests()
            if self._certificate:
                await to_thread.run_sync(self._certificate.refresh, abandon_on_cancel=True)
            if not self._has_ended:
                await self._metrics.share(self._status())
            await anyio.sleep(SWEEP_S)

    # The end.

    async def _stop_being_ready(self) -> None:
        """Fails readiness, and then refuses requests. The port stays open, so that probes learn why."""
        self._drain.is_stopping = True
        if self._exchanges:
            log.info("Draining: %d requests are open. Signal again to stop at once", len(self._exchanges))
        await anyio.sleep(self._settings.drain_delay)
        self.server.closes_connections = self._drain.refuses = True

    async def _make_way(self, listeners: list[asyncio.Server | TlsListener]) -> None:
        """Stops accepting. A connection that seems idle stays, since a request may be on its way."""
        for listener in listeners:
            listener.close()
        self.server.closes_connections = True
        await anyio.sleep(MAKE_WAY_S)

    async def _finish_open_requests(self) -> None:
        connections = self.server.connections
        for connection in list(connections):
            connection.drain()
        with anyio.move_on_after(self._settings.drain_timeout):
            while self._background or any(connection.is_busy for connection in connections):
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
        await anyio.sleep(POLL_S)  # The errors have to be written, and the sockets to close.
        for connection in list(self.server.connections):
            connection.transport.abort()
        self._large_bodies.close()
        self.services.admission.issuers.close()
        await self._outside_router.close()
        await self.services.telemetry.close()
        self._has_ended = True
        with anyio.move_on_after(LAST_SHARE_S):
            await self._metrics.share(WorkerStatus())
