"""The legs of one request: one for each lease that it is granted, until one succeeds or none may follow."""

from __future__ import annotations

import asyncio
import math
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from msgspec.structs import replace

from capq.admission.admission import Admission
from capq.admission.ticket import LARGE_BODY_BYTES, Ticket
from capq.apis import errors, grpc
from capq.apis.continuation import CONTINUATIONS
from capq.apis.continuation.continuation import CannotResume
from capq.apis.dialect import Dialect
from capq.apis.errors import HttpError
from capq.apis.http import Head, Request
from capq.apis.openai import OPENAI
from capq.frontend import retry
from capq.frontend.downstream.interface import Downstream
from capq.frontend.filters.held import Holdable
from capq.frontend.filters.usage import UsageHider
from capq.frontend.legs.background import hold_token
from capq.frontend.legs.handover import Handover
from capq.frontend.legs.headers import headers_for
from capq.frontend.legs.leg import Leg, Outgoing, Result, Timeouts
from capq.frontend.legs.resuming import Resumer
from capq.frontend.legs.situation import situation_of, unfit_replicas
from capq.frontend.retry import Decision, Failure, RetryBudget, Situation
from capq.frontend.telemetry.records import Record
from capq.frontend.upstream.replicas import ReplicaClient, ReplicaClients
from capq.protocol.keys import key_of
from capq.protocol.messages import NO_REMARKS, NO_USAGE, Outcome, Pin, Remarks, ReplicaState
from capq.session.leases import Lease

SILENT_ON_DOWN_S = 3.0  # Inference that is silent for so long on a replica that is down will not go on.

_REDIRECTS = (307, 308)


@dataclass
class Upstreams:
    """What the series of one worker share."""

    admission: Admission
    replicas: ReplicaClients
    retry_budget: RetryBudget


class SeriesListener(Protocol):
    def relaying(self) -> None:
        """A leg's answer goes to the client."""

    def moving(self) -> None:
        """The leg is over, and the request is about to wait for another replica."""

    def finish(self, status: int, outcome: Outcome, error_code: str) -> None:
        """The client has all that it will get."""

    def fail(self, error: HttpError, outcome: Outcome) -> None: ...


