"""The life of one request, as a state machine. Every change of state is in this file.

    READING ──▶ ROUTING ──▶ WAITING ──▶ SENDING ──▶ RELAYING ──▶ DONE
       ▲           │           ▲           │            │
       └───────────┘           └───────────┴────────────┘
    it needs more body     the leg failed, and the request moves or is resumed

READING    The body comes, until there is enough of it to route by.
ROUTING    Its ticket finds the tenant and the pool, for which it may have to wait for the broker's routes.
WAITING    Its ticket holds a place in the pool's queue.
SENDING    It holds a token. A leg connects, sends it, and holds the answer's opening.
RELAYING   The leg's answer goes to the client. From here it moves only if its stream can be resumed.
DONE       Any state can end here, through `finish`, which gives back the token and all else that it holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto

from capq.admission import catalog
from capq.admission.bodies import BodyBudget, RequestBody
from capq.admission.ticket import Ticket
from capq.apis import errors, grpc
from capq.apis.dialect import Dialect
from capq.apis.endpoints import endpoint_of
from capq.apis.errors import HttpError
from capq.apis.http import Head, Request
from capq.config.pools import Timeouts as PoolTimeouts
from capq.frontend.downstream.interface import Downstream
from capq.frontend.drain import Drain
from capq.frontend.filters.cors import Cors, Origins
from capq.frontend.filters.keep_alive import KeepAlive
from capq.frontend.legs.series import Series, Upstreams
from capq.frontend.own_routes import OwnRoutes
from capq.frontend.telemetry.records import Telemetry
from capq.frontend.timer import Timer
from capq.protocol.messages import CLIENT_LEFT, Outcome
from capq.session.leases import Lease

ROUTES_TIMEOUT_S = PoolTimeouts().queue
CATALOG_TIMEOUT_S = 3.0  # Whoever lists models is usually a person, and will not wait long.


class State(IntEnum):
    READING = auto()
    ROUTING = auto()
    WAITING = auto()
    SENDING = auto()
    RELAYING = auto()
    DONE = auto()


# Python 3.11 finds a global ten times sooner than a member of an enum.
READING, ROUTING, WAITING, SENDING, RELAYING, DONE = State

_NEXT_STATES = {
    READING: (ROUTING, DONE),
    ROUTING: (WAITING, READING, DONE),
    WAITING: (SENDING, DONE),
    SENDING: (RELAYING, WAITING, DONE),
    RELAYING: (WAITING, DONE),
}


@dataclass
class Services(Upstreams):
    """What the exchanges of one worker share."""

    bodies: BodyBudget
    own_routes: OwnRoutes
    origins: Origins
    drain: Drain
    telemetry: Telemetry
    root_path: bytes
    exchanges: set[Exchange]  # Those that are open.


ErrorShaper = Callable[[HttpError], tuple[HttpError, Dialect]]
"""Changes each of capq's own errors, and chooses its dialect."""


