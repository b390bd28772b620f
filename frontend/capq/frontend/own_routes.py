"""The probes and metrics that capq answers itself. They need no key and no slot."""

from __future__ import annotations

from collections.abc import Callable

from capq.apis.http import Head, Request, json_answer, whole_answer
from capq.frontend.downstream.interface import Sink, send_whole
from capq.frontend.drain import Drain
from capq.protocol.enums import ReplicaState
from capq.session.routes import RouteTable

_METRICS_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
_HEALTH_WORDS = {ReplicaState.UP: "UP", ReplicaState.DRAINING: "DRAINED", ReplicaState.DRAINED: "DRAINED"}

Answer = tuple[Head, bytes]


class OwnRoutes:
    def __init__(
        self, routes: RouteTable, drain: Drain, render_metrics: Callable[[Callable[[bytes], None]], object]
    ) -> None:
        self._routes = routes
        self._drain = drain
        self._render_metrics = render_metrics
        self._handlers: dict[str, Callable[[], Answer]] = {
            "/health": self._health,
            "/-/healthz": lambda: self._unready() or _text(200, "success"),
            "/-/routes": lambda: self._unready() or self._route_table(),
            "/-/ready": lambda: self._cannot_queue() or _text(200, "ready"),
            "/-/live": lambda: _text(200, "live"),
        }

    def answer(self, request: Request, path: str, sink: Sink) -> bool:
        """Says whether the route is capq's own. If so, it answers, now or later."""
        if request.method not in (b"GET", b"HEAD"):
            return False
        if (path := path.removesuffix("/")) == "/metrics":
            self._render_metrics(lambda page: send_whole(sink, *whole_answer(200, _METRICS_TYPE, page)))
            return True
        if handler := self._handlers.get(path):
            send_whole(sink, *handler())
        return bool(handler)

    def _health(self) -> Answer:
        routes = self._routes
        urls = (url for pool in routes.pools.values() if pool.protocol != "none" for url in pool.replicas)
        words = {url: _HEALTH_WORDS.get(routes.replicas[url].state, "DOWN") for url in urls}
        lines = "".join(f"{url} {word}\n" for url, word in words.items())
        if not routes.is_populated:
            lines = "The broker has not answered yet; this frontend's log says why.\n"
        return _text(200 if "UP" in words.values() and not self._drain.is_on else 503, lines)

    def _cannot_queue(self) -> Answer | None:
        """Asks for no replica, since a pool that is scaled to zero gets one only after a request."""
        if self._drain.is_on:
            return _text(503, "This node is being drained.")
        if not self._routes.pools:
            return _text(503, "Route table is not populated yet.")
        return None

    def _unready(self) -> Answer | None:
        if answer := self._cannot_queue():
            return answer
        if not self._routes.has_seen_replica:
            return _text(503, "No replicas are available yet.")
        return None

    def _route_table(self) -> Answer:
        pools = reversed(self._routes.pools.values())  # Of pools with one prefix, the first is shown.
        return json_answer({pool.route_prefix: pool.name for pool in pools if pool.protocol == "http"})


def _text(status: int, text: str) -> Answer:
    return whole_answer(status, b"text/plain; charset=utf-8", text.encode())
