"""Runs a broker, a frontend or both, from start-up to the end of the drain."""

from __future__ import annotations

import logging
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Literal

import anyio
import click
from anyio.abc import TaskGroup

from capq.cli import banner
from capq.cli.preflight import broker_obstacles, frontend_obstacles
from capq.cli.process import run_process
from capq.config.document import ConfigError
from capq.config.schema import Config
from capq.config.sources import Sources

if TYPE_CHECKING:
    from capq.cli.broker_part import BrokerPart
    from capq.cli.frontend_part import FrontendPart
    from capq.frontend.worker import Adapter

Role = Literal["serve", "broker", "frontend"]

log = logging.getLogger(__name__)
_LIVE_FRONTEND_KEYS = {"limits", "timeouts", "drain_delay", "drain_timeout", "tenant_header", "gateways"}


@dataclass
class Servers:
    tasks: TaskGroup
    config: Config  # the one in force
    frontend: FrontendPart | None = None
    broker: BrokerPart | None = None
    stopped: anyio.Event = field(default_factory=anyio.Event)

    @property
    def parts(self) -> list[FrontendPart | BrokerPart]:
        return [part for part in (self.frontend, self.broker) if part]

    @property
    def addresses(self) -> dict[str, str]:
        return {name: address for part in self.parts for name, address in part.addresses.items()}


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


def run_config(config: Config, adapter: Adapter) -> None:
    """`serve` for a command that makes its own configuration."""
    run_process(partial(_main, config, lambda: config, "serve", adapter, False))


async def _main(
    config: Config, load: Callable[[], Config], role: Role, adapter: Adapter | None, take_over: bool
) -> None:
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with start(config, role, adapter, take_over=take_over) as servers:
            servers.tasks.start_soon(partial(banner.show, servers, config, offers_chat=adapter is None))
            servers.tasks.start_soon(_obey, signals, servers, partial(_reload, load, config, servers))
            await servers.stopped.wait()


@asynccontextmanager
async def start(
    config: Config, role: Role, adapter: Adapter | None = None, *, take_over: bool = False
) -> AsyncIterator[Servers]:
    """Leaving the block stops everything at once. Each part is imported only by the roles that have it."""
    for obstacle in _obstacles(config, role):
        raise click.ClickException(obstacle)
    with ExitStack() as stack:
        async with anyio.create_task_group() as tasks:
            servers, frontend = Servers(tasks, config), None
            if role != "broker":
                from capq.cli.frontend_part import FrontendPart
            if role != "frontend":
                from capq.cli.broker_part import BrokerPart
            if role != "broker":
                frontend = servers.frontend = FrontendPart(config, adapter, stack, take_over=take_over)
            if role != "frontend":
                own_socket = frontend.run_dir.broker_socket if frontend and frontend.run_dir else None
                inheritance = frontend.inheritance if frontend else None
                servers.broker = BrokerPart(config, tasks, own_socket, is_embedded=role == "serve")
                await servers.broker.resume(
                    inheritance.ejected if inheritance else (), recover=bool(inheritance)
                )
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


async def _obey(signals: AsyncIterator[signal.Signals], servers: Servers, reload: Callable[[], None]) -> None:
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
    except ConfigError as error:
        log.error("Reload failed, so nothing changed: %s", error)
        return
    servers.config = config
    for part in servers.parts:
        part.reload(config)
    log.info("Reloaded the configuration")
    fixed = [f"broker.{key}" for key, value in config.broker if value != getattr(started_with.broker, key)]
    changed = {key for key, value in config.frontend if value != getattr(started_with.frontend, key)}
    if fixed := fixed + [f"frontend.{key}" for key in sorted(changed - _LIVE_FRONTEND_KEYS)]:
        log.warning("These take effect only after a restart: %s", ", ".join(fixed))
