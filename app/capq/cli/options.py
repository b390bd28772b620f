"""The options that commands share.

A `Flag` stands for configuration keys, and is also a variable: --broker-port is CAPQ_BROKER_PORT.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from capq.config.quantities import MAX_COUNT
from capq.net.addresses import BROKER_PORT

if TYPE_CHECKING:
    from capq.cli.remote import Remote
    from capq.config.sources import Override, Sources

# These variables have no flag, and the commands that only call a broker read them too.
_VARIABLES = {
    "CAPQ_TOKEN": "broker.token",
    "CAPQ_BROKER_CA": "frontend.broker_tls.ca",
    "CAPQ_BROKER_CERT": "frontend.broker_tls.cert",
    "CAPQ_BROKER_KEY": "frontend.broker_tls.key",
}

# The variables of every command are listed, since several commands may share one environment.
_ALL_VARIABLES = (
    *("ACCESS_LOG", "ADMIN_PORT", "BROKER", "BROKER_HOST", "BROKER_PORT", "CAPACITY", "CONFIG", "ELECT"),
    *("GRPC_PORT", "HOST", "INSECURE", "ON_BROKER_LOSS", "PORT", "RECORD_TRACE", "RUN_DIR", "TRACES"),
    *("STORE", "WORKERS", "ZONE", *(name.removeprefix("CAPQ_") for name in _VARIABLES)),
)
CAPACITY_RANGE = click.IntRange(1, MAX_COUNT)
_MIN_SIMILARITY = 0.75  # difflib gives this ratio to PORT with two letters swapped.


@dataclass(frozen=True)
class Flag:
    name: str
    keys: tuple[str, ...]
    metavar: str  # empty for a switch
    help: str

    @property
    def parameter(self) -> str:
        return self.name.removeprefix("--").replace("-", "_")

    @property
    def variable(self) -> str:
        return f"CAPQ_{self.parameter.upper()}"

    def complete(self, context: click.Context, parameter: click.Parameter, start: str) -> list[Any]:
        """Offers completions to the shell. Click cannot derive them, since only the schema knows the type."""
        if self.metavar in ("FILE", "URL|FILE", "DIR"):
            return click.Path(file_okay=self.metavar != "DIR").shell_complete(context, parameter, start)
        return [word for word in self.metavar.split("|") if "|" in self.metavar and word.startswith(start)]


CAPACITY = Flag(
    "--capacity",
    ("defaults.capacity", "pools.*.capacity"),
    "N",
    "The most requests open on each replica. [default: read from the engine, or learned]",
)
STORE = Flag(
    "--store", ("broker.store",), "URL|FILE", "Where usage and keys are kept. [default: in --run-dir]"
)


def with_settings(*flags: Flag, takes_urls: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command its flags, --config and --set, and calls it with the sources of its settings."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run(
            config: str | None, settings: tuple[str, ...], urls: tuple[str, ...] = (), **given: Any
        ) -> None:
            values = {flag.parameter: given.pop(flag.parameter) for flag in flags}
            command(_sources(flags, values, config, settings, urls), **given)

        options = [
            *([click.argument("urls", nargs=-1, metavar="[URL]...")] if takes_urls else []),
            *(
                click.option(
                    f.name,
                    metavar=f.metavar or None,
                    is_flag=not f.metavar,
                    help=f.help,
                    shell_complete=f.complete,
                )
                for f in flags
            ),
            click.option(
                "--config",
                type=click.Path(readable=False),
                metavar="FILE",
                envvar="CAPQ_CONFIG",
                help="A YAML or JSON file. A server reads it again on SIGHUP.",
            ),
            click.option(
                "--set", "settings", metavar="KEY=VALUE", multiple=True, help="Set any key of that file."
            ),
        ]
        return functools.reduce(lambda function, option: option(function), reversed(options), run)

    return decorate


def assignment(text: str, example: str) -> Override:
    """Parses the KEY=VALUE of a --set."""
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise click.BadParameter(f"write it like --set {example}", param_hint="--set")
    return _overrides((key.strip(),), value.strip(), "--set")[0]


def _warn_of_misspelt_variables() -> None:
    """Warns of variables that nearly match one of capq's. Other unknown names may be the user's own."""
    for name, value in sorted(os.environ.items()):
        # The schema checks the names with `__`, and Kubernetes sets those with tcp:// for its Services.
        if not name.upper().startswith("CAPQ_") or "__" in name or value.startswith("tcp://"):
            continue
        if name.removeprefix("CAPQ_") not in _ALL_VARIABLES:
            suffix = name.upper().removeprefix("CAPQ_")
            for meant in get_close_matches(suffix, _ALL_VARIABLES, 1, _MIN_SIMILARITY):
                click.echo(f"warning: capq has no variable {name}; did you mean CAPQ_{meant}?", err=True)


def _remote(addresses: str) -> Remote:
    from capq.cli.remote import Remote

    _warn_of_misspelt_variables()
    return Remote(addresses)


broker_option = click.option(
    "--broker",
    "remote",
    type=_remote,
    metavar="HOST:PORT",
    default=f"127.0.0.1:{BROKER_PORT}",
    envvar="CAPQ_BROKER",
    show_envvar=True,
    show_default=True,
    help="The broker's address. Its secret, if it has one, comes from CAPQ_TOKEN.",
)


def _sources(
    flags: tuple[Flag, ...],
    given: dict[str, Any],
    file: str | None,
    settings: tuple[str, ...],
    urls: tuple[str, ...],
) -> Sources:
    from capq.config.pools import DEFAULT_POOL
    from capq.config.sources import Override, Sources

    _warn_of_misspelt_variables()
    variables, overrides = [], []
    if urls:  # The URLs go first, so that settings for every pool reach their pool too.
        replicas = [url for text in urls for url in text.replace(",", " ").split()]
        for url in replicas:
            if url.endswith((".yaml", ".yml", ".json")) and "://" not in url:
                raise click.UsageError(f"{url} looks like a file. Did you mean `--config {url}`?")
        variables.append(Override(("pools", DEFAULT_POOL, "replicas"), replicas, "URL"))
    for name, key in _VARIABLES.items():
        if value := os.environ.get(name):
            variables += _overrides((key,), value, name)
    for flag in flags:
        # Kubernetes sets CAPQ_PORT=tcp://... in every pod beside a Service that is named capq.
        if (value := os.environ.get(flag.variable)) and not value.startswith("tcp://"):
            variables += _overrides(flag.keys, value, flag.variable)
        if (value := given[flag.parameter]) not in (None, False):
            overrides += _overrides(flag.keys, value, flag.name)
    overrides += [assignment(each, example="defaults.timeouts.queue=30s") for each in settings]
    return Sources(Path(file) if file else None, variables, overrides)


def _overrides(keys: tuple[str, ...], value: object, origin: str) -> list[Override]:
    from capq.config.sources import Override

    return [Override(tuple(key.split(".")), value, origin) for key in keys]
