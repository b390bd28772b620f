"""The rules that need no prompt. Each is called while an eligible replica has room."""

from __future__ import annotations

from itertools import islice
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from capq.broker.core.ledger import Replica
    from capq.broker.core.pool import Pool, Replicas

SAMPLE = 8
HOME_LEAD = 0.25  # how much fuller, as a share of its capacity, a conversation's replica may be


def sample_free(pool: Pool, eligible: Replicas) -> list[Replica]:
    """The eligible replicas with room; in a large pool, a few of them in turn."""
    free = pool.free
    if len(free) <= SAMPLE:
        return list(filter(eligible.__contains__, free))
    if len(eligible) == 1:
        return list(eligible)
    sample = list(islice(filter(eligible.__contains__, free), SAMPLE))
    if len(sample) == SAMPLE:
        for replica in sample:
            free[replica] = free.pop(replica)
    return sample


def least_loaded(pool: Pool, eligible: Replicas, home: Replica | None = None) -> Replica:
    best = min(sample_free(pool, eligible), key=_load)
    if home and home in eligible and home.has_room and _load(home) <= _load(best) + HOME_LEAD:
        return home
    return best


def round_robin(pool: Pool, eligible: Replicas) -> Replica:
    free, rotation = pool.free, pool.rotation
    if len(free) > 1:  # in a saturated pool the search would be at its longest, and has one answer
        for _ in range(len(rotation)):
            rotation.rotate(-1)
            if (replica := rotation[-1]) in free and replica in eligible:
                return replica
    return least_loaded(pool, eligible)


def _load(replica: Replica) -> float:
    return len(replica.leases) / replica.capacity
