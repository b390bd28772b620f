"""The commands that read a running broker."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from capq.cli.remote import Remote, broker_option

if TYPE_CHECKING:
    from google.protobuf.message import Message

WATCH_S = 1.0
_json_option = click.option("--json", "as_json", is_flag=True, help="Print the broker's answer as JSON.")


@click.command(short_help="Show the pools, queues and replicas of a running broker.")
@broker_option
@_json_option
@click.option(
    "--watch", is_flag=True, help="Refresh every second until Ctrl-C. With --json, a line each time."
)
def status(remote: Remote, as_json: bool, watch: bool) -> None:
    """Show the pools, queues and replicas of a running broker."""
    if watch:
        with suppress(KeyboardInterrupt):
            (_watch_json if as_json else _watch)(remote)
    elif as_json:
        click.echo(_json(remote.status(), indent=2))
    else:
        from capq.cli import views

        views.console().print(views.status(remote.status()))


@click.command(short_help="Say why a recent request waited, and why it went where it did.")
@click.argument("request_id", metavar="ID")
@broker_option
@_json_option
def explain(request_id: str, remote: Remote, as_json: bool) -> None:
    """Say why a recent request waited, and why it went where it did. ID is its `x-request-id`."""
    answer = remote.call("Explain", request_id=request_id)
    if as_json:
        click.echo(_json(answer, indent=2))
    else:
        from capq.cli import views

        views.console().print(views.explanation(answer))


def _watch(remote: Remote) -> None:
    from rich.live import Live
    from rich.text import Text

    from capq.cli import views

    with Live(views.status(remote.status()), console=views.console(), auto_refresh=False) as live:
        while True:
            time.sleep(WATCH_S)
            try:
                live.update(views.status(remote.status()), refresh=True)
            except click.ClickException as error:
                live.update(Text(error.message, style="red"), refresh=True)


def _watch_json(remote: Remote) -> None:
    while True:
        click.echo(_json(remote.status(), indent=None))
        time.sleep(WATCH_S)


def _json(message: Message, indent: int | None) -> str:
    from google.protobuf.json_format import MessageToJson

    return MessageToJson(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True, indent=indent
    )
