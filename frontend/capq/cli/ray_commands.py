"""`capq ray follow`: keeps a broker's pools equal to Ray Serve's applications."""

from __future__ import annotations

import json
import logging
import signal
import sys
import time
from typing import TYPE_CHECKING, Any

import click

from capq.cli.remote import Remote, broker_option

if TYPE_CHECKING:
    from capq.ray.applications import Pools
    from capq.v1.broker_pb2 import PoolStatus

POLL_S = 0.25  # whatever changes in this time is applied as one
MANAGER = "capq ray follow"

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
    from capq.ray.applications import Applications, ControllerUnavailable

    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    log.setLevel(logging.INFO)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit())
    applications, follower = Applications(), Follower(remote, capacity)
    last_news = ""
    while True:
        try:
            follower.apply(pools := applications.pools())
            news, level = _summary(pools), logging.INFO
        except (ControllerUnavailable, click.ClickException) as error:
            news, level = f"Trying again: {error}", logging.WARNING
        if news != last_news:
            log.log(level, "%s", news)
        last_news = news
        time.sleep(POLL_S)


class Follower:
    """It touches only the pools that Ray publishes, and those that it has marked as its own."""

    def __init__(self, remote: Remote, capacity: int | None) -> None:
        self._remote = remote
        self._own_settings = {"managed_by": MANAGER} | ({"capacity": capacity} if capacity else {})
        self._applied: Pools = {}

    def apply(self, wanted: Pools) -> None:
        """Compares with the broker's status each time, which also finds a broker that has restarted."""
        present = {pool.name: pool for pool in self._remote.status().pools if pool.managed_by == MANAGER}
        for name in present.keys() - wanted.keys():
            self._remote.call("RemovePool", name=name)
        self._applied = {name: each for name, each in self._applied.items() if name in present}
        problems = []
        for name, settings in wanted.items():
            if settings == self._applied.get(name) and _has_replicas(present[name], settings):
                continue
            try:
                self._remote.call(
                    "SetPool", name=name, settings_json=json.dumps(settings | self._own_settings)
                )
                self._applied[name] = settings
            except click.ClickException as error:  # one bad pool must not hold up the rest
                problems.append(f"pool {name!r}: {error}")
        if problems:
            raise click.ClickException("; ".join(problems))


def _has_replicas(pool: PoolStatus, settings: dict[str, Any]) -> bool:
    return {replica.url for replica in pool.replicas} == {replica["url"] for replica in settings["replicas"]}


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
