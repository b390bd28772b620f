"""`capq forwarder`, which takes the flags of llm-engine's forwarder."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import click

from capq.cli.options import assignment

# The key under `frontend` that each flag sets.
_FRONTEND_KEYS = {
    "--num-workers": "workers",
    "--host": "host",
    "--port": "port",
    "--graceful-timeout": "drain_timeout",
}


@click.command(short_help="Take the place of llm-engine's forwarder, with its file and flags.")
@click.option("--config", required=True, metavar="FILE", help="llm-engine's file for the forwarder.")
@click.option(
    "--set",
    "assignments",
    metavar="KEY=VALUE",
    multiple=True,
    help="Set any key of that file, with or without `forwarder.`.",
)
@click.option("--num-workers", metavar="N", help="Processes that share the port. [default: 1]")
@click.option("--host", metavar="HOST", help="The address for HTTP. [default: every address]")
@click.option("--port", metavar="PORT", help="The port for HTTP; 0 picks one. [default: 5000]")
@click.option(
    "--graceful-timeout", metavar="SECONDS", help="For open requests and hooks after SIGTERM. [default: 600]"
)
def forwarder(config: str, assignments: tuple[str, ...], **flags: str | None) -> None:
    """Serve the API of llm-engine's HTTP forwarder in front of a model's service.

    \b
    capq forwarder --config service--http_forwarder.yaml --set sync.user_port=8000 --set stream.user_port=8000
    """
    from capq.config.document import ConfigError
    from capq.config.sources import Override
    from capq.forwarder.application import Forwarder
    from capq.forwarder.loading import load
    from capq.forwarder.pools import config_for
    from capq.process.serve import run_config

    overrides = [assignment(each, example="sync.user_port=8000") for each in assignments]
    for flag, key in _FRONTEND_KEYS.items():
        if (value := flags[flag.removeprefix("--").replace("-", "_")]) is not None:
            overrides.append(Override(("frontend", key), value, flag))
    try:
        settings = load(Path(config), overrides)
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
    run_config(config_for(settings), partial(Forwarder, settings))
