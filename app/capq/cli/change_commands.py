"""The commands that change a running broker's pools and replicas."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import click

from capq.cli.options import CAPACITY_RANGE, broker_option
from capq.cli.signals import stop_signals
from capq.config.quantities import seconds
from capq.net.addresses import replica_key, replica_url

if TYPE_CHECKING:
    from capq.cli.remote import Remote
    from capq.v1.broker_pb2 import GetStatusResponse, PoolStatus, ReplicaStatus

POLL_S = 0.2
RENEW_S = 3.0  # Whatever the TTL, a new broker must hear of the replica within its recovery window.
RETRY_S = 0.5
RISE_S = 10.0  # With the default probes, a replica is up within half of this after its engine serves.
_url = click.argument("url", type=replica_url)
_name = click.argument("name")
_size = click.argument("capacity", metavar="N", type=CAPACITY_RANGE)
_pool = click.option("--pool", metavar="NAME", help="[default: each pool that has it, or the only pool]")
_capacity = click.option("--capacity", type=CAPACITY_RANGE, metavar="N", help="[default: the pool's]")
_role = click.option(
    "--role",
    type=click.Choice(["prefill", "decode", "both"]),
    help="A prefill replica only computes prompts, for the others. [default: both, or what its engine tells]",
)
_device = click.option(
    "--device", metavar="NAME", help="The GPUs that it shares. Replicas that name the same take turns."
)
_wait = click.option("--wait", is_flag=True, help="Return only when its last request has ended.")


def _ttl_s(text: str) -> float:
    if not 1 <= (ttl_s := seconds(text)) <= 3600:
        raise ValueError("expected from 1s to 1h")
    return ttl_s


@click.group(short_help="Add, register, remove, resize or drain a replica while the broker runs.")
def replica() -> None:
    """Change a replica while the broker runs.

    A change lasts until you edit that replica in the file. It outlives the broker, unless that has
    `--store none` and neither --run-dir nor --elect.
    """


@replica.command("add")
@_url
@_pool
@_capacity
@_role
@_device
@broker_option
def add_replica(url: str, remote: Remote, **given: object) -> None:
    """Add a replica. It gets requests once a probe passes."""
    remote.call("SetReplica", url=url, **given)
    click.echo(f"{url} is in the pool, and gets requests while its probes pass")


@replica.command("register")
@_url
@click.option("--pool", metavar="NAME", help="[default: the only pool that takes registrations]")
@_capacity
@click.option("--zone", metavar="NAME", help="Where the replica stands.")
@_role
@_device
@click.option(
    "--ttl",
    "ttl_s",
    type=_ttl_s,
    metavar="DURATION",
    default="30s",
    show_default=True,
    help="How long it stays if this command dies.",
)
@click.option("--wait", is_flag=True, help="After SIGTERM, exit only when its last request has ended.")
@broker_option
def register_replica(
    url: str, pool: str | None, ttl_s: float, wait: bool, remote: Remote, **given: object
) -> None:
    """Keep a replica in a pool while this runs beside it. SIGTERM takes it out.

    The pool needs `discovery: {registration: true}`. This command outlives brokers, and may start first.
    """
    last_message = ""
    with stop_signals() as wait_for_stop:
        pause_s = 0.0
        while not wait_for_stop(pause_s):
            try:
                remote.call_all("RegisterReplica", url=url, pool=pool, ttl_s=ttl_s, **given)
                message, pause_s = f"Registered {url}", min(RENEW_S, ttl_s / 3)
            except click.ClickException as error:
                message, pause_s = f"Cannot register {url}, and will go on trying: {error.message}", RETRY_S
            if message != last_message:
                click.echo(last_message := message, err=True)
    remote.call_all("DeregisterReplica", url=url, pool=pool)
    _report_drain(remote, remote.status(), url, partial(_open_on, url), wait)


@replica.command("remove")
@_url
@_pool
@broker_option
def remove_replica(url: str, pool: str | None, remote: Remote) -> None:
    """Remove a replica. Its open requests finish."""
    remote.call("RemoveReplica", url=url, pool=pool)
    click.echo(f"Removed {url}")


@replica.command("resize")
@_url
@_size
@broker_option
def resize_replica(url: str, capacity: int, remote: Remote) -> None:
    """Set a replica's capacity to N."""
    remote.call("SetReplica", url=url, capacity=capacity, must_exist=True)
    click.echo(f"{url} has capacity {capacity}")


