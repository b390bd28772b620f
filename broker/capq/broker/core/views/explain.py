"""Puts into words why a request went where it did."""

from __future__ import annotations

from typing import Any

from capq.broker.core.ledger import LeaseRecord
from capq.broker.core.placement.plan import Option, PlacementPlan
from capq.broker.core.queue.queue import Queue
from capq.protocol.messages import DECODE, RESUMING_PRIORITY, UINT32_MAX

MAX_REASON_LENGTH = 256
NOMINAL_WORK_S = 1e-5  # Costs are shown at this speed until one is learned.

Fields = dict[str, Any]
"""The fields of a message of broker.proto, by name."""


def explanation(lease: LeaseRecord, queue: Queue | None, now: float) -> Fields:
    plan, queue = lease.plan, queue if queue and lease in queue.waiting else None
    placed = lease.prefill.plan if lease.prefill else plan
    return {
        **legs(lease),
        "request_id": lease.acquire.request_id,
        "pool": lease.acquire.pool,
        "state": lease.state,
        "waited_s": lease.waited_s(now),
        "place_in_queue": queue.place_of(lease) if queue else 0,
        "prefill_s": _prefill_s(lease.prefill, now) if lease.prefill else None,
        "replica": lease.replica.url if lease.replica else "",
        "why_there": _why_there(plan) if lease.replica and lease.pool else "",
        "candidates": [_candidate(option, placed) for option in placed.options] if placed else [],
        "prompt_tokens": tokens_in(plan.size, plan) if plan else 0,
        "outcome": lease.release.outcome.value if lease.release else 0,
    }


def legs(lease: LeaseRecord) -> Fields:
    """Says how a lease stands to the other legs of its request."""
    return {
        "resumed": lease.acquire.priority == RESUMING_PRIORITY,
        "not_resumed": lease.release.not_resumed[:MAX_REASON_LENGTH] if lease.release else "",
        "prefill_replica": lease.prefill.replica.url if lease.prefill and lease.prefill.replica else "",
    }


def tokens_in(size: int, plan: PlacementPlan) -> int:
    return min(round(size / plan.state.estimates.bytes_per_token.value), UINT32_MAX)


def _prefill_s(prefill: LeaseRecord, now: float) -> float:
    return (now if prefill.state == "running" else prefill.ended_at) - prefill.wait_ended_at


def _why_there(plan: PlacementPlan | None) -> str:
    if plan is None:
        return "it is the pool's fallback server, where a request takes no slot"
    if plan.acquire.replica:
        return "the request named this replica"
    if plan.is_handed_over:
        return "it had the least context to decode, and another replica computed the prompt"
    if plan.rank and plan.rank.replica.role == DECODE:
        return "it computed the prompt itself, since a handover was not possible or would have taken longer"
    if plan.state.pool.settings.placement == "round-robin":
        return "it was next in turn"
    if plan.zone_decided:
        return f"it is in the frontend's zone, {plan.zone}, and cost little more than the best elsewhere"
    at_home = plan.home is plan.rank
    if not plan.options:
        return "its conversation was there" if at_home else "it had the least load for its capacity"
    if len(plan.options) == 1 and plan.is_outside:
        return "it was the only replica with both a free slot and a place for the conversation"
    if len(plan.options) == 1:
        return "it was the only replica with a free slot that could serve the request"
    if plan.cached > plan.shared:
        return f"it had the lowest cost, with {plan.cached / plan.size:.0%} of the prompt cached"
    if at_home:
        return "it had the lowest cost, and its conversation was there"
    if any(_cached(option, plan) > plan.shared for option in plan.options):
        return (
            "it had the lowest cost: recomputing there was cheaper than the load where the prompt was cached"
        )
    beyond = " beyond a prefix that many conversations share" if plan.shared else ""
    return f"it had the lowest cost, and no replica had the prompt cached{beyond}"


def _cached(option: Option, plan: PlacementPlan) -> int:
    return plan.state.estimates.hits.expected(option.found)


def _candidate(option: Option, plan: PlacementPlan) -> Fields:
    work_s = plan.state.estimates.first_token.slope or NOMINAL_WORK_S
    return {
        "replica": option.rank.replica.url,
        "rank": option.rank.number,
        "cached_tokens": tokens_in(_cached(option, plan), plan),
        "cost_s": option.cost * work_s,
        "wait_s": option.wait * work_s,
        "prefill_s": option.prefill * work_s,
        "decode_s": (option.cost - option.wait - option.prefill) * work_s,
    }
