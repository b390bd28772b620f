"""What each path does."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING

from capq.forwarder import service
from capq.forwarder.errors import DetailError, translated
from capq.forwarder.hooks import Hooks
from capq.forwarder.settings import Settings
from capq.forwarder.translation import Route, Translation
from capq.frontend.endpoints import Api
from capq.frontend.errors import HttpError, whole_answer
from capq.frontend.http import ClientSide, Downstream, Request

if TYPE_CHECKING:
    from capq.frontend.worker import Worker

POLL_S = 0.02

_CAPQ_PATHS = ("/metrics", "/health")
_PROBE_PATHS = ("/healthz", "/readyz")


class Routes:
    def __init__(self, worker: Worker, settings: Settings) -> None:
        self._worker = worker
        self._hooks = Hooks(worker, settings.hooks)
        self._enveloped = _enveloped_routes(settings)
        self._passed_through = {
            path.removesuffix("/")
            for each in settings.services
            if each.forwarder_type == "passthrough"
            for path in each.listed_routes
        }

    def open(self, client: Downstream, request: Request) -> ClientSide:
        worker, path = self._worker, request.target.partition(b"?")[0].decode("latin-1").removesuffix("/")
        is_get = request.method in (b"GET", b"HEAD")
        if is_get and path in _PROBE_PATHS:
            return _Probe(worker, client, needs_service=path == "/readyz")
        if path in self._passed_through or (is_get and path in _CAPQ_PATHS):
            return service.ServiceExchange(worker, client, request)
        if route := self._enveloped.get(path):
            if request.method == b"POST":
                return Translation(worker, client, request, route, self._hooks)
            return _Refusal(client, DetailError(405, "bad_method", "Method Not Allowed"))
        return _Refusal(client, DetailError(404, "unknown_path", "Not Found"))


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
            head, body = translated(error).answer(Api.OTHER)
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

    def __init__(self, worker: Worker, client: Downstream, needs_service: bool) -> None:
        super().__init__(client)
        self._worker = worker
        self._needs_service = needs_service

    def start(self, data: bytes, end: bool) -> None:
        self._answer()

    def _answer(self) -> None:
        worker = self._worker
        if self._is_finished:
            return
        if self._needs_service and worker.drain.is_on:
            self.fail(HttpError(503, "draining", "the forwarder is shutting down"))
        elif not self._needs_service or service.is_up(worker.routes):
            self._is_finished = True
            self._client.send(*whole_answer(200, b"application/json", b'"OK"'), True)
        elif service.is_starting(worker.routes):
            asyncio.get_running_loop().call_later(POLL_S, self._answer)
        else:
            self.fail(HttpError(503, "no_replica", "the service does not pass its healthcheck_route"))
