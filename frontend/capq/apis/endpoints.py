"""Finds what a request's path asks for. A route is known by how the path ends, after any prefix."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Final

from capq.apis.anthropic import ANTHROPIC
from capq.apis.dialect import PLAIN, Dialect
from capq.apis.grpc import GRPC
from capq.apis.jobs import JOBS
from capq.apis.ollama import OLLAMA
from capq.apis.openai import OPENAI
from capq.apis.responses import RESPONSES
from capq.engines.engine import Engine, RouteKind

DIALECTS: Final = (PLAIN, OPENAI, RESPONSES, ANTHROPIC, OLLAMA, JOBS)
MAX_ROUTE_LENGTH: Final = 256


class Endpoint:
    def __init__(
        self,
        path: str,
        dialect: Dialect = PLAIN,
        route: str = "",
        kind: RouteKind | None = None,
        prefix: str = "",
        stored_id: str = "",
    ) -> None:
        self.path = path
        self.dialect = dialect
        self.route = route  # The known route that the path ends in, such as `/v1/responses/{id}`.
        self.kind = kind
        self.prefix = prefix  # What the path has before that route.
        self.stored_id = stored_id  # What it has in place of `{id}`.
        self.generates = kind is RouteKind.GENERATION
        self.takes_slot = self.generates or kind is RouteKind.INFERENCE

    def is_route_under(self, route_prefix: str) -> bool:
        """Says whether it is a known route with nothing before it, or nothing but a pool's own prefix.

        Any other path, such as /invoices/42/generate, only ends like one. It may mean anything to its server.
        """
        return self.kind is not None and (not self.prefix or self.prefix == route_prefix.rstrip("/"))


_ROUTES: Final = {route: (dialect, kind) for dialect in DIALECTS for route, kind in dialect.routes.items()}
# The first that fits wins, so a route that is spelled out goes before one that takes any id.
_IN_ORDER: Final = sorted(_ROUTES, key=lambda route: "{id}" in route)
_ENDING: Final = re.compile(
    "(?:{})/?$".format("|".join(f"({route.replace('{id}', '[A-Za-z0-9_-]+')})" for route in _IN_ORDER))
)
_GRPC_TYPE: Final = re.compile(rb"application/grpc($|[+;])")


def endpoint_of(target: bytes, fields: dict[bytes, bytes], root_path: bytes = b"") -> Endpoint:
    path = target.partition(b"?")[0]
    if root_path and (path + b"/").startswith(root_path + b"/"):
        path = path[len(root_path) :] or b"/"
    if b"te" in fields and _GRPC_TYPE.match(fields.get(b"content-type", b"")):
        return Endpoint(path.decode("latin-1"), GRPC)
    return _cached_endpoint(path) if len(path) <= MAX_ROUTE_LENGTH else _endpoint(path)


def engine_endpoint(
    path: str, route_prefix: str, engines: Iterable[Engine], *, reads: bool
) -> Endpoint | None:
    """Finds a path among some engines' own routes. `reads` says that the method is GET or HEAD."""
    for prefix in dict.fromkeys([route_prefix.rstrip("/"), ""]):
        route = path.removeprefix(prefix).removesuffix("/") or "/"
        for kind in filter(None, (engine.routes.get(route) for engine in engines)):
            own = OLLAMA if route.startswith("/api/") else PLAIN  # Its clients read no other form of error.
            dialect, kind = _ROUTES[kind] if isinstance(kind, str) else (own, kind)
            if reads or kind is not RouteKind.READ_ONLY:
                return Endpoint(path, dialect, route, kind, prefix)
    return None


def _endpoint(raw_path: bytes) -> Endpoint:
    path = raw_path.decode("latin-1")
    match = _ENDING.search(path, len(path) - MAX_ROUTE_LENGTH)
    if not (match and match.lastindex):
        return Endpoint(path)
    route, segments = _IN_ORDER[match.lastindex - 1], match[0].split("/")
    dialect, kind = _ROUTES[route]
    stored_id = segments[route.split("/").index("{id}")] if "{id}" in route else ""
    return Endpoint(path, dialect, route, kind, path[: match.start()], stored_id)


_cached_endpoint: Final = lru_cache(maxsize=1024)(_endpoint)
