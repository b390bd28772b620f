"""Finds a request's targets: the places where it may be served, in the order in which to try them."""

from __future__ import annotations

from collections.abc import Sequence
from urllib.parse import parse_qsl

from capq.admission import edits, paths
from capq.admission.request import ClientRequest
from capq.apis.body import model_name
from capq.apis.endpoints import Endpoint
from capq.apis.errors import HttpError, malformed
from capq.apis.grpc import GRPC
from capq.apis.http import Request, is_under
from capq.config.frontend import OPEN_FRONTEND, FrontendConfig
from capq.protocol.messages import PoolRoute, TenantInfo
from capq.session.routes import RouteTable, Target


def route(routes: RouteTable, settings: FrontendConfig, request: ClientRequest) -> tuple[Target, ...]:
    """Gives no target while the routes are too incomplete to tell. Raises HttpError."""
    endpoint, model, tenant = request.endpoint, request.summary.model, request.tenant
    if endpoint.dialect is GRPC:
        targets = _grpc_targets(routes, request)
    else:
        targets = routes.chosen.get((endpoint.path, model, tenant.pools)) or _http_targets(routes, request)
    if not targets:
        return ()
    pool = targets[0].pool
    objection = _objection(routes, settings, request, pool)
    if (objection or tenant.name) and not routes.facts(pool).engines and routes.is_starting([pool]):
        return ()  # Its engine has routes of its own, and may take a cache salt.
    if objection:
        raise objection
    if not pool.max_waiting and routes.is_starting([pool]) and not routes.up(pool, model):
        return ()  # A pool without a queue would call itself full until its first probe has ended.
    if len(targets) == 1:
        return targets
    return tuple(each for each in targets if not _objection(routes, settings, request, each.pool))


def reads_body(routes: RouteTable, endpoint: Endpoint) -> bool:
    """Says whether the body may have a prompt, or a model that decides where the request goes."""
    if endpoint.kind or endpoint.dialect is GRPC:
        return endpoint.kind is not None
    pools = routes.under(endpoint.path)
    return len(pools) > 1 or any(map(routes.has_models, pools))


def model_decides_pool(routes: RouteTable, endpoint: Endpoint) -> bool:
    pools = routes.under(endpoint.path)
    return endpoint.takes_slot and len(pools) > 1 and any(map(routes.has_models, pools))


def needs_whole_body(routes: RouteTable, request: ClientRequest) -> bool:
    """Says whether the start of a long body is too little to route it, or to keep an engine safe from it."""
    endpoint, summary, tenant = request.endpoint, request.summary, request.tenant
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


def _objection(
    routes: RouteTable, settings: FrontendConfig, request: ClientRequest, pool: PoolRoute
) -> HttpError | None:
    """Gives the error with which a pool turns a request away, if it does."""
    facts, endpoint, tenant = routes.facts(pool), request.endpoint, request.tenant
    if facts.adds_keys and not routes.tenants and settings.lets_anyone_in:
        return HttpError(403, "open_frontend", OPEN_FRONTEND)
    if paths.is_guarded(pool, facts, tenant) and not paths.is_allowed(pool, request.head, endpoint):
        return paths.not_allowed(pool)
    if request.summary.is_opaque and edits.is_edited(pool, request) and edits.must_read(routes, pool, tenant):
        return malformed(
            "the body is not compressed as its Content-Encoding says,"
            " or is large and cannot be checked: send strict JSON in UTF-8, with no setting of over 1 MiB"
        )
    return None


def _http_targets(routes: RouteTable, request: ClientRequest) -> tuple[Target, ...]:
    """Lists the tenant's pools that are up, and then its other pools and the fallbacks."""
    path, model, tenant = request.endpoint.path, request.summary.model, request.tenant
    if not (pools := _pools_for(routes, request)):
        return ()
    up = [pool for pool in pools if routes.up(pool, model)]
    targets = [_target(pool, model) for pool in up]
    for pool in pools:
        targets += [] if pool in up else [_target(pool, model)]
        targets += [_target(pool, model, is_fallback=True)] if pool.fallback else []
    routes.remember((path, model, tenant.pools), tuple(targets))  # Choosing takes a look at every replica.
    return tuple(targets)


def _pools_for(routes: RouteTable, request: ClientRequest) -> Sequence[PoolRoute]:
    endpoint, model, tenant = request.endpoint, request.summary.model, request.tenant
    if not routes.pools:
        raise HttpError(503, "no_replica", "no pool is configured")
    if not (pools := routes.under(endpoint.path)):
        raise HttpError(404, "unknown_path", "no pool serves this path; GET /-/routes lists those that exist")
    if not model:  # An engine's own route goes to a pool that has that engine.
        have_route = [
            each for each in pools if any(endpoint.route in e.routes for e in routes.facts(each).engines)
        ]
        pools = have_route or pools
    own = [pool for pool in pools if _may_use(tenant, pool)]
    if serving := [pool for pool in own if model and routes.lists(pool, model)]:
        return serving
    # A tenant's pool that has told no model yet may have this one, whichever other pool lists it.
    is_unheard = bool(own) and not any(routes.has_models(pool) or routes.up(pool, "") for pool in own)
    if pool := routes.choose(own if is_unheard or (own and not model) else pools, model):
        return [_permitted(tenant, pool)]
    if routes.is_starting(pools):
        return []
    if empty := next((each for each in pools if not each.replicas), None):
        cause = f"no replica has the model {model!r}, and pool {empty.name!r} has no replica at all"
        raise HttpError(503, "no_replica", cause)
    raise HttpError(404, "model_not_found", f"no pool has the model {model!r}; GET /v1/models lists them")


def _target(pool: PoolRoute, model: str, *, is_fallback: bool = False) -> Target:
    return Target(pool, pool.aliases.get(model, model), is_fallback)


def _may_use(tenant: TenantInfo, pool: PoolRoute) -> bool:
    return not tenant.pools or pool.name in tenant.pools


def _permitted(tenant: TenantInfo, pool: PoolRoute) -> PoolRoute:
    if not _may_use(tenant, pool):
        raise HttpError(403, "pool_not_allowed", f"tenant {tenant.name!r} may not use this model or path")
    return pool


def _grpc_targets(routes: RouteTable, request: ClientRequest) -> tuple[Target, ...]:
    """A call that names no application goes straight to a fallback, which may know it."""
    pool = _permitted(request.tenant, _grpc_pool(routes, request.head, request.endpoint))
    own, fallback = Target(pool, ""), Target(pool, "", is_fallback=True)
    if not pool.fallback:
        return (own,)
    return (own, fallback) if request.head.fields.get(b"application") else (fallback,)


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
