"""The `capq` command.

Commands import what they need when they run, so that `capq --help` and `capq status` start fast.
"""

from __future__ import annotations

import os
import signal
import sys
from difflib import get_close_matches
from importlib import import_module

# SIGHUP would end a server that is still starting. It waits until the server can reload.
if sys.argv[1:2] in (["serve"], ["broker"], ["frontend"], ["forwarder"]):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])

import click

# gRPC reads these when it is imported.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # capq words its own errors.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Workers start by exec.

# The module that defines each command.
_COMMANDS = {
    "demo": "server_commands",
    "serve": "server_commands",
    "broker": "server_commands",
    "frontend": "server_commands",
    "check": "check",
    "status": "inspect_commands",
    "explain": "inspect_commands",
    "batch": "batch_commands",
    "usage": "usage_command",
    "tenant": "tenant_commands",
    "key": "key_commands",
    "replica": "change_commands",
    "pool": "change_commands",
    "node": "node_commands",
    "simulate": "simulate",
    "schema": "check",
    "forwarder": "forwarder",
    "ray": "ray_commands",
}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name in _COMMANDS:
            command: click.Command = getattr(import_module(f"capq.cli.{_COMMANDS[name]}"), name)
            return command
        if ctx.resilient_parsing:
            return None
        close = get_close_matches(name, _COMMANDS, n=1)
        hint = "serve URL" if "://" in name else close[0] if close else "--help"
        raise click.UsageError(f"No such command {name!r}. Did you mean `capq {hint}`?")


def _show_version(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked and not context.resilient_parsing:
        from importlib.metadata import version

        from capq.config.form import is_compiled

        click.echo(f"capq, version {version('capq')} ({'compiled' if is_compiled() else 'plain'})")
        context.exit()


@click.group(
    cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version, and whether it is compiled or plain.",
)
def main() -> None:
    """The front door for fleets of model servers. Start with `capq demo`."""
