"""Which pool a request is for, whether it may go there, and what to tell the broker about it."""

from __future__ import annotations

import re
from urllib.parse import unquote

from msgspec import Struct

from capq.client import prompts
from capq.client.body import model_name
from capq.client.routes import Question, RouteTable, is_under
from capq.frontend import bodies
from capq.frontend.endpoints import Api, Endpoint
from capq.frontend.errors import HttpError, malformed
from capq.frontend.http import Request
from capq.protocol.keys import key_of
from capq.protocol.messages import PRIORITIES, Acquire, PoolRoute, TenantInfo

# Headers that name a conversation, the most specific first.
_CONVERSATION_HEADERS = (
    b"x-claude-code-session-id",
    b"thread-id",
    b"thread_id",
    b"x-openwebui-chat-id",
    b"x-session-id",
    b"session-id",
    b"session_id",
)
_ANY_CONVERSATION_HEADER = frozenset(_CONVERSATION_HEADERS)
_OLLAMA = Api.OLLAMA  # an enum's members are slow to look up

# What some server might read as another path than we do.
_AMBIGUOUS_PATH = re.compile(r"/\.\.?(/|$)|[;\\#%\x00-\x1f]")


class Routed(Struct, gc=False):
    pool: PoolRoute
    acquire: Acquire
    is_well_formed: bool = False
    new_body: bytes = b""  # if it named an alias
    is_for_fallback: bool = False


def route(
    routes: RouteTable, request: Request, endpoint: Endpoint, body: bytes, tenant: TenantInfo
) -> Routed | None:
    """None while the routes are too incomplete to tell. `body` may be only the start. Raises HttpError."""
    find = _route_grpc if endpoint.is_grpc else _route_http
    try:
        routed = find(routes, request, endpoint, body, tenant)
    except RecursionError:
        raise bodies.too_deep() from None
    if routed and (tenant.name or b"x-capq-priority" in request.fields):
        if tenant.pools and routed.pool.name not in tenant.pools:
            raise HttpError(403, "pool_not_allowed", f"tenant {tenant.name!r} may not use this model or path")
        routed.acquire.tenant, routed.acquire.priority = tenant.name, _priority(request, tenant)
    return routed


def _route_http(
    routes: RouteTable, request: Request, endpoint: Endpoint, body: bytes, tenant: TenantInfo
) -> Routed | None:
    document, is_well_formed, model = None, False, ""
    if body and (endpoint.route or _goes_by_model(routes, endpoint.path)):
        document, is_well_formed = bodies.parse(body)
        model = bodies.guess_model(body) if document is None else model_name(document.model)
    question = endpoint.path, model, tenant.pools
    if not (pool := routes.chosen.get(question) or _choose(routes, question)):
        return None
    new_body = b""
    if model in pool.aliases:
        model = pool.aliases[model]
        new_body = bodies.with_model(body, model)
    acquire = Acquire(0, pool.name, model)
    if pool.affinity == "client-address" or not _ANY_CONVERSATION_HEADER.isdisjoint(request.fields):
        acquire.conversation = _conversation(pool, request, tenant.cache_salt)
    if endpoint.generates and document is not None:
        prompts.describe(document, acquire, tenant.cache_salt)
        if pool.affinity != "prompt":
            acquire.block_hashes = acquire.block_ends = b""
        if endpoint.api is _OLLAMA:
            acquire.streaming = document.stream is not False
    else:
        acquire.pin = key_of(endpoint.response_id)
        if tenant.name and endpoint.route and (document is not None or endpoint.generates):
            acquire.prompt_bytes = min(request.length or len(body), prompts.UINT32_MAX)
            acquire.generates = endpoint.generates
    if endpoint.is_free or pool.free_paths:
        is_free = endpoint.is_free and is_exactly_its_route(pool, endpoint)
        acquire.tokenless = is_free or _is_listed(endpoint.path, pool.free_paths)
    if pool.named_replicas and (name := request.fields.get(b"x-capq-replica")):
        acquire.replica = _named_replica(routes, pool, name)
    return Routed(pool, acquire, is_well_formed, new_body)


def _goes_by_model(routes: RouteTable, path: str) -> bool:
    pools = routes.under(path)
    return len(pools) > 1 or any(map(routes.models_of, pools))


