"""The routes that capq answers itself. They take no token, so they work when the fleet is full."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import msgspec

from capq.client.routes import RouteTable
from capq.frontend.endpoints import MODELS_PATH, Endpoint
from capq.frontend.errors import HttpError, whole_answer
from capq.frontend.http import Head, Request
from capq.protocol.messages import PoolRoute, ReplicaState, TenantInfo

if TYPE_CHECKING:
    from capq.frontend.worker import Worker

Answer = tuple[Head, bytes]
_LENGTHS = ("max_model_len", "context_length", "context_window")


class OwnRoutes:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._routes = worker.routes
        self._handlers: dict[str, Callable[[], Answer]] = {
            "/health": self._health,
            "/metrics": self._metrics,
            "/-/healthz": lambda: self._unready() or _text(200, "success"),
            "/-/routes": lambda: self._unready() or self._route_table(),
            "/-/live": lambda: _text(200, "live"),
        }

    def answer(self, request: Request, endpoint: Endpoint) -> Answer | None:
        if request.method not in (b"GET", b"HEAD"):
            return None
        handler = self._handlers.get(endpoint.path.removesuffix("/"))
        return handler() if handler else None

    def models(self, request: Request, endpoint: Endpoint, tenant: TenantInfo) -> Answer | None:
        """Unlike the others, these need a key, and the broker's routes. Raises HttpError."""
        if request.method not in (b"GET", b"HEAD"):
            return None
        pools = [
            pool for pool in self._routes.pools.values() if not tenant.pools or pool.name in tenant.pools
        ]
        cards = model_cards(self._routes, [pool for pool in pools if pool.protocol == "http"])
        if not (name := unquote(endpoint.path[len(MODELS_PATH) + 1 :])):
            return _json({"object": "list", "data": list(cards.values())})
        if cards and name not in cards:
            raise HttpError(404, "model_not_found", f"no replica lists the model {name!r}")
        return _json(cards[name]) if cards else None

    def _health(self) -> Answer:
        routes = self._routes
        urls = (url for pool in routes.pools.values() if pool.protocol != "none" for url in pool.replicas)
        up = {url: routes.replicas[url].state is ReplicaState.UP for url in urls}
        lines = "".join(f"{url} {'UP' if is_up else 'DOWN'}\n" for url, is_up in up.items())
        if not routes.is_populated:
            lines = "The broker has not answered yet; this frontend's log says why.\n"
        return _text(200 if any(up.values()) and not self._worker.drain.is_on else 503, lines)

    def _unready(self) -> Answer | None:
        if self._worker.drain.is_on:
            return _text(503, "This node is being drained.")
        if not self._routes.pools:
            return _text(503, "Route table is not populated yet.")
        if not self._routes.has_seen_replica:
            return _text(503, "No replicas are available yet.")
        return None

    def _route_table(self) -> Answer:
        return _json(
            {
                pool.route_prefix: pool.name
                for pool in reversed(self._routes.pools.values())
                if pool.protocol == "http"
            }
        )

    def _metrics(self) -> Answer:
        return whole_answer(200, b"text/plain; version=0.0.4; charset=utf-8", self._worker.render_metrics())


def model_cards(routes: RouteTable, pools: list[PoolRoute]) -> dict[str, dict[str, Any]]:
    """The union of the replicas' lists. A length is the smallest, since a request may go to any of them."""
    cards: dict[str, dict[str, Any]] = {}
    for name, text in dict.fromkeys(
        entry for pool in pools for url in pool.replicas for entry in routes.replicas[url].models.items()
    ):
        card, known = msgspec.json.decode(text), cards.get(name, {})
        cards[name] = card | known
        for key in _LENGTHS:
            if type(card.get(key)) is int:
                cards[name][key] = min(card[key], known[key]) if type(known.get(key)) is int else card[key]
    for pool in pools:
        cards |= {
            alias: cards[model] | {"id": alias} for alias, model in pool.aliases.items() if model in cards
        }
    return cards


def _text(status: int, text: str) -> Answer:
    return whole_answer(status, b"text/plain; charset=utf-8", text.encode())


def _json(document: object) -> Answer:
    return whole_answer(200, b"application/json", msgspec.json.encode(document))
