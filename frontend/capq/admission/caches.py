"""Keeps one tenant's cached prompts from another, on the replicas that tenants with different salts share.

Each engine's `PromptCache` says how, and on which routes. A request on any other route goes only to replicas
where that does not matter, and is refused if there are none.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from hashlib import sha256

from capq.admission.request import ClientRequest
from capq.apis.dialect import PLAIN
from capq.apis.errors import HttpError, malformed
from capq.engines import engine_named
from capq.engines.engine import Engine
from capq.engines.prompt_cache import salt_field
from capq.protocol.messages import ReplicaInfo
from capq.session.routes import RouteTable, Target


def fields_for(
    routes: RouteTable, request: ClientRequest, target: Target, info: ReplicaInfo, engines: Collection[Engine]
) -> dict[str, object]:
    """Gives what to set in a tenant's request to a replica, which is or stands before one of `engines`."""
    route = request.endpoint.route
    if route in info.unsalted_routes:
        return {}
    salt = _salt(request.tenant.cache_salt, request.summary.cache_salt)
    if target.is_fallback and not engines and request.endpoint.dialect is not PLAIN:
        return salt_field(route, salt, 0)  # It may be any engine.
    fields: dict[str, object] = {}
    for engine in engines:
        cache = engine.prompt_cache
        if cache and (cache.keeps_own_hits or (info.url in routes.shared and route in cache.since)):
            fields |= cache.fields(route, salt, info.told_capacity)
    return fields


def goes_without_cache(routes: RouteTable, request: ClientRequest, target: Target) -> bool:
    """Says whether `fields_for` would switch the cache off on every replica that could serve a request."""
    pool, route = routes.pools.get(target.pool.name), request.endpoint.route
    if not pool:
        return False
    losing = {
        engine.name
        for engine in routes.facts(pool).engines
        if (cache := engine.prompt_cache) and not cache.keeps_own_hits and route in cache.since
    }
    if not losing:
        return False
    urls = routes.up(pool, target.name) or pool.replicas
    return all(url in routes.shared and routes.replicas[url].engine in losing for url in urls)


def unfit_replicas(routes: RouteTable, request: ClientRequest, target: Target) -> tuple[str, ...]:
    """Lists the replicas that would show a request what others have sent. Raises HttpError if all would."""
    if not (routes.shared and _has_prompt(request)):
        return ()
    pool, endpoint = target.pool, request.endpoint
    known = routes.facts(pool).unfit_for_tenants
    if (urls := known.get(key := (endpoint.route, request.summary.is_json))) is None:
        infos = (
            routes.replicas[url] for url in routes.pools.get(pool.name, pool).replicas if url in routes.shared
        )
        urls = known[key] = tuple(info.url for info in infos if _would_share(info, request))
    if urls and set(urls).issuperset(routes.up(pool, target.name) or pool.replicas):
        raise _refusal(routes.replicas[urls[0]], request)
    return urls


def check(routes: RouteTable, request: ClientRequest, info: ReplicaInfo) -> None:
    """Checks the replica that a request has got, whose engine may be known only now. Raises HttpError."""
    if info.url in routes.shared and _has_prompt(request) and _would_share(info, request):
        raise _refusal(info, request)


@lru_cache(maxsize=4096)
def _salt(of_tenant: int, of_client: str) -> str:
    return sha256(f"{of_tenant}:{of_client}".encode()).hexdigest()


def _has_prompt(request: ClientRequest) -> bool:
    """Says whether a tenant's request may have a prompt, as even a body that capq cannot read may."""
    if not (request.tenant.name and request.endpoint.takes_slot):
        return False
    has_body = request.body.received_bytes > 0 or request.body.is_duplex
    return request.summary.is_json or (request.endpoint.generates and has_body)


def _would_share(info: ReplicaInfo, request: ClientRequest) -> bool:
    engine, endpoint = engine_named(info.engine), request.endpoint
    cache, route = engine.prompt_cache, endpoint.route
    if not cache or info.caches_nothing or not (endpoint.generates or cache.serves_inference):
        return False
    if route in cache.since:
        return route in info.unsalted_routes or not request.summary.is_json
    return route in engine.routes or route in engine.api_routes.split()  # Else it answers 404.


def _refusal(info: ReplicaInfo, request: ClientRequest) -> HttpError:
    if not (request.summary.is_json or request.body.is_duplex):
        return malformed("the body is no JSON object, so it cannot be given its tenant's cache_salt")
    engine = (
        f"this version of {info.engine}" if request.endpoint.route in info.unsalted_routes else info.engine
    )
    return HttpError(
        403,
        "shared_cache",
        f"on {request.endpoint.route}, {engine} would show one tenant what another has sent; give the tenants"
        " that use this pool the same cache_salt, or pools with replicas of their own",
    )
