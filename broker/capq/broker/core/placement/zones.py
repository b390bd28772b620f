"""Prefers the frontend's own zone where that costs little. A request never waits for its zone."""

from __future__ import annotations

from typing import TYPE_CHECKING

from capq.broker.core.placement.estimates import STEP_WORK
from capq.broker.core.placement.plain import is_nearly_as_free, least_loaded
from capq.broker.core.placement.plan import Option

if TYPE_CHECKING:
    from capq.broker.core.ledger import Replica

# What staying in the zone may add to a request's cost: a wait for 500 tokens of prefill, which is
# also what a cache hit of 125 tokens is worth, and a share of the cost.
EXTRA_WORK, EXTRA_SHARE = STEP_WORK / 4, 0.05


def local_replica(best: Replica, free: list[Replica], zone: str) -> Replica | None:
    """One to take in place of the least loaded replica, which is in another zone."""
    local = [replica for replica in free if replica.zone == zone]
    return replica if local and is_nearly_as_free(replica := least_loaded(local), best) else None


def put_local_first(options: list[Option], zone: str) -> bool:
    """Says whether an option in the zone took the place of a cheaper one."""
    least_cost, _, best, _, _, _ = options[0]
    if best.replica.zone == zone:
        return False
    for place, (cost, _, rank, _, _, _) in enumerate(options):
        if cost > least_cost * (1 + EXTRA_SHARE) + EXTRA_WORK:
            break
        # Short prompts add little to a replica's cost, so cost alone would fill the zone before any other.
        if rank.replica.zone == zone and is_nearly_as_free(rank.replica, best.replica):
            options.insert(0, options.pop(place))
            return True
    return False
