"""Keeps the caches from thrashing when a pool's conversations outgrow them.

A conversation is a resident while a cache has it. One that returns to find itself evicted would evict another
in turn, and so on, until the engines did little but compute prompts again. So it waits in line until an
engine has room for it, and the residents go on at full speed. A first turn never waits for that.

The line's order is the queue's business (queue/line.py). This module says who joins it, and for how long.
"""

from __future__ import annotations

from typing import Final

from capq.broker.core.placement import fitted
from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.cache_aware import costs, evictions, patience
from capq.broker.core.placement.plan import Hold, HoldReason, PlacementPlan, PoolState
from capq.broker.core.placement.rank import Rank

# These bound what any conversation meets, so they are chosen and not fitted.
SHORT_SHARE: Final = 0.02  # Of one KV memory. A prompt that takes less never waits in line.
LONG_PAUSE_FILLS: Final = 1.5  # Nor does a conversation that pauses for so long.
SPREAD: Final = 0.25  # Waits end up to this share sooner. Those that went at once would evict one another.
LONG_WAIT_FILLS: Final = 8.5  # The longest wait in line, unless that would take more than MOST_TURNOVER.
MOST_TURNOVER: Final = 1 / 6  # The share of the engines' time that may go to changing residents.
STAY_WAITS: Final = 2.0  # While the line has long waits, a resident stays for so many of those.


def needs_place(plan: PlacementPlan, match: Match, now: float) -> bool:
    """Says whether a returning conversation has lost its place, or must give it up, and can wait for one."""
    state = plan.state
    if not plan.is_outside:
        lost = plan.repeated - max(match.shared, state.estimates.hits.expected(match.longest_found()))
        has_lost_place = lost > fitted.LOST_SHARE * plan.size
        if not ((has_lost_place or _has_had_turn(plan, now)) and _pays(plan)):
            return False
        if plan.size - match.shared < SHORT_SHARE * state.kv_size():
            return False
        plan.is_outside = True
    return now < last_moment(plan)


def with_room(plan: PlacementPlan, match: Match, ranks: list[Rank], now: float) -> list[Rank]:
    """Lists the ranks on which a conversation would evict next to nothing of the residents."""
    if plan.state.line.size and not plan.is_first_in_line:
        return []
    return [rank for rank in ranks if _has_room(plan, match, rank, now)]


def hold(plan: PlacementPlan, now: float) -> Hold:
    """Keeps a conversation in line. Only the first looks for room, at each event and as residents idle."""
    result = Hold(HoldReason.PLACE, last_moment(plan))
    if plan.is_first_in_line:
        result.until = min(result.until, now + plan.state.estimates.recompute_s(plan.size))
    else:
        result.parks = True
    plan.shortfall = plan.state.shortfall(0 if plan.line_size else plan.size - plan.shared)
    return result


def last_moment(plan: PlacementPlan) -> float:
    """Says when a conversation goes whatever it evicts. Those that it evicts then take their turn in line."""
    wait_s = min(_wait_s(plan), patience.last_moment(plan) - plan.arrived_at)
    return plan.arrived_at + wait_s * (1 - SPREAD * plan.haste)


def _wait_s(plan: PlacementPlan) -> float:
    """Gives the longest wait in line. In each such time, the engines spend `line_s` on changing residents."""
    state = plan.state
    line_s = state.estimates.recompute_s(max(state.line.size, plan.size)) / state.rank_count()
    wait_s = min(line_s / fitted.USUAL_TURNOVER, max(long_wait_s(state), line_s / MOST_TURNOVER))
    return wait_s * state.line.crowding(plan.tenant)  # So tenants get places in the ratio of their weights.


def _pays(plan: PlacementPlan) -> bool:
    """Says whether a place is worth a wait. It is no use to a conversation that pauses until it is evicted.

    Residents get more turns done than engines that compute every prompt anew, if most return within a fill.
    """
    fill_s = _fill_s(plan.state)
    return plan.pause_s < LONG_PAUSE_FILLS * fill_s and plan.state.estimates.returns.are_likely(fill_s)


def _has_room(plan: PlacementPlan, match: Match, rank: Rank, now: float) -> bool:
    # Where residents wait for KV memory already, one more would only make them wait until they were evicted.
    if costs.memory_lacking(match, rank, plan.state.estimates, rank.awaited):
        return False
    # An eviction costs the time of all that runs there. So an engine with little to do protects little.
    within_s = fitted.HORIZON * plan.state.estimates.recompute_s(rank.context + plan.size)
    harm = evictions.harm(plan, match.found(rank.cache), rank, within_s, now)
    return harm <= fitted.HARMLESS_SHARE * plan.size


def _has_had_turn(plan: PlacementPlan, now: float) -> bool:
    """Says whether a resident must make way. One that never pauses would never be the one to be evicted.

    The longer the line, the longer its waits, and the shorter each stay must be. So their product is bounded.
    """
    longest_wait_s = plan.state.line.longest_wait_s(now)
    return max(0.0, now - plan.resident_since) * longest_wait_s > STAY_WAITS * long_wait_s(plan.state) ** 2


def long_wait_s(state: PoolState) -> float:
    return LONG_WAIT_FILLS * _fill_s(state)


def _fill_s(state: PoolState) -> float:
    """Gives the time in which an engine computes as much text as its caches hold."""
    return state.estimates.recompute_s(state.kv_size() * state.estimates.hits.reach())
