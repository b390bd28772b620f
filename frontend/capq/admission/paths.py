"""Which paths a pool takes, and which of them need no token."""

from __future__ import annotations

import re
from urllib.parse import unquote

from capq.apis.endpoints import Endpoint
from capq.apis.errors import HttpError
from capq.apis.grpc import GRPC
from capq.apis.http import is_under
from capq.engines.engine import RouteKind
from capq.protocol.messages import PoolRoute

# A server might read a path with one of these as another path than capq does.
_AMBIGUOUS = re.compile(r"/\.\.?(/|$)|[;\\#%\x00-\x1f]")


def check_allowed(pool: PoolRoute, endpoint: Endpoint) -> None:
    """Refuses all but inference routes and the pool's listed paths, since engines serve admin routes too."""
    if endpoint.dialect is GRPC and not pool.allow_paths:
        return  # capq knows no gRPC method as inference, so only a list can narrow them.
    if not (
        endpoint.is_route_under(pool.route_prefix)
        or _is_listed(endpoint.path, pool.allow_paths + pool.free_paths)
    ):
        cause = f"this path is not an inference route, and is not in the allow_paths of pool {pool.name!r}"
        raise HttpError(403, "path_not_allowed", cause)


def is_free(pool: PoolRoute, endpoint: Endpoint) -> bool:
    is_free_route = endpoint.kind is RouteKind.FREE and endpoint.is_route_under(pool.route_prefix)
    return is_free_route or (bool(pool.free_paths) and _is_listed(endpoint.path, pool.free_paths))


def _is_listed(path: str, prefixes: tuple[str, ...]) -> bool:
    if "/" in prefixes:
        return True
    return any(is_under(path, prefix) for prefix in prefixes) and not _AMBIGUOUS.search(unquote(path))
