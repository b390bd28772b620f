"""The life of one request, as a state machine. Every change of state is in this file.

    READING ──▶ ROUTING ──▶ WAITING ──▶ SENDING ──▶ RELAYING ──▶ DONE
       ▲           │           ▲           │
       └───────────┘           └───────────┘
    it needs more body     the leg failed, and the request moves

READING    The body comes, until there is enough of it to route by.
ROUTING    Its ticket finds the tenant and the pool, for which it may have to wait for the broker's routes.
WAITING    Its ticket holds a place in the pool's queue.
SENDING    It holds a token. A leg connects, sends it, and holds the answer's opening. The client has nothing.
RELAYING   The client has a byte of the answer, so the request is committed to this leg.
DONE       Any state can end here, through `_finish`, which gives back the token and all else that it holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from time import monotonic
from urllib.parse import quote

from capq.admission import catalog
from capq.admission.admission import Admission
from capq.admission.bodies import BodyBudget, RequestBody
from capq.admission.ticket import Ticket
from capq.apis import errors, grpc
from capq.apis.dialect import Dialect
from capq.apis.endpoints import endpoint_of
from capq.apis.errors import HttpError
from capq.apis.http import Head, Request, without
from capq.config.pools import Timeouts as PoolTimeouts
from capq.frontend import retry
from capq.frontend.background import hold_until_done
from capq.frontend.downstream.interface import Downstream
from capq.frontend.drain import Drain
from capq.frontend.filters.cors import Cors, Origins
from capq.frontend.filters.events import UsageHider
from capq.frontend.filters.held import Holdable
from capq.frontend.filters.keep_alive import KeepAlive
from capq.frontend.leg import Leg, Outgoing, Result, Timeouts
from capq.frontend.own_routes import OwnRoutes
from capq.frontend.retry import Decision, Failure, RetryBudget, Situation
from capq.frontend.telemetry.records import Telemetry
from capq.frontend.timer import Timer
from capq.frontend.upstream.replicas import ReplicaClients
from capq.protocol.keys import key_of
from capq.protocol.messages import NO_REMARKS, NO_USAGE, Outcome, Pin, Remarks, ReplicaState
from capq.session.leases import Lease

CLIENT_LEFT = 499  # Only the records show this status.
ROUTES_TIMEOUT_S = PoolTimeouts().queue
CATALOG_TIMEOUT_S = 3.0  # Whoever lists models is usually a person, and will not wait long.
SILENT_ON_DOWN_S = 3.0  # Inference that is silent for so long on a replica that is down will not go on.


class State(IntEnum):
    READING = auto()
    ROUTING = auto()
    WAITING = auto()
    SENDING = auto()
    RELAYING = auto()
    DONE = auto()


_NEXT_STATES = {
    State.READING: (State.ROUTING, State.DONE),
    State.ROUTING: (State.WAITING, State.READING, State.DONE),
    State.WAITING: (State.SENDING, State.DONE),
    State.SENDING: (State.RELAYING, State.WAITING, State.DONE),
    State.RELAYING: (State.DONE,),
}

_REDIRECTS = (307, 308)
_NOT_FOR_POLLS = (b"content-type", b"content-encoding", b"accept-encoding")
_CAUSES = {
    Failure.REFUSED: "it is overloaded",
    Failure.LEAVING: "it is shutting down",
    Failure.TOO_LONG: "its context is too short for the request",
    Failure.DIED: "it aborted the request",
    Failure.ERRORED: "it answered with a server error",
}


@dataclass
class Services:
    """What the exchanges of one worker share."""

    admission: Admission
    bodies: BodyBudget
    replicas: ReplicaClients
    retry_budget: RetryBudget
    own_routes: OwnRoutes
    origins: Origins
    drain: Drain
    telemetry: Telemetry
    root_path: bytes
    exchanges: set[Exchange]  # Those that are open.


ErrorShaper = Callable[[HttpError], tuple[HttpError, Dialect]]
"""Changes each of capq's own errors, and chooses its dialect."""


