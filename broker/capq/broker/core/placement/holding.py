"""When a request is better off at the broker than at its engine.

Engines serve first come, first served, so whatever is sent early can no longer be overtaken or moved.
All times here are multiples of the learned prefill speed: where none was learned, nothing is held.
"""

from __future__ import annotations

from capq.broker.core.placement.costs import RECOMPUTE, warm_victims
from capq.broker.core.placement.estimates import Estimates, prefill_work
from capq.broker.core.placement.plan import Hold, Plan
from capq.broker.core.placement.rank import Rank

AGEING = 10.0  # a request lets others pass for this many times its own prefill
STEP_WORK = 8_000  # so little prefill ahead that the engine would batch the next request with it
OVERRUN = 1.0
PATIENCE = 50.0
WARM_SHARE = 0.5
PROTECTION = 5.0


def hold(
    plan: Plan, rank: Rank, cached: int, estimates: Estimates, arrived_at: float, now: float
) -> tuple[Hold, float] | None:
    """Why a request should not go to its best engine yet, and when that ends if nothing else happens."""
    work_s = estimates.first_token.slope * rank.slowness
    if not rank.replica.has_room:
        return Hold.SLOT, arrived_at + slot_patience_s(plan, cached, estimates)
    work = prefill_work(cached, plan.size)
    give_up_at = arrived_at + PATIENCE * max(work, estimates.work.value) * work_s
    if now >= give_up_at:
        return None
    if rank.backlog > STEP_WORK:
        clear_at = rank.backlog_at + (rank.backlog * OVERRUN - STEP_WORK) * work_s
        if clear_at > now:
            return Hold.PREFILL, min(clear_at, give_up_at)
    room = rank.kv_tokens * estimates.bytes_per_token.value - rank.pinned
    if rank.kv_tokens and rank.running and plan.size - plan.shared > room:
        return Hold.MEMORY, give_up_at
    protect_until = arrived_at + PROTECTION * work * work_s
    if now < protect_until and cached < plan.size / 2:
        needed = plan.size - cached
        if warm_victims(rank, needed, estimates, now) > WARM_SHARE * needed:
            return Hold.WARM_CACHES, protect_until
    return None


def slot_patience_s(plan: Plan, cached: int, estimates: Estimates) -> float:
    """How long a request may wait for a token of a full replica that has its prompt."""
    return RECOMPUTE * prefill_work(plan.shared, cached) * estimates.first_token.slope
