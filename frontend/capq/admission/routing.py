"""Finds a request's pool, and builds what the broker is told about it."""

from __future__ import annotations

from urllib.parse import parse_qsl

from capq.admission import edits, paths
from capq.apis.body import model_name
from capq.apis.endpoints import Endpoint
from capq.apis.errors import HttpError, malformed
from capq.apis.grpc import GRPC
from capq.apis.http import Request, is_under
from capq.apis.parsing import BodySummary
from capq.protocol.acquires import Prompt, build_acquire
from capq.protocol.keys import key_of
from capq.protocol.messages import PRIORITIES, UINT32_MAX, Acquire, PoolRoute, TenantInfo
from capq.session.routes import Question, RouteTable

OUTSIDE_ROUTER_PREFIX = b"x-serve-router-"

# These name a conversation, the most specific first.
_CONVERSATION_HEADERS = (
    b"x-claude-code-session-id",
    b"thread-id",
    b"thread_id",
    b"x-openwebui-chat-id",
    b"x-session-id",
    b"session-id",
    b"session_id",
)


def reads_body(routes: RouteTable, endpoint: Endpoint) -> bool:
    """Says whether the body may have a prompt, or a model that decides where the request goes."""
    if endpoint.kind or endpoint.dialect is GRPC:
        return endpoint.kind is not None
    pools = routes.under(endpoint.path)
    return len(pools) > 1 or any(map(routes.has_models, pools))


def model_decides_pool(routes: RouteTable, endpoint: Endpoint) -> bool:
    pools = routes.under(endpoint.path)
    return endpoint.takes_slot and len(pools) > 1 and any(map(routes.has_models, pools))


def needs_whole_body(
    routes: RouteTable, endpoint: Endpoint, summary: BodySummary, tenant: TenantInfo
) -> bool:
    """Says whether the start of a long body is too little to route it, or to keep an engine safe from it."""
    if not endpoint.takes_slot or summary.model:  # Only a form shows its model before its end.
        return False
    pools = routes.under(endpoint.path)
    if model_decides_pool(routes, endpoint) or any(
        pool.aliases or routes.has_many_models(pool) for pool in pools
    ):
        return True
    is_edited = any(edits.must_read(routes, pool, tenant) or routes.facts(pool).prefillers for pool in pools)
    return is_edited and not summary.is_readable


def model_in_query(request: Request) -> str:
    """Finds the model of a request without a body, such as one for a WebSocket."""
    query = request.target.partition(b"?")[2].decode("latin-1")
    return model_name(dict(parse_qsl(query)).get("model")) if "model=" in query else ""


def find_pool(
    routes: RouteTable, request: Request, endpoint: Endpoint, model: str, tenant: TenantInfo
) -> PoolRoute | None:
    """Returns None while the routes are too incomplete to tell. Raises HttpError."""
    if endpoint.dialect is GRPC:
        pool: PoolRoute | None = _grpc_pool(routes, request, endpoint)
    else:
        question = endpoint.path, model, tenant.pools
        pool = routes.chosen.get(question) or _http_pool(routes, question, endpoint.route)
    if pool is None:
        return None
    if tenant.pools and pool.name not in tenant.pools:
        raise HttpError(403, "pool_not_allowed", f"tenant {tenant.name!r} may not use this model or path")
    if not pool.max_waiting and routes.is_starting([pool]) and not routes.up(pool, model):
        return None  # A pool without a queue would call itself full until its first probe has ended.
    return pool


def acquire_for(
    routes: RouteTable,
    pool: PoolRoute,
    request: Request,
    endpoint: Endpoint,
    summary: BodySummary,
    tenant: TenantInfo,
    request_id: str,
) -> Acquire:
    """Describes a request to the broker. Raises HttpError."""
    prompt = summary.prompt or _prompt_without_text(request, endpoint, summary)
    if not prompt.size and endpoint.generates:  # It was too large to hash, or is in an unknown field.
        prompt.size, prompt.generates = min(summary.size, UINT32_MAX), True
    acquire = build_acquire(pool, tenant, summary.model, request_id, prompt, _conversation(pool, request))
    acquire.tokenless = paths.is_free(pool, request, endpoint)
    acquire.exclude = paths.lacking_route(routes, pool, endpoint)
    acquire.priority = priority_of(request, tenant)
    acquire.streaming = endpoint.generates and (
        endpoint.dialect.streams_by_default if summary.stream is None else summary.stream
    )
    if endpoint.dialect.stores_answers and not request.is_preflight:
        acquire.pin = key_of(endpoint.stored_id) or summary.pin
    if routes.facts(pool).prefillers:
        acquire.splits = may_split(routes, pool, request, endpoint, summary) and not acquire.pin
    if pool.named_replicas and (name := request.fields.get(b"x-capq-replica")):
        acquire.replica = _named_replica(routes, pool, name)
    if pool.outside_router:  # Its replicas trust these headers, so no client may set one.
        request.headers = [each for each in request.headers if not each[0].startswith(OUTSIDE_ROUTER_PREFIX)]
    return acquire


