"""Narrows a request's replicas to those that have room for it, and that have its model loaded.

Loading takes seconds or minutes, and may evict another model. So a request takes a replica that has another
model only if no replica has its own, or once it has waited and that replica has been idle for as long.
"""

from __future__ import annotations

from typing import Final

from capq.broker.core.fleet import rooms
from capq.broker.core.fleet.members import Replica, Replicas
from capq.broker.core.placement.plan import LOOK_AGAIN_S, Hold, HoldReason, PlacementPlan

PATIENCE_S: Final = 10.0


def narrow(plan: PlacementPlan, eligible: Replicas, now: float) -> Replicas | Hold:
    """Gives the replicas to choose from. At least one has a free slot, and each that has one has room."""
    model = plan.state.pool.models.find(plan.acquire.model)
    obstacles = _obstacles(plan, eligible, model)
    free = [each for each in eligible if each.has_room and each not in obstacles]
    warm = {each: None for each in eligible if rooms.has_loaded(each, model)}
    plan.crowded = warm.keys() & obstacles.keys() if obstacles else ()
    if any(each in warm for each in free):
        return {each: None for each in warm if each not in obstacles}
    if spare := [each for each in free if _evicts_nothing(each)] or (not warm and free):
        return dict.fromkeys(spare)
    if now - plan.arrived_at >= PATIENCE_S and (idle := [each for each in free if _is_idle(each, now)]):
        return dict.fromkeys(idle)
    hold = Hold(HoldReason.MODEL if free else HoldReason.ROOM, now + LOOK_AGAIN_S)
    if wanted := [each for each in obstacles if each in warm or not warm]:
        nearest = min(wanted, key=lambda each: each.slots_used)
        hold.room = nearest, obstacles[nearest]
    return hold


def _obstacles(plan: PlacementPlan, eligible: Replicas, model: str) -> dict[Replica, str]:
    """Finds the replicas that have a free slot but no room, each with the room that is in the way."""
    awaited, bytes_per_token = plan.state.pool.awaited_rooms, plan.state.estimates.bytes_per_token.value
    obstacles = {}
    for replica in eligible:
        if replica.has_rooms and replica.has_room:
            if (replica, own := rooms.room_of(replica, model)) in awaited:
                obstacles[replica] = own
            elif (room := rooms.obstacle(replica, model, plan.acquire, bytes_per_token)) is not None:
                obstacles[replica] = room
    return obstacles


def _evicts_nothing(replica: Replica) -> bool:
    return len(replica.loaded_models or ()) < max(1, replica.facts.most_loaded)


def _is_idle(replica: Replica, now: float) -> bool:
    return not replica.leases and now - replica.used_at >= PATIENCE_S
