"""The client's side of one request, as a state machine. Every change of state is in this file.

    READING ──▶ ROUTING ──▶ SERVING ──▶ DONE
       ▲           │
       └───────────┘
    it needs more body

READING  The body comes, until there is enough of it to route by.
ROUTING  Its intake finds the tenant and the targets, for which it may have to wait for the broker's routes.
SERVING  Its series gets it a slot, and runs its legs. For files and batches, the worker's own API answers.
DONE     Any state can end here, through `finish`, which gives back the slot and all else that it holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from time import monotonic
from typing import Final

from capq.admission import batch_routes, catalog, keys
from capq.admission.bodies import BodyBudget, RequestBody
from capq.admission.intake import Intake, IntakeListener
from capq.admission.request import ClientRequest
from capq.apis import errors, grpc
from capq.apis.dialect import Dialect
from capq.apis.endpoints import endpoint_of
from capq.apis.errors import HttpError
from capq.apis.http import Head, Request
from capq.apis.jobs import JOBS
from capq.apis.usage_api import REPORTS
from capq.config.pools import Timeouts
from capq.frontend.downstream.interface import Downstream, RequestHandler, send_whole
from capq.frontend.drain import Drain
from capq.frontend.filters.cors import Origins
from capq.frontend.filters.path import AnswerPath
from capq.frontend.legs.background import work_that_goes_on
from capq.frontend.legs.series import Series, SeriesListener, SeriesPhase, Upstreams
from capq.frontend.own_call import OwnApi, OwnCall
from capq.frontend.own_routes import OwnRoutes
from capq.frontend.telemetry.records import Telemetry
from capq.frontend.timer import Timer
from capq.protocol.enums import Outcome
from capq.protocol.messages import CLIENT_LEFT, Rejection, TenantInfo
from capq.session.routes import Target

ROUTES_TIMEOUT_S: Final = Timeouts().queue
CATALOG_TIMEOUT_S: Final = 3.0  # Whoever lists models or usage is usually a person, and will not wait long.


class State(Enum):
    READING = auto()
    ROUTING = auto()
    SERVING = auto()
    DONE = auto()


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
    own_api: OwnApi | None = None


ErrorShaper = Callable[[HttpError], tuple[HttpError, Dialect]]
"""Changes each of capq's own errors, and chooses its dialect."""