def may_split(
    routes: RouteTable, pool: PoolRoute, request: Request, endpoint: Endpoint, summary: BodySummary
) -> bool:
    """Says whether one replica can compute a request's prompt for another."""
    if not summary.prompt or summary.is_background or not endpoint.is_route_under(pool.route_prefix):
        return False
    is_compressed = any(
        name == b"content-encoding" and value != b"identity" for name, value in request.headers
    )
    if is_compressed or (pool.trust_clients and summary.unsafe_fields):  # Its client may hand it over itself.
        return False
    handovers = [engine.handover for engine in routes.facts(pool).engines if engine.handover]
    is_single = not summary.prompt.sequences
    return any(endpoint.route in each.routes and (is_single or each.is_simultaneous) for each in handovers)


def is_for_fallback(pool: PoolRoute, request: Request, endpoint: Endpoint) -> bool:
    """Says whether it is a gRPC call that names no application, which goes to a fallback server."""
    return endpoint.dialect is GRPC and bool(pool.fallback) and not request.fields.get(b"application")


def _http_pool(routes: RouteTable, question: Question, route: str) -> PoolRoute | None:
    path, model, own_pools = question
    pools = sorted(routes.under(path), key=lambda each: each.name not in own_pools)  # Its own win a tie.
    if not routes.pools:
        raise HttpError(503, "no_replica", "no pool is configured")
    if not pools:
        raise HttpError(404, "unknown_path", "no pool serves this path; GET /-/routes lists those that exist")
    if not model:  # An engine's own route goes to a pool that has that engine.
        pools = [
            each for each in pools if any(route in e.routes for e in routes.facts(each).engines)
        ] or pools
    if pool := routes.choose(pools, model):
        routes.remember(question, pool)  # Choosing among several pools takes a look at every replica.
    elif not routes.is_starting(pools):
        if empty := next((each for each in pools if not each.replicas), None):
            cause = f"no replica has the model {model!r}, and pool {empty.name!r} has no replica at all"
            raise HttpError(503, "no_replica", cause)
        raise HttpError(404, "model_not_found", f"no pool has the model {model!r}; GET /v1/models lists them")
    return pool


def _grpc_pool(routes: RouteTable, request: Request, endpoint: Endpoint) -> PoolRoute:
    """Goes by the `application` metadata. Without it, a pool with a fallback wins, and then the path."""
    pools = list(routes.applications.values())
    if name := request.fields.get(b"application"):
        pool = routes.applications.get(name.decode(errors="replace"))
    elif not (pool := next((each for each in pools if each.fallback), None)):
        fitting = [each for each in pools if is_under(endpoint.path, each.route_prefix)]
        longest = max((len(each.route_prefix) for each in fitting), default=0)
        fitting = [each for each in fitting if len(each.route_prefix) == longest]
        pool = fitting[0] if len(fitting) == 1 else None
    if pool is None:
        known = ", ".join(routes.applications) or "none; a pool needs `protocol: grpc`"
        raise HttpError(404, "unknown_application", f"set the `application` metadata to one of: {known}")
    return pool


def _prompt_without_text(request: Request, endpoint: Endpoint, summary: BodySummary) -> Prompt:
    """Describes a request that has no prompt to hash. Its size then stands for its tokens."""
    if not endpoint.takes_slot:
        return Prompt()
    size = min(request.length or summary.size, UINT32_MAX) if summary.is_json or endpoint.generates else 0
    return Prompt(size=size, generates=endpoint.generates, sequences=summary.sequences)


def _named_replica(routes: RouteTable, pool: PoolRoute, name: bytes) -> str:
    if url := routes.named(pool, name.decode("latin-1")):
        return url
    raise HttpError(404, "unknown_replica", f"pool {pool.name!r} has no such x-capq-replica")


def priority_of(request: Request, tenant: TenantInfo) -> int:
    if (name := request.fields.get(b"x-capq-priority")) is None:
        return tenant.priority
    if (priority := PRIORITIES.get(name.decode("latin-1").lower())) is None:
        raise malformed(f"x-capq-priority must be one of: {', '.join(PRIORITIES)}")
    return min(priority, tenant.max_priority)


def _conversation(pool: PoolRoute, request: Request) -> int:
    if pool.affinity == "client-address":
        return key_of(request.peer)
    if name := next(filter(None, map(request.fields.get, _CONVERSATION_HEADERS)), None):
        return key_of(name + request.fields.get(b"x-claude-code-agent-id", b""))  # Subagents differ.
    return 0
