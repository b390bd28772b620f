"""Runs one request's legs in turn, until one gives the client an answer or none may follow.

WAITING ──▶ RENDERING ──▶ RUNNING ──▶ OVER
   ▲            ▲            │
   └────────────┴── decide ◀─┘
"""

from __future__ import annotations

import asyncio
import math
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial
from time import monotonic
from typing import Protocol

from capq.admission.admission import Admission
from capq.admission.request import ClientRequest
from capq.admission.ticket import Suits, Ticket
from capq.apis import errors, grpc
from capq.apis.dialect import Dialect
from capq.apis.errors import HttpError
from capq.apis.http import Head
from capq.apis.readers import Reader
from capq.engines.engine import Engine
from capq.frontend import retry
from capq.frontend.downstream.interface import Sink, send_whole
from capq.frontend.filters.path import AnswerPath
from capq.frontend.legs import render
from capq.frontend.legs.background import hold_slot, work_that_goes_on
from capq.frontend.legs.handover import Handover
from capq.frontend.legs.leg import CONNECTING, Leg, Patience
from capq.frontend.legs.rehearsal import rehearse
from capq.frontend.legs.render import Outgoing
from capq.frontend.legs.verdicts import Result, failed
from capq.frontend.resuming.plan import CannotResume
from capq.frontend.resuming.resumer import Resumer
from capq.frontend.resuming.splice import Splice
from capq.frontend.retry import Decision, Failure, RetryBudget, Situation
from capq.frontend.telemetry.records import Record
from capq.frontend.upstream.replicas import ReplicaClient, ReplicaClients
from capq.protocol.keys import key_of
from capq.protocol.messages import NO_REMARKS, NO_USAGE, Outcome, Pin, Remarks, ReplicaState
from capq.session.leases import Lease
from capq.session.routes import Target

SILENT_ON_DOWN_S = 3.0  # Inference that is silent for so long on a replica that is down will not go on.

_REDIRECTS = (307, 308)
_UNPAID = (Outcome.REFUSED, Outcome.UNREACHABLE)


class SeriesPhase(IntEnum):
    """Where a series is."""

    # Its ticket asks for a slot at the present target. The broker times that wait.
    WAITING = auto()
    # It holds a slot, and writes the request for that replica. This takes time only for a large body, a
    # prompt that another replica computes first, or a stream that has begun.
    RENDERING = auto()
    # A leg runs. If that fails, `retry.decide` says whether to render again, to wait again or to give up.
    RUNNING = auto()
    # It holds nothing any more.
    OVER = auto()


WAITING, RENDERING, RUNNING, OVER = SeriesPhase


@dataclass
class Upstreams:
    """What the series of one worker share."""

    admission: Admission
    replicas: ReplicaClients
    retry_budget: RetryBudget


class SeriesListener(Protocol):
    def pace_upload(self, is_paused: bool) -> None: ...

    def finish(self, status: int, outcome: Outcome, error_code: str) -> None:
        """The client has all that it will get."""

    def fail(self, error: HttpError, outcome: Outcome = Outcome.UNSPECIFIED) -> None: ...


