"""What each path does."""

from __future__ import annotations

import asyncio

from capq.apis.errors import HttpError
from capq.apis.http import Request, json_answer
from capq.forwarder.errors import LLM_ENGINE, shape_error
from capq.forwarder.hooks import Hooks
from capq.forwarder.settings import Settings
from capq.forwarder.translation import Route, Translation
from capq.frontend.downstream.interface import Downstream, RequestHandler
from capq.frontend.drain import Drain
from capq.frontend.exchange import Exchange, Services
from capq.protocol.messages import ReplicaState
from capq.session.routes import RouteTable

POLL_S = 0.02

_CAPQ_PATHS = ("/metrics", "/health")
_PROBE_PATHS = ("/healthz", "/readyz")


class Forwarder:
    """A worker's application, which opens a handler for each request."""

    def __init__(self, settings: Settings, services: Services) -> None:
        self._services = services
        self._hooks = Hooks(settings.hooks, services.admission.start_task, services.telemetry.metrics)
        self._enveloped = _enveloped_routes(settings)
        self._passed_through = {
            path.removesuffix("/")
            for each in settings.services
            if each.forwarder_type == "passthrough"
            for path in each.listed_routes
        }

    def __call__(self, client: Downstream, request: Request) -> RequestHandler:
        services, path = self._services, request.target.partition(b"?")[0].decode("latin-1").removesuffix("/")
        is_get = request.method in (b"GET", b"HEAD")
        if is_get and path in _PROBE_PATHS:
            return _Probe(
                services.admission.driver.session.routes,
                services.drain,
                client,
                needs_service=path == "/readyz",
            )
        if path in self._passed_through or (is_get and path in _CAPQ_PATHS):
            return Exchange(services, client, request, shape_error)
        if route := self._enveloped.get(path):
            if request.method == b"POST":
                return Translation(services, client, request, route, self._hooks)
            return _Refusal(client, HttpError(405, "bad_method", "Method Not Allowed"))
        return _Refusal(client, HttpError(404, "unknown_path", "Not Found"))


def _enveloped_routes(settings: Settings) -> dict[str, Route]:
    sync, stream = settings.sync, settings.stream
    routes = {
        path.removesuffix("/"): Route(
            path,
            sync if sync and path in sync.all_routes else None,
            stream if stream and path in stream.all_routes else None,
            follows_args=True,
        )
        for each in settings.services
        for path in each.all_routes
    }
    if sync:
        routes["/predict"] = Route(sync.predict_route, sync, None)
    if stream:
        routes["/stream"] = Route(stream.predict_route, None, stream)
    return routes


class _Local:
    """A request that the service never sees. Its body is ignored."""

    def __init__(self, client: Downstream) -> None:
        self._client = client
        self._is_finished = False

    def client_data(self, data: bytes, end: bool) -> None:
        pass

    def client_slow(self, slow: bool) -> None:
        pass

    def client_gone(self) -> None:
        self._is_finished = True

    def fail(self, error: HttpError) -> None:
        if not self._is_finished:
            self._is_finished = True
            head, body = LLM_ENGINE.error_answer(error)
            if error.status == 405:
                head.headers.append((b"allow", b"POST"))
            self._client.send(head, body, True)


class _Refusal(_Local):
    def __init__(self, client: Downstream, error: HttpError) -> None:
        super().__init__(client)
        self._error = error

    def start(self, data: bytes, end: bool) -> None:
        self.fail(self._error)


class _Probe(_Local):
    """llm-engine listens only once its service is up. capq listens at once, so /readyz has to tell."""

    def __init__(self, routes: RouteTable, drain: Drain, client: Downstream, needs_service: bool) -> None:
        super().__init__(client)
        self._routes = routes
        self._drain = drain
        self._needs_service = needs_service

    def start(self, data: bytes, end: bool) -> None:
        self._answer()

    def _answer(self) -> None:
        states = [info.state for info in self._routes.replicas.values()]
        if self._is_finished:
            return
        if self._needs_service and self._drain.is_on:
            self.fail(HttpError(503, "draining", "the forwarder is shutting down"))
        elif not self._needs_service or ReplicaState.UP in states:
            self._is_finished = True
            self._client.send(*json_answer("OK"), True)
        elif not states or ReplicaState.STARTING in states:
            asyncio.get_running_loop().call_later(POLL_S, self._answer)
        else:
            self.fail(HttpError(503, "no_replica", "the service does not pass its healthcheck_route"))
