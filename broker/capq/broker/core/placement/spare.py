"""Places requests of the class `batch`, in what others leave of an engine's slots, prefill time and memory.

An engine cannot be interrupted in a step, and evicts whatever is oldest. So the harm must be kept from being
done, and each bound here comes from what the pool has measured of the other requests.
"""

from __future__ import annotations

import math
from typing import Final

from capq.broker.core.fleet.members import Replicas
from capq.broker.core.placement import fitted, plain
from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.cache_aware import costs, evictions, holding
from capq.broker.core.placement.estimates import STEP_WORK
from capq.broker.core.placement.index import Index
from capq.broker.core.placement.plan import LOOK_AGAIN_S, Hold, HoldReason, Option, Place, PlacementPlan
from capq.broker.core.placement.rank import Rank

CALM_S: Final = 60.0  # Once a pool has had no other request for so long, nothing is kept free for one.
FREE_SLOTS: Final = 1 / 8
FREE_SLOTS_BESIDE_STREAMS: Final = 1 / 4  # What cannot be preempted must leave more.
FIRST_TOKEN_DELAY: Final = 0.075  # Batch prefills may add this part to the others' mean first token.
PREFILL_BESIDE_OTHERS: Final = 1 / 3  # The most of an engine's time that they take while others decode there.
MEMORY_BESIDE_OTHERS: Final = 0.2  # The most of its KV memory that they hold then. Each step reads it all.
EVICTED_SHARE: Final = 0.1  # A prompt may evict so much, for its size, of what will be wanted again.


def choose(plan: PlacementPlan, eligible: Replicas, index: Index, now: float) -> Place | Hold:
    state = plan.state
    ranks = [rank for replica in plain.sample_free(state, eligible, "") for rank in index[replica]]
    if not plan.tip:
        spare = [rank for rank in ranks if _has_spare_slot(plan, rank, now)]
        return _on(min(spare, key=_load)) if spare else Hold(HoldReason.BATCH, now + LOOK_AGAIN_S)

    match = Match(plan.tip, 0)  # With no replicas to copy to, no prefix counts as cached everywhere.
    holders = [each for each in match.owners(state.estimates.hits.rates) if each.replica in eligible]
    ready_at = {rank: _ready_at(plan, rank, now) for rank in (*holders, *ranks)}
    ready = [rank for rank, at in ready_at.items() if at <= now + holding.TIMER_S]
    if not ready:
        return Hold(HoldReason.BATCH, min(now + LOOK_AGAIN_S, *ready_at.values()))
    plan.offered_at = min(plan.offered_at, now)
    options = sorted([_option(plan, match, rank) for rank in ready])
    best = next((each for each in options if _fits(plan, match, each, now)), None)
    if not best:
        return Hold(HoldReason.BATCH, now + LOOK_AGAIN_S, options[0].rank)
    if holders and best.rank not in holders:  # It waits for its prefix as long as computing that would cost.
        saved = best.prefill - _option(plan, match, holders[0]).prefill
        until = plan.offered_at + fitted.RECOMPUTE * saved * state.estimates.work_s
        if now < ready_at[holders[0]] < until:
            return Hold(HoldReason.BATCH, ready_at[holders[0]], holders[0])
    plan.options = [best]
    plan.expect(best.found)
    return _on(best.rank)


def with_spare_slot(plan: PlacementPlan, eligible: Replicas, index: Index, now: float) -> Replicas:
    free = plain.sample_free(plan.state, eligible, "")
    return {each: None for each in free if any(_has_spare_slot(plan, rank, now) for rank in index[each])}


def prefill_sent(plan: PlacementPlan, rank: Rank, now: float) -> None:
    """Leaves a rank a pause after a batch prefill. A request that arrives in one waits for half of it."""
    state = plan.state
    prefill_s = plan.work * state.estimates.work_s * rank.slowness
    usual_s = state.others_first_token_s.value or state.estimates.work.value * state.estimates.work_s
    if prefill_s and usual_s:
        part = min(PREFILL_BESIDE_OTHERS if rank.others else 1.0, 2 * FIRST_TOKEN_DELAY * usual_s / prefill_s)
        rank.batch_pauses_until = now + prefill_s / part


def _is_calm(plan: PlacementPlan, rank: Rank, now: float) -> bool:
    """Says whether its pool has long had only batch work, and so has the rank, which other pools may use."""
    state = plan.state
    has_others = rank.others > 0 or len(state.pool.leases) > len(state.pool.batch_leases)
    return not has_others and now - max(state.others_at, rank.others_at) > CALM_S


def _ready_at(plan: PlacementPlan, rank: Rank, now: float) -> float:
    if not _has_spare_slot(plan, rank, now):
        return math.inf
    is_calm = _is_calm(plan, rank, now)
    if not plan.state.estimates.work_s:  # Only an answer shows yet that a prefill has ended.
        return now if is_calm or rank.backlog < STEP_WORK or not plan.state.pool.batch_leases else math.inf
    clear_at = holding.clear_at(rank, plan.state.estimates)
    return clear_at if is_calm else max(clear_at, rank.batch_pauses_until)


def _has_spare_slot(plan: PlacementPlan, rank: Rank, now: float) -> bool:
    replica = rank.replica
    if not rank.has_room:
        return False
    is_calm = _is_calm(plan, rank, now)
    if plan.acquire.is_preemptible:
        kept = 0 if is_calm else int(FREE_SLOTS * replica.limit)
    else:  # Even after a calm, the first other request must find a slot.
        kept = min(replica.limit - 1, 1 if is_calm else math.ceil(FREE_SLOTS_BESIDE_STREAMS * replica.limit))
    return not kept or replica.slots_used + kept < replica.limit


def _fits(plan: PlacementPlan, match: Match, option: Option, now: float) -> bool:
    """Says whether a rank's KV memory has room for a prompt, and would lose next to nothing by it."""
    rank, estimates = option.rank, plan.state.estimates
    if costs.memory_lacking(match, rank, estimates, rank.awaited):
        return False
    most = MEMORY_BESIDE_OTHERS * rank.kv_tokens * estimates.bytes_per_token.value
    if rank.batch_context and 0 < most < rank.batch_context + plan.size and not _is_calm(plan, rank, now):
        return False
    # What it adds moves everything nearer to its eviction, so the cache's whole age is at stake.
    age_s = now - min(now, oldest.used_at) if (oldest := rank.cache.entries.oldest) else 0.0
    return evictions.harm(plan, option.found, rank, age_s, now) <= EVICTED_SHARE * plan.size


def _option(plan: PlacementPlan, match: Match, rank: Rank) -> Option:
    found = match.found(rank.cache)
    work = plan.state.estimates.work_of(found, plan.size)
    return Option(rank, work + fitted.REQUEST * rank.running, rank.last_chosen, found, 0.0, work)


def _load(rank: Rank) -> tuple[int, int]:
    return rank.running, rank.last_chosen


def _on(rank: Rank) -> Place:
    return Place(rank.replica, rank.number)
