"""When a request is better off at the broker than at its engine.

Engines serve first come, first served, so whatever is sent early can no longer be overtaken or moved.
Every limit is a multiple of a learned time. Until first tokens have shown that a pool's engines take
longer for more prefill, nothing is held.
"""

from __future__ import annotations

from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.cache_aware.costs import RECOMPUTE, eviction_harm, memory_lacking
from capq.broker.core.placement.estimates import STEP_WORK, Estimates, prefill_work
from capq.broker.core.placement.plan import Hold, HoldReason, Plan, PoolState
from capq.broker.core.placement.rank import Rank

PATIENCE = 50.0  # the longest hold, in prefills: the request's own or the pool's mean, whichever is longer
# A request is sent when this much prefill is left. Any sooner, and it joins the last step of the request
# before it, whose first token then waits for the whole step.
LEAD_WORK = STEP_WORK / 4
TIMER_S = 0.001  # event loops cannot wake sooner

# Warm caches are protected from a request that is mostly uncached and would evict a part of them.
# It waits for a multiple of its own prefill, or of the time that conversations stay away, whichever is less.
COLD_SHARE = 0.6
WARM_SHARE = 0.1
PROTECTION_PREFILLS = 10.0
PROTECTION_AWAYS = 4.0
LOOKS_PER_AWAY = 5
# A fleet that could recompute every prompt gains nothing from that wait. These are the shares of its time
# that recomputing would take, between which protection sets in.
CAN_RECOMPUTE, CANNOT_RECOMPUTE = 0.85, 1.15


def hold(plan: Plan, match: Match, rank: Rank, now: float) -> Hold | None:
    """Says why a request should not go to its best engine yet, if it should not."""
    if not rank.has_room:
        return Hold(HoldReason.SLOT, slot_deadline(plan, match, rank), rank)
    estimates, cached = plan.state.estimates, match.cached(rank.cache)
    work, work_s = prefill_work(cached, match.size), estimates.work_s * rank.slowness
    # A tenant's flood must stay here, where others can pass it, so its wait for a turn uses no patience.
    since = plan.offered_at if plan.shares_queue else plan.arrived_at
    give_up_at = since + PATIENCE * max(work, estimates.work.value) * work_s
    soon = now + TIMER_S
    if give_up_at <= soon or not plan.state.pool.leases:
        return None

    needed, away_s = match.size - max(cached, match.shared), estimates.away_s.value
    if needed > max(STEP_WORK, COLD_SHARE * match.size):
        longest_s = min(PROTECTION_PREFILLS * work * work_s, PROTECTION_AWAYS * away_s)
        until = plan.arrived_at + longest_s * _need_of_caches(plan.state, rank)
        if until > soon and eviction_harm(rank, needed, estimates, now) > WARM_SHARE * needed:
            return Hold(HoldReason.WARM_CACHES, min(until, soon + away_s / LOOKS_PER_AWAY), rank)
    if memory_lacking(match, rank, estimates):
        return Hold(HoldReason.MEMORY, give_up_at, rank)
    until = clear_at(rank, estimates)
    return Hold(HoldReason.PREFILL, min(until, give_up_at), rank) if until > soon else None


def clear_at(rank: Rank, estimates: Estimates) -> float:
    """Says when a rank will have too little prefill ahead to hold a request for.

    It goes by the clock, not by first tokens, so that a replica which withholds them is not left idle.
    """
    return rank.backlog_at + (rank.backlog - LEAD_WORK) * estimates.work_s * rank.slowness


def slot_deadline(plan: Plan, match: Match, rank: Rank) -> float:
    """Says until when a request waits for a full replica that has its prompt: as long as recomputing costs.

    That counts from its first offer. From its arrival, a long queue would use it all and scatter every chat.
    """
    saved = prefill_work(match.shared, match.cached(rank.cache))
    return plan.offered_at + RECOMPUTE * saved * plan.state.estimates.work_s


def _need_of_caches(state: PoolState, rank: Rank) -> float:
    """Rates from 0 to 1 how far the pool is from being able to recompute every prompt."""
    engines = max(1, len(state.pool.serving(""))) * rank.replica.facts.ranks
    load = state.estimates.cold_work_per_s.value * state.estimates.work_s / engines
    return min(1.0, max(0.0, (load - CAN_RECOMPUTE) / (CANNOT_RECOMPUTE - CAN_RECOMPUTE)))
