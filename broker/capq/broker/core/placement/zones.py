"""Prefers the frontend's own zone where that costs little. A request never waits for its zone."""

from __future__ import annotations

from typing import Final

from capq.broker.core.fleet.members import Replica
from capq.broker.core.placement.estimates import STEP_WORK
from capq.broker.core.placement.plan import Option

LEAD: Final = 0.25  # How much fuller, as a share of its capacity, a preferred replica may be.
# What staying in the zone may add to a request's cost: a wait for 500 tokens of prefill, which is
# also what a cache hit of 125 tokens is worth, and a share of the cost.
EXTRA_WORK: Final = STEP_WORK / 4
EXTRA_SHARE: Final = 0.05


def load(replica: Replica) -> float:
    return replica.slots_used / replica.capacity


def is_nearly_as_free(replica: Replica, best: Replica) -> bool:
    return replica.has_room and load(replica) <= load(best) + LEAD


def local_replica(best: Replica, free: list[Replica], zone: str) -> Replica | None:
    """Finds a replica in the zone to take the place of the least loaded one, which is elsewhere."""
    local = min((replica for replica in free if replica.zone == zone), key=load, default=None)
    return local if local and is_nearly_as_free(local, best) else None


def most_cost(best_cost: float) -> float:
    """Gives the most that an option in the zone may cost, beside a cheaper one elsewhere."""
    return best_cost * (1 + EXTRA_SHARE) + EXTRA_WORK


def put_local_first(options: list[Option], zone: str) -> bool:
    """Moves an option in the zone before cheaper ones if it costs little more, and says whether it did."""
    best = options[0]
    if best.rank.replica.zone == zone:
        return False
    for place, option in enumerate(options):
        if option.cost > most_cost(best.cost):
            break
        # Short prompts add little to a replica's cost, so cost alone would fill the zone before any other.
        if option.rank.replica.zone == zone and is_nearly_as_free(option.rank.replica, best.rank.replica):
            options.insert(0, options.pop(place))
            return True
    return False
