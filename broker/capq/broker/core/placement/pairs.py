"""Chooses the decode replica of a request whose prompt another replica may compute."""

from __future__ import annotations

from capq.broker.core.fleet.members import Replica, Replicas
from capq.broker.core.placement import plain
from capq.broker.core.placement.cache.match import Match
from capq.broker.core.placement.cache_aware.costs import memory_lacking
from capq.broker.core.placement.estimates import Estimates, prefill_work
from capq.broker.core.placement.index import Index
from capq.broker.core.placement.plan import PlacementPlan
from capq.broker.core.placement.rank import Rank
from capq.engines import engine_named


def choose_decoder(
    plan: PlacementPlan, decoders: Replicas, index: Index, decoding: Estimates
) -> tuple[Rank, int] | None:
    """Gives a rank, and how much of the prompt it has. Gives None if no free one has the KV memory.

    Each token costs an engine by the context that it holds, and each byte that it lacks must be fetched.
    """
    free = plain.sample_free(plan.state, decoders, plan.zone)
    ranks = [rank for replica in free for rank in index[replica] if rank.has_room]
    if not plan.tip:
        return min(ranks, key=lambda rank: (rank.running, rank.last_chosen)), 0
    match = Match(plan.tip, len(decoders))
    roomy = (rank for rank in ranks if not memory_lacking(match, rank, decoding))
    cached = {rank: match.found(rank.cache).in_kv for rank in roomy}
    best = min(
        cached, key=lambda rank: (rank.context - cached[rank], rank.running, rank.last_chosen), default=None
    )
    return (best, cached[best]) if best else None


def splits(plan: PlacementPlan, decoder: Replica, cached_on_decoder: int) -> bool:
    """Says whether a request is split: where there is a choice, if its own prefill would outlast a handover.

    Until both times are learned it is, since that is what the replicas were set apart for.
    """
    if not engine_named(decoder.facts.engine).decodes_alone:
        return decoder.needs_prefiller
    state = plan.state
    own_s = prefill_work(cached_on_decoder, plan.size) * state.estimates.work_s
    return not (plan.tip and state.estimates.work_s) or own_s > state.handover_s.value
