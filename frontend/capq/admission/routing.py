"""Finds a request's targets: the places where it may be served, in the order in which to try them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from capq.admission import edits, models, paths
from capq.admission.request import ClientRequest
from capq.apis import errors
from capq.apis.endpoints import Endpoint
from capq.apis.errors import HttpError, malformed
from capq.apis.grpc import GRPC
from capq.apis.http import Request, is_under
from capq.config.frontend import OPEN_FRONTEND, FrontendConfig
from capq.engines.engine import RouteKind
from capq.engines.models import ModelNames
from capq.protocol.messages import PoolRoute, TenantInfo
from capq.session.routes import Question, RouteTable, Target

MAX_NAMES_IN_ERROR: Final = 8


def route(routes: RouteTable, settings: FrontendConfig, request: ClientRequest) -> tuple[Target, ...]:
    """Gives no target while the routes are too incomplete to tell. Raises HttpError."""
    endpoint, model, tenant = request.endpoint, request.summary.model, request.tenant
    if endpoint.dialect is GRPC:
        targets = _grpc_targets(routes, request)
    else:
        if tenant.models and (model or (_has_model(endpoint) and not request.head.is_preflight)):
            models.check_allowed(request)
        targets = routes.chosen.get((endpoint.path, model, tenant.pools)) or _http_targets(routes, request)
    if targets and not targets[0].listed and (request.name_place or ":" in model):
        targets = _with_base_model(routes, request, targets)
    if not targets:
        return ()
    if routes.has_weights:
        targets = models.drawn(targets, request)
    pool = targets[0].pool
    objection = _objection(routes, settings, request, pool)
    if (objection or tenant.name) and not routes.facts(pool).engines and routes.is_starting([pool]):
        return ()  # Its engine has routes of its own, and may take a cache salt.
    if objection:
        raise objection
    if not pool.max_waiting and routes.is_starting([pool]) and not routes.up(pool, targets[0].name):
        return ()  # A pool without a queue would call itself full until its first probe has ended.
    if len(targets) == 1:
        return targets
    return tuple(each for each in targets if not _objection(routes, settings, request, each.pool))


def reads_body(routes: RouteTable, endpoint: Endpoint) -> bool:
    """Says whether the body may have a prompt, or a model that decides where the request goes."""
    if endpoint.kind or endpoint.dialect is GRPC:
        return endpoint.kind is not None
    pools = routes.under(endpoint.path)
    return len(pools) > 1 or bool(routes.models) or any(map(routes.has_models, pools))


def model_decides_pool(routes: RouteTable, endpoint: Endpoint) -> bool:
    pools = routes.under(endpoint.path)
    return (
        endpoint.takes_slot and len(pools) > 1 and bool(routes.models or any(map(routes.has_models, pools)))
    )


def needs_whole_body(routes: RouteTable, request: ClientRequest) -> bool:
    """Says whether the start of a long body is too little to route it, or to keep an engine safe from it."""
    endpoint, summary, tenant = request.endpoint, request.summary, request.tenant
    if not endpoint.takes_slot:
        return False
    if summary.model:  # Only a form shows its model before its end, and it may yet name another.
        return bool(tenant.models)
    pools = routes.under(endpoint.path)
    has_choice = routes.models or any(pool.aliases or routes.has_many_models(pool) for pool in pools)
    if has_choice or model_decides_pool(routes, endpoint):
        return True
    is_edited = any(edits.must_read(routes, pool, tenant) or routes.facts(pool).prefillers for pool in pools)
    return is_edited and not summary.is_readable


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
    """Lists a name's own targets. Else it lists the pools that are up, the others, and then providers."""
    path, model, tenant = request.endpoint.path, request.summary.model, request.tenant
    question: Question = path, model, tenant.pools
    if (entry := routes.entry_for(model)) and (listed := models.targets_of(routes, request, entry)):
        routes.remember(question, listed)
        return listed
    if _has_model(request.endpoint) and not _needs_model(routes, request):
        question = path, model, tenant.pools, "unchecked"  # Its answer may be wrong for other requests.
        if known := routes.chosen.get(question):
            return known
    if not (pools := _pools_for(routes, request)):
        return ()
    own, providers = [pool for pool in pools if not pool.provider], [pool for pool in pools if pool.provider]
    up, may_cross = [pool for pool in own if routes.up(pool, model)], bool(providers) and len(pools) > 1
    targets = [Target(pool, model, may_cross=may_cross) for pool in up]
    for pool in own + providers:
        targets += [] if pool in up else [Target(pool, model, may_cross=may_cross)]
        targets += [Target(pool, model, is_fallback=True)] if pool.fallback else []
    routes.remember(question, tuple(targets))  # Choosing takes a look at every replica.
    return tuple(targets)


def _with_base_model(
    routes: RouteTable, request: ClientRequest, targets: tuple[Target, ...]
) -> tuple[Target, ...]:
    """Leaves out the pools whose adapter has the right name, but is for another model. Raises HttpError."""
    model, pools = request.summary.model, routes.under(request.endpoint.path)
    base, first = request.name_place.base if request.name_place else "", routes.facts(targets[0].pool)
    if not base and any(engine.adapter_field for engine in first.engines):
        base = model.removesuffix(f":{first.models.find(model)}")  # It may be `base:adapter`.
    if base == model or not any(routes.lists(pool, base) for pool in pools):
        return targets
    kept = tuple(each for each in targets if routes.lists(each.pool, base))
    if not (kept or routes.is_starting(pools)):
        raise HttpError(404, "model_not_found", f"no pool has both the model {base!r} and that adapter")
    return kept


