"""Decides what is changed in a request before a replica gets it.

Without tenants that is only a model's alias, and fields that would make an engine contact another host.
"""

from __future__ import annotations

from hashlib import sha256

from capq.apis.body import to_number
from capq.apis.dialect import PLAIN
from capq.apis.editing import Edit
from capq.apis.endpoints import Endpoint
from capq.apis.errors import malformed
from capq.apis.http import Request, without
from capq.apis.openai import OPENAI
from capq.apis.parsing import BodySummary
from capq.protocol.messages import PoolRoute, TenantInfo
from capq.session.routes import RouteTable

PRIORITY_HEADER = b"x-vllm-priority"

# These are not in OpenAI's API, but take its `stream_options`.
_OWN_ROUTES_WITH_USAGE = ("/inference/v1/generate",)


def must_read(routes: RouteTable, pool: PoolRoute, tenant: TenantInfo) -> bool:
    """Says whether a body may reach the pool only once capq has seen all its fields."""
    if tenant.name:
        return True
    return not pool.trust_clients and any(engine.unsafe_fields for engine in routes.facts(pool).engines)


def body_edit(
    routes: RouteTable, pool: PoolRoute, endpoint: Endpoint, summary: BodySummary, tenant: TenantInfo
) -> Edit:
    """Says how a body must change, if at all. Raises HttpError for one that might hide what has to."""
    edit = Edit(pool.aliases.get(summary.model, ""))
    # Behind an unknown prefix, `/generate` may mean anything, but a tenant's `/v1/messages` is what it seems.
    is_known = endpoint.is_route_under(pool.route_prefix) or (tenant.name and endpoint.dialect is not PLAIN)
    if not (is_known and endpoint.takes_slot):
        return edit
    if summary.is_opaque and must_read(routes, pool, tenant):
        raise malformed(
            "the body is not compressed as its Content-Encoding says,"
            " or has over a million values and is not strict JSON"
        )
    if summary.is_json:
        edit.dropped = () if pool.trust_clients else summary.unsafe_fields
        if tenant.name:
            _edit_for_tenant(edit, routes, pool, endpoint, summary, tenant)
    return edit


def _edit_for_tenant(
    edit: Edit,
    routes: RouteTable,
    pool: PoolRoute,
    endpoint: Endpoint,
    summary: BodySummary,
    tenant: TenantInfo,
) -> None:
    engines, priority = routes.facts(pool).engines, summary.priority
    if priority is not None and not pool.trust_clients:
        signs = {engine.priority_sign for engine in engines} or {-1, 1}
        if any(_is_above(sign * priority, tenant) for sign in signs):
            edit.dropped += ("priority",)
    if endpoint.dialect.stores_answers:
        edit.dropped += ("request_id",)  # vLLM would store the answer under it, perhaps over another's.
    # A request that waits for a pool's first replica cannot know yet which engine it will meet.
    may_meet_any = not engines and endpoint.dialect is not PLAIN and not routes.up(pool, "")
    if may_meet_any or any(engine.takes_cache_salt for engine in engines):
        edit.added["cache_salt"] = sha256(f"{tenant.cache_salt}:{summary.cache_salt}".encode()).hexdigest()
    takes_options = endpoint.dialect is OPENAI or endpoint.route in _OWN_ROUTES_WITH_USAGE
    is_uncounted = takes_options and endpoint.generates and summary.stream and not summary.wants_usage
    if is_uncounted and not (engines and all(engine.counts_unasked for engine in engines)):
        edit.added["stream_options"] = {"include_usage": True}
        edit.dropped += ("stream_options.continuous_usage_stats",)  # It would now put counts in every event.


def edit_headers(pool: PoolRoute, request: Request, endpoint: Endpoint, tenant: TenantInfo) -> None:
    must_follow = tenant.name or pool.stream_keep_alive_s or endpoint.dialect.stores_answers
    if must_follow and endpoint.takes_slot and b"accept-encoding" in request.fields:
        # capq can neither read a compressed answer nor add to it.
        request.headers = [*without(request.headers, [b"accept-encoding"]), (b"accept-encoding", b"identity")]
    if tenant.name and not pool.trust_clients and PRIORITY_HEADER in request.fields:
        values = (value for name, value in request.headers if name == PRIORITY_HEADER)
        if any(_is_above(-to_number(value), tenant) for value in values):
            request.headers = without(request.headers, [PRIORITY_HEADER])


def _is_above(priority: float, tenant: TenantInfo) -> bool:
    """Says whether a priority is past the tenant's ceiling, as NaN is. One step of it counts as one class."""
    return not priority <= tenant.max_priority
