"""Decides who serves files and batches: capq or its replicas, and which targets a batch's line may use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Final

from capq.admission.request import ClientRequest
from capq.engines import engine_named
from capq.protocol.messages import PoolRoute
from capq.session.routes import RouteTable, Target

ROUTES: Final = ("/v1/files", "/v1/batches")
_OWN_IDS: Final = ("file-capq", "batch_capq")


HasApi = Callable[[PoolRoute, list[str]], bool | None]
"""Says whether a pool's servers at these URLs may have the API. Gives None while it asks them."""


def is_own(
    routes: RouteTable, request: ClientRequest, setting: str, has_api: HasApi, *, is_in_use: bool
) -> bool | None:
    """Says whether capq serves a request itself. Gives None until enough is known of the replicas."""
    endpoint = request.endpoint
    if setting == "never" or not endpoint.route.startswith(ROUTES) or request.head.is_preflight:
        return False
    pools = routes.under(endpoint.path)
    if endpoint.prefix and not any(endpoint.is_route_under(pool.route_prefix) for pool in pools):
        return False
    if setting == "always" or endpoint.stored_id.startswith(_OWN_IDS):
        return True
    own = [pool for pool in pools if not pool.provider]  # A provider's files are closed to all clients.
    found = [_may_have_api(routes, pool, has_api) for pool in own]
    if not pools or any(found):
        return False
    if None in found:
        return None
    if is_in_use or not own or any(not routes.replicas[url].is_unheard for e in own for url in e.replicas):
        return True
    return None if routes.is_starting(own) else False


def _may_have_api(routes: RouteTable, pool: PoolRoute, has_api: HasApi) -> bool | None:
    """Asks a server of models. Any other service may have it."""
    heard = [info for info in map(routes.replicas.__getitem__, pool.replicas) if not info.is_unheard]
    unknown = [info for info in heard if not engine_named(info.engine).name]
    if (pool.fallback and not routes.facts(pool).engines) or not all(info.models for info in unknown):
        return True
    return has_api(pool, [info.url for info in unknown or heard]) if heard else False


def for_line(targets: tuple[Target, ...]) -> tuple[Target, ...]:
    """Leaves providers out of the targets of a batch's line, unless it has no others.

    A line has time to wait even for a pool that is down. Other requests of the class `batch` have a client,
    so `Ticket._worth_leaving_for` keeps them from providers only while the fleet is merely busy.
    """
    return tuple(each for each in targets if not each.pool.provider) or targets
