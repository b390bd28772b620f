"""The legs of one request: one for each lease that it is granted, until one succeeds or none may follow."""

from __future__ import annotations

import asyncio
import math
from dataclasses import dataclass
from time import monotonic
from typing import Protocol
from urllib.parse import quote

from msgspec.structs import replace

from capq.admission.admission import Admission
from capq.admission.ticket import LARGE_BODY_BYTES, Ticket
from capq.apis import errors, grpc
from capq.apis.continuation import CONTINUATIONS
from capq.apis.dialect import Dialect
from capq.apis.editing import Edit
from capq.apis.errors import HttpError
from capq.apis.http import Head, Headers, Request, without
from capq.apis.openai import OPENAI
from capq.engines import engine_named
from capq.frontend import retry
from capq.frontend.downstream.interface import Downstream
from capq.frontend.filters.held import Holdable
from capq.frontend.filters.usage import UsageHider
from capq.frontend.legs.background import hold_until_done
from capq.frontend.legs.handover import FRESH_S, PrefillLeg, discard
from capq.frontend.legs.leg import Leg, Outgoing, Result, Timeouts
from capq.frontend.legs.resuming import Resumer
from capq.frontend.retry import Decision, Failure, RetryBudget, Situation
from capq.frontend.telemetry.records import Record
from capq.frontend.upstream.replicas import ReplicaClient, ReplicaClients
from capq.protocol.keys import key_of
from capq.protocol.messages import NO_REMARKS, NO_USAGE, Outcome, Pin, Remarks, ReplicaState
from capq.session.leases import Lease

SILENT_ON_DOWN_S = 3.0  # Inference that is silent for so long on a replica that is down will not go on.

