"""What each engine would cost a request. Costs are in units of prefill work (see estimates.py)."""

from __future__ import annotations

from itertools import islice
from operator import attrgetter

from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.estimates import STEP_WORK, Estimates, prefill_work
from capq.broker.core.placement.plan import Option
from capq.broker.core.placement.rank import Rank

# The weights come from `capq simulate`, over both public traces, several fleets and synthetic chats.
RECOMPUTE = 4.0  # prefill also delays all that come after it, so it counts for more than a wait does
EVICTION = 14.0  # for each byte of `eviction_harm`
DECODE = 0.025  # for each byte of context that is being decoded
REQUEST = 50.0  # for each running request, on top of that
# How much more load a conversation puts up with to stay where it is. Near-ties would scatter it otherwise.
HOME_LOAD, HOME_LOAD_PER_BYTE = 1000.0, 0.1

USABLE_KV = 0.97
MAX_VICTIMS = 16


def options(
    match: Match, ranks: list[Rank], home: Rank | None, estimates: Estimates, now: float
) -> list[Option]:
    """Costs each rank, and puts the cheapest first."""
    size, shared = match.size, match.shared
    cold_work = prefill_work(shared, size)  # what is worth copying counts as cached everywhere
    result: list[Option] = []
    for rank in ranks:
        cached, slowness = match.cached(rank.cache), rank.slowness
        prefill = (prefill_work(cached, size) if cached > shared else cold_work) * (RECOMPUTE - 1 + slowness)
        if estimates.work_s:
            wait = _wait(match, rank, estimates, now)
            if size > STEP_WORK:
                prefill += EVICTION * eviction_harm(rank, size - max(cached, shared), estimates, now)
        else:
            wait = rank.backlog
        load = wait + (DECODE * rank.context + REQUEST * rank.running) * slowness
        if rank is not home:
            result.append(Option(rank, load + prefill, rank.last_chosen, cached, wait, prefill))
        elif (load := load - (HOME_LOAD + HOME_LOAD_PER_BYTE * size)) > 0:
            result.append(Option(rank, load + prefill, 0, cached, min(wait, load), prefill))
        else:
            result.append(Option(rank, prefill, 0, cached, 0.0, prefill))
    result.sort(key=attrgetter("cost", "tie_break"))
    return result


def is_unrivalled(options: list[Option]) -> bool:
    """Says whether the first would stay the cheapest even if all the others fell idle."""
    return all(options[0].cost < other.prefill for other in options[1:])


def memory_lacking(match: Match, rank: Rank, estimates: Estimates) -> float:
    """Says how many bytes of running prompts must finish before this one fits beside the rest."""
    if not (rank.kv_tokens and rank.running):
        return 0.0
    for_prompts = rank.kv_tokens * USABLE_KV - (rank.running + 1) * estimates.output_tokens.value
    lacking = rank.cache.pinned + match.size - for_prompts * estimates.bytes_per_token.value
    return max(0.0, lacking - match.pinned(rank.cache)) if lacking > 0 else 0.0


def eviction_harm(rank: Rank, needed: int, estimates: Estimates, now: float) -> float:
    """Estimates the bytes that a prompt would evict and that will be wanted again.

    Recomputing them evicts others in turn. That is what makes a cache thrash, and it happens only as
    far as conversations return at all.
    """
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
    return warm * estimates.returning.value


def _wait(match: Match, rank: Rank, estimates: Estimates, now: float) -> float:
    """Estimates the wait for the prefill ahead, for a token, for KV memory, and for earlier waiters."""
    wait = rank.ahead(estimates.work_s, now) * rank.slowness if rank.backlog else 0.0
    turnover = estimates.running_s.value / estimates.work_s
    if not rank.has_room:
        wait += turnover / max(1, rank.running)
    if lacking := memory_lacking(match, rank, estimates):
        wait += turnover * max(1 / rank.running, lacking / (rank.cache.pinned + lacking))
    return wait + rank.promised if wait else 0.0
