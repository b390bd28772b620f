"""Decides what a replica's copy of a request must have changed.

Without tenants or prices that is only a model's name, and fields that make an engine contact another host.
"""

from __future__ import annotations

from collections.abc import Collection
from itertools import product
from typing import Final

from capq.admission import caches
from capq.admission.request import ClientRequest
from capq.apis.body import to_number
from capq.apis.dialect import PLAIN
from capq.apis.editing import Edit
from capq.apis.http import Headers, without
from capq.apis.openai import OPENAI
from capq.engines import engine_named
from capq.engines.engine import Engine
from capq.protocol.messages import PoolRoute, ReplicaInfo, TenantInfo
from capq.session.routes import RouteTable, Target

PRIORITY_HEADER: Final = b"x-vllm-priority"
_ACCEPT_ENCODING: Final = frozenset([b"accept-encoding"])
OUTSIDE_ROUTER_PREFIX: Final = b"x-serve-router-"

# These are not in OpenAI's API, but take its `stream_options`.
_OWN_ROUTES_WITH_USAGE: Final = ("/inference/v1/generate",)
# Ollama reads a field's name in any case, so one of these could name a model that is not checked or priced.
_OTHER_CASES_OF_MODEL: Final = tuple(map("".join, product(*zip("model", "MODEL", strict=True))))[1:]


def must_read(routes: RouteTable, pool: PoolRoute, tenant: TenantInfo) -> bool:
    """Says whether a body may reach the pool only once capq has seen all its fields."""
    if tenant.name or pool.provider:
        return True
    return not pool.trust_clients and any(engine.unsafe_fields for engine in routes.facts(pool).engines)


def is_edited(pool: PoolRoute, request: ClientRequest) -> bool:
    """Says whether capq knows what the fields of a request's body mean to the pool."""
    endpoint = request.endpoint
    # Behind an unknown prefix, `/generate` may mean anything, but a tenant's `/v1/messages` is what it seems.
    seems_known = bool(request.tenant.name) and endpoint.dialect is not PLAIN
    return endpoint.takes_slot and (seems_known or endpoint.is_route_under(pool.route_prefix))


def body_edit(routes: RouteTable, request: ClientRequest, target: Target, info: ReplicaInfo) -> Edit | None:
    """Says how the body must change for a replica, if at all. Raises HttpError."""
    summary, pool = request.summary, target.pool
    if routes.shared:
        caches.check(routes, request, info)
    if not summary.size or not (
        request.tenant.name or summary.unsafe_fields or target.model != summary.model or routes.prices.listed
    ):
        return None
    edit = Edit(target.model if target.model != summary.model else "")
    if summary.is_json and is_edited(pool, request):
        edit.dropped = () if pool.trust_clients else summary.unsafe_fields
        # A server that capq does not know, such as a fallback, may stand before the pool's own engines.
        engine = engine_named(info.engine)
        engines: Collection[Engine] = [engine] if engine.name else routes.facts(pool).engines
        if request.tenant.name:
            edit.added |= caches.fields_for(routes, request, target, info, engines)
            _edit_for_tenant(edit, request, target, engines)
        if request.tenant.name or routes.prices.listed:
            _ask_for_usage(edit, request, target, engines)
        if (request.tenant.models or routes.prices.listed) and any(each.model_fields for each in engines):
            checked = request.name_place.field if request.name_place else ""
            edit.dropped += tuple([each for each in _OTHER_CASES_OF_MODEL if each != checked])
    return edit or None


def _edit_for_tenant(edit: Edit, request: ClientRequest, target: Target, engines: Collection[Engine]) -> None:
    endpoint, summary, tenant = request.endpoint, request.summary, request.tenant
    if summary.priority is not None and not target.pool.trust_clients:
        signs = {engine.priority_sign for engine in engines} or {-1, 1}
        if any(_is_above(sign * summary.priority, tenant) for sign in signs):
            edit.dropped += ("priority",)
    if endpoint.dialect.stores_answers:
        edit.dropped += ("request_id",)  # vLLM would store the answer under it, perhaps over another's.


def _ask_for_usage(edit: Edit, request: ClientRequest, target: Target, engines: Collection[Engine]) -> None:
    endpoint, summary = request.endpoint, request.summary
    takes_options = endpoint.dialect is OPENAI or endpoint.route in _OWN_ROUTES_WITH_USAGE
    is_uncounted = takes_options and endpoint.generates and summary.stream and not summary.wants_usage
    counts_unasked = engines and not target.is_fallback and all(engine.counts_unasked for engine in engines)
    if is_uncounted and not counts_unasked:
        edit.added["stream_options"] = {"include_usage": True}
        edit.dropped += ("stream_options.continuous_usage_stats",)  # It would now put counts in every event.


def headers_for(pool: PoolRoute, request: ClientRequest) -> Headers:
    """Gives those of the client's headers that may reach a pool."""
    headers, fields, endpoint, tenant = request.headers, request.head.fields, request.endpoint, request.tenant
    must_follow = tenant.name or pool.stream_keep_alive_s or endpoint.dialect.stores_answers
    if must_follow and endpoint.takes_slot and b"accept-encoding" in fields:
        # capq can neither read a compressed answer nor add to it.
        headers = [*without(headers, _ACCEPT_ENCODING), (b"accept-encoding", b"identity")]
    if tenant.name and not pool.trust_clients and PRIORITY_HEADER in fields:
        values = (value for name, value in headers if name == PRIORITY_HEADER)
        if any(_is_above(-to_number(value), tenant) for value in values):
            headers = without(headers, [PRIORITY_HEADER])
    if pool.outside_router:  # Its replicas trust these headers, so no client may set one.
        headers = [each for each in headers if not each[0].startswith(OUTSIDE_ROUTER_PREFIX)]
    return headers


def _is_above(priority: float, tenant: TenantInfo) -> bool:
    """Says whether a priority is past the tenant's ceiling, as NaN is. One step of it counts as one class."""
    return not priority <= tenant.max_priority
