"""One request in an envelope: read it whole, run an exchange with the service, and wrap what comes back.

A `Wrapping` sits between the two: it is the connection's request handler, and the exchange's client.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from capq.admission.bodies import RequestBody
from capq.apis.dialect import Dialect
from capq.apis.errors import HttpError, over_limit, timed_out
from capq.apis.events import SseSplitter
from capq.apis.http import Head, Headers, Request, whole_answer
from capq.forwarder import envelopes
from capq.forwarder.envelopes import Envelope
from capq.forwarder.errors import shape_error
from capq.forwarder.hooks import Callback, Hooks
from capq.forwarder.settings import Service, SyncService
from capq.frontend.downstream.interface import Downstream, send_whole
from capq.frontend.exchange import Exchange, Services

_JSON = b"application/json"
_NO_BODY = (204, 304)
_TO_SERVICE = (b"traceparent", b"tracestate")
_TO_CLIENT = (b"x-capq-replica", b"x-capq-queue-ms", b"x-request-id", b"retry-after")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
]


@dataclass(frozen=True)
class Route:
    path: str  # at the service
    sync: SyncService | None
    stream: Service | None
    follows_args: bool = False  # `args.stream` chooses between the two

    def service_for(self, envelope: Envelope) -> Service:
        """Chooses the sync or the stream service. Raises HttpError if the route lacks the one asked for."""
        is_stream = envelope.asks_for_stream if self.follows_args else self.sync is None
        if service := self.stream if is_stream else self.sync:
            return service
        cause = "does not stream" if is_stream else "only streams; set args.stream to true"
        raise HttpError(400, "bad_envelope", f"{self.path} {cause}")


class Wrapping:
    """One enveloped request."""

    # Set once the envelope is open.
    _envelope: Envelope
    _service: Service
    # Set once the service answers.
    _head: Head

    def __init__(
        self, services: Services, client: Downstream, request: Request, route: Route, hooks: Hooks
    ) -> None:
        self.invite_body = client.invite_body
        self.pause_upload = client.pause_upload
        self.resume_upload = client.resume_upload
        self._services = services
        self._client = client
        self._request = request
        self._route = route
        self._hooks = hooks
        self._id = services.telemetry.request_id(request)
        self._body = RequestBody(services.bodies, request.length, self.fail)  # Later it holds the answer.
        self._body_timer: asyncio.TimerHandle | None = None
        self._callback: Callback | None = None
        self._exchange: Exchange | None = None
        self._error: HttpError | None = None  # Set if the exchange ends in an error of capq's own.
        self._events: SseSplitter | None = None
        self._has_sent_head = self._is_finished = False

    # From the client.

    def begin(self, data: bytes, end: bool) -> None:
        self.client_data(data, end)
        if not (end or self._is_finished) and self._request.expects_continue:
            self._client.invite_body()

    def client_data(self, data: bytes, end: bool) -> None:
        if self._is_finished:
            return
        self._stop_timer()
        try:
            self._body.add(data, end)
            if end:
                self._forward(Envelope.parse(self._body.take()))
            else:
                seconds = self._services.admission.settings.timeouts.body
                loop = asyncio.get_running_loop()
                self._body_timer = loop.call_later(seconds, self.fail, timed_out("body", seconds))
        except HttpError as error:
            self.fail(error)

    def client_gone(self) -> None:
        exchange = self._exchange
        self._finish()
        if exchange:
            exchange.client_gone()

    def client_slow(self, slow: bool) -> None:
        if self._exchange:
            self._exchange.client_slow(slow)

    def _forward(self, envelope: Envelope) -> None:
        self._envelope, self._service = envelope, self._route.service_for(envelope)
        if isinstance(self._service, SyncService):
            self._callback = self._hooks.callback_for(envelope)
        payload = envelope.payload(self._service)
        headers = [header for header in self._request.headers if header[0] in _TO_SERVICE]
        headers.append((b"content-type", _JSON))
        fields = dict(headers) | {b"x-request-id": self._id}
        request = Request(
            b"POST", self._route.path.encode(), headers, fields, len(payload), self._request.peer
        )
        self._body = RequestBody(self._services.bodies, None, self.fail)
        self._exchange = Exchange(self._services, self, request, self._note_error)
        self._exchange.begin(payload, True)

    # From the exchange.

    def start(self, head: Head) -> None:
        self._head = Head(head.status, [header for header in head.headers if header[0] in _TO_CLIENT])
        if head.status == 200 and not isinstance(self._service, SyncService):
            self._events = SseSplitter()

    def data(self, data: bytes) -> None:
        self._take(data, False)

    def end(self, data: bytes, trailers: Headers | None = None) -> None:
        self._take(data, True)

    def _take(self, data: bytes, end: bool) -> None:
        try:
            if self._error:
                self.fail(self._error)
            elif self._exchange and self._events:
                self._relay_events(self._events, data, end)
            elif self._exchange:
                self._gather(data, end)
        except HttpError as error:
            self.fail(error)

    def abort(self) -> None:
        if self._error:
            self.fail(self._error)

    def _note_error(self, error: HttpError) -> tuple[HttpError, Dialect]:
        self._error = error
        return shape_error(error)

    def _relay_events(self, splitter: SseSplitter, data: bytes, end: bool) -> None:
        as_string = self._envelope.wants_string(self._service)
        frames = b"".join([envelopes.wrap_event(as_string, event) for _, event in splitter.feed(data, end)])
        if len(splitter.unfinished) > (limit := self._services.bodies.limits.buffered_body_size):
            raise over_limit(502, "buffered_body_size", "an event from the service is too large", limit)
        if not self._has_sent_head:  # The head waits for the first event, so that an error can replace it.
            if not frames and end:
                raise HttpError(502, "bad_answer", "the service's answer had no server-sent event")
            if not frames:
                return
            self._has_sent_head = True
            self._client.start(Head(200, _STREAM_HEADERS + self._head.headers, sized=False))
        if end:
            self._finish()
        (self._client.end if end else self._client.data)(frames)

    def _gather(self, data: bytes, end: bool) -> None:
        try:
            self._body.add(data, end)
        except HttpError as error:
            limit = getattr(self._services.bodies.limits, error.code)
            raise over_limit(502, error.code, "the service's answer is too large to hold", limit) from None
        if not end:
            return
        service, status, body = self._service, self._head.status, self._body.take()
        if not isinstance(service, SyncService):
            self._answer(status, envelopes.wrap_error(body))
            return
        try:
            answer = envelopes.wrap_answer(service, self._envelope.wants_string(service), status, body)
            wrapped = envelopes.encode(answer)
        except (ValueError, RecursionError):
            if status < 400:
                raise HttpError(502, "bad_answer", "the service's answer is not JSON") from None
            self._answer(status, envelopes.wrap_error(body))
        else:
            self._answer(status if service.forward_http_status else 200, wrapped)
            self._hooks.run(self._id, self._envelope, self._callback, answer)

    # Finish.

    def _answer(self, status: int, body: bytes) -> None:
        head, body = (Head(status, []), b"") if status in _NO_BODY else whole_answer(status, _JSON, body)
        head.headers += self._head.headers
        self._finish()
        send_whole(self._client, head, body)

    def fail(self, error: HttpError) -> None:
        if self._is_finished:
            return
        exchange, (error, dialect) = self._exchange, shape_error(error)
        self._finish()
        if exchange:
            exchange.fail(error)  # This does nothing if the error came from the exchange.
        else:
            self._services.telemetry.metrics.error("", error.code)
        if self._has_sent_head:
            self._client.data(dialect.error_event(error))
            self._client.abort()
        else:
            send_whole(self._client, *dialect.error_answer(error, self._id))

    def _finish(self) -> None:
        """Drops all that refers back here, since a cycle would keep the envelope until a collection."""
        self._is_finished, self._exchange, self._error = True, None, None
        self._stop_timer()
        self._body.close()

    def _stop_timer(self) -> None:
        if self._body_timer:
            self._body_timer.cancel()
            self._body_timer = None
