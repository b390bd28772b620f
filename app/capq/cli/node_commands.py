"""The commands that drain and undrain a running frontend, through its --run-dir."""

from __future__ import annotations

import time
from pathlib import Path

import click

POLL_S = 0.1
NOTICED_S = 0.6  # Workers look for the marker, and publish their counts, four times a second.

_run_dir = click.option(
    "--run-dir",
    required=True,
    envvar="CAPQ_RUN_DIR",
    type=Path,
    metavar="DIR",
    help="The frontend's --run-dir.",
)


@click.group(short_help="Drain or undrain the frontend on this host.")
def node() -> None:
    """Drain or undrain the frontend on this host, without stopping it."""


@node.command()
@_run_dir
@click.option("--wait", is_flag=True, help="Return only when no worker, old or new, has a request open.")
@click.option(
    "--at-least", type=click.FloatRange(0), default=0, metavar="SECONDS", help="The shortest drain."
)
def drain(run_dir: Path, wait: bool, at_least: float) -> None:
    """Make readiness fail. Requests are still served, until frontend.drain_timeout cuts them."""
    from capq.frontend.drain import marked_s
    from capq.frontend.telemetry.metrics import snapshots

    marker = _marker(run_dir)
    if not marker.exists():
        marker.touch()
    while True:
        if (age_s := marked_s(marker)) is None:
            raise click.ClickException("the frontend was undrained meanwhile")
        count = int(sum(each.gauges.requests_open for each in snapshots(marker.parent).values()))
        is_drained = not count and age_s >= at_least
        if age_s >= NOTICED_S and (is_drained or not wait):
            click.echo("Drained" if is_drained else f"Draining: {count} requests are open")
            return
        time.sleep(POLL_S)


@node.command()
@_run_dir
def undrain(run_dir: Path) -> None:
    """Make it ready again."""
    _marker(run_dir).unlink(missing_ok=True)
    time.sleep(NOTICED_S)
    click.echo("Ready again")


def _marker(path: Path) -> Path:
    from capq.frontend.drain import MARKER
    from capq.process.run_dir import RunDir

    folder = RunDir(path)
    if (connection := folder.connect()) is None:
        raise click.ClickException(f"no frontend runs in {folder.path}; start it with the same --run-dir")
    connection.close()
    return folder.path / MARKER
