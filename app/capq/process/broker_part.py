"""The broker of a process: its runtime, gRPC server, admin port and trace."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from time import monotonic

import anyio
import click
from anyio.abc import TaskGroup, TaskStatus

from capq.broker.changes.record import rebase
from capq.broker.changes.storage import StoreError
from capq.broker.observe.admin_http import admin_server
from capq.broker.observe.recorder import recording
from capq.broker.observe.scaler_port import scaler_port
from capq.broker.overlay import Overlay
from capq.broker.rpc.server import grpc_server
from capq.broker.runtime import Runtime
from capq.config.schema import Config
from capq.net.addresses import ADMIN_PORT, join
from capq.process.listening import address_of, listen, reachable

log = logging.getLogger(__name__)


class BrokerPart:
    def __init__(
        self,
        config: Config,
        tasks: TaskGroup,
        own_socket: Path | None,
        folder: Path | None,
        *,
        is_embedded: bool,
    ) -> None:
        self.runtime: Runtime | None = None  # None while it is suspended
        self.addresses: dict[str, str] = {}
        self._overlay = Overlay(config)
        self._settings = config.broker
        self._host = config.broker.host or "127.0.0.1"
        self._run_dir = folder
        self._tasks = tasks
        self._own_socket = own_socket
        self._port_flag = "--broker-port" if is_embedded else "--port"
        self._is_shared = not is_embedded or config.broker.host is not None
        self._scope, self._stopped = anyio.CancelScope(), anyio.Event()

    def reload(self, config: Config) -> None:
        rebase(self._overlay, config)
        if self.runtime:
            self.runtime.reload()

    async def resume(self, ejected: Sequence[str], *, recover: bool) -> None:
        """Starts a new broker. `recover` makes it wait for the frontends of an earlier one to report."""
        self._scope, self._stopped = anyio.CancelScope(), anyio.Event()
        await self._tasks.start(self._run, ejected, recover or self._is_shared)

    async def suspend(self) -> list[str]:
        """Stops the broker for a successor. Returns the ejected replicas, which its probes would readmit."""
        runtime, self.runtime = self.runtime, None
        assert runtime
        self._scope.cancel()
        await self._stopped.wait()
        return [replica.url for replica in runtime.core.views.replicas(monotonic()) if replica.is_ejected]

    async def _run(self, ejected: Sequence[str], recover: bool, task_status: TaskStatus[None]) -> None:
        runtime = Runtime(self._settings, self._overlay, recover=recover, run_dir=self._run_dir)
        try:
            await runtime.load()
        except StoreError as error:
            raise click.ClickException(f"cannot start the broker: {error}") from None
        for url in ejected:
            runtime.core.eject(url, "it was ejected before the upgrade", monotonic())
        with self._scope:
            async with AsyncExitStack() as stack:
                await self._serve_grpc(runtime, stack)
                await self._serve_admin_port(runtime, stack)
                await self._serve_scaler_port(runtime, stack)
                self.runtime = runtime
                task_status.started()
                await runtime.run()
        self._stopped.set()

    async def _serve_grpc(self, runtime: Runtime, stack: AsyncExitStack) -> None:
        settings, host = self._settings, self._host
        listen(host, settings.port, self._port_flag)[0].close()  # gRPC would not say why it cannot bind.
        try:
            if settings.record_trace:
                trace = recording(Path(settings.record_trace).expanduser())
                runtime.on_finished = await stack.enter_async_context(trace)
            server = grpc_server(
                runtime, settings, host, admits_frontends=self._is_shared, own_socket=self._own_socket
            )
            self.addresses["Broker"] = join(reachable(host), await stack.enter_async_context(server))
        except OSError as error:
            raise click.ClickException(f"cannot start the broker: {error}") from None

    async def _serve_admin_port(self, runtime: Runtime, stack: AsyncExitStack) -> None:
        settings = self._settings
        try:
            port = ADMIN_PORT if settings.admin_port is None else settings.admin_port
            listener = stack.enter_context(listen(settings.admin_host, port, "--admin-port")[0])
        except click.ClickException as error:
            if settings.admin_port is not None:
                raise
            log.warning("Going on without the broker's metrics: %s", error.message)
        else:
            self.addresses["Dashboard"] = f"http://{address_of(listener)}/"
            self.addresses["Metrics"] = f"http://{address_of(listener)}/metrics"
            await stack.enter_async_context(admin_server(runtime.observer, settings, listener))

    async def _serve_scaler_port(self, runtime: Runtime, stack: AsyncExitStack) -> None:
        if port := self._settings.scaler_port:
            listen(self._host, port, "broker.scaler_port")[0].close()  # A standby would find out too late.
            await stack.enter_async_context(scaler_port(runtime.observer, join(self._host, port)))
