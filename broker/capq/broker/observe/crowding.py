"""Finds the tenant that causes a pool's queue, if one does."""

from __future__ import annotations

from typing import NamedTuple

from capq.v1 import broker_pb2 as pb

NEARLY_ALL = 0.9
MOST = 2 / 3
FLOOD, SURE_FLOOD = 1.5, 5  # These count a tenant's open requests for each that the pool runs.
CHANCE = 5  # Two tenants may differ by so many requests for no reason.


class Crowding(NamedTuple):
    tenant: str
    behaviour: str  # It completes a sentence that starts with the tenant.
    advice: str


def crowding(pool: pb.PoolStatus) -> Crowding | None:
    """Finds that tenant. Slots are looked at first, since the one with the most waiters may be the victim."""
    if not (running := sum(each.in_flight for each in pool.tenants)):
        return None
    return _holder(pool, running) or _flooder(pool, running)


def _holder(pool: pb.PoolStatus, running: int) -> Crowding | None:
    tenant = max(pool.tenants, key=lambda each: each.in_flight)
    if tenant.in_flight < 2 or tenant.in_flight / running < max(NEARLY_ALL, _fair_share(tenant, pool)):
        return None
    if not any(each.waiting > each.recent.requests for each in pool.tenants if each.name != tenant.name):
        return None  # The others are getting their turns.
    behaviour = (
        f"holds {tenant.in_flight:,} of the {running:,} slots in use in pool {pool.name}, while others wait"
    )
    return Crowding(tenant.name, behaviour, "Limit it with `max_concurrent`.")


def _flooder(pool: pb.PoolStatus, running: int) -> Crowding | None:
    tenant = max(pool.tenants, key=_open)
    sent, total = _open(tenant), running + pool.waiting
    if not tenant.in_flight or sent <= FLOOD * running or sent / total < max(MOST, _fair_share(tenant, pool)):
        return None
    # Among tenants that ask for as much, chance alone can leave one with most of a short queue.
    others = max((_asked(each) for each in pool.tenants if each.name != tenant.name), default=0)
    if _asked(tenant) <= 2 * others + CHANCE and sent <= SURE_FLOOD * running + CHANCE:
        return None
    behaviour = f"sent {sent:,} of the {total:,} requests open in pool {pool.name}"
    return Crowding(tenant.name, behaviour, "Limit it with `max_concurrent` or a rate, or lower its weight.")


def _fair_share(tenant: pb.TenantStatus, pool: pb.PoolStatus) -> float:
    return tenant.weight / sum(each.weight for each in pool.tenants if _open(each))


def _open(tenant: pb.TenantStatus) -> int:
    return tenant.in_flight + tenant.waiting


def _asked(tenant: pb.TenantStatus) -> int:
    return _open(tenant) + tenant.recent.requests
