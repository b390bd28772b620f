"""The rules that need no prompt. Each is called while an eligible replica has room."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import filterfalse, islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from capq.broker.core.ledger import Replica
    from capq.broker.core.pool import Pool, Replicas

SAMPLE = 8
LEAD = 0.25  # how much fuller, as a share of its capacity, a preferred replica may be


def sample_free(pool: Pool, eligible: Replicas, zone: str) -> list[Replica]:
    """The eligible replicas with room. In a large pool a few of them in turn, up to half from the zone."""
    free = pool.free
    if len(free) <= SAMPLE:
        return list(filter(eligible.__contains__, free))
    if len(eligible) == 1:
        return list(eligible)
    if zone not in pool.zones:
        return _in_turn(free, filter(eligible.__contains__, free), SAMPLE)
    local = pool.zones[zone]
    sample = list(islice(filter(eligible.__contains__, filter(free.__contains__, local)), SAMPLE // 2))
    if sample:
        local[sample[0]] = local.pop(sample[0])  # so that ties rotate
    others = filterfalse(sample.__contains__, filter(eligible.__contains__, free))
    return sample + _in_turn(free, others, SAMPLE - len(sample))


def least_loaded(free: list[Replica]) -> Replica:
    return min(free, key=_load)


def is_nearly_as_free(replica: Replica, best: Replica) -> bool:
    return replica.has_room and _load(replica) <= _load(best) + LEAD


def round_robin(pool: Pool, eligible: Replicas) -> Replica:
    free, rotation = pool.free, pool.rotation
    if len(free) > 1:  # in a saturated pool the search would be at its longest, and has one answer
        for _ in range(len(rotation)):
            rotation.rotate(-1)
            if (replica := rotation[-1]) in free and replica in eligible:
                return replica
    return least_loaded(sample_free(pool, eligible, ""))


def _in_turn(order: Replicas, wanted: Iterator[Replica], count: int) -> list[Replica]:
    """The first few that are wanted. They go to the back, so that the next call finds others."""
    sample = list(islice(wanted, count))
    if len(sample) == count:
        for replica in sample:
            order[replica] = order.pop(replica)
    return sample


def _load(replica: Replica) -> float:
    return len(replica.leases) / replica.capacity
