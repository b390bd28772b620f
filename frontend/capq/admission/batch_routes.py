"""Decides who serves files and batches: capq itself, or replicas that may have that API."""

from __future__ import annotations

from typing import Final

from capq.admission.request import ClientRequest
from capq.engines import engine_named
from capq.protocol.messages import PoolRoute
from capq.session.routes import RouteTable, Target

_ROUTES: Final = ("/v1/files", "/v1/batches")
_OWN_IDS: Final = ("file-capq", "batch_capq")


def is_own(routes: RouteTable, request: ClientRequest, setting: str, *, is_in_use: bool) -> bool | None:
    """Says whether capq serves a request itself. Gives None until the replicas' engines are known."""
    endpoint = request.endpoint
    if setting == "never" or not endpoint.route.startswith(_ROUTES) or request.head.is_preflight:
        return False
    pools = routes.under(endpoint.path)
    if endpoint.prefix and not any(endpoint.is_route_under(pool.route_prefix) for pool in pools):
        return False
    if setting == "always" or endpoint.stored_id.startswith(_OWN_IDS):
        return True
    own = [pool for pool in pools if not pool.provider]  # A provider's files are closed to all clients.
    if not pools or any(_may_have_api(routes, pool) for pool in own):
        return False
    if is_in_use or not own or any(routes.facts(pool).engines for pool in own):
        return True
    return None if routes.is_starting(own) else False


def _may_have_api(routes: RouteTable, pool: PoolRoute) -> bool:
    """No engine that capq knows has it."""
    infos = [routes.replicas[url] for url in pool.replicas]
    if pool.fallback and not routes.facts(pool).engines:
        return True
    return any(not (info.is_unheard or engine_named(info.engine).name) for info in infos)


def for_line(targets: tuple[Target, ...]) -> tuple[Target, ...]:
    """Keeps a batch's line from providers if the fleet has its model, since it has time to wait."""
    return tuple(each for each in targets if not each.pool.provider) or targets
