"""Runs a broker, a frontend or both, from start-up to the end of the drain."""

from __future__ import annotations

import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal

import anyio
import click

from capq.config.document import ConfigError
from capq.config.schema import Config
from capq.config.sources import Sources
from capq.process import banner
from capq.process.preflight import broker_obstacles, frontend_obstacles
from capq.process.servers import Servers
from capq.process.setup import run_process

if TYPE_CHECKING:
    from capq.frontend.worker import Application
    from capq.process.frontend_part import FrontendPart

Role = Literal["serve", "broker", "frontend"]

log = logging.getLogger(__name__)
_LIVE_FRONTEND_KEYS = {"limits", "timeouts", "drain_delay", "drain_timeout", "tenant_header", "gateways"}


def run(sources: Sources, role: Role, *, take_over: bool = False) -> None:
    try:
        config = sources.load()
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    if role == "serve" and not config.pools and not sources.file:
        raise click.UsageError(
            "Name some replicas, as in `capq serve http://gpu-1:8000`, or a --config with pools."
        )
    if take_over and not config.frontend.run_dir:
        raise click.UsageError("--take-over needs the --run-dir of the frontend that it replaces.")
    run_process(partial(_main, config, sources.load, role, None, take_over))


def run_config(config: Config, application: Application) -> None:
    """Runs like `capq serve`, for a command that builds its own configuration."""
    run_process(partial(_main, config, lambda: config, "serve", application, False))


async def _main(
    config: Config, load: Callable[[], Config], role: Role, application: Application | None, take_over: bool
) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with start(config, role, application, take_over=take_over) as servers:
            servers.tasks.start_soon(partial(banner.show, servers, config, offers_chat=application is None))
            servers.tasks.start_soon(
                _handle_signals, signals, servers, partial(_reload, load, config, servers)
            )
            await servers.stopped.wait()


@asynccontextmanager
async def start(
    config: Config, role: Role, application: Application | None = None, *, take_over: bool = False
) -> AsyncIterator[Servers]:
    """Starts the servers of a role, and stops them without a drain when the block ends."""
    for obstacle in _obstacles(config, role):
        raise click.ClickException(obstacle)
    with ExitStack() as stack:
        async with anyio.create_task_group() as tasks:
            servers, frontend = Servers(tasks, config), None
            # Only the parts that run are imported, and both before a take-over stops the old broker.
            if role != "broker":
                from capq.process.frontend_part import FrontendPart
            if role != "frontend":
                from capq.process.broker_part import BrokerPart
            if role != "broker":
                frontend = servers.frontend = FrontendPart(config, application, stack, take_over=take_over)
            if role != "frontend":
                own_socket = frontend.run_dir.broker_socket if frontend and frontend.run_dir else None
                handover = frontend.handover if frontend else None
                servers.broker = BrokerPart(config, tasks, own_socket, is_embedded=role == "serve")
                await servers.broker.resume(handover.ejected if handover else (), recover=bool(handover))
            if frontend:
                tasks.start_soon(_serve_frontend, frontend, servers)
            yield servers
            tasks.cancel_scope.cancel()


def _obstacles(config: Config, role: Role) -> Iterator[str]:
    if role == "serve" and config.broker.elect:
        yield "broker.elect is for `capq broker`: the frontend of `capq serve` knows only its own broker"
    if role != "frontend":
        yield from broker_obstacles(config)
    if role != "broker":
        yield from frontend_obstacles(config, is_alone=role == "frontend")


async def _serve_frontend(frontend: FrontendPart, servers: Servers) -> None:
    await frontend.serve(servers.broker)
    servers.stopped.set()


async def _handle_signals(
    signals: AsyncIterator[signal.Signals], servers: Servers, reload: Callable[[], None]
) -> None:
    async for number in signals:
        if number == signal.SIGHUP:
            reload()
        elif servers.frontend and not servers.frontend.stop.asked.is_set():
            servers.frontend.stop.asked.set()
        else:
            servers.stopped.set()


def _reload(load: Callable[[], Config], started_with: Config, servers: Servers) -> None:
    try:
        config = load()
        if servers.config.pools and not config.pools and servers.broker:
            raise ConfigError("the file has no pools; is it only half written?")
        if servers.config.tenants and not config.tenants and servers.broker:
            raise ConfigError("the file has no tenants, which would let anyone in; restart if you mean that")
        for part in reversed(servers.parts):  # Only the broker's reload can fail, so it goes first.
            part.reload(config)
    except ConfigError as error:
        log.error("Reload failed, so nothing changed: %s", error)
        return
    servers.config = config
    log.info("Reloaded the configuration")
    fixed = [f"broker.{key}" for key, value in config.broker if value != getattr(started_with.broker, key)]
    changed = {key for key, value in config.frontend if value != getattr(started_with.frontend, key)}
    if fixed := fixed + [f"frontend.{key}" for key in sorted(changed - _LIVE_FRONTEND_KEYS)]:
        log.warning("These take effect only after a restart: %s", ", ".join(fixed))
