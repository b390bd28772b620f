"""Chooses the engine that costs a request least, and decides whether the request should wait for it."""

from __future__ import annotations

from typing import Final

from capq.broker.core.fleet.members import Replica, Replicas
from capq.broker.core.placement import plain, zones
from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.cache_aware import costs, holding, residence
from capq.broker.core.placement.estimates import STEP_WORK
from capq.broker.core.placement.index import Index
from capq.broker.core.placement.plan import Hold, HoldReason, Option, Place, PlacementPlan, PoolState
from capq.broker.core.placement.rank import Rank
from capq.protocol.messages import RESUMING_PRIORITY

LARGE_POOL: Final = 32  # With more replicas, events are too many to cost the held waiters again at each.
OPTIONS_KEPT: Final = 4  # For Explain.


def cache_aware(plan: PlacementPlan, eligible: Replicas, index: Index, now: float) -> Place | Hold:
    state, estimates = plan.state, plan.state.estimates
    if plan.acquire.conversation:
        plan.home = index.home_of(plan.acquire.conversation)
    if not plan.tip:
        return plain.least_loaded(plan, eligible, index, now)

    # The client of a stream that is being resumed is in the middle of an answer.
    may_wait = state.waiting <= state.pool.settings.max_waiting and plan.acquire.priority != RESUMING_PRIORITY
    if may_wait and plan.line_size and not plan.is_first_in_line and now < residence.last_moment(plan):
        return residence.hold(plan, now)
    may_hold = may_wait and bool(estimates.first_token.slope)
    free = _free_replicas(plan, eligible, index, now)
    all_ranks = [rank for replica in free for rank in index[replica]]
    # A free replica that is one rank has room in it.
    ranks = all_ranks if len(all_ranks) == len(free) else [rank for rank in all_ranks if rank.has_room]
    if may_hold and len(eligible) > LARGE_POOL and (hold := _hold_while_all_are_busy(plan, ranks, now)):
        return hold
    if may_wait:
        plan.offered_at = min(plan.offered_at, now)

    match = Match(plan.tip, len(eligible))
    named_home = plan.home if plan.acquire.conversation else None
    plan.home, plan.shared = named_home or match.home, match.shared
    if len(free) < len(eligible) or len(ranks) < len(all_ranks) or plan.crowded:
        _add_holders(ranks, plan, match, eligible, now if may_hold else None)
    if may_wait and plan.repeated and residence.needs_place(plan, match, now):
        ranks = residence.with_room(plan, match, ranks, now)
        if not ranks:
            return residence.hold(plan, now)
    options = costs.options(plan, match, ranks, now)
    if plan.zone:
        plan.zone_decided = options[0].rank is not named_home and zones.put_local_first(options, plan.zone)
    best = options[0]
    plan.options = options[:OPTIONS_KEPT]
    plan.expect(best.found)
    if may_hold and (hold := holding.hold(plan, match, best.rank, now)):
        return _with_parking(hold, plan, options, now, is_large=len(eligible) > LARGE_POOL)
    if may_wait and not may_hold and (hold := holding.hold_without_streams(plan, match, best.rank, now)):
        return hold
    return Place(best.rank.replica, best.rank.number)


def _free_replicas(plan: PlacementPlan, eligible: Replicas, index: Index, now: float) -> list[Replica]:
    free = plain.sample_free(plan.state, eligible, plan.zone)
    if plan.state.eased and (clear := _clear_replica(plan.state, eligible, index, now)) and clear not in free:
        free.append(clear)
    return free


def _clear_replica(state: PoolState, eligible: Replicas, index: Index, now: float) -> Replica | None:
    """Finds one that could start a prefill now. In a large, busy pool a sample would seldom have it."""
    while state.eased:
        del state.eased[replica := next(iter(state.eased))]
        ranks = index[replica] if replica in eligible and replica.has_room else ()
        if any(holding.clear_at(rank, state.estimates) <= now + holding.TIMER_S for rank in ranks):
            state.eased[replica] = None
            return replica
    return None


def _hold_while_all_are_busy(plan: PlacementPlan, ranks: list[Rank], now: float) -> Hold | None:
    """Keeps a waiter held, without costing it again, while every free replica is busy with other prompts."""
    last = plan.hold
    if not (last and last.reason is HoldReason.PREFILL and not last.parks and now < last.until):
        return None
    clear_at = min(holding.clear_at(rank, plan.state.estimates) for rank in ranks)
    return Hold(HoldReason.ALL_BUSY, min(clear_at, last.until)) if clear_at > now + holding.TIMER_S else None


def _add_holders(
    ranks: list[Rank], plan: PlacementPlan, match: Match, eligible: Replicas, now: float | None
) -> None:
    """Adds the ranks that have the prompt. With `now`, a full one counts while it is worth a wait."""
    holders = match.owners(plan.state.estimates.hits.rates)
    for rank in [plan.home, *holders] if plan.home else holders:
        is_crowded = rank.replica in plan.crowded
        if (
            rank in ranks
            or not (rank.replica in eligible or is_crowded)
            or rank.number in rank.replica.shut_ranks
        ):
            continue
        has_room = rank.has_room and not is_crowded
        if has_room or (now is not None and now < holding.slot_deadline(plan, match, rank)):
            ranks.append(rank)


def _with_parking(
    hold: Hold, plan: PlacementPlan, options: list[Option], now: float, *, is_large: bool
) -> Hold:
    """Has the waiter parked if only time, or a change at its best engine, is likely to end the hold."""
    waits_for_best = plan.cached > plan.shared and (is_large or costs.is_unrivalled(options))
    if hold.reason is HoldReason.SLOT or waits_for_best:
        hold.parks = hold.awaits_rank = True
    elif hold.reason is HoldReason.MEMORY and plan.work > STEP_WORK and not plan.shares_queue:
        # Such waits are long, and it loses little if it looks elsewhere only once in each of its prefills.
        hold.parks = hold.awaits_rank = True
        hold.until = min(hold.until, now + plan.work * plan.state.estimates.work_s)
    return hold
