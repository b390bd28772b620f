"""The commands that read a running broker."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

import click

from capq.cli.options import broker_option

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from capq.cli.remote import Remote
    from capq.v1.broker_pb2 import GetStatusResponse

RETRY_S = 1.0
RIVALS_EVERY = 5  # A watch looks for rival leaders once in this many statuses.
_json_option = click.option("--json", "as_json", is_flag=True, help="Print the broker's answer as JSON.")


@click.command(short_help="Show the pools, queues and replicas of a running broker.")
@broker_option
@_json_option
@click.option(
    "--watch", is_flag=True, help="A live view, worst first, until Ctrl-C. With --json, a line a second."
)
@click.option("--pool", default="", metavar="NAME", help="Narrow every figure and finding to this pool.")
def status(remote: Remote, as_json: bool, watch: bool, pool: str) -> None:
    """Show the pools, queues and replicas of a running broker."""
    if watch:
        with suppress(KeyboardInterrupt):
            (_watch_json if as_json else _watch)(remote, pool)
        return
    if as_json:
        click.echo(_json(remote.status(pool), indent=2))
    else:
        from capq.cli import status_view, views

        console = views.console()
        console.print(status_view.full(remote.status(pool), console.width))
    if rivalry := remote.rivalry():
        raise click.ClickException(click.style(rivalry, fg="red", bold=True))


@click.command(short_help="Say why a recent request waited, where it went and how it ended.")
@click.argument("request_id", metavar="ID")
@broker_option
@_json_option
def explain(request_id: str, remote: Remote, as_json: bool) -> None:
    """Say why a recent request waited, where it went and how it ended. ID is its `x-request-id`."""
    answer = remote.call("Explain", request_id=request_id)
    if as_json:
        click.echo(_json(answer, indent=2))
    else:
        from capq.cli import explain_view, views

        views.console().print(explain_view.explanation(answer))


def _watch(remote: Remote, pool: str) -> None:
    from rich.live import Live

    from capq.cli import status_view, views

    console, updates = views.console(), _updates(remote, pool)
    first = next(updates)  # An error at the start belongs on the ordinary screen.
    with Live(console=console, auto_refresh=False, screen=console.is_terminal) as live:
        for answer, warning in chain([first], updates):
            view = status_view.glance(answer, warning, *console.size)
            if console.is_terminal:
                live.update(view, refresh=True)
            else:
                console.print(view, "")


def _watch_json(remote: Remote, pool: str) -> None:
    for answer, warning in _updates(remote, pool):
        click.echo(warning or _json(answer, indent=None), err=bool(warning))


def _updates(remote: Remote, pool: str) -> Iterator[tuple[GetStatusResponse, str]]:
    """Yields each status with a warning, if any. While the broker is away, its last status is repeated."""
    answer = None
    while True:
        try:
            rivalry = ""
            for number, answer in enumerate(remote.watch(pool)):
                if number % RIVALS_EVERY == 0:
                    rivalry = remote.rivalry()
                yield answer, rivalry
        except click.ClickException as error:
            if answer is None:
                raise
            yield answer, "The broker is away: " + error.message.partition("\n")[0]
        time.sleep(RETRY_S)


def _json(message: Message, indent: int | None) -> str:
    from google.protobuf.json_format import MessageToJson

    return MessageToJson(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True, indent=indent
    )
