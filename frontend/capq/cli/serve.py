"""Runs a broker, a frontend or both, from start-up to the end of the drain."""

from __future__ import annotations

import logging
import signal
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
import click
from anyio.abc import TaskGroup

from capq.cli import banner
from capq.cli.process import address_of, listen, run_process
from capq.config.document import ConfigError
from capq.config.schema import Config
from capq.config.sources import Sources

if TYPE_CHECKING:
    from capq.broker.runtime import Runtime
    from capq.client.routes import RouteTable

log = logging.getLogger(__name__)
_LIVE_FRONTEND_KEYS = {"limits", "timeouts", "drain_delay", "drain_timeout"}


@dataclass
class Servers:
    stop: anyio.Event = field(default_factory=anyio.Event)
    stopped: anyio.Event = field(default_factory=anyio.Event)
    addresses: dict[str, str] = field(default_factory=dict)  # Frontend, Broker, Metrics
    on_reload: list[Callable[[Config], None]] = field(default_factory=list)
    runtime: Runtime | None = None
    routes: RouteTable | None = None


def run(sources: Sources, *, has_broker: bool, has_frontend: bool) -> None:
    try:
        config = sources.load()
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    if has_broker and has_frontend and not config.pools:
        raise click.UsageError(
            "Name some replicas, as in `capq serve http://gpu-1:8000`, or a --config with pools."
        )
    run_process(partial(_main, sources, config, has_broker, has_frontend))


async def _main(sources: Sources, config: Config, has_broker: bool, has_frontend: bool) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with start(config, has_broker=has_broker, has_frontend=has_frontend) as (servers, tasks):
            tasks.start_soon(banner.show, servers, config)
            tasks.start_soon(_obey, signals, servers, partial(_reload, sources, config, servers))
            await (servers.stopped if has_frontend else servers.stop).wait()


@asynccontextmanager
async def start(
    config: Config, *, has_broker: bool, has_frontend: bool
) -> AsyncIterator[tuple[Servers, TaskGroup]]:
    """Leaving the block stops everything at once. For a drain, set `stop` and wait for `stopped` first."""
    servers, settings = Servers(), config.frontend
    async with AsyncExitStack() as stack:
        sockets = listen(settings.host, settings.port, "--port", settings.workers) if has_frontend else []
        for each in sockets:
            stack.enter_context(each)
        folder = (
            Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="capq-"))) if sockets[1:] else None
        )
        own_socket = folder / "broker" if folder and has_broker else None
        if sockets:
            servers.addresses["Frontend"] = f"http://{address_of(sockets[0])}"
        if has_broker:
            from capq.cli.broker_part import broker_part

            await stack.enter_async_context(
                broker_part(config, servers, own_socket, is_embedded=has_frontend)
            )
        tasks = await stack.enter_async_context(anyio.create_task_group())
        if has_frontend:
            from capq.cli.frontend_part import serve_frontend

            tasks.start_soon(serve_frontend, config, servers, sockets, folder, own_socket)
        yield servers, tasks
        tasks.cancel_scope.cancel()


async def _obey(signals: AsyncIterator[signal.Signals], servers: Servers, reload: Callable[[], None]) -> None:
    async for number in signals:
        if number == signal.SIGHUP:
            reload()
        elif servers.stop.is_set():
            servers.stopped.set()
        else:
            servers.stop.set()


def _reload(sources: Sources, started_with: Config, servers: Servers) -> None:
    try:
        config = sources.load()
        if started_with.pools and not config.pools and servers.runtime:
            raise ConfigError(f"{sources.file} has no pools; is it only half written?")
    except ConfigError as error:
        log.error("Reload failed, so nothing changed: %s", error)
        return
    for apply in servers.on_reload:
        apply(config)
    log.info("Reloaded the configuration")
    fixed = [f"broker.{key}" for key, value in config.broker if value != getattr(started_with.broker, key)]
    changed = {key for key, value in config.frontend if value != getattr(started_with.frontend, key)}
    if fixed := fixed + [f"frontend.{key}" for key in sorted(changed - _LIVE_FRONTEND_KEYS)]:
        log.warning("These take effect only after a restart: %s", ", ".join(fixed))
