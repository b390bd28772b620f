"""Puts into words why a request waited, and why it went where it did."""

from __future__ import annotations

from typing import cast

from capq.broker.core.broker import Broker
from capq.broker.core.ledger import Lease
from capq.broker.core.placement.estimates import Estimates
from capq.broker.core.placement.plan import Hold, Option, Plan
from capq.v1 import broker_pb2, session_pb2

NOTICEABLE_WAIT_S = 0.001
NOMINAL_WORK_S = 1e-5  # costs are shown at this speed until one is learned; their order does not depend on it

_HOLDS = {
    Hold.PREFILL: "its best replica, {}, was busy with other prompts; cheaper prompts go first",
    Hold.SLOT: "{} had its prompt cached but no free slot, and waiting cost less than recomputing",
    Hold.MEMORY: "its best replica, {}, had no room in its KV memory",
    Hold.WARM_CACHES: "it would have evicted conversations that were about to return to {}",
}


def explain(broker: Broker, lease: Lease, now: float) -> broker_pb2.ExplainResponse:
    plan, pool = lease.plan or Plan(), lease.pool
    estimates = pool.estimates if pool else Estimates()
    waiting = lease.state == "waiting"
    waited_s = (now if waiting else lease.wait_ended_at) - lease.arrived_at
    return broker_pb2.ExplainResponse(
        request_id=lease.acquire.request_id,
        pool=lease.acquire.pool,
        state=lease.state,
        waited_s=waited_s,
        place_in_queue=pool.place_of(lease) if pool and lease.lane else 0,
        why_waited=lease.refusal or _why_waited(broker, lease, plan, waited_s),
        replica=lease.replica.url if lease.replica else "",
        why_there=_why_there(lease, plan),
        candidates=[_candidate(option, estimates) for option in plan.options],
        prompt_tokens=tokens_in(plan.size, estimates),
        outcome=outcome_of(lease),
    )


def outcome_of(lease: Lease) -> session_pb2.Outcome.ValueType:
    return cast("session_pb2.Outcome.ValueType", lease.release.outcome.value if lease.release else 0)


def _why_waited(broker: Broker, lease: Lease, plan: Plan, waited_s: float) -> str:
    if plan.hold and plan.held_for:
        return _HOLDS[plan.hold].format(plan.held_for.replica.url)
    if lane := lease.lane:
        if broker.recovering:
            return "the broker has just started, and waits for frontends to declare what they run"
        if not lane.replicas:
            return "no replica that can serve it is up yet"
        if any(replica.has_room for replica in lane.replicas):
            return "other requests are ahead of it"
        return "every replica that can serve it is at its capacity"
    return "no replica that could serve it had a free slot" if waited_s >= NOTICEABLE_WAIT_S else ""


def _why_there(lease: Lease, plan: Plan) -> str:
    if not (lease.replica and lease.pool):
        return ""
    rule = lease.pool.settings.placement
    if lease.acquire.replica:
        return "the request named this replica"
    if rule == "round-robin":
        return "it was next in turn"
    if plan.zone_decided:
        zone = lease.session.zone
        return f"it is in the frontend's zone, {zone}, and cost little more than the best elsewhere"
    at_home = plan.home is plan.rank
    if not plan.options:
        return "its conversation was there" if at_home else "it had the least load for its capacity"
    if len(plan.options) == 1:
        return "it was the only replica with a free slot that could serve the request"
    if plan.cached > plan.shared:
        return f"it had the lowest cost, with {plan.cached / plan.size:.0%} of the prompt cached"
    if at_home:
        return "it had the lowest cost, and its conversation was there"
    if any(cached > plan.shared for _, _, _, cached, _, _ in plan.options):
        return (
            "it had the lowest cost: recomputing there was cheaper than the load where the prompt was cached"
        )
    beyond = " beyond a prefix that many conversations share" if plan.shared else ""
    return f"it had the lowest cost, and no replica had the prompt cached{beyond}"


def _candidate(option: Option, estimates: Estimates) -> broker_pb2.Candidate:
    cost, _, rank, cached, wait, prefill = option
    work_s = estimates.first_token.slope or NOMINAL_WORK_S
    return broker_pb2.Candidate(
        replica=rank.replica.url,
        rank=rank.number,
        cached_tokens=tokens_in(cached, estimates),
        cost_s=cost * work_s,
        wait_s=wait * work_s,
        prefill_s=prefill * work_s,
        decode_s=(cost - wait - prefill) * work_s,
    )


def tokens_in(size: int, estimates: Estimates) -> int:
    return min(round(size / estimates.bytes_per_token.value), 2**32 - 1)
