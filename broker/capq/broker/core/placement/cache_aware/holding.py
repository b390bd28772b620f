"""When a request is better off at the broker than at its engine.

Engines serve first come, first served, so whatever is sent early can no longer be overtaken or moved.
Every limit is a multiple of a learned time. Until first tokens have shown that a pool's engines take
longer for more prefill, nothing is held.
"""

from __future__ import annotations

from typing import Final

from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.cache_aware.costs import RECOMPUTE, eviction_harm, memory_lacking
from capq.broker.core.placement.estimates import STEP_WORK, Estimates, prefill_work
from capq.broker.core.placement.plan import Hold, HoldReason, PlacementPlan
from capq.broker.core.placement.rank import Rank

# the longest hold, in prefills: the request's own or the pool's mean, whichever is longer
PATIENCE: Final = 50.0
# A request is sent when this much prefill is left. Any sooner, and it joins the last step of the request
# before it, whose first token then waits for the whole step.
LEAD_WORK: Final = STEP_WORK / 4
TIMER_S: Final = 0.001  # event loops cannot wake sooner

# A mostly uncached request waits before it evicts warm conversations, for so many of its own prefills.
# That is scaled by how much it would evict, and by how much returning conversations have lately lost. So
# nobody waits while the caches are large enough, or where host memory keeps what is evicted.
PROTECTION: Final = 6.0


def hold(plan: PlacementPlan, match: Match, rank: Rank, now: float) -> Hold | None:
    """Says why a request should not go to its best engine yet, if it should not."""
    if not rank.has_room or rank.replica in plan.crowded:
        return Hold(HoldReason.SLOT, slot_deadline(plan, match, rank), rank)
    estimates = plan.state.estimates
    work_s = estimates.work_s * rank.slowness
    # A tenant's flood must stay here, where others can pass it, so its wait for a turn uses no patience.
    since = plan.offered_at if plan.shares_queue else plan.arrived_at
    give_up_at = since + PATIENCE * max(plan.work, estimates.work.value) * work_s
    soon = now + TIMER_S
    if give_up_at <= soon or not plan.state.pool.leases:
        return None

    needed = match.size - max(plan.cached, match.shared)
    if 2 * needed > match.size > STEP_WORK and estimates.lost.value:
        harm = eviction_harm(rank, needed, estimates, now) / needed
        until = plan.arrived_at + PROTECTION * harm * estimates.lost.value * plan.work * work_s
        if until > soon:
            return Hold(HoldReason.WARM_CACHES, until, rank)
    if memory_lacking(match, rank, estimates):
        return Hold(HoldReason.MEMORY, give_up_at, rank)
    until = clear_at(rank, estimates)
    return Hold(HoldReason.PREFILL, min(until, give_up_at), rank) if until > soon else None


def clear_at(rank: Rank, estimates: Estimates) -> float:
    """Says when a rank will have too little prefill ahead to hold a request for.

    It goes by the clock, not by first tokens, so that a replica which withholds them is not left idle.
    """
    return rank.backlog_at + (rank.backlog - LEAD_WORK) * estimates.work_s * rank.slowness


def slot_deadline(plan: PlacementPlan, match: Match, rank: Rank) -> float:
    """Says until when a request waits for a full replica that has its prompt: as long as recomputing costs.

    That counts from its first offer. From its arrival, a long queue would use it all and scatter every chat.
    """
    estimates = plan.state.estimates
    saved = prefill_work(match.shared, estimates.hits.expected(match.found(rank.cache)))
    return plan.offered_at + RECOMPUTE * saved * estimates.work_s
