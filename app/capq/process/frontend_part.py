"""The frontend of a process: its sockets, and one worker in this process or several under a supervisor."""

from __future__ import annotations

import logging
import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import click

from capq.batches.service import BatchService
from capq.config.schema import Config
from capq.frontend.telemetry.metrics import snapshots
from capq.frontend.worker import POLL_S, Application, Stop, Worker, proxy
from capq.process.listening import address_of, listen
from capq.process.run_dir import RunDir
from capq.process.supervisor import Supervisor
from capq.process.take_over import ControlSocket, send_sockets, take_sockets
from capq.process.worker_main import WorkerConfig
from capq.session.connector import Receive, Send
from capq.session.grpc_transport import GrpcTransport
from capq.session.routes import RouteTable

if TYPE_CHECKING:
    from capq.process.broker_part import BrokerPart

REBIND_S = 0.5

log = logging.getLogger(__name__)


class FrontendPart:
    def __init__(
        self,
        config: Config,
        application: Application | None,
        stack: ExitStack,
        kept_in: Path | None,
        *,
        take_over: bool,
    ) -> None:
        """Binds the sockets at once, so that a port in use is the first error reported."""
        settings = self._settings = config.frontend.model_copy(
            update={"insecure": config.frontend.insecure or config.broker.insecure}
        )
        self.stop = Stop()
        self.routes: RouteTable | None = None
        self._secret = config.broker.token
        self._application = application
        self._kept_in = kept_in
        self._spool = kept_in / "usage" if kept_in else None
        self._server: Worker | Supervisor | None = None
        self.run_dir: RunDir | None = None
        if settings.run_dir or settings.workers > 1:
            self.run_dir = RunDir(
                Path(settings.run_dir or stack.enter_context(tempfile.TemporaryDirectory("-capq")))
            )
            self.run_dir.create(for_sockets=True)
        self.predecessor = take_sockets(self.run_dir, take_over=take_over) if self.run_dir else None
        ports = {"Frontend": (settings.port, "--port"), "gRPC": (settings.grpc_port, "--grpc-port")}
        self._listeners = {
            name: [stack.enter_context(each) for each in self._listen(port, flag)]
            for name, (port, flag) in ports.items()
            if port is not None
        }
        for unused in self.predecessor.sockets if self.predecessor else ():
            unused.close()
        scheme = "https" if settings.tls.cert else "http"
        self.addresses = {name: f"{scheme}://{address_of(each[0])}" for name, each in self._listeners.items()}

    def reload(self, config: Config) -> None:
        if self._server:
            # Who can reach the frontend changes only with a restart.
            fixed = {key: getattr(self._settings, key) for key in ("host", "tls", "insecure")}
            self._server.reconfigure(config.frontend.model_copy(update=fixed))

    async def serve(self, broker: BrokerPart | None) -> None:
        """Serves requests until the frontend has drained."""
        settings, folder = self._settings, self.run_dir
        address = f"unix:{folder.broker_socket}" if broker and folder else settings.broker
        remote = GrpcTransport(address.split(","), self._secret, settings.broker_tls.files)

        async def transport(opened: Callable[[Send], Receive]) -> None:
            """Uses this process's broker in memory, until a successor's broker takes its place."""
            await (broker.runtime.carry_in_memory(opened) if broker and broker.runtime else remote(opened))

        async with anyio.create_task_group() as tasks:
            if folder:
                tasks.start_soon(folder.keep)
            if folder and settings.run_dir:
                tasks.start_soon(self._serve_take_overs, folder, broker)
            is_successor = self.predecessor is not None
            if folder and settings.workers > 1:
                config = WorkerConfig(
                    settings, address, self._secret, folder.path, self._spool, self._application, is_successor
                )
                config.kept_in = self._kept_in
                self._server = Supervisor(config)
                await self._server.serve(self._sockets_by_worker(), self.stop)
            else:
                self._server = Worker(
                    settings,
                    transport,
                    folder.path if folder else None,
                    self._application or proxy,
                    self._spool,
                    partial(BatchService, self._kept_in),
                )
                self.routes = self._server.routes
                await self._server.serve(self._sockets_by_worker()[0], self.stop, is_successor=is_successor)
            tasks.cancel_scope.cancel()

    def _listen(self, port: int, flag: str) -> list[socket.socket]:
        """Takes the predecessor's sockets on the port, or binds new ones."""
        spare = self.predecessor.sockets if self.predecessor else []
        port = port or (spare[0].getsockname()[1] if spare else 0)
        inherited = [each for each in spare if each.getsockname()[1] == port]
        spare[:] = [each for each in spare if each not in inherited]
        return inherited or listen(self._settings.host, port, flag, self._settings.workers)

    def _sockets_by_worker(self) -> list[list[socket.socket]]:
        """Deals out the sockets so that none is unused. A predecessor may have had more workers or fewer."""
        count = self._settings.workers
        groups = self._listeners.values()
        return [
            [each for group in groups for each in group[n::count] or [group[n % len(group)]]]
            for n in range(count)
        ]

    async def _serve_take_overs(self, folder: RunDir, broker: BrokerPart | None) -> None:
        """Completes the take-over from a predecessor, if any, and then waits for a successor."""
        if self.predecessor:
            while not await self._are_workers_in_touch(folder):
                await anyio.sleep(POLL_S)
            if isinstance(self._server, Supervisor):
                self._server.has_taken_over()
            log.info("Took over from the frontend that ran in %s", folder.path)
        sockets = [each for group in self._listeners.values() for each in group]
        with closing(ControlSocket(folder.control_socket)) as control:
            if self.predecessor:
                self.predecessor.dismiss()
            while True:
                with await control.next_successor() as successor:
                    if self.stop.asked.is_set():
                        continue
                    ejected = await broker.suspend() if broker else []
                    if await send_sockets(successor, sockets, ejected):
                        break
                log.warning("The successor did not start, so this frontend goes on")
                if broker:
                    await _resume(broker, ejected)
        log.info("A successor has taken over; finishing the open requests")
        self.stop.make_way()

    async def _are_workers_in_touch(self, folder: RunDir) -> bool:
        pids = self._server.pids if isinstance(self._server, Supervisor) else [os.getpid()]
        published = await anyio.to_thread.run_sync(snapshots, folder.path, abandon_on_cancel=True)
        in_touch = [pid for pid in pids if pid in published and published[pid].gauges.workers_in_touch]
        return len(in_touch) == self._settings.workers


async def _resume(broker: BrokerPart, ejected: list[str]) -> None:
    """Restarts the broker. It keeps trying, since a dying successor may still hold the ports."""
    while True:
        try:
            return await broker.resume(ejected, recover=True)
        except click.ClickException as error:
            log.warning("Serving without a broker for now: %s", error.message)
            await anyio.sleep(REBIND_S)