class Series:
    """The legs of one request. Its listener must call `close` when the request ends."""

    leg: Leg | None = None
    _task: asyncio.Task[object] | None = None  # It renders, or it rehearses a move.
    _handover: Handover | None = None
    _remarks = NO_REMARKS  # For the release of the lease that it holds.
    _runs = 0
    _is_client_slow = False
    # These are set once the client has an answer's head. From then on, a leg can only resume.
    _begun: tuple[Reader, Engine] | None = None  # What read that answer, and who wrote it.
    _resumer: Resumer | None = None
    _splice: Splice | None = None

    def __init__(
        self,
        shared: Upstreams,
        request: ClientRequest,
        targets: tuple[Target, ...],
        record: Record,
        path: AnswerPath,
        listener: SeriesListener,
        deadline_s: float,
    ) -> None:
        self.phase = WAITING
        self.ticket = Ticket(shared.admission, request, targets, self)
        self._shared = shared
        self._request = request
        self._record = record
        self._path = path
        self._listener = listener
        self._deadline_s = deadline_s  # How long the client will wait for a replica to get the request.
        self._send_by = record.started_at + deadline_s

    # Its listener calls these.

    def client_slow(self, slow: bool) -> None:
        self._is_client_slow = slow
        if self.leg:
            self.leg.client_slow(slow)

    def check_timers(self, now: float) -> None:
        if self._path.keep_alive and not (self.leg and self.leg.status):
            self._path.keep_alive.tick(now)
        if self.phase is WAITING and now >= self._send_by:
            self._listener.fail(errors.timed_out("deadline", self._deadline_s))
        elif self._handover and (result := self._handover.check_timers(self.leg, now)):
            self.leg_ended(result)
        if not (leg := self.leg):
            return
        if leg.has_heard and leg.status:  # An engine that has stalled still sends a stream's opening.
            self._shared.admission.driver.session.active_replicas.add(leg.replica.info.url)
        leg.check_timers(now)
        if leg is self.leg and self.ticket.is_known_route:
            self._check_replica(leg, now)
        if self.phase is RUNNING and self._begun and self._begun[0].passed is not None:
            self._resuming().account()

    def send_error(self, error: HttpError, dialect: Dialect) -> None:
        """Tells the client of an error, in whatever way it can still be told."""
        sink = self._path.sink
        if not self._begun:
            send_whole(sink, *dialect.error_answer(error, self._record.request_id))
        elif dialect is grpc.GRPC:
            sink.end(b"", grpc.error_trailers(error))
        elif own_error := self._begun[0].take_own_error():
            sink.end(own_error)
        else:
            sink.data(self._begun[0].error_frame(error, dialect))
            sink.abort()

    def close(self, outcome: Outcome, status: int, error_code: str) -> None:
        ticket, leg, lease = self.ticket, self.leg, self.ticket.lease
        if self._handover and not (leg and leg.phase is not CONNECTING):
            self._handover.discard()
        if (
            self._resumer
            and self._resumer.has_moved
            and (outcome in _UNPAID or not (lease and lease.replica))
        ):
            # The lease that did the work has left the paying to this one, which costs nothing.
            self._shared.admission.driver.report_usage(ticket.acquire, self._resumer.usage_so_far())
        if lease:
            if status >= 400 or error_code:
                self._remarks = self._remarks._replace(status=status, error=error_code)
            self._release(outcome)
        self.phase, self._splice = OVER, None
        ticket.close()
        del self._listener  # The cycle would wait for the garbage collector.

    # WAITING. The ticket calls these.

    def granted(self, lease: Lease) -> None:
        ticket = self.ticket
        self._record.granted(lease)
        if not (replica := self._shared.replicas.get(lease.replica, ticket.target.pool)):
            return self._fail_on(lease.replica, Failure.UNREACHABLE, "it was removed")
        if self._handover:
            self._handover.discard_if_stale(lease.granted_at)
        elif lease.prefill:
            self._handover = Handover(self._shared.admission, self._shared.replicas, ticket, self._record)
        return self._render(lease, replica, may_reuse=True)

    def refused(self, error: HttpError) -> None:
        if self._begun and self.phase is WAITING:
            self._note_obstacle("no other replica took it")
        self._listener.fail(error)

    # RENDERING.

    def _render(self, lease: Lease, replica: ReplicaClient, *, may_reuse: bool) -> None:
        admission, ticket = self._shared.admission, self.ticket
        self.phase = RENDERING
        try:
            routes = admission.driver.session.routes
            outgoing = render.draft(routes, ticket, self._record, ticket.target, replica, lease.rank)
        except HttpError as error:
            return self._listener.fail(error)
        if not (outgoing.edit or self._begun or self._handover):
            return self._run(lease, replica, outgoing, self._path.sink, may_reuse)
        rest = partial(self._render_rest, lease, replica, outgoing, may_reuse)
        self._task = admission.start_step(rest, self._listener.fail)
        return None

    async def _render_rest(
        self, lease: Lease, replica: ReplicaClient, outgoing: Outgoing, may_reuse: bool
    ) -> None:
        outgoing, sink = (
            await render.with_edit(self._shared.admission, self._request, outgoing),
            self._path.sink,
        )
        if resumer := self._resumer:
            try:
                outgoing, plan = await render.with_progress(outgoing, resumer, replica)
            except CannotResume as obstacle:
                self._task, resumer.last_miss = None, str(obstacle)
                return self._fail_on(lease.replica, Failure.UNFIT)
            sink = self._splice = resumer.splice(plan, sink, self._missed)
        if handover := self._handover:
            if lease.prefill and await handover.run(lease.prefill, outgoing, self._patience(lease)):
                self._runs = self._runs or 1  # The prompt may be what has killed that replica.
            if handover.prefill and handover.prefill.has_sent:
                self._send_by = math.inf
            # A prompt can be fetched only once, so its request takes no chance on an old connection.
            outgoing, may_reuse = (
                render.with_fields(outgoing, handover.fields),
                may_reuse and not handover.fields,
            )
        self._task = None
        return self._run(lease, replica, outgoing, sink, may_reuse)

    # RUNNING. The leg calls the `leg_*` methods.

    def _run(
        self, lease: Lease, replica: ReplicaClient, outgoing: Outgoing, sink: Sink, may_reuse: bool
    ) -> None:
        self.phase, self.leg = RUNNING, Leg(replica, outgoing, self._patience(lease), sink, self)
        self.leg.start(may_reuse=may_reuse, is_client_slow=self._is_client_slow)

    def _patience(self, lease: Lease) -> Patience:
        settings = self._shared.admission.settings
        return Patience(self.ticket.target.pool, settings, lease.granted_at, self._send_by, self._deadline_s)

    def leg_sent(self) -> None:
        self._request.body.is_spare = self._request.body.is_complete

    def leg_paces_upload(self, is_paused: bool) -> None:
        self._listener.pace_upload(is_paused)

    def leg_opening(self, head: Head, failure: Failure | None) -> bool:
        lease, leg = self.ticket.lease, self.leg
        assert lease and leg
        if failure:
            error = errors.replica_failed(lease.replica, failure.cause)
            if self._try_again(failure, error):
                return False
            looks_whole = head.status < 300 and leg.replica.engine.name and not leg.reader.answer.tells_error
            if self._begun or looks_whole:
                self._listener.fail(error, failure.outcome)
                return False
        if self._handover:
            self._handover.forget()
        if not self._begun:
            self._begun, self._send_by = (leg.reader, leg.replica.engine), math.inf
            if leg.reader.passed is None:
                self._request.body.drop()
            head.headers += (
                (b"x-capq-replica", lease.replica.encode()),
                (b"x-capq-queue-ms", b"%d" % (self.ticket.queued_s * 1000)),
                (b"x-request-id", self._record.request_id),
            )
        elif self._splice:
            self._splice.reader = leg.reader
        return True

    def leg_first_token(self) -> None:
        assert self.ticket.lease
        now = monotonic()
        self._shared.admission.driver.first_token(self.ticket.lease, now)
        self._record.first_token(self.ticket.target.pool.name, now)

    def leg_stores(self, answer_id: str) -> None:
        """Holds the answer until the broker knows where it is stored, as any frontend may be asked next."""
        lease, holdable = self.ticket.lease, self._path.holdable
        if lease and holdable and not self._splice:
            holdable.hold()
            pin = Pin(key_of(answer_id), lease.replica, self._request.tenant.name)
            self._shared.admission.driver.pin(pin, holdable.let_go)

    def leg_ended(self, result: Result) -> None:
        if self.phase is OVER:  # The last bytes that the leg sent have made the client leave.
            return
        if result.error:
            if not (result.failure and self._try_again(result.failure, result.error)):
                self._listener.fail(result.error, result.outcome)
        elif self._splice and self.leg and not self._splice.finish(self.leg.usage()):
            self._missed()
        elif self.phase is not OVER:
            if result.status in _REDIRECTS:  # The client will send it again, and is to pay only once.
                self._remarks = Remarks(continues=True)
            if result.error_code and self._begun and self._begun[0].passed is None:
                self._note_obstacle(self._resuming().obstacle())
            self._listener.finish(result.status, result.outcome, result.error_code)

    def _missed(self) -> None:
        """Leaves a leg whose answer cannot be joined to what the client has."""
        assert self._resumer and self._splice and self.leg
        may_try_again = self._resumer.missed(self._splice)
        self._fail_on(self.leg.replica.info.url, Failure.DIVERGED if may_try_again else Failure.UNFIT)

    def _fail_on(self, url: str, failure: Failure, cause: str = "") -> None:
        self.leg_ended(failed(failure, errors.replica_failed(url, cause or failure.cause)))

    def _check_replica(self, leg: Leg, now: float) -> None:
        """Leaves a replica that is down and silent, or that is being emptied."""
        if not (info := self._shared.admission.driver.session.routes.replicas.get(leg.replica.info.url)):
            return
        if info.state is ReplicaState.DOWN and leg.silent_s(now) >= SILENT_ON_DOWN_S:
            # With nowhere to go, it stays if the replica may yet answer.
            if leg.status or leg.replica.engine.abandons_requests or self._would_move(Failure.SILENT):
                leg.end(failed(Failure.SILENT, errors.replica_failed(info.url, Failure.SILENT.cause)))
        elif info.is_evacuated and self._request.streams and not self._task and self._may_leave(leg):
            if not self._begun:
                self._fail_on(info.url, Failure.EVACUATED)
            elif self._resuming().sure_way():
                self._task = self._shared.admission.start_step(
                    partial(self._rehearse, leg), self._listener.fail
                )

    def _may_leave(self, leg: Leg) -> bool:
        return not leg.result_so_far() and self._would_move(Failure.EVACUATED)

    async def _rehearse(self, leg: Leg) -> None:
        shared, resumer = self._shared, self._resuming()
        wanted = resumer.sure_way()
        way = await rehearse(shared.admission, shared.replicas, self.ticket, self._record, resumer)
        if way is wanted:  # Else the task stays, and so the stream is not rehearsed again.
            self._task = None
            if self._may_leave(leg) and resumer.sure_way() is way:
                self._fail_on(leg.replica.info.url, Failure.EVACUATED)

    # Deciding what follows a leg.

    def _would_move(self, failure: Failure) -> bool:
        situation = self._situation(failure, self._runs + failure.may_have_run)
        return retry.decide(failure, situation, self.ticket.target.pool) is Decision.MOVE

    def _try_again(self, failure: Failure, error: HttpError) -> bool:
        """Follows the leg with another if `retry.decide` allows that, and says whether it did."""
        ticket, pool, lease, leg = self.ticket, self.ticket.target.pool, self.ticket.lease, self.leg
        assert lease
        if self._handover:
            failure = self._handover.decode_failed(failure)
        self._runs += failure.may_have_run
        situation = self._situation(failure, self._runs)
        decision = retry.decide(failure, situation, pool)
        # Where requests can move, only one that another replica then serves counts against this one.
        can_be_tested = "died" in pool.retry_on and pool.retries > 0 and not ticket.acquire.replica
        is_in_doubt = failure is Failure.ERRORED and can_be_tested
        self._remarks = Remarks(decision is not Decision.GIVE_UP, is_in_doubt, failure is Failure.LEAVING)
        if decision is Decision.GIVE_UP:
            if self._begun:
                resumer = self._resuming()
                self._note_obstacle(resumer.obstacle() or resumer.last_miss or retry.why_not(situation))
            return False
        self._request.body.is_spare = False
        if (
            decision is Decision.RESEND
            and leg
            and not (lease.prefill and not leg.replica.engine.decodes_alone)
        ):
            leg.stop()
            self.leg, self._splice, self._remarks = None, None, NO_REMARKS
            self._render(lease, leg.replica, may_reuse=False)
        else:
            self._move(
                failure, error, lease.replica if is_in_doubt else "", may_return=decision is Decision.RESEND
            )
        return True

    def _move(self, failure: Failure, error: HttpError, doubted: str, *, may_return: bool) -> None:
        ticket, handover, suits = self.ticket, self._handover, self._suits(failure)
        prefill, pool = handover and handover.prefill, ticket.target.pool
        if retry.costs_budget(failure, self._runs):
            self._shared.retry_budget.spend(pool, self._request.tenant.name)
        self._release(failure.outcome)
        if prefill and failure is Failure.PREFILL_FAILED:
            ticket.tried = (*ticket.tried[:-1], doubted := prefill.lease.replica)
        elif may_return:  # Its replica was fine, but can run it again only with a new prefill.
            ticket.tried = ticket.tried[:-1]
        self._record.retried(pool.name, is_resumed=self._begun is not None)
        if self._resumer:
            self._resumer.move()
        self.phase = WAITING
        ticket.move(error, suits, doubted=doubted, has_prefill=bool(handover and handover.fields))

    def _situation(self, failure: Failure, runs: int) -> Situation:
        ticket, resumer = self.ticket, self._resuming() if self._begun else None
        assert ticket.lease
        if failure is Failure.PREFILL_FAILED:
            has_other_replica = bool(ticket.other_replicas(prefilling=True))
        else:
            has_other_replica = ticket.next_target(self._suits(failure)) is not None
        return Situation(
            runs=runs,
            replicas_tried=len(ticket.tried) + 1,
            is_committed=bool(resumer and resumer.obstacle()),
            is_inference=ticket.is_known_route,
            has_whole_body=self._request.body.is_whole,
            names_replica=bool(ticket.acquire.replica),
            is_pinned=bool(ticket.acquire.pin),
            has_other_replica=has_other_replica,
            has_fallback=ticket.has_fallback,
            is_replica_doubted=ticket.lease.is_doubted or resumer is not None,
            has_budget=bool(resumer)
            or self._shared.retry_budget.has_room(ticket.target.pool, self._request.tenant.name),
        )

    def _suits(self, failure: Failure) -> Suits:
        length = self.leg.replica.info.context_length if self.leg and failure is Failure.TOO_LONG else -1
        resumer = self._resumer
        return lambda info: info.context_length > length and (not resumer or resumer.suits(info))

    def _resuming(self) -> Resumer:
        """Gives the resumer of the answer that has begun. A short stream that ends well never needs one."""
        if not self._resumer:
            assert self._begun
            self._resumer = Resumer(self._request, self.ticket.target.pool, *self._begun)
            self.ticket.keep_to_model()
        return self._resumer

    def _note_obstacle(self, obstacle: str) -> None:
        if self._request.streams:
            self._remarks = self._remarks._replace(not_resumed=obstacle)
            self._record.not_resumed(self.ticket.target.pool.name, obstacle)

    def _release(self, outcome: Outcome) -> None:
        """Stops the leg, if there is one, and gives up the lease."""
        admission, leg, splice = self._shared.admission, self.leg, self._splice
        usage = leg.usage() if leg else NO_USAGE
        if self._resumer and self._resumer.has_moved:
            usage = (splice and splice.usage) or self._resumer.usage_so_far()
        if self._handover:
            usage = self._handover.stop(usage)
        if self._task:
            self._task.cancel()
        lease, remarks = self.ticket.take_lease(), self._remarks
        self.leg, self._splice, self._task, self._remarks = None, None, None, NO_REMARKS
        # A slot is free only once its socket has closed.
        was_open = bool(leg and leg.stop()) or bool(lease.prefill) or self.phase is RENDERING
        if leg and not lease.acquire.tokenless and (work_id := work_that_goes_on(self._request, leg)):
            headers = render.headers_for(self.ticket, self._record, leg.replica)
            hold_slot(admission, self.ticket, lease, leg.replica, headers, work_id)
        else:
            (admission.driver.release_soon if was_open else admission.driver.release)(
                lease, outcome, usage, remarks
            )
        self._record.released(lease, outcome, usage)