class Series:
    """It is the listener of its legs. Its own listener must call `close` when the request ends."""

    def __init__(
        self,
        shared: Upstreams,
        ticket: Ticket,
        record: Record,
        client: Downstream,
        listener: SeriesListener,
        deadline_s: float,
    ) -> None:
        self.leg: Leg | None = None
        self.has_answered = False  # The client has the answer's head.
        self._shared = shared
        self._ticket = ticket
        self._record = record
        self._listener = listener
        self._deadline_s = deadline_s  # How long the client will wait for a replica to get the request.
        self._is_client_slow = False
        self._runs = 0
        self._remarks = NO_REMARKS  # For the release of the lease that it holds.
        self._preparing: asyncio.Task[object] | None = None
        self._handover: Handover | None = None
        self._rewritten: tuple[Request, bytes] | None = None  # It is sent in place of the client's request.
        self._holdable = Holdable(client) if ticket.endpoint.dialect.stores_answers else None
        self._client = self._holdable or client
        if ticket.hides_usage:
            self._client = UsageHider(self._client)
        self._resumer: Resumer | None = None

    # Its listener calls these.

    def start_leg(self, lease: Lease) -> None:
        ticket = self._ticket
        self._record.granted(lease)
        if not (replica := self._shared.replicas.get(lease.replica, ticket.pool)):
            error = errors.replica_failed(lease.replica, "it was removed")
            return self.leg_ended(Result(error.status, Outcome.UNREACHABLE, error, Failure.UNREACHABLE))
        if not self.has_answered:
            self._resumer = (
                self._new_resumer() if ticket.acquire.streaming and replica.engine.continues else None
            )
        self._rewritten = None
        if self._handover:
            self._handover.discard_if_stale(lease.granted_at)
        elif lease.prefill:
            self._handover = Handover(self._shared.admission, self._shared.replicas, ticket, self._record)
        if self.has_answered or lease.prefill or self._has_prompt:
            self._preparing = self._shared.admission.start_task(self._prepare(lease, replica))
            return None
        return self._send(lease, replica, may_reuse=True)

    def client_slow(self, slow: bool) -> None:
        self._is_client_slow = slow
        if self.leg:
            self.leg.client_slow(slow)

    def check_timers(self, now: float) -> None:
        if self._handover and (result := self._handover.check_timers(self.leg, now)):
            self.leg_ended(result)
        if not (leg := self.leg):
            return
        if leg.has_heard and leg.status:  # An engine that has stalled still sends a stream's opening.
            self._shared.admission.driver.session.active_replicas.add(leg.replica.info.url)
        leg.check_timers(now)
        if leg is self.leg and self._ticket.is_known_route:
            self._check_replica(leg, now)
        if leg is self.leg and leg.status and (resumer := self._resumer):
            resumer.account()
            if resumer.splice and (resumer.splice.has_stopped or resumer.splice.is_spoiled):
                self.leg_ended(Result(200, Outcome.SERVED))

    def work_that_goes_on(self) -> str:
        """Gives the id of work that closing the leg would not stop, if there is any."""
        if not (self._holdable and self.leg and (answer := self.leg.answer)):
            return ""
        is_unfinished = answer.promises_end and not answer.has_ended
        return answer.id if answer.goes_on or (is_unfinished and self._ticket.summary.is_background) else ""

    def send_error(self, error: HttpError, dialect: Dialect, leg: Leg | None) -> None:
        """Tells the client of an error, in whatever way it can still be told. `leg` was the last."""
        client, resumer = self._client, self._resumer
        if not self.has_answered:
            client.send(*dialect.error_answer(error, self._record.request_id), True)
        elif dialect is grpc.GRPC:
            client.send(None, b"", True, grpc.error_trailers(error))
        elif resumer and (withheld := resumer.gate.take_withheld()):
            client.send(None, withheld, True)
        else:
            is_between_events = resumer and resumer.gate.passes_whole_events
            frame = (
                leg.error_frame(error, dialect)
                if leg and not is_between_events
                else dialect.error_event(error)
            )
            client.send(None, frame, False)
            client.abort()

    def close(self, outcome: Outcome, status: int, error_code: str) -> None:
        if self._handover and not (self.leg and self.leg.has_sent):
            self._handover.discard()
        if self._ticket.lease:
            if status >= 400 or error_code:
                self._remarks = self._remarks._replace(status=status, error=error_code)
            self._release(outcome)
        del self._listener  # The cycle would wait for the garbage collector.

    # Starting a leg.

    @property
    def _has_prompt(self) -> bool:
        """Whether a prefill replica holds its prompt, for a decode replica to fetch."""
        return bool(self._handover and self._handover.fields)

    def _new_resumer(self) -> Resumer | None:
        ticket, body = self._ticket, self._ticket.body
        kind = CONTINUATIONS.get(ticket.endpoint.route)
        is_kept = body.is_complete and body.held_bytes < LARGE_BODY_BYTES
        if (
            kind
            and is_kept
            and ticket.is_known_route
            and not (ticket.pool.never_resumes or ticket.summary.is_background)
        ):
            return Resumer(self._client, ticket.endpoint.dialect, kind, body)
        return None

    async def _prepare(self, lease: Lease, replica: ReplicaClient) -> None:
        """Writes the request of a leg that continues a stream, or whose prompt another replica computes."""
        ticket, resumer = self._ticket, self._resumer
        request, route, data = ticket.request, ticket.endpoint.route, ticket.body.peek()
        if self.has_answered and resumer:
            prefix = request.path.removesuffix(b"/").removesuffix(route.encode())
            try:
                data = await resumer.prepare(replica, prefix, headers_for(replica, ticket, self._record))
            except CannotResume as obstacle:
                self._preparing = None
                self._note_obstacle(str(obstacle))
                error = HttpError(502, "replica_failed", f"the stream was cut, and {obstacle}")
                return self._listener.fail(error, Outcome.UNSPECIFIED)
            route, query = resumer.route, request.target[len(request.path) :]
            request = replace(request, target=prefix + route.encode() + query)
        if handover := self._handover:
            dialect = OPENAI if self.has_answered else ticket.endpoint.dialect
            if lease.prefill and await handover.run(lease.prefill, request, route, dialect, data):
                self._runs = self._runs or 1  # The prompt may be what has killed that replica.
            data = handover.edit(data)
        self._rewritten, self._preparing = (request, data), None
        # A prompt can be fetched only once, so its request takes no chance on an old connection.
        return self._send(lease, replica, may_reuse=not self._has_prompt)

    def _send(self, lease: Lease, replica: ReplicaClient, *, may_reuse: bool) -> None:
        ticket, resumer = self._ticket, self._resumer
        endpoint, splice = ticket.endpoint, resumer and resumer.splice
        request, data = self._rewritten or (ticket.request, None)
        outgoing = Outgoing(
            request,
            headers_for(replica, ticket, self._record, lease.rank),
            ticket.body,
            OPENAI if splice else endpoint.dialect,
            # A stored answer that had failed says nothing of the replica that hands it out.
            is_inference=ticket.is_known_route and not endpoint.stored_id,
            is_malformed=not ticket.summary.is_well_formed and endpoint.generates,
            data=data,
            transcript=resumer.transcript if resumer and not splice else None,
        )
        send_by = math.inf if self.has_answered else self._record.started_at + self._deadline_s
        settings = self._shared.admission.settings
        timeouts = Timeouts(ticket.pool, settings, lease.granted_at, send_by, self._deadline_s)
        client = splice or (resumer.gate if resumer else self._client)
        self.leg = Leg(replica, outgoing, timeouts, client, self)
        self.leg.start(may_reuse=may_reuse, is_client_slow=self._is_client_slow)

    # The leg calls these.

    def leg_opening(self, head: Head, failure: Failure | None) -> bool:
        lease = self._ticket.lease
        assert lease
        if failure and self._try_again(failure, errors.replica_failed(lease.replica, failure.cause)):
            return False
        self._listener.relaying()
        self.has_answered = True
        if self._handover:
            self._handover.forget()
        if not self._resumer:
            self._ticket.body.drop()
        head.headers += (
            (b"x-capq-replica", lease.replica.encode()),
            (b"x-capq-queue-ms", b"%d" % (self._ticket.queued_s * 1000)),
            (b"x-request-id", self._record.request_id),
        )
        return True

    def leg_first_token(self) -> None:
        assert self._ticket.lease
        now = monotonic()
        self._shared.admission.driver.first_token(self._ticket.lease, now)
        self._record.first_token(self._ticket.pool.name, now)

    def leg_stores(self, answer_id: str) -> None:
        """Holds the answer until the broker knows where it is stored, as any frontend may be asked next."""
        assert self._ticket.lease and self._holdable
        self._holdable.hold()
        pin = Pin(key_of(answer_id), self._ticket.lease.replica, self._ticket.tenant.name)
        self._shared.admission.driver.pin(pin, self._holdable.let_go)

    def leg_ended(self, result: Result) -> None:
        if not self._ticket.lease:  # The last bytes that the leg sent have made the client leave.
            return
        resumer, leg = self._resumer, self.leg
        if resumer and leg and leg.status:
            result = resumer.leg_ended(result, leg)
        if not result.error:
            if result.status in _REDIRECTS:  # The client will send it again, and is to pay only once.
                self._remarks = Remarks(continues=True)
            if result.error_code and self.has_answered and not resumer:
                self._note_obstacle(self._obstacle())
            self._listener.finish(result.status, result.outcome, result.error_code)
        elif not (result.failure and self._try_again(result.failure, result.error)):
            self._listener.fail(result.error, result.outcome)

    # Leaving a leg.

    def _check_replica(self, leg: Leg, now: float) -> None:
        """Leaves a replica that is being emptied, or that is down and silent."""
        if not (info := self._shared.admission.driver.session.routes.replicas.get(leg.replica.info.url)):
            return
        if info.is_evacuated and self._ticket.acquire.streaming and not leg.result_so_far():
            failure, is_hopeless = Failure.EVACUATED, False
        elif info.state is ReplicaState.DOWN and leg.silent_s(now) >= SILENT_ON_DOWN_S:
            # With nowhere to go, it stays if the replica may yet answer.
            failure, is_hopeless = Failure.SILENT, bool(leg.status) or leg.replica.engine.abandons_requests
        else:
            return
        if is_hopeless or self._decide(failure, self._runs + failure.may_have_run) is Decision.MOVE:
            error = errors.replica_failed(info.url, failure.cause)
            self.leg_ended(Result(error.status, failure.outcome, error, failure))

    def _try_again(self, failure: Failure, error: HttpError) -> bool:
        """Follows the leg with another if `retry.decide` allows that, and says whether it did."""
        ticket, pool, lease, leg = self._ticket, self._ticket.pool, self._ticket.lease, self.leg
        assert lease
        if self._handover:
            failure = self._handover.decode_failed(failure)
        self._runs += failure.may_have_run
        decision = self._decide(failure, self._runs)
        # Where requests can move, only one that another replica then serves counts against this one.
        can_be_tested = "died" in pool.retry_on and pool.retries > 0 and not ticket.acquire.replica
        is_in_doubt = failure is Failure.ERRORED and can_be_tested
        self._remarks = Remarks(decision is Decision.MOVE, is_in_doubt, failure is Failure.LEAVING)
        if decision is Decision.RESEND and leg:
            leg.stop()
            self.leg = None
            if failure is Failure.NOT_FETCHED:
                self._preparing = self._shared.admission.start_task(self._prepare(lease, leg.replica))
            else:
                self._send(lease, leg.replica, may_reuse=False)
        elif decision is Decision.MOVE:
            self._move(failure, error, lease.replica if is_in_doubt else "")
        elif self.has_answered:
            self._note_obstacle(self._obstacle() or retry.why_not(self._situation(failure, self._runs)))
        return decision is not Decision.GIVE_UP

    def _move(self, failure: Failure, error: HttpError, doubted: str) -> None:
        ticket, prefill = self._ticket, self._handover and self._handover.prefill
        avoid = unfit_replicas(ticket, self.leg, failure, resumes=self.has_answered)
        if retry.costs_budget(failure, self._runs):
            self._shared.retry_budget.spend(ticket.pool, ticket.tenant.name)
        self._listener.moving()
        self._release(failure.outcome)
        if prefill and failure is Failure.PREFILL_FAILED:
            ticket.tried = (*ticket.tried[:-1], doubted := prefill.lease.replica)
        self._record.retried(ticket.pool.name, is_resumed=self.has_answered)
        ticket.body.is_spare = False
        ticket.move(
            error, avoid=avoid, doubted=doubted, resumes=self.has_answered, has_prefill=self._has_prompt
        )

    def _decide(self, failure: Failure, runs: int) -> Decision:
        return retry.decide(failure, self._situation(failure, runs), self._ticket.pool)

    def _situation(self, failure: Failure, runs: int) -> Situation:
        ticket, resumes = self._ticket, self.has_answered
        return situation_of(
            ticket,
            self.leg,
            failure,
            runs=runs,
            resumes=resumes,
            is_committed=resumes and bool(self._obstacle()),
            has_budget=resumes or self._shared.retry_budget.has_room(ticket.pool, ticket.tenant.name),
        )

    def _obstacle(self) -> str:
        """Says why the answer that the client has cannot be continued, if it cannot."""
        if not self._resumer:
            return (
                "its pool has `resume: false`"
                if self._ticket.pool.never_resumes
                else "its engine or its API cannot continue, or its body is too large"
            )
        if self.leg and self.leg.status:
            self.leg.read_to_date()
        return self._resumer.obstacle()

    def _note_obstacle(self, obstacle: str) -> None:
        if self._ticket.acquire.streaming:
            self._remarks = self._remarks._replace(not_resumed=obstacle)
            self._record.not_resumed(self._ticket.pool.name, obstacle)

    def _release(self, outcome: Outcome) -> None:
        """Stops the leg, if there is one, and gives up the lease."""
        work_id = self.work_that_goes_on()
        lease, leg, self.leg = self._ticket.lease, self.leg, None
        assert lease
        usage = leg.usage() if leg else NO_USAGE
        if self._resumer and self._resumer.splice:
            usage = self._resumer.splice.usage(usage)
        if self._preparing:
            self._preparing.cancel()
        if self._handover:
            usage = self._handover.stop(usage)
        remarks, self._remarks, self._preparing = self._remarks, NO_REMARKS, None
        was_open = bool(leg and leg.stop()) or bool(lease.prefill)
        if leg and work_id and not lease.acquire.tokenless:
            headers = headers_for(leg.replica, self._ticket, self._record)
            hold_token(self._shared.admission, self._ticket, leg.replica, headers, work_id)
        else:
            self._ticket.release(outcome, usage, remarks, after_close=was_open)
        self._record.released(lease, outcome, usage)
