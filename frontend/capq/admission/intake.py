"""Takes one request from its head and body to its targets: authenticates it, reads it, and routes it."""

from __future__ import annotations

import asyncio
import math
from time import monotonic
from typing import Protocol

from capq.admission import catalog, keys, naming, paths, routing
from capq.admission.acquires import priority_of
from capq.admission.admission import Admission
from capq.admission.issuer_keys import until_fetched
from capq.admission.issuers import KeysAwaited
from capq.admission.request import UNREAD, ClientRequest
from capq.apis import errors
from capq.apis.errors import HttpError
from capq.apis.http import Head, whole_answer
from capq.apis.jobs import JOBS
from capq.apis.parsing import BodyQuery, BodySummary, summarize
from capq.protocol.messages import BATCH_PRIORITY
from capq.session.routes import Target


class IntakeListener(Protocol):
    def needs_whole_body(self) -> None:
        """The start of the body is not enough. The request is to be submitted again with all of it."""

    def routed(self, targets: tuple[Target, ...]) -> None: ...

    def takes_over(self) -> bool | None:
        """Starts to serve a request for files or batches, if that is for capq. None: it cannot tell yet."""

    def answered(self, head: Head, body: bytes) -> None:
        """capq knows the answer itself, so no replica is needed."""

    def fail(self, error: HttpError) -> None: ...


