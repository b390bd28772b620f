"""What each engine would cost a request. Costs are in units of prefill work (see estimates.py)."""

from __future__ import annotations

import math
from itertools import islice
from typing import Final

from capq.broker.core.placement import zones
from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.estimates import STEP_WORK, Estimates, prefill_work
from capq.broker.core.placement.plan import Option, PlacementPlan
from capq.broker.core.placement.rank import Rank

# The weights come from the sweep in benchmarks/routing/simulated.py.
RECOMPUTE: Final = 4.0  # prefill also delays all that come after it, so it counts for more than a wait does
EVICTION: Final = 14.0  # for each byte of `eviction_harm`
DECODE: Final = 0.025  # for each byte of context that is being decoded
REQUEST: Final = 50.0  # for each running request, on top of that
# How much more load a conversation puts up with to stay where it is. Near-ties would scatter it otherwise,
# and a cache that was given up for lost would never be found to hit.
HOME_LOAD: Final = 1000.0
HOME_LOAD_PER_BYTE: Final = 0.1

MAX_VICTIMS: Final = 16


def options(plan: PlacementPlan, match: Match, ranks: list[Rank], now: float) -> list[Option]:
    """Costs each rank, and puts the cheapest first."""
    estimates, size, shared = plan.state.estimates, match.size, match.shared
    cold_work = prefill_work(shared, size)  # what is worth copying counts as cached everywhere
    result: list[Option] = []
    for rank in ranks:
        found, slowness = match.found(rank.cache), rank.slowness
        is_warm = found.in_kv + found.below > shared
        work = min(cold_work, estimates.work_of(found, size)) if is_warm else cold_work
        prefill = work * (RECOMPUTE - 1 + slowness)
        wait = _wait(plan, match, rank, now) if estimates.work_s else rank.backlog
        load = wait + (DECODE * rank.context + REQUEST * rank.running) * slowness
        if rank is not plan.home:
            result.append(Option(rank, load + prefill, rank.last_chosen, found, wait, prefill))
        elif (load := load - (HOME_LOAD + HOME_LOAD_PER_BYTE * size)) > 0:
            result.append(Option(rank, load + prefill, 0, found, min(wait, load), prefill))
        else:
            result.append(Option(rank, prefill, 0, found, 0.0, prefill))
    result.sort()
    if estimates.work_s and size > STEP_WORK:
        _add_evictions(plan, result, shared, now)
    return result


def _add_evictions(plan: PlacementPlan, options: list[Option], shared: int, now: float) -> None:
    """Adds what each option would evict. That is slow to find, so those that cannot win go without it."""
    estimates, out_of_reach = plan.state.estimates, math.inf
    # What it has waited counts as paid, or it could wait for ever where it harms nobody.
    paid = (now - plan.arrived_at) / estimates.work_s
    for option in options:
        if option.cost > out_of_reach:
            break
        harm = eviction_harm(option.rank, plan.size - max(option.found.in_kv, shared), estimates, now)
        if (extra := EVICTION * harm - paid) > 0:
            option.cost += extra
            option.prefill += extra
        out_of_reach = min(out_of_reach, zones.most_cost(option.cost) if plan.zone else option.cost)
        if not (harm or plan.zone):
            break
    options.sort()


def is_unrivalled(options: list[Option]) -> bool:
    """Says whether the first would stay the cheapest even if all the others fell idle."""
    return all(options[0].cost < other.prefill for other in options[1:])


def memory_lacking(match: Match, rank: Rank, estimates: Estimates) -> float:
    """Says how many bytes of running prompts must finish before this one fits beside the rest."""
    if not (rank.kv_tokens and rank.running):
        return 0.0
    for_prompts = rank.kv_tokens - (rank.running + 1) * estimates.output_tokens.value
    lacking = rank.cache.pinned + match.size - for_prompts * estimates.bytes_per_token.value
    return max(0.0, lacking - match.pinned(rank.cache)) if lacking > 0 else 0.0


def eviction_harm(rank: Rank, needed: int, estimates: Estimates, now: float) -> float:
    """Estimates the bytes that a prompt would evict and that will be wanted again.

    Recomputing them evicts others in turn. That is what makes a cache thrash, and it happens only as
    far as conversations return at all. What only sinks to host memory is no loss.
    """
    rates = estimates.hits.rates
    if not (loss := rates[0] - rates[1]):
        return 0.0
    excess = min(needed, rank.cache.used + needed - rank.cache_tokens * estimates.bytes_per_token.value)
    if excess <= 0:
        return 0.0
    warm, gone = 0.0, rank.cache.overflow
    for entry in islice(rank.cache.entries, MAX_VICTIMS):
        if excess <= 0:
            break
        if not entry.running:
            size, gone = max(0.0, entry.size - gone), 0.0
            chance = 1.0 if entry.awaited else estimates.chance_of_return(now - entry.used_at)
            warm += chance * min(excess, size)
            excess -= size
    return warm * loss * estimates.returning.value


def _wait(plan: PlacementPlan, match: Match, rank: Rank, now: float) -> float:
    """Estimates the wait for the prefill ahead, for a slot, for KV memory, and for earlier waiters."""
    estimates = plan.state.estimates
    wait = rank.ahead(estimates.work_s, now) * rank.slowness if rank.backlog else 0.0
    turnover = estimates.running_s.value / estimates.work_s
    if not rank.has_room or rank.replica in plan.crowded:
        wait += turnover / max(1, rank.running)
    if lacking := memory_lacking(match, rank, estimates):
        rivals = rank.awaited - (plan.size if plan.awaits and plan.awaits.owner is rank else 0)
        wait += turnover * max(1 / rank.running, (lacking + rivals) / (rank.cache.pinned + lacking))
    return wait + rank.promised if wait else 0.0
