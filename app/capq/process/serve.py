"""Runs a broker, a frontend or both, from start-up to the end of the drain."""

from __future__ import annotations

import signal
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import anyio
import click

from capq.config.document import ConfigError
from capq.config.schema import Config
from capq.config.sources import Sources
from capq.process import banner
from capq.process.preflight import broker_obstacles, frontend_obstacles
from capq.process.reload import Reloader
from capq.process.run_dir import RunDir
from capq.process.servers import Servers
from capq.process.setup import run_process
from capq.process.state_folder import state_folder

if TYPE_CHECKING:
    from capq.frontend.worker import Application
    from capq.process.frontend_part import FrontendPart

Command = Literal["serve", "broker", "frontend"]


def run(sources: Sources, command: Command, *, take_over: bool = False) -> None:
    try:
        reloader = Reloader(sources.load, sources.file)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    config = reloader.started_with
    if command == "serve" and not config.pools and not sources.file:
        raise click.UsageError(
            "Name some replicas, as in `capq serve http://gpu-1:8000`, or a --config with pools."
        )
    if take_over and not config.frontend.run_dir:
        raise click.UsageError("--take-over needs the --run-dir of the frontend that it replaces.")
    run_process(partial(_main, reloader, command, None, take_over, sources.file))


def run_config(config: Config, application: Application) -> None:
    """Runs like `capq serve`, for a command that builds its own configuration."""
    run_process(partial(_main, Reloader(lambda: config, None), "serve", application, False, None))


async def _main(
    reloader: Reloader, command: Command, application: Application | None, take_over: bool, file: Path | None
) -> None:
    config = reloader.started_with
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])  # The command has held it back so far.
        async with start(config, command, application, take_over=take_over, file=file) as servers:
            servers.tasks.start_soon(partial(banner.show, servers, config, offers_chat=application is None))
            servers.tasks.start_soon(reloader.run, servers)
            servers.tasks.start_soon(_handle_signals, signals, servers, reloader)
            await servers.stopped.wait()


@asynccontextmanager
async def start(
    config: Config,
    command: Command,
    application: Application | None = None,
    *,
    take_over: bool = False,
    file: Path | None = None,
) -> AsyncIterator[Servers]:
    """Starts the servers of a command, and stops them without a drain when the block ends.

    `file` is that of the settings, by which a restart finds what was kept.
    """
    for obstacle in _obstacles(config, command):
        raise click.ClickException(obstacle)
    with ExitStack() as stack:
        kept_in = _folder(config, command, file, stack)
        async with anyio.create_task_group() as tasks:
            servers, frontend = Servers(tasks, config), None
            # Only the parts that run are imported, and both before a take-over stops the old broker.
            if command != "broker":
                from capq.process.frontend_part import FrontendPart
            if command != "frontend":
                from capq.process.broker_part import BrokerPart
            if command != "broker":
                frontend = servers.frontend = FrontendPart(
                    config, application, stack, kept_in, take_over=take_over
                )
            if command != "frontend":
                own_socket = frontend.run_dir.broker_socket if frontend and frontend.run_dir else None
                predecessor = frontend.predecessor if frontend else None
                servers.broker = BrokerPart(
                    config, tasks, own_socket, kept_in, is_embedded=command == "serve"
                )
                ejected = predecessor.ejected if predecessor else ()
                await servers.broker.resume(ejected, recover=bool(predecessor))
            if frontend:
                tasks.start_soon(_serve_frontend, frontend, servers)
            yield servers
            tasks.cancel_scope.cancel()


def _folder(config: Config, command: Command, file: Path | None, stack: ExitStack) -> Path | None:
    """Gives the folder for what must outlive the process: its run dir, or else one that capq chooses."""
    broker, has_broker = config.broker, command != "frontend"
    if path := (has_broker and broker.run_dir) or (command != "broker" and config.frontend.run_dir):
        (run_dir := RunDir(Path(path))).create()
        return run_dir.path
    if has_broker and (broker.elect or not broker.has_store):
        return None
    port_flag = "--broker-port" if command == "serve" else "--port"
    return stack.enter_context(state_folder(config, file, has_broker=has_broker, port_flag=port_flag))


def _obstacles(config: Config, command: Command) -> Iterator[str]:
    if command == "serve" and config.broker.elect:
        yield "broker.elect is for `capq broker`: the frontend of `capq serve` knows only its own broker"
    if command != "frontend":
        yield from broker_obstacles(config, has_frontend=command == "serve")
    if command != "broker":
        yield from frontend_obstacles(config, has_remote_broker=command == "frontend")


async def _serve_frontend(frontend: FrontendPart, servers: Servers) -> None:
    await frontend.serve(servers.broker)
    servers.stopped.set()


async def _handle_signals(
    signals: AsyncIterator[signal.Signals], servers: Servers, reloader: Reloader
) -> None:
    async for number in signals:
        if number == signal.SIGHUP:
            reloader.asked.set()
        elif servers.frontend and not servers.frontend.stop.asked.is_set():
            servers.frontend.stop.asked.set()
        else:
            servers.stopped.set()
