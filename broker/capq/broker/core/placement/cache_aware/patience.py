"""How long a request's client will wait: by the queue's timer, by its own word, and by what others did."""

from __future__ import annotations

import math
from typing import Final

from capq.broker.core.placement.plan import PlacementPlan
from capq.broker.core.placement.seen_patience import SeenPatience

USED_SHARE: Final = 0.8  # The rest is for errors in the estimates.


def last_moment(plan: PlacementPlan) -> float:
    """Says when a request must be sent, for its client to hear from it in time."""
    state, estimates = plan.state, plan.state.estimates
    patience_s = state.pool.settings.timeouts.queue
    # Without this bound, a tenant could take the places of others by being impatient.
    if state.line.lead(plan.tenant, plan.weight) < state.kv_size():
        seen = state.seen_patience.get(plan.tenant)
        patience_s = min(_known_s(plan), seen.seconds if seen else math.inf)
    slot_s = estimates.running_s.value * min(1.0, state.waiting / max(1, len(state.pool.leases)))
    unheard_s = 0.0 if plan.acquire.streaming else estimates.running_s.value
    answer_s = estimates.recompute_s(plan.size) + unheard_s
    return plan.arrived_at + USED_SHARE * patience_s - slot_s - answer_s


def learn(plan: PlacementPlan, long_wait_s: float, now: float, *, client_left: bool) -> None:
    """Learns from the end of a request that needed a place whether its client stayed for it."""
    seen, age_s = plan.state.seen_patience, now - plan.arrived_at
    if client_left and not plan.decoding:
        if plan.line_size and age_s < _known_s(plan):
            assumed_s = min(_known_s(plan), max(age_s, long_wait_s))
            seen.setdefault(plan.tenant, SeenPatience(assumed_s)).left(age_s)
    elif patience := seen.get(plan.tenant):
        patience.stayed(plan.started_at - plan.arrived_at)
        if patience.seconds > plan.state.pool.settings.timeouts.queue:
            del seen[plan.tenant]


def _known_s(plan: PlacementPlan) -> float:
    return min(plan.state.pool.settings.timeouts.queue, plan.acquire.patience_s or math.inf)