@replica.command("drain")
@_url
@click.option("--move", is_flag=True, help="Resume its streams on other replicas. The rest finish.")
@_wait
@broker_option
def drain_replica(url: str, move: bool, wait: bool, remote: Remote) -> None:
    """Send a replica no new requests."""
    remote.call("SetReplica", url=url, drained=True, move=move, must_exist=True)
    status = remote.status()
    for each in status.pools:
        if _rows_of(url, each) and not any(_state(row) == "up" for row in each.replicas):
            click.echo(f"Warning: pool {each.name} now has no replica that is up", err=True)
    _report_drain(remote, status, url, partial(_open_on, url), wait)


@replica.command("undrain")
@_url
@click.option("--wait", is_flag=True, help=f"Wait for as long as it is down. [default: up to {RISE_S:g} s]")
@broker_option
def undrain_replica(url: str, wait: bool, remote: Remote) -> None:
    """Send a drained replica requests again. It returns when that is up, so the next can be drained."""
    remote.call("SetReplica", url=url, drained=False, must_exist=True)
    give_up_at = math.inf if wait else time.monotonic() + RISE_S
    while (row := _row_of(url, remote)) and _state(row) in ("starting", "down"):
        if time.monotonic() >= give_up_at:
            break
        time.sleep(POLL_S)
    if row and _state(row) != "up":
        click.echo(f"{url} is undrained, but takes no requests yet: {row.detail or f'it is {_state(row)}'}")
    else:
        click.echo(f"{url} takes requests again")


@click.group(short_help="Add, remove, resize or drain a pool while the broker runs.")
def pool() -> None:
    """Change a pool while the broker runs.

    A change lasts until you edit that pool in the file. It outlives the broker, unless that has
    `--store none` and neither --run-dir nor --elect.
    """


@pool.command("add")
@_name
@click.option("--capacity", type=CAPACITY_RANGE, metavar="N", help="For each of its replicas.")
@click.option("--route-prefix", metavar="PATH", help="The paths that it serves. [default: /]")
@broker_option
def add_pool(name: str, capacity: int | None, route_prefix: str | None, remote: Remote) -> None:
    """Add an empty pool, with the configuration's defaults."""
    remote.call("SetPool", name=name, capacity=capacity, route_prefix=route_prefix)
    click.echo(f"Pool {name} exists; `capq replica add URL --pool {name}` gives it replicas")


@pool.command("remove")
@_name
@broker_option
def remove_pool(name: str, remote: Remote) -> None:
    """Remove a pool. Its open requests finish, and its waiters are refused."""
    remote.call("RemovePool", name=name)
    click.echo(f"Removed pool {name}")


@pool.command("resize")
@_name
@_size
@broker_option
def resize_pool(name: str, capacity: int, remote: Remote) -> None:
    """Set the capacity to N for each replica that has none of its own."""
    remote.call("SetPool", name=name, capacity=capacity, must_exist=True)
    click.echo(f"Pool {name} has capacity {capacity} for each replica that has none of its own")


@pool.command("drain")
@_name
@_wait
@broker_option
def drain_pool(name: str, wait: bool, remote: Remote) -> None:
    """Refuse a pool's waiting and new requests."""
    remote.call("SetPool", name=name, drained=True, must_exist=True)
    _report_drain(
        remote,
        remote.status(),
        f"Pool {name}",
        lambda pool: (pool.in_flight + pool.batch_in_flight) * (pool.name == name),
        wait,
    )


@pool.command("undrain")
@_name
@broker_option
def undrain_pool(name: str, remote: Remote) -> None:
    """Take a drained pool's requests again."""
    remote.call("SetPool", name=name, drained=False, must_exist=True)
    click.echo(f"Pool {name} takes requests again")


def _open_on(url: str, pool: PoolStatus) -> int:
    return sum(row.in_flight + row.batch_in_flight for row in _rows_of(url, pool))


def _rows_of(url: str, pool: PoolStatus) -> list[ReplicaStatus]:
    return [row for row in pool.replicas if replica_key(row.url) == replica_key(url)]


def _row_of(url: str, remote: Remote) -> ReplicaStatus | None:
    return next((row for pool in remote.status().pools for row in _rows_of(url, pool)), None)


def _state(row: ReplicaStatus) -> str:
    from capq.protocol.enums import ReplicaState

    return ReplicaState(row.state).name.lower()


def _report_drain(
    remote: Remote, status: GetStatusResponse, what: str, open_in: Callable[[PoolStatus], int], wait: bool
) -> None:
    while (count := max(map(open_in, status.pools), default=0)) and wait:
        time.sleep(POLL_S)
        status = remote.status()
    click.echo(f"{what} is draining: {count} requests are open" if count else f"{what} is drained")
