"""The rules that need no prompt, and the sample of free replicas that every rule chooses from."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import filterfalse, islice
from typing import Final

from capq.broker.core.fleet.members import Replica, Replicas
from capq.broker.core.placement import zones
from capq.broker.core.placement.index import Index
from capq.broker.core.placement.plan import Place, PlacementPlan, PoolState

SAMPLE: Final = 8


def least_loaded(plan: PlacementPlan, eligible: Replicas, index: Index, now: float) -> Place:
    """Chooses the emptiest replica, unless the conversation's or the zone's is nearly as free."""
    free, home = sample_free(plan.state, eligible, plan.zone), plan.home
    replica = min(free, key=zones.load)
    if home and home.replica in eligible and home.has_room and zones.is_nearly_as_free(home.replica, replica):
        return Place(home.replica, home.number)
    if plan.zone and replica.zone != plan.zone and (local := zones.local_replica(replica, free, plan.zone)):
        replica, plan.zone_decided = local, True
    return _on_emptiest_rank(replica, index)


def round_robin(plan: PlacementPlan, eligible: Replicas, index: Index, now: float) -> Place:
    free, rotation = plan.state.pool.free, plan.state.rotation
    if len(free) > 1:  # In a saturated pool the search would be at its longest, and has one answer.
        for _ in range(len(rotation)):
            rotation.rotate(-1)
            if (replica := rotation[-1]) in free and replica in eligible:
                return _on_emptiest_rank(replica, index)
    return _on_emptiest_rank(min(sample_free(plan.state, eligible, ""), key=zones.load), index)


def sample_free(state: PoolState, eligible: Replicas, zone: str) -> list[Replica]:
    """Lists the eligible replicas with room. Of many it takes a few in turn, half from the zone."""
    free = state.pool.free
    if len(free) <= SAMPLE:
        return [each for each in free if each in eligible]
    if len(eligible) == 1:
        return list(eligible)
    if zone not in state.zones:
        return _in_rotation(free, filter(eligible.__contains__, free), SAMPLE)
    local = state.zones[zone]
    sample = list(islice(filter(eligible.__contains__, filter(free.__contains__, local)), SAMPLE // 2))
    if sample:
        local[sample[0]] = local.pop(sample[0])  # This makes ties rotate.
    others = filterfalse(sample.__contains__, filter(eligible.__contains__, free))
    return sample + _in_rotation(free, others, SAMPLE - len(sample))


def _in_rotation(order: Replicas, wanted: Iterator[Replica], count: int) -> list[Replica]:
    """Takes the first few that are wanted. They go to the back, so that the next call finds others."""
    sample = list(islice(wanted, count))
    if len(sample) == count:
        for replica in sample:
            order[replica] = order.pop(replica)
    return sample


def _on_emptiest_rank(replica: Replica, index: Index) -> Place:
    if replica.facts.ranks == 1:
        return Place(replica)
    rank = min(index[replica], key=lambda each: (not each.has_room, each.running, each.last_chosen))
    return Place(replica, rank.number)
