"""Makes a broker's pools equal to Ray Serve's applications."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

import click

from capq.cli.remote import Remote

if TYPE_CHECKING:
    from capq.ray.applications import Pools
    from capq.v1.broker_pb2 import PoolStatus

MANAGER = "capq ray follow"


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
