"""`capq ray follow`."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

import click

from capq.cli.ray_follower import Follower
from capq.cli.remote import Remote, broker_option
from capq.cli.signals import stop_signals

if TYPE_CHECKING:
    from capq.ray.applications import Pools

POLL_S = 0.25  # whatever changes in this time is applied as one

log = logging.getLogger(__name__)


@click.group(short_help="Put capq in front of Ray Serve.")
def ray() -> None:
    """Put capq in front of Ray Serve. It needs the extra capq[ray]."""


@ray.command(short_help="Keep the broker's pools equal to Ray Serve's applications.")
@click.option(
    "--address",
    metavar="HOST:PORT",
    default="auto",
    envvar="RAY_ADDRESS",
    help="The Ray cluster's address. [default: the cluster that this host is in]",
)
@click.option(
    "--capacity",
    type=click.IntRange(1, 10_000_000),
    metavar="N",
    help="For each replica. [default: its max_ongoing_requests]",
)
@broker_option
def follow(address: str, capacity: int | None, remote: Remote) -> None:
    """Keep the broker's pools equal to Ray Serve's applications, until stopped.

    Run it on a node of the cluster, whose Ray was started with RAY_SERVE_ENABLE_DIRECT_INGRESS=1.
    While either side is away, the pools stay as they are.
    """
    _join_cluster(address)
    from capq.process.setup import start_logging
    from capq.ray.applications import Applications, ControllerUnavailable

    start_logging()
    applications, follower = Applications(), Follower(remote, capacity)
    last_news = ""
    with stop_signals() as is_told_to_stop:
        while not is_told_to_stop(POLL_S):
            try:
                follower.apply(pools := applications.pools())
                news, level = _summary(pools), logging.INFO
            except (ControllerUnavailable, click.ClickException) as error:
                news, level = f"Trying again: {error}", logging.WARNING
            if news != last_news:
                log.log(level, "%s", news)
            last_news = news


def _summary(pools: Pools) -> str:
    if not pools:
        return "Ray Serve publishes no application. It does so only with RAY_SERVE_ENABLE_DIRECT_INGRESS=1"
    return "Replicas: " + ", ".join(f"{len(pool['replicas'])} in {name}" for name, pool in pools.items())


def _join_cluster(address: str) -> None:
    try:
        from ray import init, serve  # noqa: F401
    except ImportError:
        raise click.ClickException("this needs Ray Serve. In capq's clone: pip install '.[ray]'") from None
    if address == "local":  # Ray would start a new, empty cluster
        raise click.BadParameter("name a cluster that is running", param_hint="--address")
    try:
        init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise click.ClickException(f"cannot join the Ray cluster at {address}: {error}") from None
