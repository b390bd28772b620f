"""Keeps requests on replicas that have their model loaded, where engines load models on demand.

Loading takes seconds or minutes, and may evict another model. So a request takes a replica that has another
model only if no replica has its own, or once it has waited and that replica has been idle for as long.
"""

from __future__ import annotations

from capq.broker.core.fleet.members import Replica, Replicas
from capq.broker.core.placement.plan import LOOK_AGAIN_S, Hold, HoldReason, PlacementPlan

PATIENCE_S = 10.0


def narrow(plan: PlacementPlan, eligible: Replicas, now: float) -> Replicas | Hold:
    """Gives the replicas to choose from, of which at least one has room."""
    if not (model := plan.state.pool.models.find(plan.acquire.model)):
        return eligible
    warm = {each: None for each in eligible if each.loaded_models is None or model in each.loaded_models}
    if any(each.has_room for each in warm):
        return warm
    free = [each for each in eligible if each.has_room]
    if spare := [each for each in free if not each.loaded_models] or (not warm and free):
        return dict.fromkeys(spare)
    if now - plan.arrived_at >= PATIENCE_S and (idle := [each for each in free if _is_idle(each, now)]):
        return dict.fromkeys(idle)
    return Hold(HoldReason.MODEL, now + LOOK_AGAIN_S)


def _is_idle(replica: Replica, now: float) -> bool:
    return not replica.leases and now - replica.used_at >= PATIENCE_S
