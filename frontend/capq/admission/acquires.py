"""Describes a request to the broker, for one of its targets."""

from __future__ import annotations

import math
from typing import Final

from capq.admission import caches, paths
from capq.admission.request import ClientRequest
from capq.apis.errors import HttpError, malformed
from capq.apis.http import Request
from capq.apis.jobs import JOBS
from capq.protocol.acquires import Prompt, build_acquire
from capq.protocol.keys import key_of
from capq.protocol.messages import BATCH_PRIORITY, PRIORITIES, UINT32_MAX, Acquire, PoolRoute, TenantInfo
from capq.session.routes import RouteTable, Target

# These name a conversation, the most specific first.
_CONVERSATION_HEADERS: Final[tuple[bytes, ...]] = (
    b"x-claude-code-session-id",
    b"thread-id",
    b"thread_id",
    b"x-openwebui-chat-id",
    b"x-session-id",
    b"session-id",
    b"session_id",
)


def acquire_for(routes: RouteTable, request: ClientRequest, target: Target) -> Acquire:
    """Builds the request for a lease at one target. Raises HttpError."""
    pool, head, endpoint, summary = target.pool, request.head, request.endpoint, request.summary
    prompt = summary.prompt or _prompt_without_text(request)
    if not prompt.size and endpoint.generates:  # It was too large to hash, or is in an unknown field.
        prompt.size, prompt.generates = min(summary.size, UINT32_MAX), True
    conversation = key_of(head.peer) if pool.affinity == "client-address" else named_conversation(head)
    acquire = build_acquire(pool, request.tenant, target.name, request.id, prompt, conversation)
    acquire.tokenless = paths.is_free(pool, head, endpoint)
    acquire.priority = priority_of(head, request.tenant)
    acquire.streaming = request.streams
    if request.key_id:
        acquire.key = request.key_id
    if request.tenant.budget_per and summary.is_json:
        acquire.body_bytes = min(summary.size, UINT32_MAX)
    if target.is_fallback:
        acquire.to_fallback, acquire.block_hashes, acquire.block_ends, acquire.pin = True, b"", b"", 0
        return acquire
    acquire.exclude = paths.lacking_route(routes, pool, endpoint, target.name)
    if pool.provider:  # Nobody can know its cache, or what it is busy with.
        acquire.block_hashes = acquire.block_ends = b""
    elif routes.shared:
        acquire.exclude += caches.unfit_replicas(routes, request, target)
        if caches.goes_without_cache(routes, request, target):
            acquire.block_hashes = acquire.block_ends = b""
    if endpoint.dialect.stores_answers and not head.is_preflight:
        acquire.pin = key_of(endpoint.stored_id) or summary.pin
    if routes.facts(pool).prefillers:
        acquire.splits = may_split(routes, pool, request) and not acquire.pin
        if prompt.has_choices and not (pool.trust_clients and summary.unsafe_fields):
            acquire.exclude += _unable_to_give_choices(routes, pool)
    if acquire.priority == BATCH_PRIORITY:
        acquire.is_preemptible = not (acquire.splits or pool.provider) and _may_be_repeated(request, pool)
    if pool.named_replicas and (name := head.fields.get(b"x-capq-replica")):
        acquire.replica, acquire.exclude = _named_replica(routes, pool, name), ()
    return acquire


def _may_be_repeated(request: ClientRequest, pool: PoolRoute) -> bool:
    """Says whether stopping a request would leave nothing behind, with its client or on its replica."""
    endpoint = request.endpoint
    if request.streams or request.runs_in_background or not request.body.is_complete:
        return False
    return endpoint.is_route_under(pool.route_prefix) and endpoint.dialect is not JOBS


def may_split(routes: RouteTable, pool: PoolRoute, request: ClientRequest) -> bool:
    """Says whether one replica can compute a request's prompt for another."""
    endpoint, summary = request.endpoint, request.summary
    if not summary.prompt or request.runs_in_background or not endpoint.is_route_under(pool.route_prefix):
        return False
    if pool.trust_clients and summary.unsafe_fields:  # Its client may hand it over itself.
        return False
    handovers = [engine.handover for engine in routes.facts(pool).engines if engine.handover]
    is_single = not summary.prompt.sequences
    return not summary.prompt.has_choices and any(
        endpoint.route in each.routes and (is_single or each.is_simultaneous) for each in handovers
    )


def priority_of(head: Request, tenant: TenantInfo) -> int:
    if (name := head.fields.get(b"x-capq-priority")) is None:
        return tenant.priority
    if (priority := PRIORITIES.get(name.decode("latin-1").lower())) is None:
        raise malformed(f"x-capq-priority must be one of: {', '.join(PRIORITIES)}")
    return min(priority, tenant.max_priority)


def sdk_timeout_s(head: Request) -> float:
    """Gives the timeout that OpenAI's and Anthropic's SDKs declare, or infinity."""
    declared = head.fields.get(b"x-stainless-read-timeout") or head.fields.get(b"x-stainless-timeout")
    try:
        seconds = float(declared) if declared else math.inf
    except ValueError:  # They write `None` and `NOT_GIVEN` too.
        return math.inf
    return seconds if seconds > 0 else math.inf


def _unable_to_give_choices(routes: RouteTable, pool: PoolRoute) -> tuple[str, ...]:
    """Lists the replicas that serve only what is split. Raises HttpError if the pool has no others."""
    answering = [url for url in pool.replicas if url not in routes.facts(pool).prefillers]
    unable = tuple(filter(routes.needs_prefiller, answering))
    if unable and len(unable) == len(answering):
        cause = "this model's prefill and decode replicas cannot make several choices; send `n` requests"
        raise HttpError(400, "choices_not_split", cause)
    return unable


def _prompt_without_text(request: ClientRequest) -> Prompt:
    """Describes a request that has no prompt to hash. Its size then stands for its tokens."""
    endpoint, summary = request.endpoint, request.summary
    if not endpoint.takes_slot:
        return Prompt()
    size = (
        min(request.head.length or summary.size, UINT32_MAX) if summary.is_json or endpoint.generates else 0
    )
    return Prompt(size=size, generates=endpoint.generates, sequences=summary.sequences)


def _named_replica(routes: RouteTable, pool: PoolRoute, name: bytes) -> str:
    if url := routes.named(pool, name.decode("latin-1")):
        return url
    raise HttpError(404, "unknown_replica", f"pool {pool.name!r} has no such x-capq-replica")


def named_conversation(head: Request) -> int:
    for header in _CONVERSATION_HEADERS:
        if name := head.fields.get(header):
            return key_of(name + head.fields.get(b"x-claude-code-agent-id", b""))  # Subagents differ.
    return 0
