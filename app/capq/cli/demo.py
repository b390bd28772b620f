"""`capq demo`: a real broker and frontend, with mock replicas and made-up chats."""

from __future__ import annotations

import logging
import os
import shutil
import signal
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from functools import partial
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import anyio
import click
from rich.console import Group, RenderableType
from rich.live import Live

from capq.broker.observe.observer import Observer
from capq.cli import status_view, views
from capq.cli.demo_chats import Chats, ChatTurn
from capq.config.schema import Config
from capq.net.addresses import ADMIN_PORT, BROKER_PORT, FRONTEND_PORT
from capq.net.brokers import SERVICE
from capq.process import banner
from capq.process.listening import listen
from capq.process.serve import start
from capq.process.setup import run_process
from capq.sim.mock_replica import MODEL, MockReplica

REPLICAS, CAPACITY, PEOPLE = 4, 4, 26
TURNS_SHOWN = 3
REFRESH_S, PIPED_REFRESH_S = 0.25, 2.0
_WHAT_IT_SHOWS = f"""\
Up to {PEOPLE} people chat with {REPLICAS} mock replicas of {CAPACITY} slots each, so some wait.
Later turns return to the replica that has their cache. Ctrl-C ends the demo."""


def run(port: int | None, broker_port: int | None, admin_port: int | None, duration_s: float | None) -> None:
    port = _port_or_free(port, FRONTEND_PORT)
    broker_port = _port_or_free(broker_port, BROKER_PORT)
    admin_port = _port_or_free(admin_port, ADMIN_PORT)
    run_process(partial(_main, port, broker_port, admin_port, duration_s), logging.ERROR)


async def _main(port: int, broker_port: int, admin_port: int, duration_s: float | None) -> None:
    async with AsyncExitStack() as stack:
        signals = stack.enter_context(
            anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
        )
        urls = [await stack.enter_async_context(MockReplica().serving()) for _ in range(REPLICAS - 1)]
        killable = await stack.enter_async_context(AsyncExitStack())
        urls.append(await killable.enter_async_context(MockReplica().serving()))
        settings = {
            "pools": {"demo": {"replicas": urls, "capacity": CAPACITY}},
            "frontend": {"port": port},
            "broker": {
                "port": broker_port,
                "admin_port": admin_port,
                "run_dir": stack.enter_context(TemporaryDirectory("-capq")),
            },
        }
        async with start(Config.model_validate(settings), "serve") as servers:
            assert servers.broker and servers.broker.runtime
            await banner.first_probes(servers)
            _print_hints(servers.addresses)
            chats = Chats(servers.addresses["Frontend"])
            servers.tasks.start_soon(chats.run, PEOPLE)
            servers.tasks.start_soon(
                _show, servers.broker.runtime.observer, chats, servers.addresses["Dashboard"]
            )
            with anyio.move_on_after(duration_s):
                await _handle_signals(signals, killable, urlsplit(urls[-1]).port or 0)


async def _handle_signals(
    signals: AsyncIterator[signal.Signals], killable: AsyncExitStack, port: int
) -> None:
    """Returns at a stop signal. SIGUSR1 kills the last replica, or restarts it with an empty cache."""
    is_alive = True
    while await anext(signals) == signal.SIGUSR1:
        if is_alive:
            await killable.aclose()
            is_alive = False
        else:
            with suppress(OSError):  # Another process may have taken the port.
                await killable.enter_async_context(MockReplica().serving(port))
                is_alive = True


def _port_or_free(given: int | None, usual: int) -> int:
    if given is not None:
        return given
    try:
        listen("127.0.0.1", usual, "")[0].close()
    except click.ClickException:
        return 0
    return usual


def _print_hints(addresses: dict[str, str]) -> None:
    banner.show_addresses(addresses)
    click.echo("\nTry these in another terminal:")
    click.echo(f"  {banner.curl_line(addresses['Frontend'], MODEL)}")
    click.echo(f"  grpcurl -plaintext {addresses['Broker']} {SERVICE}/GetStatus")
    command = "capq" if shutil.which("capq") else "./capq"
    click.echo(f"  {command} explain REQUEST --broker {addresses['Broker']}")
    click.echo(f"  kill -USR1 {os.getpid()}  # kills a replica; again brings it back\n")


async def _show(observer: Observer, chats: Chats, dashboard: str) -> None:
    footer = f"{_WHAT_IT_SHOWS}\nSee more at {dashboard}"  # The first lines may have scrolled away.
    console, recent = views.console(), deque[ChatTurn](maxlen=TURNS_SHOWN)
    with Live(console=console, auto_refresh=False) as live:
        while True:
            await anyio.sleep(REFRESH_S if console.is_terminal else PIPED_REFRESH_S)
            recent.extend(chats.turns)
            chats.turns.clear()
            fleet = status_view.full(observer.status(), console.width)
            view = Group(fleet, "", _turn_table(recent), "", footer)
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, "")


def _turn_table(turns: deque[ChatTurn]) -> RenderableType:
    table = views.table(
        "Request", "Chat", "Turn", "Replica", "Queued", "First token", "Cached", numbers_from=1
    )
    for turn in turns:
        table.add_row(
            turn.request_id,
            str(turn.chat),
            str(turn.number),
            f":{turn.replica.rpartition(':')[2]}",
            views.seconds(turn.queue_s),
            views.seconds(turn.first_token_s),
            f"{turn.cached_tokens / turn.prompt_tokens:.0%}",
        )
    return table
