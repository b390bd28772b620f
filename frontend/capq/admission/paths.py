"""Which paths a pool takes, and which of them need no slot."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Sequence
from typing import Final
from urllib.parse import unquote

from capq.apis.endpoints import Endpoint, endpoint_of, engine_endpoint
from capq.apis.errors import HttpError
from capq.apis.grpc import GRPC
from capq.apis.http import Request, is_under
from capq.apis.usage_api import REPORTS
from capq.engines import ENGINES, PROVIDER
from capq.protocol.messages import PoolRoute, TenantInfo
from capq.session.routes import PoolFacts, RouteTable

PROVIDER_ROUTES: Final = frozenset(PROVIDER.api_routes.split())

# A server might read a path with one of these as another path than capq does.
_AMBIGUOUS: Final = re.compile(r"/\.\.?(/|$)|[;\\#%\x00-\x1f]")


def with_engine_routes(routes: RouteTable, request: Request, endpoint: Endpoint) -> Endpoint:
    """Looks for a path that is no API's among the own routes of the engines that serve it."""
    if (endpoint.kind and not endpoint.prefix) or endpoint.dialect is GRPC:
        return endpoint
    for pool in routes.under(endpoint.path):
        if endpoint.is_route_under(pool.route_prefix):
            break
        if found := engine_endpoint(
            endpoint.path, pool.route_prefix, routes.facts(pool).engines, reads=request.reads
        ):
            return found
    return endpoint


def may_have_route(routes: RouteTable, pool: PoolRoute, endpoint: Endpoint, model: str) -> bool:
    """Says whether any of a pool's replicas for a model may have a route."""
    if pool.provider:
        return endpoint.route in PROVIDER_ROUTES
    if not endpoint.is_route_under(pool.route_prefix):
        return True
    return routes.facts(pool).may_have_route(endpoint.route, pool.aliases.get(model, model))


def lacking_route(routes: RouteTable, pool: PoolRoute, endpoint: Endpoint, model: str) -> tuple[str, ...]:
    """Lists the replicas that lack a route. If all do, one of them is left to say so itself."""
    lacking = routes.facts(pool).lacking(endpoint.route)
    is_avoidable = lacking and endpoint.is_route_under(pool.route_prefix)
    return lacking if is_avoidable and may_have_route(routes, pool, endpoint, model) else ()


def is_guarded(pool: PoolRoute, facts: PoolFacts, tenant: TenantInfo) -> bool:
    """Says whether a pool takes only listed paths."""
    return bool(tenant.name or pool.provider or facts.adds_keys or (facts.engines and not pool.trust_clients))


def is_allowed(pool: PoolRoute, request: Request, endpoint: Endpoint) -> bool:
    """Says whether a guarded pool takes a path. Engines serve control routes too, so it goes by a list."""
    if pool.provider and not (
        endpoint.route in PROVIDER_ROUTES and (endpoint.stored_id or not request.reads)
    ):
        return False  # Its files, or its list of chats, would show one client what all have stored.
    if endpoint.dialect is GRPC and not pool.allow_paths:
        return True  # capq knows no gRPC method as inference, so only a list can narrow them.
    # Without an id, a GET would list what all clients have stored.
    lists_stored = endpoint.dialect.stores_answers and request.reads and not endpoint.stored_id
    if endpoint.is_route_under(pool.route_prefix) and not (lists_stored and not request.is_websocket):
        return True
    if request.is_preflight:
        return True
    return _is_listed(endpoint.path, pool.allow_paths + pool.free_paths) and not _hides_route(pool, endpoint)


def not_allowed(pool: PoolRoute) -> HttpError:
    if pool.provider:
        return HttpError(
            403, "path_not_allowed", f"pool {pool.name!r} is a provider, and takes only inference"
        )
    cause = "this path is no inference or read-only route, and may control the replica"
    return HttpError(
        403, "path_not_allowed", f"{cause}; to open it, add it to the allow_paths of pool {pool.name!r}"
    )


def is_free(pool: PoolRoute, request: Request, endpoint: Endpoint) -> bool:
    if request.asks_options or (not endpoint.takes_slot and endpoint.is_route_under(pool.route_prefix)):
        return True
    return bool(pool.free_paths) and _is_listed(endpoint.path, pool.free_paths)


def asks_for_usage(routes: RouteTable, endpoint: Endpoint, tenant: TenantInfo) -> bool:
    """Says whether a path is of the usage API, and is not listed for a pool that has one of its own."""
    if endpoint.path not in REPORTS:
        return False
    pools = [pool for pool in routes.under(endpoint.path) if routes.may_use(tenant, pool)]
    return not any(_is_listed(endpoint.path, pool.allow_paths) and not pool.provider for pool in pools)


def _hides_route(pool: PoolRoute, endpoint: Endpoint) -> bool:
    """Says whether a server may take a path for a known route, though capq has not checked it as one."""
    path = posixpath.normpath("/" + unquote(endpoint.path).lstrip("/"))
    if path == (endpoint.path.removesuffix("/") or "/"):
        return False
    meant = engine_endpoint(path, pool.route_prefix, ENGINES, reads=False) or endpoint_of(path.encode(), {})
    return meant.route != endpoint.route or meant.is_route_under(pool.route_prefix)


def _is_listed(path: str, prefixes: Sequence[str]) -> bool:
    if "/" in prefixes:
        return True
    return any(is_under(path, prefix) for prefix in prefixes) and not _AMBIGUOUS.search(unquote(path))
