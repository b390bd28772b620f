"""Narrows a request's replicas to those that have room for it, and on which it is its model's turn."""

from __future__ import annotations

from capq.broker.core.fleet import rooms
from capq.broker.core.fleet.members import Replica, Replicas
from capq.broker.core.placement.plan import LOOK_AGAIN_S, Hold, HoldReason, PlacementPlan


def narrow(plan: PlacementPlan, eligible: Replicas, now: float) -> Replicas | Hold:
    """Gives the replicas to choose from. At least one has a free slot, and each that has one has room."""
    model = plan.state.pool.models.find(plan.acquire.model)
    in_turn = {each: None for each in eligible if rooms.is_open(each, model)}
    obstacles = _obstacles(plan, in_turn, model)
    plan.crowded = obstacles.keys()
    if free := [each for each in in_turn if each.has_room and each not in obstacles]:
        if any(rooms.has_loaded(each, model) for each in free):
            return {each: None for each in in_turn if each not in obstacles and rooms.has_loaded(each, model)}
        return dict.fromkeys(free)
    hold = Hold(HoldReason.ROOM if obstacles else HoldReason.MODEL, now + LOOK_AGAIN_S)
    if obstacles:
        nearest = min(obstacles, key=lambda each: each.slots_used)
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