class Exchange:
    """It is the `RequestHandler` of its client connection, and the listener of its ticket and its series."""

    def __init__(
        self, services: Services, client: Downstream, request: Request, shape_error: ErrorShaper | None = None
    ) -> None:
        self.state = READING
        self._services = services
        self._request = request
        self._endpoint = endpoint = endpoint_of(request.target, request.fields, services.root_path)
        self._client = (
            Cors(client, request, endpoint.path, services.origins) if b"origin" in request.fields else client
        )
        self._keep_alive: KeepAlive | None = None
        self._shape_error = shape_error
        self._record = services.telemetry.record(request, endpoint)
        is_duplex = request.is_websocket or endpoint.dialect is grpc.GRPC
        self._body = RequestBody(services.bodies, request.length, self.fail, is_duplex=is_duplex)
        self._ticket = Ticket(
            services.admission, request, endpoint, self._body, self._record.request_id.decode()
        )
        self._timer = Timer()  # For READING and ROUTING. The broker times the queue, and a leg itself.
        self._deadline_s = math.inf  # The longest that the client will wait for a replica to get the request.
        self._series: Series | None = None  # It is there once the request is routed.
        self._needs_whole_body = False
        self._is_client_slow = self._outlives_client = False

    def _enter(self, state: State) -> None:
        assert state in _NEXT_STATES[self.state], (self.state, state)
        self.state = state

    # The client connection calls these.

    def start(self, data: bytes, end: bool) -> None:
        services, request = self._services, self._request
        endpoint = self._endpoint
        if not endpoint.kind and services.own_routes.answer(request, endpoint.path, self._client.send):
            return self._enter(DONE)  # Probes and scrapes leave no record.
        self._record.begin()
        try:
            if services.drain.refuses:
                raise HttpError(503, "draining", "this frontend is being drained")
            services.exchanges.add(self)
            if b"x-capq-deadline-ms" in request.fields:
                self._deadline_s = _deadline_s(request.fields[b"x-capq-deadline-ms"])
            if not end or services.bodies.lacks_room(len(data)):
                self._ticket.authenticate()  # A stranger's body must take no memory, and shed no other.
        except HttpError as error:
            return self.fail(error)
        self.client_data(data, end)
        if not (end or self.state is DONE) and request.expects_continue:
            self._client.invite_body()
        return None

    def client_data(self, data: bytes, end: bool) -> None:
        if self.state is DONE:
            return None
        try:
            self._body.add(data, end)
        except HttpError as error:
            return self.fail(error)
        if self._series and self._series.leg and self._series.leg.forward_body():
            return None
        if self.state is READING and not (end or self._has_enough_to_route()):
            return self._timer.set("body", self._services.admission.settings.timeouts.body)
        if not end and self._body.held_bytes:
            self._client.pause_upload()
        if self.state is READING:
            self._enter(ROUTING)
            self._ticket.submit(self)
            if self.state is ROUTING:
                is_catalog = catalog.lists_models(self._endpoint)
                self._timer.set("routes", CATALOG_TIMEOUT_S if is_catalog else ROUTES_TIMEOUT_S)
        return None

    def _has_enough_to_route(self) -> bool:
        return not self._needs_whole_body and self._body.has_enough_to_route(self._request, self._endpoint)

    def client_gone(self) -> None:
        series = self._series
        leg = series and series.leg
        if leg and self._ticket.summary.is_background:
            self._outlives_client = True  # The replica goes on without its client, so the leg does too.
            self.client_slow(False)
        elif leg and (result := leg.result_so_far()):  # SDKs hang up on the last event.
            self.finish(result.status, result.outcome, result.error_code)
        else:
            self.finish(101 if leg and leg.status == 101 else CLIENT_LEFT)

    def client_slow(self, slow: bool) -> None:
        self._is_client_slow = slow
        if self._series:
            self._series.client_slow(slow)

    def fail(self, error: HttpError, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        """Ends the request with one of capq's own errors."""
        if self.state is DONE:
            return
        error, dialect = self._shape_error(error) if self._shape_error else (error, self._endpoint.dialect)
        series = self._series
        last_leg = series.leg if series and self.state is RELAYING else None
        self.finish(error.status, outcome, error.code)
        if series:
            series.send_error(error, dialect, last_leg)
        else:
            self._client.send(*dialect.error_answer(error, self._record.request_id), True)

    # The worker's sweep calls this.

    def check_timers(self, now: float) -> None:
        series, ticket = self._series, self._ticket
        if self._keep_alive and self.state in (WAITING, SENDING):
            self._keep_alive.tick(now)
        if series and self.state is not WAITING:
            series.check_timers(now)
            if self._outlives_client and series.work_that_goes_on():
                self.finish(CLIENT_LEFT)  # vLLM never ends the stream of a job that is cancelled.
        elif now - self._record.started_at >= self._deadline_s and not (series and series.has_answered):
            self.fail(errors.timed_out("deadline", self._deadline_s))
        elif ticket.awaits_routes and self._services.admission.driver.is_turned_away:
            self.fail(HttpError(503, "no_broker", "the broker refuses this frontend, whose log says why"))
        elif (self.state is READING or ticket.awaits_routes) and self._timer.has_run_out(now):
            self.fail(errors.timed_out(self._timer.name, self._timer.seconds))

    # The ticket calls these.

    def needs_whole_body(self) -> None:
        self._enter(READING)
        self._needs_whole_body = True
        self._client.resume_upload()
        self.client_data(b"", self._body.is_complete)

    def routed(self) -> None:
        self._enter(WAITING)
        ticket, record, client = self._ticket, self._record, self._client
        self._endpoint = ticket.endpoint
        dialect, every_s = self._endpoint.dialect, ticket.pool.stream_keep_alive_s
        self._services.retry_budget.earn(ticket.pool, ticket.tenant.name)
        if every_s and ticket.acquire.streaming and dialect.streams_sse:
            client = self._keep_alive = KeepAlive(
                client, dialect, record.request_id, every_s, record.started_at
            )
        self._series = Series(self._services, ticket, record, client, self, self._deadline_s)
        if self._is_client_slow:
            self._series.client_slow(True)

    def answered(self, head: Head, body: bytes) -> None:
        self.finish(head.status)
        self._client.send(head, body, True)

    def granted(self, lease: Lease) -> None:
        assert self._series
        self._enter(SENDING)
        self._series.start_leg(lease)

    # The series calls these.

    def relaying(self) -> None:
        self._enter(RELAYING)

    def moving(self) -> None:
        self._enter(WAITING)

    def finish(self, status: int, outcome: Outcome = Outcome.UNSPECIFIED, error_code: str = "") -> None:
        if self.state is DONE:
            return
        self._enter(DONE)
        ticket, had_lease = self._ticket, self._ticket.lease is not None
        ticket.close()
        if self._series:
            self._series.close(outcome, status, error_code)
        if error_code and not had_lease:
            ticket.report_rejection(status, error_code, self._record.started_at)
        self._body.close()
        self._services.exchanges.discard(self)
        queued_s = ticket.queued_s if had_lease else None
        self._record.finished(status, error_code, ticket.pool.name, ticket.tenant.name, queued_s)


def _deadline_s(milliseconds: bytes) -> float:
    if not (milliseconds.isdigit() and len(milliseconds) < 16):
        raise errors.malformed("x-capq-deadline-ms must be a whole number of milliseconds from now")
    return int(milliseconds) / 1000
