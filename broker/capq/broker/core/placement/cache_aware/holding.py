"""When a request is better off at the broker than at its engine.

Engines serve first come, first served, so whatever is sent early can no longer be overtaken or moved.
Every limit is a multiple of a learned time. Until first tokens have shown that a pool's engines take
longer for more prefill, a request is held only for KV memory.
"""

from __future__ import annotations

from typing import Final

from capq.broker.core.placement import fitted
from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.cache_aware import patience, residence
from capq.broker.core.placement.cache_aware.costs import memory_lacking
from capq.broker.core.placement.estimates import STEP_WORK, Estimates, prefill_work
from capq.broker.core.placement.plan import LOOK_AGAIN_S, Hold, HoldReason, PlacementPlan
from capq.broker.core.placement.rank import Rank

# A request is sent when this much prefill is left. Any sooner, and it joins the last step of the request
# before it, whose first token then waits for the whole step.
LEAD_WORK: Final = STEP_WORK / 4
TIMER_S: Final = 0.001  # event loops cannot wake sooner


def hold(plan: PlacementPlan, match: Match, rank: Rank, now: float) -> Hold | None:
    """Says why a request should not go to its best engine yet, if it should not."""
    if not rank.has_room or rank.replica in plan.crowded:
        return Hold(HoldReason.SLOT, slot_deadline(plan, match, rank), rank)
    estimates = plan.state.estimates
    work_s = estimates.work_s * rank.slowness
    give_up_at = _give_up_at(plan, fitted.LONGEST_HOLD * max(plan.work, estimates.work.value) * work_s)
    if plan.acquire.max_wait_s and (
        clear_at(rank, estimates) > plan.arrived_at + plan.acquire.max_wait_s
        or memory_lacking(match, rank, estimates)
    ):
        give_up_at = _past_max_wait(plan, give_up_at)
    soon = now + TIMER_S
    if give_up_at <= soon or not plan.state.pool.leases:
        return None

    if memory_lacking(match, rank, estimates):
        return Hold(HoldReason.MEMORY, give_up_at, rank)
    until = clear_at(rank, estimates)
    return Hold(HoldReason.PREFILL, min(until, give_up_at), rank) if until > soon else None


def hold_without_streams(plan: PlacementPlan, match: Match, rank: Rank, now: float) -> Hold | None:
    """Holds a request for KV memory in a pool that has only whole answers to learn from.

    In an engine's own queue its cache would age unseen, and its answer's time would teach nothing.
    """
    estimates = plan.state.estimates
    if not (plan.acquire.generates and plan.state.pool.leases and memory_lacking(match, rank, estimates)):
        return None
    give_up_at = _give_up_at(plan, fitted.LONGEST_HOLD_ANSWERS * estimates.running_s.value)
    give_up_at = _past_max_wait(plan, give_up_at)
    give_up_at = min(give_up_at, patience.last_moment(plan))  # Whole answers can take minutes.
    return Hold(HoldReason.MEMORY, give_up_at, rank) if give_up_at > now + TIMER_S else None


def _give_up_at(plan: PlacementPlan, longest_s: float) -> float:
    # A tenant's flood must stay here, where others can pass it, so its wait for a turn does not count.
    at = (plan.offered_at if plan.shares_queue else plan.arrived_at) + longest_s
    return min(at, residence.last_moment(plan)) if plan.line_size else at


def _past_max_wait(plan: PlacementPlan, give_up_at: float) -> float:
    """Prolongs a hold until the request goes on to its next target, which it cannot from inside an engine."""
    if not plan.acquire.max_wait_s or plan.acquire.stays:
        return give_up_at
    return max(give_up_at, plan.arrived_at + plan.acquire.max_wait_s + LOOK_AGAIN_S)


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
    return min(plan.offered_at + fitted.RECOMPUTE * saved * estimates.work_s, patience.last_moment(plan))
