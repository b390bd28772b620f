"""The commands that help to write a configuration."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from capq.cli.options import CAPACITY, STORE, with_settings

if TYPE_CHECKING:
    from capq.config.sources import Sources


@click.command(short_help="Check a configuration, probe its replicas, and say what looks wrong.")
@with_settings(CAPACITY, STORE, takes_urls=True)
@click.option("--offline", is_flag=True, help="Only validate: no discovery, no probes, no TLS files.")
@click.option("--strict", is_flag=True, help="Exit with 1 for a warning too.")
@click.option(
    "--wait",
    type=click.IntRange(min=0),
    metavar="SECONDS",
    help="Wait so long for every replica to come up. vLLM refuses connections until its model is loaded.",
)
def check(sources: Sources, offline: bool, strict: bool, wait: int | None) -> None:
    """Check a configuration, and ask each replica for its engine, models and capacity.

    It sends no inference request, opens no store, and needs no broker. It exits with 1 if it finds an error.

    \b
    capq check --config capq.yaml
    capq check http://gpu-1:8000 http://gpu-2:8000
    """
    from capq.cli.check.report import run
    from capq.process.affinity_proxy import with_presets

    if not run(with_presets(sources), offline=offline, strict=strict, wait_s=wait):
        raise SystemExit(1)


@click.command(short_help="Print the JSON Schema of the configuration file.")
def schema() -> None:
    """Print the JSON Schema of the configuration file, for editors and CI."""
    from capq.config.json_schema import schema_text

    click.echo(schema_text(), nl=False)
