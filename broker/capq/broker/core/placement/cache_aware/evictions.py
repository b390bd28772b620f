"""What a prompt would push out of an engine's caches, and how much of that would be missed."""

from __future__ import annotations

from typing import Final

from capq.broker.core.placement.cache.hits import Found
from capq.broker.core.placement.cache.model import DEPTHS, CacheModel
from capq.broker.core.placement.cache.nodes import NOT_RESIDENT
from capq.broker.core.placement.plan import PlacementPlan
from capq.broker.core.placement.rank import Rank

MAX_VICTIMS: Final = 16


def harm(plan: PlacementPlan, found: Found, rank: Rank, within_s: float, now: float) -> float:
    """Estimates the bytes that a request would evict, and that will be wanted again within some time.

    What only sinks to host memory is no loss, so each depth counts by how much less the next one hits.
    """
    estimates, cache = plan.state.estimates, rank.cache
    rates, size = estimates.hits.rates, rank.cache_tokens * estimates.bytes_per_token.value
    if plan.is_batch:  # It must not be the one to find out whether there is a cache below.
        rates = [rate * (depth <= estimates.hits.deepest_seen) for depth, rate in enumerate(rates)]
    total = used = 0.0
    for depth in range(DEPTHS):
        used += cache.used_at[depth] if depth else cache.used
        if loss := rates[depth] - (rates[depth + 1] if depth + 1 < DEPTHS else 0.0):
            needed = plan.size - max(plan.shared, found.in_kv + (found.below if found.depth <= depth else 0))
            total += loss * _wanted(plan, cache, depth, min(needed, used + needed - size), within_s, now)
        size *= 2
    return total


def _wanted(
    plan: PlacementPlan, cache: CacheModel, depth: int, excess: float, within_s: float, now: float
) -> float:
    """Weighs the oldest `excess` bytes of a depth by the chance that their conversations return."""
    if excess <= 0:
        return 0.0
    wanted, gone = 0.0, 0.0 if depth else cache.overflow
    for victims, entry in enumerate(cache.entries_at[depth], 1):
        if not (entry.running or entry is plan.awaits):
            evicted, gone = min(excess, max(0.0, entry.size - gone)), 0.0
            if entry.resident_since != NOT_RESIDENT and entry.priority >= plan.acquire.priority:
                chance = 1.0 if entry.awaited else plan.state.estimates.returns.chance(entry, within_s, now)
                wanted += chance * evicted
            excess -= evicted
        if excess <= 0 or victims == MAX_VICTIMS:
            break
    return wanted