_REDIRECTS = (307, 308)
_NOT_FOR_POLLS = (b"content-type", b"content-encoding", b"accept-encoding")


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
        self._deadline_s = (
            deadline_s  # The longest that the client will wait for a replica to get the request.
        )
        self._is_inference = ticket.endpoint.is_route_under(ticket.pool.route_prefix)
        self._is_client_slow = False
        self._runs = 0
        self._remarks = NO_REMARKS  # For the release of the lease that it holds.
        self._preparing: asyncio.Task[None] | None = None
        self._prefill: PrefillLeg | None = None
        self._handed_over: dict[str, object] = {}  # The fields by which a decode replica finds a prefill.
        self._prefilled_at = 0.0
        self._rewritten: tuple[Request, bytes] | None = (
            None  # What the leg sends, if not the client's request.
        )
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
        if self._handed_over and lease.granted_at - self._prefilled_at > FRESH_S:
            self._discard_prompt()
        if self.has_answered or lease.prefill or self._handed_over:
            self._preparing = self._shared.admission.start_task(self._prepare(lease, replica))
            return None
        return self._send(lease, replica, may_reuse=True)

    def client_slow(self, slow: bool) -> None:
        self._is_client_slow = slow
        if self.leg:
            self.leg.client_slow(slow)

    def check_timers(self, now: float) -> None:
        if self._prefill:
            self._check_prefill(self._prefill, now)
        if not (leg := self.leg):
            return
        if leg.has_heard and leg.status:  # An engine that has stalled still sends a stream's opening.
            self._shared.admission.driver.session.active_replicas.add(leg.replica.info.url)
        leg.check_timers(now)
        if leg is self.leg and self._is_inference:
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
        if self._handed_over and not (self.leg and self.leg.has_sent):
            self._discard_prompt()
        if self._ticket.lease:
            if status >= 400 or error_code:
                self._remarks = self._remarks._replace(status=status, error=error_code)
            self._release(outcome)
        del self._listener  # The cycle would wait for the garbage collector.

    # Starting a leg.

    def _new_resumer(self) -> Resumer | None:
        ticket, body = self._ticket, self._ticket.body
        kind = CONTINUATIONS.get(ticket.endpoint.route)
        is_kept = body.is_complete and body.held_bytes < LARGE_BODY_BYTES
        if (
            kind
            and is_kept
            and self._is_inference
            and not (ticket.pool.never_resumes or ticket.summary.is_background)
        ):
            return Resumer(self._client, ticket.endpoint.dialect, kind, body)
        return None

    def _headers(self, replica: ReplicaClient, rank: int | None) -> Headers:
        ticket, record = self._ticket, self._record
        return (
            replica.headers_for(ticket.request, record.request_id, rank, ticket.pool)
            + record.headers_for_replica()
        )

    async def _prepare(self, lease: Lease, replica: ReplicaClient) -> None:
        """Writes the request of a leg that continues a stream, or whose prompt another replica computes."""
        ticket, resumer = self._ticket, self._resumer
        request, route, data = ticket.request, ticket.endpoint.route, ticket.body.peek()
        if self.has_answered and resumer:
            prefix = request.target.partition(b"?")[0].removesuffix(b"/").removesuffix(route.encode())
            data = await resumer.prepare(replica, prefix, self._headers(replica, None))
            route = resumer.route
            request = replace(request, target=prefix + route.encode())
        if (
            lease.prefill
            and not self._prefill
            and (prefiller := self._shared.replicas.get(lease.prefill.replica, ticket.pool))
        ):
            dialect = OPENAI if self.has_answered else ticket.endpoint.dialect
            prefill = self._prefill = PrefillLeg(
                self._shared.admission.driver, lease.prefill, prefiller, dialect
            )
            headers = without(self._headers(prefiller, lease.prefill.rank), [b"accept-encoding"])
            self._handed_over = await prefill.run(request, route, headers, data)
            self._prefilled_at = monotonic()
            self._record.prefilled(lease.prefill)
            # The prompt may be what has killed that replica. The decode replica now tries it alone.
            self._runs += prefill.outcome is Outcome.FAILED and not self._runs
        self._rewritten = request, Edit(added=self._handed_over).apply(data) if self._handed_over else data
        self._preparing = None
        # A prompt can be fetched only once, so its request takes no chance on an old connection.
        self._send(lease, replica, may_reuse=not self._handed_over)

    def _send(self, lease: Lease, replica: ReplicaClient, *, may_reuse: bool) -> None:
        ticket, resumer, settings = self._ticket, self._resumer, self._shared.admission.settings
        endpoint, splice = ticket.endpoint, resumer and resumer.splice
        request, data = self._rewritten or (ticket.request, None)
        outgoing = Outgoing(
            request,
            self._headers(replica, lease.rank),
            ticket.body,
            OPENAI if splice else endpoint.dialect,
            # A stored answer that had failed says nothing of the replica that hands it out.
            is_inference=self._is_inference and not endpoint.stored_id,
            is_malformed=endpoint.generates and not ticket.summary.is_well_formed,
            data=data,
            transcript=resumer.transcript if resumer and not splice else None,
        )
        body_s = settings.timeouts.body
        send_by = math.inf if self.has_answered else self._record.started_at + self._deadline_s
        timeouts = Timeouts(
            ticket.pool,
            body_s,
            body_s * settings.limits.min_upload_rate,
            lease.granted_at,
            send_by,
            self._deadline_s,
        )
        self.leg = Leg(
            replica, outgoing, timeouts, splice or (resumer.gate if resumer else self._client), self
        )
        self.leg.start(may_reuse=may_reuse, is_client_slow=self._is_client_slow)

    # The leg calls these.

    def leg_opening(self, head: Head, failure: Failure | None) -> bool:
        lease = self._ticket.lease
        assert lease
        if failure and self._try_again(failure, errors.replica_failed(lease.replica, failure.cause)):
            return False
        self._listener.relaying()
        self.has_answered, self._handed_over = True, {}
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
            result = self._stream_ended(result, resumer, leg)
        if not result.error:
            if result.status in _REDIRECTS:  # The client will send it again, and is to pay only once.
                self._remarks = Remarks(continues=True)
            if result.error_code and self.has_answered and not resumer:
                self._note_obstacle(self._obstacle())
            self._listener.finish(result.status, result.outcome, result.error_code)
        elif not (result.failure and self._try_again(result.failure, result.error)):
            self._listener.fail(result.error, result.outcome)

    def _stream_ended(self, result: Result, resumer: Resumer, leg: Leg) -> Result:
        """Ends a resumable stream that is whole. Else it gives an error, since the client awaits more."""
        splice, url = resumer.splice, leg.replica.info.url
        if splice and splice.is_spoiled:
            return Result(
                502, Outcome.UNSPECIFIED, errors.replica_failed(url, "it did not continue the text")
            )
        if splice and result.outcome is Outcome.SERVED:
            splice.finish(leg.usage())
        elif resumer.gate.is_complete and result.error:  # Only the end of the connection was lost.
            self._client.send(None, b"", True)
            return Result(200, Outcome.SERVED)
        elif not result.error and (splice or resumer.gate.withholds_error):
            if result.outcome is Outcome.SERVED:  # It ended after its text, but without its last event.
                result = Result(502, Outcome.FAILED)
            error = HttpError(
                max(result.status, 400), result.error_code or "replica_failed", f"replica {url} failed"
            )
            return Result(
                error.status,
                result.outcome,
                error,
                Failure.DIED if result.outcome is Outcome.FAILED else None,
            )
        return result

    # Leaving a leg.

    def _check_prefill(self, prefill: PrefillLeg, now: float) -> None:
        pool = self._ticket.pool
        prefill.check_timers(pool, now)
        error, failure = prefill.rejection, None
        if now - prefill.lease.granted_at >= (pool.total_timeout_s or math.inf):
            error = errors.timed_out("total", pool.total_timeout_s)
        elif not (prefill.is_simultaneous and self.leg and not self.leg.status):
            return
        elif prefill.has_failed:  # The decode replica would wait for minutes, through no fault of its own.
            failure = Failure.PREFILL_FAILED
            error = errors.replica_failed(prefill.lease.replica, failure.cause)
        if error:
            self.leg_ended(Result(error.status, Outcome.UNSPECIFIED, error, failure))

    def _discard_prompt(self) -> None:
        """Frees a prefill that no decode replica has been told of."""
        ticket, fields, self._handed_over = self._ticket, self._handed_over, {}
        urls = [info.url for info in ticket.other_replicas()] or [
            ticket.lease.replica if ticket.lease else ""
        ]
        if decoder := self._shared.replicas.get(urls[0], ticket.pool):
            self._shared.admission.start_task(discard(decoder, self._headers(decoder, None), fields))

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
        if failure is Failure.ERRORED and self._handed_over:
            failure = (
                Failure.PREFILL_FAILED
                if self._prefill and self._prefill.is_simultaneous
                else Failure.NOT_FETCHED
            )
        self._runs += failure.may_have_run
        decision = self._decide(failure, self._runs)
        # Where requests can move, only one that another replica then serves counts against this one.
        can_be_tested = "died" in pool.retry_on and pool.retries > 0 and not ticket.acquire.replica
        is_in_doubt = failure is Failure.ERRORED and can_be_tested
        self._remarks = Remarks(decision is Decision.MOVE, is_in_doubt, failure is Failure.LEAVING)
        if failure is not Failure.UNREACHABLE:
            self._handed_over = {}  # A decode replica frees the prompt even if it refuses the request.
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
        ticket, prefill, avoid = self._ticket, self._prefill, self._unfit(failure)
        if retry.costs_budget(failure, self._runs):
            self._shared.retry_budget.spend(ticket.pool, ticket.tenant.name)
        if prefill and prefill.is_simultaneous:
            self._handed_over = {}
        self._listener.moving()
        self._release(failure.outcome)
        if prefill and failure is Failure.PREFILL_FAILED:
            ticket.tried = (*ticket.tried[:-1], doubted := prefill.lease.replica)
        self._record.retried(ticket.pool.name, is_resumed=self.has_answered)
        ticket.body.is_spare = False
        ticket.move(
            error,
            avoid=avoid,
            doubted=doubted,
            resumes=self.has_answered,
            has_prefill=bool(self._handed_over),
        )

    def _decide(self, failure: Failure, runs: int) -> Decision:
        return retry.decide(failure, self._situation(failure, runs), self._ticket.pool)

    def _situation(self, failure: Failure, runs: int) -> Situation:
        ticket, lease = self._ticket, self._ticket.lease
        assert lease
        if failure is Failure.PREFILL_FAILED:
            has_other_replica = bool(ticket.other_replicas(prefilling=True))
        else:
            has_other_replica = len(ticket.other_replicas()) > len(self._unfit(failure))
        return Situation(
            runs=runs,
            replicas_tried=len(ticket.tried) + 1,
            is_committed=self.has_answered and bool(self._obstacle()),
            is_inference=self._is_inference,
            has_whole_body=ticket.body.is_whole,
            names_replica=bool(ticket.acquire.replica),
            is_pinned=bool(ticket.acquire.pin),
            has_other_replica=has_other_replica,
            is_on_fallback=lease.replica == ticket.pool.fallback,
            is_replica_doubted=lease.is_doubted or self.has_answered,
            has_budget=self.has_answered
            or self._shared.retry_budget.has_room(ticket.pool, ticket.tenant.name),
        )

    def _unfit(self, failure: Failure) -> list[str]:
        """Lists the other replicas that could not do better than the leg's."""
        length = self.leg.replica.info.context_length if self.leg else 0
        return [
            info.url
            for info in self._ticket.other_replicas()
            if (failure is Failure.TOO_LONG and info.context_length <= length)
            or (self.has_answered and not engine_named(info.engine).continues)
        ]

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
        if self._prefill:
            # A decode replica may count all that it has fetched as cached.
            usage = usage._replace(cached_tokens=min(self._prefill.cached_tokens, usage.prompt_tokens))
            self._prefill.stop()
        remarks, self._remarks, self._prefill, self._preparing = self._remarks, NO_REMARKS, None, None
        was_open = bool(leg and leg.stop()) or bool(lease.prefill)
        if leg and work_id and not lease.acquire.tokenless:
            self._hold_token_for(leg, work_id)
        else:
            self._ticket.release(outcome, usage, remarks, after_close=was_open)
        self._record.released(lease, outcome, usage)

    def _hold_token_for(self, leg: Leg, answer_id: str) -> None:
        """Leaves the lease to a task that waits for the end of the work that the request has started."""
        admission, ticket, endpoint = self._shared.admission, self._ticket, self._ticket.endpoint
        path = ticket.request.target.partition(b"?")[0].removesuffix(b"/")
        if endpoint.stored_id:
            path = path.partition(b"/" + endpoint.stored_id.encode())[0]
        poll = (
            b"%b/%b" % (path, quote(answer_id).encode()),
            without(self._headers(leg.replica, None), _NOT_FOR_POLLS),
        )
        max_s = ticket.pool.total_timeout_s or ticket.pool.first_byte_timeout_s
        admission.start_task(
            hold_until_done(
                admission.driver, ticket.take_lease(), leg.replica, endpoint.dialect, *poll, max_s
            )
        )
