"""`capq ray follow`, which mirrors Ray Serve's applications as pools."""

from __future__ import annotations

import json
import logging
from typing import TYPE_CHECKING, Any

import click

from capq.cli.options import CAPACITY_RANGE, broker_option
from capq.cli.signals import stop_signals

if TYPE_CHECKING:
    from capq.cli.remote import Remote
    from capq.ray.applications import Pools
    from capq.v1.broker_pb2 import PoolStatus

MANAGER = "capq ray follow"
POLL_S = 0.25  # All changes within this time are applied together.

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
    type=CAPACITY_RANGE,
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
    last_message = ""
    with stop_signals() as wait_for_stop:
        while not wait_for_stop(POLL_S):
            try:
                follower.apply(pools := applications.pools())
                message, level = _summary(pools), logging.INFO
            except (ControllerUnavailable, click.ClickException) as error:
                message, level = f"Trying again: {error}", logging.WARNING
            if message != last_message:
                log.log(level, "%s", message)
            last_message = message


class Follower:
    """Makes a broker's pools equal to Ray Serve's applications. It leaves all other pools alone."""

    def __init__(self, remote: Remote, capacity: int | None) -> None:
        self._remote = remote
        self._own_settings = {"managed_by": MANAGER} | ({"capacity": capacity} if capacity else {})
        self._applied: Pools = {}

    def apply(self, wanted: Pools) -> None:
        """Sends what differs from the broker's status, so a broker that has restarted is refilled too."""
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
            except click.ClickException as error:  # One bad pool must not hold up the rest.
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
    if address == "local":  # Ray would start a new, empty cluster.
        raise click.BadParameter("name a cluster that is running", param_hint="--address")
    try:
        init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise click.ClickException(f"cannot join the Ray cluster at {address}: {error}") from None