class Intake:
    """Finds one request's tenant and targets. Between `submit` and `close` it reports to its listener."""

    def __init__(self, admission: Admission, request: ClientRequest) -> None:
        self._admission = admission
        self._routes = admission.driver.session.routes
        self._request = request
        self._listener: IntakeListener | None = None
        self._task: asyncio.Task[object] | None = None
        self._told: catalog.Told | None = None
        self._hashed_for = ""  # The model, if that is not the one that the body names.
        self._asked_for_keys_at = math.inf

    @property
    def awaits_routes(self) -> bool:
        return self._advance in self._admission.awaiting_routes

    def authenticate(self) -> asyncio.Event | None:
        """Finds the tenant, if there are any, or gives the fetch of keys to wait for. Raises HttpError."""
        request, head = self._request, self._request.head
        if self._routes.needs_keys and request.tenant is keys.ANYONE and not head.is_preflight:
            admission = self._admission
            try:
                request.tenant, request.key_id, request.headers = keys.authenticate(
                    self._routes, admission.settings, head, admission.issuers, self._asked_for_keys_at
                )
            except KeysAwaited as awaited:
                self._asked_for_keys_at = min(self._asked_for_keys_at, monotonic())
                request.body.owner = BATCH_PRIORITY, ""  # It may be a stranger's, so it is shed first.
                return awaited.fetched
        request.body.owner = priority_of(head, request.tenant), request.tenant.name
        return None

    def submit(self, listener: IntakeListener) -> None:
        """Starts, once enough of the body has come."""
        self._listener = listener
        self._advance()

    def close(self) -> None:
        self._listener = None  # The cycle would wait for the garbage collector.
        if self._admission.awaiting_routes:
            self._admission.awaiting_routes.pop(self._advance, None)
        if self._task:
            self._task.cancel()

    def _advance(self) -> None:
        """Goes as far as it can. After a wait it starts again, since any step may depend on the routes."""
        routes, request, listener = self._routes, self._request, self._listener
        if not listener:
            return None
        if not routes.is_populated:
            return self._await_routes()
        try:
            request.endpoint = paths.with_engine_routes(routes, request.head, request.endpoint)
            if routes.needs_keys and catalog.is_heartbeat(routes, request.head, request.endpoint):
                return listener.answered(*whole_answer(200, b"text/plain", b""))
            if fetched := self.authenticate():
                return self._await_keys(fetched, listener)
            if request.endpoint.dialect is JOBS and (is_taken := listener.takes_over()) is not False:
                return None if is_taken else self._await_routes()
            if request.head.reads and paths.asks_for_usage(routes, request.endpoint, request.tenant):
                return self._report_usage(listener)
            if request.head.reads and self._answers_from_catalog(listener):
                return None
            if not self._knows_model(listener):
                return None
            if not (targets := routing.route(routes, self._admission.settings, request)):
                return self._await_routes()
            # An alias shares its model's cache, so its prompt is hashed again.
            first = targets[0]
            is_alias = not first.listed and first.model not in (request.summary.model, self._hashed_for)
            if is_alias and request.summary.prompt and not self._read_body(listener, first.model):
                return None
        except HttpError as error:
            return listener.fail(error)
        if request.summary.is_background:
            endpoint, engines = request.endpoint, routes.facts(targets[0].pool).engines
            is_own = any(endpoint.route in engine.background_routes for engine in engines)
            request.runs_in_background = is_own or endpoint.dialect.stores_answers
        return listener.routed(targets)

    def _await_routes(self) -> None:
        self._admission.awaiting_routes[self._advance] = None

    def _await_keys(self, fetched: asyncio.Event, listener: IntakeListener) -> None:
        async def wait() -> None:
            await until_fetched(fetched, self._asked_for_keys_at)
            self._advance()

        self._task = self._admission.start_step(wait, listener.fail)

    def _report_usage(self, listener: IntakeListener) -> None:
        async def report() -> None:
            head, body = await self._admission.usage_reports.answer(self._request)
            listener.answered(head, body)

        self._task = self._admission.start_step(report, listener.fail)

    def _answers_from_catalog(self, listener: IntakeListener) -> bool:
        """Says whether capq answers it with a list, now or once replicas have told. Raises HttpError."""
        routes, request = self._routes, self._request
        if self._told is None and (
            asked := catalog.to_ask(routes, request.head, request.endpoint, request.tenant)
        ):

            async def ask_replicas() -> None:
                self._told = await self._admission.ask_for_models(request.head, asked)
                self._advance()

            self._task = self._admission.start_step(ask_replicas, listener.fail)
            return True
        if listing := catalog.answer(
            routes, request.head, request.endpoint, request.tenant, self._told or ()
        ):
            listener.answered(*listing)
        return listing is not None

    def _knows_model(self, listener: IntakeListener) -> bool:
        """Reads as much of the request as routing needs, and says whether that is done. Raises HttpError."""
        routes, request = self._routes, self._request
        endpoint, body = request.endpoint, request.body
        if body.is_duplex or not body.received_bytes:
            request.summary = BodySummary()
            naming.find_in_query(request)
            return True
        if (
            request.summary is UNREAD
            and routing.reads_body(routes, endpoint)
            and not self._read_body(listener)
        ):
            return False
        if not request.name_place:
            naming.find_in_own_places(routes, request)
        if not body.is_complete and routing.needs_whole_body(routes, request):
            request.summary = UNREAD
            listener.needs_whole_body()
            return False
        if not request.summary.is_readable and routing.model_decides_pool(routes, endpoint):
            raise errors.malformed("the pool depends on the model, and the body is no JSON object or form")
        return True

    def _read_body(self, listener: IntakeListener, model: str = "") -> bool:
        """Summarizes the body, and says whether that is done. Raises HttpError."""
        request, self._hashed_for = self._request, model
        encoding = request.known_encoding
        if encoding != request.encoding and request.tenant.name and request.endpoint.takes_slot:
            raise HttpError(415, "content_encoding", "a body's Content-Encoding must be gzip or deflate")
        query = BodyQuery(request.endpoint.generates, request.tenant.cache_salt, encoding, model)
        query.identifies, query.route = self._routes.has_weights, request.endpoint.route
        if not encoding and request.body.is_small():
            self._keep(summarize(request.body.peek(), query))
            return True

        async def read_elsewhere() -> None:
            self._keep(await self._admission.summarize_large(request.body.chunks.copy(), query))
            self._advance()

        self._task = self._admission.start_step(read_elsewhere, listener.fail)
        return False

    def _keep(self, summary: BodySummary) -> None:
        if self._hashed_for:  # Its model may have been found elsewhere than in `model`.
            self._request.summary.prompt = summary.prompt
        else:
            self._request.summary = summary
