"""What each engine would cost a request. Costs are in units of prefill work (see estimates.py)."""

from __future__ import annotations

import math

from capq.broker.core.placement import fitted, zones
from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.cache_aware import evictions
from capq.broker.core.placement.estimates import STEP_WORK, Estimates, prefill_work
from capq.broker.core.placement.plan import Option, PlacementPlan
from capq.broker.core.placement.rank import Rank


def options(plan: PlacementPlan, match: Match, ranks: list[Rank], now: float) -> list[Option]:
    """Costs each rank, and puts the cheapest first."""
    estimates, size, shared = plan.state.estimates, match.size, match.shared
    cold_work = prefill_work(shared, size)  # what is worth copying counts as cached everywhere
    result: list[Option] = []
    for rank in ranks:
        found, slowness = match.found(rank.cache), rank.slowness
        is_warm = found.in_kv + found.below > shared
        work = min(cold_work, estimates.work_of(found, size)) if is_warm else cold_work
        prefill = work * (fitted.RECOMPUTE - 1 + slowness)
        wait = _wait(plan, match, rank, now) if estimates.work_s else rank.backlog
        load = wait + (fitted.DECODE * rank.context + fitted.REQUEST * rank.running) * slowness
        if rank is not plan.home:
            result.append(Option(rank, load + prefill, rank.last_chosen, found, wait, prefill))
        elif (load := load - (fitted.HOME_LOAD + fitted.HOME_LOAD_PER_BYTE * size)) > 0:
            result.append(Option(rank, load + prefill, 0, found, min(wait, load), prefill))
        else:
            result.append(Option(rank, prefill, 0, found, 0.0, prefill))
    result.sort()
    if estimates.work_s and size > STEP_WORK:
        _add_evictions(plan, result, now)
    return result


def _add_evictions(plan: PlacementPlan, options: list[Option], now: float) -> None:
    """Adds what each option would evict. That is slow to find, so those that cannot win go without it."""
    estimates, out_of_reach = plan.state.estimates, math.inf
    # What it has waited counts as paid, or it could wait for ever where it harms nobody.
    paid = (now - plan.arrived_at) / estimates.work_s
    for option in options:
        if option.cost > out_of_reach:
            break
        # Computing that again evicts others in turn, as far as conversations return at all.
        harm = evictions.harm(plan, option.found, option.rank, math.inf, now) * estimates.returns.again
        if (extra := fitted.EVICTION * harm - paid) > 0:
            option.cost += extra
            option.prefill += extra
        out_of_reach = min(out_of_reach, zones.most_cost(option.cost) if plan.zone else option.cost)
        if not (harm or plan.zone):
            break
    options.sort()


def is_unrivalled(options: list[Option]) -> bool:
    """Says whether the first would stay the cheapest even if all the others fell idle."""
    return all(options[0].cost < other.prefill for other in options[1:])


def memory_lacking(match: Match, rank: Rank, estimates: Estimates, ahead: int = 0) -> float:
    """Says how many bytes of running prompts must finish before this one fits, after `ahead` bytes more."""
    if not (rank.kv_tokens and rank.running):
        return 0.0
    for_prompts = rank.kv_tokens - (rank.running + 1) * estimates.output_tokens.value
    lacking = rank.cache.pinned + ahead + match.size - for_prompts * estimates.bytes_per_token.value
    return max(0.0, lacking - match.pinned(rank.cache)) if lacking > 0 else 0.0


def _wait(plan: PlacementPlan, match: Match, rank: Rank, now: float) -> float:
    """Estimates the wait for the prefill ahead, for a slot, for KV memory, and for earlier waiters."""
    estimates = plan.state.estimates
    wait = rank.ahead(estimates.work_s, now) * rank.slowness if rank.backlog else 0.0
    turnover = estimates.running_s.value / estimates.work_s
    if not rank.has_room or rank.replica in plan.crowded:
        wait += turnover / max(1, rank.running)
    # A conversation that moves goes behind those that wait for that engine as their own.
    if lacking := memory_lacking(match, rank, estimates, 0 if rank is plan.home else rank.awaited):
        wait += turnover * max(1 / rank.running, lacking / max(rank.cache.pinned, plan.size, 1))
    return wait + rank.promised if wait else 0.0