def _pools_for(routes: RouteTable, request: ClientRequest) -> Sequence[PoolRoute]:
    endpoint, model, tenant = request.endpoint, request.summary.model, request.tenant
    if not routes.pools:
        raise HttpError(503, "no_replica", "no pool is configured")
    if not (pools := routes.under(endpoint.path)):
        raise HttpError(404, "unknown_path", "no pool serves this path; GET /-/routes lists those that exist")
    pools = routes.without_guessed_providers(pools, model)
    if not model:  # An engine's own route goes to a pool that has that engine.
        owning = [
            each for each in pools if any(endpoint.route in e.routes for e in routes.facts(each).engines)
        ]
        pools = _with_route(routes, owning or pools, request)
    own = [pool for pool in pools if routes.may_use(tenant, pool)]
    if serving := [pool for pool in own if model and routes.lists(pool, model)]:
        return _with_route(routes, serving, request)
    # A tenant's pool that has told no model yet may have this one, whichever other pool lists it.
    is_unheard = bool(own) and not any(routes.has_models(pool) or routes.up(pool, "") for pool in own)
    if fitting := routes.fitting(own if is_unheard or (own and not model) else pools, model):
        fitting = [pool for pool in fitting if pool in own] or [_permitted(routes, tenant, fitting[0])]
        fitting = [pool for pool in fitting if pool.name == model] or fitting
        pool = next((each for each in fitting if routes.up(each, model)), fitting[0])
        if _needs_model(routes, request) and (doubt := _doubt(routes, request, pool, fitting)):
            if routes.is_starting(fitting):
                return []
            raise doubt
        return [pool]
    if routes.is_starting(pools):
        return []
    if empty := next((each for each in pools if not each.replicas), None):
        cause = f"no replica has the model {model!r}, and pool {empty.name!r} has no replica at all"
        raise HttpError(503, "no_replica", cause)
    raise HttpError(404, "model_not_found", f"no pool has the model {model!r}; GET /v1/models lists them")


def _with_route(
    routes: RouteTable, pools: Sequence[PoolRoute], request: ClientRequest
) -> Sequence[PoolRoute]:
    """Leaves out the pools that lack a request's route, unless all do."""
    endpoint, model = request.endpoint, request.summary.model
    return [pool for pool in pools if paths.may_have_route(routes, pool, endpoint, model)] or pools


def _has_model(endpoint: Endpoint) -> bool:
    """Says whether a route's answer comes from a model, or from its tokenizer."""
    is_about_stored = endpoint.dialect.stores_answers and not endpoint.generates
    return endpoint.kind not in (None, RouteKind.READ_ONLY) and not is_about_stored


def _needs_model(routes: RouteTable, request: ClientRequest) -> bool:
    """Says whether the model decides a request's price, or its replica since nothing else chooses that."""
    summary, is_priced = request.summary, routes.prices.listed and request.endpoint.takes_slot
    is_placed = (summary.pin or b"x-capq-replica" in request.head.fields) and not is_priced
    return _has_model(request.endpoint) and bool(summary.size or summary.model) and not is_placed


def _doubt(
    routes: RouteTable, request: ClientRequest, pool: PoolRoute, fitting: Sequence[PoolRoute]
) -> HttpError | None:
    """Gives the error for a request that names no listed model, if chance would decide which model answers.

    `pool` is the one of `fitting` that would get it.
    """
    endpoint, model, names = request.endpoint, request.summary.model, routes.facts(pool).models
    if pool.outside_router or not endpoint.is_route_under(pool.route_prefix):
        return None
    rivals = [each for each in fitting if each.replicas and not each.drained]
    if not model:
        lacking = {url for each in rivals for url in routes.facts(each).lacking(endpoint.route)}
        able = (routes.replicas[url] for each in rivals for url in each.replicas if url not in lacking)
        if names.listed and (choice := ModelNames(each for each in able if each.models)).is_mixed:
            some = ", ".join(sorted(choice.listed)[:MAX_NAMES_IN_ERROR])
            return HttpError(400, "model_required", f"the request must name its `model`, such as: {some}")
    elif len(rivals) > 1 and routes.up(pool, model):
        some = ", ".join(each.name for each in rivals[:MAX_NAMES_IN_ERROR])
        cause = f"no pool lists the model {model!r}, and these do not tell their models: {some}"
        if all(routes.up(each, model) for each in rivals):
            return HttpError(404, "model_not_found", f"{cause}; name it in the `aliases` of the right one")
        return HttpError(503, "no_replica", f"{cause}; one of them is down")
    elif names.is_mixed and not (names.has_unlisted or pool.fallback):
        return HttpError(
            404, "model_not_found", f"no replica has the model {model!r}; GET /v1/models lists them"
        )
    return None


def _permitted(routes: RouteTable, tenant: TenantInfo, pool: PoolRoute) -> PoolRoute:
    if not routes.may_use(tenant, pool):
        raise errors.pool_not_allowed(tenant.name)
    return pool


def _grpc_targets(routes: RouteTable, request: ClientRequest) -> tuple[Target, ...]:
    """A call that names no application goes straight to a fallback, which may know it."""
    pool = _permitted(routes, request.tenant, _grpc_pool(routes, request.head, request.endpoint))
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