class Exchange:
    """It is the `RequestHandler` of its client connection, and the listener of its ticket and of its legs."""

    def __init__(
        self, services: Services, client: Downstream, request: Request, shape_error: ErrorShaper | None = None
    ) -> None:
        self.state = State.READING
        self._services = services
        self._request = request
        self._endpoint = endpoint = endpoint_of(request.target, request.fields, services.root_path)
        self._client = (
            Cors(client, request, endpoint.path, services.origins) if b"origin" in request.fields else client
        )
        self._holdable: Holdable | None = None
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
        self._leg: Leg | None = None
        self._runs = 0
        self._remarks = NO_REMARKS  # For the release of the leg that is open.
        self._needs_whole_body = False
        self._is_client_slow = False
        self._outlives_client = False

    def _enter(self, state: State) -> None:
        assert state in _NEXT_STATES[self.state], (self.state, state)
        self.state = state

    # The client connection calls these.

    def start(self, data: bytes, end: bool) -> None:
        services, request = self._services, self._request
        if not self._endpoint.kind and services.own_routes.answer(
            request, self._endpoint.path, self._client.send
        ):
            return self._enter(State.DONE)  # Probes and scrapes leave no record.
        self._record.begin()
        try:
            if services.drain.refuses:
                raise HttpError(503, "draining", "this frontend is being drained")
            services.exchanges.add(self)
            if (deadline_ms := request.fields.get(b"x-capq-deadline-ms")) is not None:
                self._deadline_s = _deadline_s(deadline_ms)
            if not end or services.bodies.lacks_room(len(data)):
                self._ticket.authenticate()  # A stranger's body must take no memory, and shed no other.
        except HttpError as error:
            return self.fail(error)
        self.client_data(data, end)
        if not (end or self.state is State.DONE) and request.expects_continue:
            self._client.invite_body()
        return None

    def client_data(self, data: bytes, end: bool) -> None:
        if self.state is State.DONE:
            return None
        try:
            self._body.add(data, end)
        except HttpError as error:
            return self.fail(error)
        if self._leg and self._leg.forward_body():
            return None
        if self.state is State.READING and not self._has_enough_to_route():
            return self._timer.set("body", self._services.admission.settings.timeouts.body)
        if not end and self._body.held_bytes:
            self._client.pause_upload()
        if self.state is State.READING:
            self._enter(State.ROUTING)
            self._timer.set(
                "routes", CATALOG_TIMEOUT_S if catalog.lists_models(self._endpoint) else ROUTES_TIMEOUT_S
            )
            self._ticket.submit(self)
        return None

    def _has_enough_to_route(self) -> bool:
        body = self._body
        return (
            body.is_complete
            if self._needs_whole_body
            else body.has_enough_to_route(self._request, self._endpoint)
        )

    def client_gone(self) -> None:
        leg = self._leg
        if leg and self._ticket.summary.is_background:
            self._outlives_client = True  # The replica goes on without its client, so the leg does too.
            self.client_slow(False)
        elif leg and (result := leg.result_so_far()):  # SDKs hang up on the last event.
            self.leg_ended(result)
        else:
            self._finish(101 if leg and leg.status == 101 else CLIENT_LEFT)

    def client_slow(self, slow: bool) -> None:
        self._is_client_slow = slow
        if self._leg:
            self._leg.client_slow(slow)

    def fail(self, error: HttpError, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        """Ends the request with one of capq's own errors, in whatever way the client can still be told."""
        if self.state is State.DONE:
            return
        error, dialect = self._shape_error(error) if self._shape_error else (error, self._endpoint.dialect)
        relaying = self._leg if self.state is State.RELAYING else None
        self._finish(error.status, outcome, error.code)
        if not relaying:
            self._client.send(*dialect.error_answer(error, self._record.request_id), True)
        elif dialect is grpc.GRPC:
            self._client.send(None, b"", True, grpc.error_trailers(error))
        else:
            self._client.send(None, relaying.error_frame(error, dialect), False)
            self._client.abort()

    # The worker's sweep calls this.

    def check_timers(self, now: float) -> None:
        admission, lease = self._services.admission, self._ticket.lease
        if self._keep_alive and self.state in (State.WAITING, State.SENDING):
            self._keep_alive.tick(now)
        if (leg := self._leg) and lease:
            if leg.has_heard and leg.status:  # An engine that has stalled still sends a stream's opening.
                admission.driver.session.active_replicas.add(lease.replica)
            leg.check_timers(now)
            if leg is self._leg and leg.silent_s(now) >= SILENT_ON_DOWN_S and self._is_inference:
                self._leave_if_down(leg)
            if self._outlives_client and self._work_that_goes_on():
                self._finish(CLIENT_LEFT)  # vLLM never ends the stream of a job that is cancelled.
        elif now - self._record.started_at >= self._deadline_s:
            self.fail(errors.timed_out("deadline", self._deadline_s))
        elif self._ticket.awaits_routes and admission.driver.is_turned_away:
            self.fail(HttpError(503, "no_broker", "the broker refuses this frontend, whose log says why"))
        elif (self.state is State.READING or self._ticket.awaits_routes) and self._timer.has_run_out(now):
            self.fail(errors.timed_out(self._timer.name, self._timer.seconds))

    def _leave_if_down(self, leg: Leg) -> None:
        """Leaves a silent replica that is down. With nowhere to go, it stays if that may yet answer."""
        info = self._services.admission.driver.session.routes.replicas.get(leg.replica.info.url)
        if info and info.state is ReplicaState.DOWN:
            error = errors.replica_failed(info.url, "it is down, and has stopped answering")
            is_hopeless = leg.status or leg.replica.engine.abandons_requests
            if is_hopeless or self._decide(Failure.DIED, self._runs + 1) is Decision.MOVE:
                self.leg_ended(Result(error.status, Outcome.FAILED, error, Failure.DIED))

    # The ticket calls these.

    def needs_whole_body(self) -> None:
        self._enter(State.READING)
        self._needs_whole_body = True
        self._client.resume_upload()
        self.client_data(b"", self._body.is_complete)

    def routed(self) -> None:
        self._enter(State.WAITING)
        ticket, self._endpoint = self._ticket, self._ticket.endpoint
        dialect, every_s = self._endpoint.dialect, ticket.pool.stream_keep_alive_s
        self._services.retry_budget.earn(ticket.pool, ticket.tenant.name)
        if every_s and ticket.acquire.streaming and dialect.streams_sse:
            record = self._record
            self._client = self._keep_alive = KeepAlive(
                self._client, dialect, record.request_id, every_s, record.started_at
            )
        if dialect.stores_answers:
            self._client = self._holdable = Holdable(self._client)
        if ticket.hides_usage:
            self._client = UsageHider(self._client)

    @property
    def _is_inference(self) -> bool:
        return self._endpoint.is_route_under(self._ticket.pool.route_prefix)

    def answered(self, head: Head, body: bytes) -> None:
        self._finish(head.status)
        self._client.send(head, body, True)

    def granted(self, lease: Lease) -> None:
        self._enter(State.SENDING)
        self._record.granted(lease)
        self._start_leg(may_reuse=True)

    def _start_leg(self, *, may_reuse: bool) -> None:
        services, ticket, record, lease = self._services, self._ticket, self._record, self._ticket.lease
        assert lease
        if not (replica := services.replicas.get(lease.replica, ticket.pool)):
            error = errors.replica_failed(lease.replica, "it was removed")
            return self.leg_ended(Result(error.status, Outcome.UNREACHABLE, error, Failure.UNREACHABLE))
        outgoing = Outgoing(
            self._request,
            replica.headers_for(self._request, record.request_id, lease.rank, ticket.pool)
            + record.headers_for_replica(),
            self._body,
            self._endpoint.dialect,
            # A stored answer that had failed says nothing of the replica that hands it out.
            is_inference=self._is_inference and not self._endpoint.stored_id,
            is_malformed=self._endpoint.generates and not ticket.summary.is_well_formed,
        )
        settings, send_by = services.admission.settings, record.started_at + self._deadline_s
        body_s = settings.timeouts.body
        timeouts = Timeouts(
            ticket.pool,
            body_s,
            body_s * settings.limits.min_upload_rate,
            lease.granted_at,
            send_by,
            self._deadline_s,
        )
        self._leg = Leg(replica, outgoing, timeouts, self._client, self)
        return self._leg.start(may_reuse=may_reuse, is_client_slow=self._is_client_slow)

    # The leg calls these.

    def leg_opening(self, head: Head, failure: Failure | None) -> bool:
        lease = self._ticket.lease
        assert lease
        if failure and self._try_again(failure, errors.replica_failed(lease.replica, _CAUSES[failure])):
            return False
        self._enter(State.RELAYING)
        self._body.drop()
        head.headers += (
            (b"x-capq-replica", lease.replica.encode()),
            (b"x-capq-queue-ms", b"%d" % (self._ticket.queued_s * 1000)),
            (b"x-request-id", self._record.request_id),
        )
        return True

    def leg_first_token(self) -> None:
        assert self._ticket.lease
        now = monotonic()
        self._services.admission.driver.first_token(self._ticket.lease, now)
        self._record.first_token(self._ticket.pool.name, now)

    def leg_stores(self, answer_id: str) -> None:
        """Holds the answer until the broker knows where it is stored, as any frontend may be asked next."""
        assert self._ticket.lease and self._holdable
        self._holdable.hold()
        pin = Pin(key_of(answer_id), self._ticket.lease.replica, self._ticket.tenant.name)
        self._services.admission.driver.pin(pin, self._holdable.let_go)

    def leg_ended(self, result: Result) -> None:
        if not result.error:
            if result.status in _REDIRECTS:  # The client will send it again, and is to pay only once.
                self._remarks = Remarks(continues=True)
            self._finish(result.status, result.outcome, result.error_code)
        elif not (result.failure and self._try_again(result.failure, result.error)):
            self.fail(result.error, result.outcome)

    def _try_again(self, failure: Failure, error: HttpError) -> bool:
        """Follows the leg with another if `retry.decide` allows that, and says whether it did."""
        ticket, pool = self._ticket, self._ticket.pool
        assert ticket.lease
        self._runs += failure.may_have_run
        decision, url = self._decide(failure, self._runs), ticket.lease.replica
        # Where requests can move, only one that another replica then serves counts against this one.
        can_be_tested = "died" in pool.retry_on and pool.retries > 0 and not ticket.acquire.replica
        is_in_doubt = failure is Failure.ERRORED and can_be_tested
        self._remarks = Remarks(decision is Decision.MOVE, is_in_doubt, failure is Failure.LEAVING)
        if decision is Decision.RESEND:
            self._start_leg(may_reuse=False)
        elif decision is Decision.MOVE:
            if retry.costs_budget(failure, self._runs):
                self._services.retry_budget.spend(pool, ticket.tenant.name)
            avoid = self._too_short() if failure is Failure.TOO_LONG else []
            self._enter(State.WAITING)
            self._release(failure.outcome)
            self._record.retried(pool.name)
            ticket.move(error, avoid=avoid, doubted=url if is_in_doubt else "")
        return decision is not Decision.GIVE_UP

    def _decide(self, failure: Failure, runs: int) -> Decision:
        ticket, pool = self._ticket, self._ticket.pool
        assert ticket.lease
        too_short = self._too_short() if failure is Failure.TOO_LONG else []
        situation = Situation(
            runs=runs,
            replicas_tried=len(ticket.tried) + 1,
            is_committed=self.state is State.RELAYING,
            is_inference=self._is_inference,
            has_whole_body=self._body.is_whole,
            names_replica=bool(ticket.acquire.replica),
            is_pinned=bool(ticket.acquire.pin),
            has_other_replica=len(ticket.other_replicas()) > len(too_short),
            is_on_fallback=ticket.lease.replica == pool.fallback,
            is_replica_doubted=ticket.lease.is_doubted,
            has_budget=self._services.retry_budget.has_room(pool, ticket.tenant.name),
        )
        return retry.decide(failure, situation, pool)

    def _too_short(self) -> list[str]:
        """Lists the other replicas whose context is not known to be longer than that of the leg's."""
        length = self._leg.replica.info.context_length if self._leg else 0
        return [info.url for info in self._ticket.other_replicas() if info.context_length <= length]

    def _finish(self, status: int, outcome: Outcome = Outcome.UNSPECIFIED, error_code: str = "") -> None:
        if self.state is State.DONE:
            return
        self._enter(State.DONE)
        ticket, had_lease = self._ticket, self._ticket.lease is not None
        ticket.close()
        if had_lease:
            self._release(outcome)
        self._body.close()
        self._services.exchanges.discard(self)
        queued_s = ticket.queued_s if had_lease else None
        self._record.finished(status, error_code, ticket.pool.name, ticket.tenant.name, queued_s)

    def _release(self, outcome: Outcome) -> None:
        """Stops the leg, if there is one, and gives up the lease."""
        work_id = self._work_that_goes_on()
        lease, leg, self._leg = self._ticket.lease, self._leg, None
        assert lease
        usage = leg.usage() if leg else NO_USAGE
        remarks, self._remarks, self._body.is_spare = self._remarks, NO_REMARKS, False
        was_open = bool(leg and leg.stop())
        if leg and work_id and not lease.acquire.tokenless:
            self._hold_token_for(leg, work_id)
        else:
            self._ticket.release(outcome, usage, remarks, after_close=was_open)
        self._record.released(lease, outcome, usage)

    def _work_that_goes_on(self) -> str:
        """Gives the id of work that closing the leg would not stop, if there is any."""
        if not (self._holdable and self._leg and (answer := self._leg.answer)):
            return ""
        is_unfinished = answer.promises_end and not answer.has_ended
        return answer.id if answer.goes_on or (is_unfinished and self._ticket.summary.is_background) else ""

    def _hold_token_for(self, leg: Leg, answer_id: str) -> None:
        """Leaves the lease to a task that waits for the end of the work that the request has started."""
        admission, ticket, endpoint = self._services.admission, self._ticket, self._endpoint
        path = self._request.target.partition(b"?")[0].removesuffix(b"/")
        if endpoint.stored_id:
            path = path.partition(b"/" + endpoint.stored_id.encode())[0]
        headers = leg.replica.headers_for(self._request, self._record.request_id, None, ticket.pool)
        poll = b"%b/%b" % (path, quote(answer_id).encode()), without(headers, _NOT_FOR_POLLS)
        max_s = ticket.pool.total_timeout_s or ticket.pool.first_byte_timeout_s
        admission.start_task(
            hold_until_done(
                admission.driver, ticket.take_lease(), leg.replica, endpoint.dialect, *poll, max_s
            )
        )


def _deadline_s(milliseconds: bytes) -> float:
    if not (milliseconds.isdigit() and len(milliseconds) < 16):
        raise errors.malformed("x-capq-deadline-ms must be a whole number of milliseconds from now")
    return int(milliseconds) / 1000