def _choose(routes: RouteTable, question: Question) -> PoolRoute | None:
    """The answer is kept, since among several pools finding it takes a look at every replica."""
    path, model, own_pools = question
    pools = sorted(routes.under(path), key=lambda each: each.name not in own_pools)  # its own, if others tie
    if not routes.pools:
        raise HttpError(503, "no_replica", "no pool is configured")
    if not pools:
        raise HttpError(404, "unknown_path", "no pool serves this path; GET /-/routes lists those that exist")
    if pool := routes.choose(pools, model):
        routes.remember(question, pool)
    elif not routes.is_starting(pools):
        raise HttpError(404, "model_not_found", f"no pool has the model {model!r}; GET /v1/models lists them")
    return pool


def deadline_s(text: bytes) -> float:
    """How long the client is willing to wait for a token. Raises HttpError."""
    if not (text.isdigit() and len(text) < 16):
        raise malformed("x-capq-deadline-ms must be a whole number of milliseconds from now")
    return int(text) / 1000


def _route_grpc(
    routes: RouteTable, request: Request, endpoint: Endpoint, body: bytes, tenant: TenantInfo
) -> Routed:
    """By the `application` metadata. A call that names none is for a fallback server, else goes by path."""
    pools = list(routes.applications.values())
    if name := request.fields.get(b"application"):
        pool = routes.applications.get(name.decode(errors="replace"))
    elif pool := next((each for each in pools if each.fallback), None):
        return Routed(pool, Acquire(pool=pool.name), is_for_fallback=True)
    else:
        fitting = [each for each in pools if is_under(endpoint.path, each.route_prefix)]
        longest = max((len(each.route_prefix) for each in fitting), default=0)
        fitting = [each for each in fitting if len(each.route_prefix) == longest]
        pool = fitting[0] if len(fitting) == 1 else None
    if pool is None:
        known = ", ".join(routes.applications) or "none; a pool needs `protocol: grpc`"
        raise HttpError(404, "unknown_application", f"set the `application` metadata to one of: {known}")
    acquire = Acquire(pool=pool.name, tokenless=_is_listed(endpoint.path, pool.free_paths))
    acquire.conversation = _conversation(pool, request, tenant.cache_salt)
    return Routed(pool, acquire)


def check_allowed(pool: PoolRoute, endpoint: Endpoint) -> None:
    """For where we check keys or add one: engines serve their admin routes on the same port."""
    if endpoint.is_grpc and not pool.allow_paths:
        return  # capq knows no gRPC method as inference, so only a list can narrow them
    if not is_exactly_its_route(pool, endpoint) and not _is_listed(
        endpoint.path, pool.allow_paths + pool.free_paths
    ):
        cause = f"this path is not an inference route, and is not in the allow_paths of pool {pool.name!r}"
        raise HttpError(403, "path_not_allowed", cause)


def is_exactly_its_route(pool: PoolRoute, endpoint: Endpoint) -> bool:
    """What comes before a known ending could make a server read the path as any other."""
    route, path = endpoint.route, endpoint.path.removesuffix("/")
    return bool(route) and path in (route, pool.route_prefix.rstrip("/") + route)


def _named_replica(routes: RouteTable, pool: PoolRoute, name: bytes) -> str:
    if url := routes.named(pool, name.decode("latin-1")):
        return url
    raise HttpError(404, "unknown_replica", f"pool {pool.name!r} has no such x-capq-replica")


def _priority(request: Request, tenant: TenantInfo) -> int:
    if (asked := request.fields.get(b"x-capq-priority")) is None:
        return tenant.priority
    if (priority := PRIORITIES.get(asked.decode("latin-1").lower())) is None:
        raise malformed(f"x-capq-priority must be one of: {', '.join(PRIORITIES)}")
    return min(priority, tenant.max_priority)


def _is_listed(path: str, prefixes: tuple[str, ...]) -> bool:
    if "/" in prefixes:
        return True
    return any(is_under(path, prefix) for prefix in prefixes) and not _AMBIGUOUS_PATH.search(unquote(path))


def _conversation(pool: PoolRoute, request: Request, salt: int) -> int:
    fields = request.fields
    if pool.affinity == "client-address":
        return key_of(request.peer) ^ salt
    if (name := next(filter(None, map(fields.get, _CONVERSATION_HEADERS)), None)) is None:
        return 0
    return key_of(name + fields.get(b"x-claude-code-agent-id", b"")) ^ salt  # a subagent has its own prompt
