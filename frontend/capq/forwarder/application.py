"""Routes each of the forwarder's requests by its path."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

from capq.apis.errors import HttpError
from capq.apis.http import Request, json_answer
from capq.forwarder.errors import LLM_ENGINE, shape_error
from capq.forwarder.hooks import Hooks
from capq.forwarder.settings import Settings
from capq.forwarder.wrapping import Route, Wrapping
from capq.frontend.downstream.interface import Downstream, RequestHandler, send_whole
from capq.frontend.exchange import Exchange, Services
from capq.protocol.enums import ReplicaState

POLL_S = 0.02

_CAPQ_PATHS = ("/metrics", "/health")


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
        services, path = self._services, request.path.decode("latin-1").removesuffix("/")
        is_get = request.method in (b"GET", b"HEAD")
        if is_get and path == "/healthz":
            return _LocalAnswer(client, lambda: True)
        if is_get and path == "/readyz":
            return _LocalAnswer(client, self._is_ready)
        if path in self._passed_through or (is_get and path in _CAPQ_PATHS):
            return Exchange(services, client, request, shape_error)
        if route := self._enveloped.get(path):
            if request.method == b"POST":
                return Wrapping(services, client, request, route, self._hooks)
            return _LocalAnswer(client, partial(HttpError, 405, "bad_method", "Method Not Allowed"))
        return _LocalAnswer(client, partial(HttpError, 404, "unknown_path", "Not Found"))

    def _is_ready(self) -> HttpError | bool:
        """Decides /readyz. llm-engine listens only once its service is up, but capq listens at once."""
        states = [info.state for info in self._services.admission.driver.session.routes.replicas.values()]
        if self._services.drain.is_on:
            return HttpError(503, "draining", "the forwarder is shutting down")
        if ReplicaState.UP in states:
            return True
        if not states or ReplicaState.STARTING in states:
            return False
        return HttpError(503, "no_replica", "the service does not pass its healthcheck_route")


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


class _LocalAnswer:
    """Answers a request that the service never sees, and ignores its body.

    `decide` returns an error to send, True to send "OK", or False to be asked again shortly.
    """

    def __init__(self, client: Downstream, decide: Callable[[], HttpError | bool]) -> None:
        self._client = client
        self._decide = decide
        self._is_finished = False

    def begin(self, data: bytes, end: bool) -> None:
        if self._is_finished:
            return
        if isinstance(result := self._decide(), HttpError):
            self.fail(result)
        elif result:
            self._is_finished = True
            send_whole(self._client, *json_answer("OK"))
        else:
            asyncio.get_running_loop().call_later(POLL_S, self.begin, b"", end)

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
            send_whole(self._client, head, body)
