"""Starts the broker of a process: its runtime, gRPC server, metrics port and trace."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import click

from capq.broker.admin_http import admin_server
from capq.broker.recorder import recording
from capq.broker.rpc.server import grpc_server
from capq.broker.runtime import Runtime
from capq.cli.process import address_of, listen, reachable
from capq.config.schema import Config
from capq.protocol.addresses import ADMIN_PORT, is_loopback, join

if TYPE_CHECKING:
    from capq.cli.serve import Servers

log = logging.getLogger(__name__)


@asynccontextmanager
async def broker_part(
    config: Config, servers: Servers, own_socket: Path | None, *, is_embedded: bool
) -> AsyncIterator[None]:
    settings, host = config.broker, config.broker.host or "127.0.0.1"
    if not (is_loopback(host) or settings.token or settings.insecure):
        raise click.ClickException(
            f"a broker on {host} gives replicas' keys and control of the fleet to anyone who can reach it. "
            "Set CAPQ_TOKEN to a secret here and on each frontend, or pass --insecure"
        )
    flag = "--broker-port" if is_embedded else "--port"
    listen(host, settings.port, flag)[0].close()  # gRPC would not say why it cannot bind
    is_shared = not is_embedded or settings.host is not None
    runtime = servers.runtime = Runtime(config, recover=is_shared)
    servers.on_reload.append(runtime.reload)
    async with AsyncExitStack() as stack:
        try:
            if settings.record_trace:
                stack.enter_context(recording(runtime.core, Path(settings.record_trace).expanduser()))
            rpc = grpc_server(
                runtime,
                host,
                settings.port,
                settings.token,
                admits_frontends=is_shared,
                own_socket=own_socket,
            )
            servers.addresses["Broker"] = join(reachable(host), await stack.enter_async_context(rpc))
        except OSError as error:
            raise click.ClickException(f"cannot start the broker: {error}") from None
        try:
            port = ADMIN_PORT if settings.admin_port is None else settings.admin_port
            admin = stack.enter_context(listen(settings.admin_host, port, "--admin-port")[0])
            servers.addresses["Metrics"] = f"http://{address_of(admin)}/metrics"
            await stack.enter_async_context(admin_server(runtime.core, admin))
        except click.ClickException as error:
            if settings.admin_port is not None:
                raise
            log.warning("Going on without the broker's metrics: %s", error.message)
        tasks = await stack.enter_async_context(anyio.create_task_group())
        tasks.start_soon(runtime.run)
        yield
        tasks.cancel_scope.cancel()