class Exchange(RequestHandler, IntakeListener, SeriesListener):
    """One request, from its head to the end of its answer. It is the `RequestHandler` of its connection."""

    def __init__(
        self, services: Services, client: Downstream, head: Request, shape_error: ErrorShaper | None = None
    ) -> None:
        self.state = State.READING
        self._services = services
        self._client = client
        self._shape_error = shape_error
        if keys.KEY_PATH in head.target:  # This comes first, so that no record has the key.
            head = keys.with_key_from_path(head, services.root_path)
        endpoint = endpoint_of(head.target, head.fields, services.root_path)
        self._record = services.telemetry.record(head, endpoint)
        is_duplex = head.is_websocket or endpoint.dialect is grpc.GRPC
        self._body = RequestBody(services.bodies, head.length, self.fail, is_duplex=is_duplex)
        self._request = ClientRequest(head, endpoint, self._body, self._record.request_id.decode())
        self._intake = Intake(services.admission, self._request)
        self._path = AnswerPath(client, self._request, services.origins)
        self._timer = Timer()  # For READING and ROUTING. The broker times the queue, and a leg itself.
        self._series: Series | None = None  # It is there once the request is routed.
        self._own_call: OwnCall | None = None  # It takes the place of a series.
        self._deadline_s = math.inf  # The longest that the client will wait for a replica to get the request.
        self._needs_whole_body = self._is_client_slow = self._outlives_client = self._is_line = False

    def _enter(self, state: State) -> None:
        assert self.state is not State.DONE and (self.state is not State.SERVING or state is State.DONE), (
            self.state,
            state,
        )
        self.state = state

    # A batch calls these.

    def begin_line(self, tenant: TenantInfo, key_id: str, body: bytes) -> None:
        """Begins as a line of a batch, whose tenant showed its key when it made the batch."""
        self._request.tenant, self._request.key_id, self._is_line = tenant, key_id, True
        self.begin(body, True)

    @property
    def has_slot(self) -> bool:
        return self._series is not None and self._series.phase in (SeriesPhase.RENDERING, SeriesPhase.RUNNING)

    @property
    def has_failed_run(self) -> bool:
        return self._series is not None and self._series.has_failed_run

    # The client connection calls these.

    def begin(self, data: bytes, end: bool) -> None:
        services, head, endpoint = self._services, self._request.head, self._request.endpoint
        if not endpoint.kind and services.own_routes.answer(head, endpoint.path, self._path.sink):
            return self._enter(State.DONE)  # Probes and scrapes leave no record.
        self._record.begin()
        try:
            if services.drain.refuses:
                raise HttpError(503, "draining", "this frontend is being drained")
            services.exchanges.add(self)
            if b"x-capq-deadline-ms" in head.fields:
                self._deadline_s = _deadline_s(head.fields[b"x-capq-deadline-ms"])
            if not end or services.bodies.lacks_room(len(data)):
                self._intake.authenticate()  # A stranger's body must take no memory, and shed no other.
        except HttpError as error:
            return self.fail(error)
        self.client_data(data, end)
        if not (end or self.state is State.DONE) and head.expects_continue:
            self._client.invite_body()
        return None

    def client_data(self, data: bytes, end: bool) -> None:
        if self.state is State.DONE:
            return None
        try:
            self._body.add(data, end)
        except HttpError as error:
            return self.fail(error)
        if self._series and self._series.leg and self._series.leg.forward_body():
            return None
        if self.state is State.READING and not (end or self._has_enough_to_route()):
            return self._timer.set("body", self._services.admission.settings.timeouts.body)
        if not end and self._body.held_bytes:
            self._client.pause_upload()
        if self.state is State.READING:
            self._route()
        elif self._own_call:
            self._own_call.body_grew()
        return None

    def _route(self) -> None:
        self._enter(State.ROUTING)
        self._intake.submit(self)
        if self.state is State.ROUTING:
            endpoint = self._request.endpoint
            is_catalog = catalog.lists_models(endpoint) or endpoint.path in REPORTS
            self._timer.set("routes", CATALOG_TIMEOUT_S if is_catalog else ROUTES_TIMEOUT_S)

    def _has_enough_to_route(self) -> bool:
        request = self._request
        if request.endpoint.dialect is JOBS and self._is_for_own_api():
            return True
        return not self._needs_whole_body and self._body.has_enough_to_route(request.head, request.endpoint)

    def _is_for_own_api(self) -> bool | None:
        admission, api = self._services.admission, self._services.own_api
        if api is None:
            return False
        routes, setting = admission.driver.session.routes, admission.settings.batches.serve
        return batch_routes.is_own(
            routes, self._request, setting, api.replicas_have_it, is_in_use=api.is_in_use
        )

    def client_gone(self) -> None:
        leg = self._series and self._series.leg
        if leg and self._request.runs_in_background:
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
        elif self._own_call:
            self._own_call.client_slow(slow)

    def fail(self, error: HttpError, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        """Ends the request with one of capq's own errors."""
        if self.state is State.DONE:
            return
        shape, dialect = self._shape_error, self._request.endpoint.dialect
        error, dialect = shape(error) if shape else (error, dialect)
        self.finish(error.status, outcome, error.code)
        if self._series and self._series.begun:
            self._series.begun.break_off(self._path.sink, error, dialect)
        elif self._own_call and self._own_call.has_begun:
            self._path.sink.abort()
        else:
            send_whole(self._path.sink, *dialect.error_answer(error, self._record.request_id))

    # The worker's sweep calls this.

    def check_timers(self, now: float) -> None:
        if series := self._series:
            series.check_timers(now)
            if self._outlives_client and series.leg and work_that_goes_on(self._request, series.leg):
                self.finish(CLIENT_LEFT)  # vLLM never ends the stream of a job that is cancelled.
        elif now - self._record.started_at >= self._deadline_s:
            self.fail(errors.timed_out("deadline", self._deadline_s))
        elif self._intake.awaits_routes and self._services.admission.driver.connector.is_turned_away:
            self.fail(HttpError(503, "no_broker", "the broker refuses this frontend, whose log says why"))
        elif (self.state is State.READING or self._intake.awaits_routes) and self._timer.has_run_out(now):
            self.fail(errors.timed_out(self._timer.name, self._timer.seconds))

    # The intake calls these.

    def needs_whole_body(self) -> None:
        self._enter(State.READING)
        self._needs_whole_body = True
        self._client.resume_upload()
        self.client_data(b"", self._body.is_complete)

    def routed(self, targets: tuple[Target, ...]) -> None:
        self._enter(State.SERVING)
        if self._is_line:
            targets = batch_routes.for_line(targets)
        services, request, record, pool = self._services, self._request, self._record, targets[0].pool
        services.retry_budget.earn(pool, request.tenant.name)
        self._path.routed(request, pool, record)
        self._series = Series(services, request, targets, record, self._path, self, self._deadline_s)
        if self._is_client_slow:
            self._series.client_slow(True)
        self._series.ticket.start()

    def takes_over(self) -> bool | None:
        admission, api, is_own = self._services.admission, self._services.own_api, self._is_for_own_api()
        if is_own and api is not None:
            self._enter(State.SERVING)
            timeout_s = admission.settings.timeouts.body
            call = self._own_call = OwnCall(
                self._request, self._client, self._path.sink, self.finish, timeout_s
            )
            call.client_slow(self._is_client_slow)
            call.run_in(admission.start_step(partial(api.serve, call), self.fail))
        return is_own

    def answered(self, head: Head, body: bytes) -> None:
        self.finish(head.status)
        send_whole(self._path.sink, head, body)

    # The series calls these.

    def pace_upload(self, is_paused: bool) -> None:
        (self._client.pause_upload if is_paused else self._client.resume_upload)()

    def finish(self, status: int, outcome: Outcome = Outcome.UNSPECIFIED, error_code: str = "") -> None:
        if self.state is State.DONE:
            return
        self._enter(State.DONE)
        request, pool, queued_s = self._request, "", None
        self._intake.close()
        if series := self._series:
            had_lease, pool = series.ticket.lease is not None, series.ticket.target.pool.name
            series.close(outcome, status, error_code)
            queued_s = series.ticket.queued_s if had_lease else None
        elif self._own_call:
            self._own_call.close()
        if error_code and queued_s is None:  # The broker knows nothing of it.
            now, names = monotonic(), (request.id, pool, request.summary.model, request.tenant.name)
            rejection = Rejection(*names, status, error_code, now - self._record.started_at)
            self._services.admission.driver.session.rejected(rejection, now)
        self._body.close()
        self._services.exchanges.discard(self)
        self._record.finished(status, error_code, pool, request.tenant.name, queued_s)


def _deadline_s(milliseconds: bytes) -> float:
    if not (milliseconds.isdigit() and len(milliseconds) < 16):
        raise errors.malformed("x-capq-deadline-ms must be a whole number of milliseconds from now")
    return int(milliseconds) / 1000
