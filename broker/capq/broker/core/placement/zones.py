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


def local_option(options: list[Option], zone: str) -> Option | None:
    """One to take in place of the cheapest option, which is in another zone."""
    least_cost, _, best, _, _, _ = options[0]
    most_cost = least_cost * (1 + EXTRA_SHARE) + EXTRA_WORK
    for option in options:
        if option[0] > most_cost:
            break
        # Short prompts add little to a replica's cost, so cost alone would fill the zone before any other.
        replica = option[2].replica
        if replica.zone == zone and is_nearly_as_free(replica, best.replica):
            return option
    return None
