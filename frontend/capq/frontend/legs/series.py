"""Runs one request's legs in turn, until one gives the client an answer or none may follow.

WAITING ──▶ RENDERING ──▶ RUNNING ──▶ OVER
   ▲            ▲            │
   └────────────┴── decide ◀─┘
"""

from __future__ import annotations

import asyncio
import math
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from time import monotonic, time
from typing import Final, Protocol

from capq.admission.acquires import sdk_timeout_s
from capq.admission.admission import Admission
from capq.admission.request import ClientRequest
from capq.admission.ticket import Ticket, TicketListener
from capq.apis import errors
from capq.apis.errors import HttpError
from capq.apis.http import Head
from capq.apis.limits import limits_in
from capq.apis.rewriting import Rewrite
from capq.frontend import retry
from capq.frontend.downstream.interface import Sink
from capq.frontend.filters.path import AnswerPath
from capq.frontend.legs import render
from capq.frontend.legs.background import hold_slot, work_that_goes_on
from capq.frontend.legs.begun import Begun
from capq.frontend.legs.bill import UNTAKEN, Bill, PoolPace
from capq.frontend.legs.handover import Handover
from capq.frontend.legs.leg import Leg, LegListener, Patience
from capq.frontend.legs.render import Outgoing
from capq.frontend.legs.situation import situation_of, what_may_suit, what_suits
from capq.frontend.legs.verdicts import LegResult, error_of, error_of_provider, failed, failure_of_provider
from capq.frontend.legs.versions import Versions, may_need_versions
from capq.frontend.resuming.plan import CannotResume
from capq.frontend.retry import Decision, Failure, RetryBudget
from capq.frontend.telemetry.records import Record
from capq.frontend.upstream.replicas import ReplicaClient, ReplicaClients
from capq.protocol.enums import Outcome, ReplicaState
from capq.protocol.keys import key_of
from capq.protocol.messages import NO_REMARKS, NO_USAGE, Pin, Remarks
from capq.session.leases import OwnLease
from capq.session.routes import Target

# Inference that is silent for so long on a replica that is down will not go on.
SILENT_ON_DOWN_S: Final = 3.0

_MOVES: Final = (Decision.MOVE, Decision.GO_ON, Decision.REQUEUE)


class SeriesPhase(Enum):
    """Where a series is."""

    # Its ticket asks for a slot at the present target. The broker times that wait.
    WAITING = auto()
    # It holds a slot, and writes the request for that replica. This takes time only for a large body, a
    # new version of it, a prompt that another replica computes first, or a stream that has begun.
    RENDERING = auto()
    # A leg runs. If that fails, `retry.decide` says whether to render again, to wait again or to give up.
    RUNNING = auto()
    # It holds nothing any more.
    OVER = auto()


@dataclass
class Upstreams:
    """What the series of one worker share."""

    admission: Admission
    replicas: ReplicaClients
    retry_budget: RetryBudget
    paces: defaultdict[str, PoolPace] = field(default_factory=lambda: defaultdict(PoolPace), kw_only=True)


class SeriesListener(Protocol):
    def pace_upload(self, is_paused: bool) -> None: ...

    def finish(self, status: int, outcome: Outcome, error_code: str) -> None:
        """The client has all that it will get."""

    def fail(self, error: HttpError, outcome: Outcome = Outcome.UNSPECIFIED) -> None: ...


class Series(TicketListener, LegListener):
    """The legs of one request. Its listener must call `close` when the request ends."""

    __deletable__ = ("_listener",)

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
        self.phase = SeriesPhase.WAITING
        self.ticket = Ticket(shared.admission, request, targets, self)
        self.leg: Leg | None = None
        self.begun: Begun | None = None
        self._shared = shared
        self._admission = shared.admission
        self._request = request
        self._record = record
        self._path = path
        self._listener = listener
        self._deadline_s = deadline_s  # How long the client will wait for a replica to get the request.
        self._send_by = record.started_at + deadline_s
        self.ticket.leaves_at = record.started_at + min(deadline_s, sdk_timeout_s(request.head))
        self._granted_at = math.inf  # Its first grant, from which the total timer runs.
        self._versions: Versions | None = None
        self._handover: Handover | None = None
        self._task: asyncio.Task[object] | None = None  # It renders, or it rehearses a move.
        self._remarks = NO_REMARKS  # For the release of the lease that it holds.
        self._bill = Bill()
        self._runs = 0
        self._is_client_slow = False

    # Its listener calls these.

    @property
    def has_failed_run(self) -> bool:
        """Whether a replica has failed that may have worked on the request."""
        return self._runs > 0

    def client_slow(self, slow: bool) -> None:
        self._is_client_slow = slow
        if self.leg:
            self.leg.client_slow(slow)

    def check_timers(self, now: float) -> None:
        if self._path.keep_alive and not (self.leg and self.leg.status):
            self._path.keep_alive.tick(now)
        if self.phase is SeriesPhase.WAITING and now >= self._send_by:
            self._listener.fail(errors.timed_out("deadline", self._deadline_s))
        elif self._handover and (result := self._handover.check_timers(self.leg, now)):
            error = result.error
            if error and not result.failure and self._is_misunderstood(result.status, str(error)):
                result = failed(Failure.MISUNDERSTOOD, error)  # Its prefill replica has said so.
            self.leg_ended(result)
        if leg := self.leg:
            if leg.has_heard and leg.status:  # An engine that has stalled still sends a stream's opening.
                self._admission.driver.session.active_replicas.add(leg.replica.info.url)
            leg.check_timers(now)
            if leg.silent_s(now) >= SILENT_ON_DOWN_S:
                self._report_silence()
        if (lease := self.ticket.lease) and leg is self.leg and self.ticket.is_known_route:
            self._check_replica(lease.replica, now)
        if self.phase is SeriesPhase.RUNNING and self.begun and self.begun.reader.passed:
            self.begun.resumer.account()

    def close(self, outcome: Outcome, status: int, error_code: str) -> None:
        """Gives back all that it holds, and pays for the work that no lease has paid for."""
        lease, begun = self.ticket.lease, self.begun
        if self._handover and not (self.leg and self.leg.has_sent):
            self._handover.discard()
        if lease:
            if status >= 400 or error_code:
                self._remarks = self._remarks._replace(status=status, error=error_code)
            self._release(outcome)
        if (bill := self._bill).is_taken and (outcome in UNTAKEN or not (lease and lease.replica)):
            # The lease that did the work has left the paying to this one, which costs nothing.
            usage = bill.total(begun.usage() if begun and begun.has_moved else NO_USAGE)
            self._admission.driver.report_usage(acquire := bill.acquire or self.ticket.acquire, usage)
            self._record.paid(acquire, Outcome.UNSPECIFIED, usage)
        self.phase = SeriesPhase.OVER
        self.ticket.close()
        if self._versions:
            self._versions.close()
        del self._listener  # The cycle would wait for the garbage collector.

    # WAITING. The ticket calls these.

    def granted(self, lease: OwnLease) -> None:
        self._record.granted(lease)
        target, self._granted_at = self.ticket.target, min(self._granted_at, lease.granted_at)
        if not (replica := self._shared.replicas.get(lease.replica, target.pool)):
            return self._fail_on(lease.replica, Failure.UNREACHABLE, "it was removed")
        if self._versions or may_need_versions(self._request, target, replica):
            self._versions = self._versions or Versions(self._request)
            self._versions.arrived(target, replica)
        if self._handover:
            self._handover.discard_if_stale(lease.granted_at)
        elif lease.prefill:
            self._handover = Handover(self._admission, self._shared.replicas, self.ticket, self._record)
        return self._render(lease, replica, may_reuse=True)

    def refused(self, error: HttpError) -> None:
        if self.begun and self.phase is SeriesPhase.WAITING:
            self._note_obstacle("no other replica took it")
        elif self.ticket.is_requeued:  # capq has thrown its run away, and gives it no other.
            self._bill = Bill()
        self._listener.fail(error)

    def preempted(self) -> None:
        """Gives its slot back and queues again, if it can be repeated. That is no retry."""
        if self.begun or not self._request.body.is_whole:
            return
        if self.leg and self.leg.has_sent:  # It met its deadline.
            self._send_by = math.inf
        self._request.body.is_spare, self._remarks = False, Remarks(continues=True)
        self._release(Outcome.UNSPECIFIED)
        self._granted_at, self.phase = math.inf, SeriesPhase.WAITING
        self.ticket.queue_again()

    # RENDERING.

    def _render(self, lease: OwnLease, replica: ReplicaClient, *, may_reuse: bool) -> None:
        self.phase, versions = SeriesPhase.RENDERING, self._versions
        if versions and (rewrite := versions.rewrite_for(self.ticket.target, replica)):
            step = partial(self._rewrite, versions, rewrite, lease, replica, may_reuse)
            self._task = self._admission.start_step(step, self._listener.fail)
        else:
            self._draft(lease, replica, may_reuse)

    async def _rewrite(
        self, versions: Versions, rewrite: Rewrite, lease: OwnLease, replica: ReplicaClient, may_reuse: bool
    ) -> None:
        try:
            await versions.make(self._admission, rewrite)
        except HttpError as error:
            self._task = None
            return self.leg_ended(failed(Failure.INEXPRESSIBLE, error))
        self._task = None
        return self._draft(lease, replica, may_reuse)

    def _draft(self, lease: OwnLease, replica: ReplicaClient, may_reuse: bool) -> None:
        ticket, routes = self.ticket, self._admission.driver.session.routes
        try:
            outgoing = render.draft(
                routes, self._version(), ticket, self._record, ticket.target, replica, lease.rank
            )
        except HttpError as error:
            if ticket.target.listed:  # Another of its model's targets may take it.
                return self.leg_ended(failed(Failure.INEXPRESSIBLE, error))
            return self._listener.fail(error)
        if outgoing.edit is None and not (self.begun or self._handover):
            return self._run(self._patience(), replica, outgoing, self._path.sink, may_reuse)
        rest = partial(self._render_rest, lease, replica, outgoing, may_reuse)
        self._task = self._admission.start_step(rest, self._listener.fail)
        return None

    def _version(self) -> ClientRequest:
        return self._versions.current if self._versions else self._request

    async def _render_rest(
        self, lease: OwnLease, replica: ReplicaClient, draft: Outgoing, may_reuse: bool
    ) -> None:
        outgoing, sink = await render.with_edit(self._admission, self._version(), draft), self._path.sink
        if begun := self.begun:
            if self._versions and not replica.is_provider:
                render.add_fields(outgoing, self._versions.withheld)
            try:
                plan = await render.add_progress(outgoing, begun.resumer, replica)
            except CannotResume as obstacle:
                self._task, begun.resumer.last_miss = None, str(obstacle)
                return self._fail_on(lease.replica, Failure.UNFIT)
            sink = begun.splice = begun.resumer.splice(plan, begun.translated or sink, self._missed)
        patience = self._patience()
        if handover := self._handover:
            if lease.prefill and await handover.run(lease.prefill, outgoing, patience):
                self._runs = self._runs or 1  # The prompt may be what has killed that replica.
            self._send_by = patience.send_by
            render.add_fields(outgoing, handover.fields)
            # A prompt can be fetched only once, so its request takes no chance on an old connection.
            may_reuse &= not handover.fields
        self._task = None
        return self._run(patience, replica, outgoing, sink, may_reuse)

    # RUNNING. The leg calls the `leg_*` methods.

    def _run(
        self, patience: Patience, replica: ReplicaClient, outgoing: Outgoing, sink: Sink, reuse: bool
    ) -> None:
        self.phase, self.leg = SeriesPhase.RUNNING, Leg(replica, outgoing, patience, sink, self)
        self.leg.start(may_reuse=reuse, is_client_slow=self._is_client_slow)

    def _patience(self) -> Patience:
        pool, settings = self.ticket.target.pool, self._admission.settings
        return Patience(pool, settings, self._granted_at, self._send_by, self._deadline_s)

    def leg_sent(self) -> None:
        self._request.body.is_spare = self._version().body.is_spare = self._request.body.is_complete

    def leg_paces_upload(self, is_paused: bool) -> None:
        self._listener.pace_upload(is_paused)

    def leg_opening(self, head: Head, failure: Failure | None) -> bool:
        lease, leg, pause_s = self.ticket.lease, self.leg, 0.0
        assert lease and leg
        replica, answer = leg.replica, leg.reader.answer
        own_error: HttpError | None = None  # It stands for words that are not for the client.
        if replica.is_provider:
            limits = limits_in(head.status, leg.fields, answer, time())
            limits.lease, pause_s = lease.acquire.lease, limits.retry_after_s
            self._admission.driver.tell(limits)
            failure = failure_of_provider(limits) or failure
            own_error = error_of_provider(lease.replica, head.status, limits)
        if not failure and self._is_misunderstood(head.status, answer.error_message):
            failure = Failure.MISUNDERSTOOD
        if failure:
            error = own_error or error_of(failure, lease.replica, answer)
            if self._try_again(failure, error, pause_s):
                return False
            looks_whole = head.status < 300 and replica.engine.name and not answer.tells_error
            if self.begun or looks_whole or failure.is_of_account or failure is Failure.MISUNDERSTOOD:
                self._listener.fail(error, failure.outcome)
                return False
        if own_error:
            self._listener.fail(own_error, failure.outcome if failure else Outcome.UNSPECIFIED)
            return False
        if self._handover:
            self._handover.forget()
        if not self.begun:
            self._begin(head, leg, lease)
        elif self.begun.splice:
            self.begun.splice.reader = leg.reader
        return True

    def _is_misunderstood(self, status: int, message: str) -> bool:
        """Learns from what its leg was answered, and says whether another version of it may be served."""
        if not (self._versions and self.leg and self.ticket.is_known_route):
            return False
        return self._versions.learn(self.ticket.target, self.leg.replica, status, message)

    def _begin(self, head: Head, leg: Leg, lease: OwnLease) -> None:
        """Commits to an answer, and adds what tells its client who has served it."""
        head.headers += (
            (b"x-capq-replica", lease.replica.encode()),
            (b"x-capq-queue-ms", b"%d" % int(self.ticket.queued_s * 1000)),
            (b"x-request-id", self._record.request_id),
        )
        head.headers += self.ticket.target.labels
        versions = self._versions
        translated = versions.begin(head, leg.sink, leg.replica, self._listener.fail) if versions else None
        self.begun, self._send_by = Begun(self.ticket, leg, self._version(), translated), math.inf
        if translated:
            leg.sink = translated
        if leg.reader.passed is None:
            self.begun.request.body.drop()

    def leg_first_token(self) -> None:
        assert self.ticket.lease
        now = monotonic()
        self._admission.driver.first_token(self.ticket.lease, now)
        self._record.first_token(self.ticket.target.pool.name, now)

    def leg_stores(self, answer_id: str) -> None:
        """Holds the answer until the broker knows where it is stored, as any frontend may be asked next."""
        lease, holdable = self.ticket.lease, self._path.holdable
        if lease and holdable and not (self.begun and self.begun.splice):
            holdable.hold()
            pin = Pin(key_of(answer_id), lease.replica, self._request.tenant.name)
            self._admission.driver.pin(pin, holdable.let_go)

    def leg_ended(self, result: LegResult) -> None:
        begun = self.begun
        if result.error:
            if not (result.failure and self._try_again(result.failure, result.error)):
                self._listener.fail(result.error, result.outcome)
        elif begun and begun.splice and self.leg and not begun.splice.finish(self.leg.usage()):
            self._missed()
        elif self.phase is not SeriesPhase.OVER:  # Else the answer's last bytes have made the client leave.
            if result.failure is Failure.CROWDED:
                self._remarks = self._remarks._replace(was_crowded_out=True)
            if result.error_code and begun and begun.reader.passed is None:
                self._note_obstacle(begun.resumer.obstacle())
            self._listener.finish(result.status, result.outcome, result.error_code)

    def _missed(self) -> None:
        """Leaves a leg whose answer cannot be joined to what the client has."""
        if self.begun and self.begun.splice and self.leg:
            url = self.leg.replica.info.url
            may_try_again = self.begun.resumer.missed(self.begun.splice, url)
            self._fail_on(url, Failure.DIVERGED if may_try_again else Failure.UNFIT)

    def _fail_on(self, url: str, failure: Failure, cause: str = "") -> None:
        self.leg_ended(failed(failure, errors.replica_failed(url, cause or failure.cause)))

    # Watching its replica. `check_timers` calls the first two.

    def _report_silence(self) -> None:
        """Tells the broker of a stream that brings nothing. Ollama keeps a tool call back until it ends."""
        if (lease := self.ticket.lease) and self._request.streams and not self._request.summary.offers_tools:
            self._admission.driver.session.silent_leases.add(lease.acquire.lease)

    def _check_replica(self, url: str, now: float) -> None:
        """Leaves a replica that is down and silent, or that is being emptied."""
        info, leg = self._admission.driver.session.routes.replicas.get(url), self.leg
        if info and self.ticket.is_stalled(info):
            # That is a guess, so a request with nowhere else to go stays. One with no leg awaits a proof.
            is_silent = leg.silent_s(now) >= SILENT_ON_DOWN_S if leg else self.begun is not None
            if is_silent and self._would_move(Failure.STALLED):
                self._leave(url, Failure.STALLED)
            return
        if not info or not (info.is_evacuated or info.state is ReplicaState.DOWN):
            return
        if not leg:
            if self.begun and info.state is ReplicaState.DOWN:  # It would never answer the proof's questions.
                self._fail_on(url, Failure.UNREACHABLE, "it is down")
        elif info.state is ReplicaState.DOWN and leg.silent_s(now) >= SILENT_ON_DOWN_S:
            # With nowhere to go, it stays if the replica may yet answer.
            if leg.status or leg.replica.engine.abandons_requests or self._would_move(Failure.SILENT):
                self._leave(url, Failure.SILENT)
        elif info.is_evacuated and self._request.streams and not self._task and self._may_leave(leg):
            if not self.begun:
                if leg.has_sent:  # It met its deadline, and the move is none of its doing.
                    self._send_by = math.inf
                self._fail_on(url, Failure.EVACUATED)
            elif self.begun.may_be_moved:
                rehearsal = partial(self._rehearse, self.begun, leg)
                self._task = self._admission.start_step(rehearsal, self._listener.fail)

    def _leave(self, url: str, failure: Failure) -> None:
        end = self.leg.end if self.leg else self.leg_ended
        end(failed(failure, errors.replica_failed(url, failure.cause)))

    def _may_leave(self, leg: Leg) -> bool:
        return not leg.result_so_far() and self._would_move(Failure.EVACUATED)

    async def _rehearse(self, begun: Begun, leg: Leg) -> None:
        is_sure = await begun.rehearse(self._admission, self._shared.replicas, self._record)
        self._task = None
        if is_sure and self._may_leave(leg):
            self._fail_on(leg.replica.info.url, Failure.EVACUATED)

    # Deciding what follows a leg.

    def _would_move(self, failure: Failure) -> bool:
        runs, budget = self._runs + failure.may_have_run, self._shared.retry_budget
        situation = situation_of(failure, self.ticket, self.leg, self.begun, runs, budget)
        return retry.decide(failure, situation, self.ticket.target.pool) in _MOVES

    def _try_again(self, failure: Failure, error: HttpError, pause_s: float = 0.0) -> bool:
        """Follows the leg with another if `retry.decide` allows that, and says whether it did."""
        ticket, pool, lease, leg = self.ticket, self.ticket.target.pool, self.ticket.lease, self.leg
        assert lease
        if self._handover:
            failure = self._handover.decode_failed(failure)
        self._runs += failure.may_have_run
        budget = self._shared.retry_budget
        situation = situation_of(failure, ticket, leg, self.begun, self._runs, budget, pause_s)
        decision = retry.decide(failure, situation, pool)
        # Where requests can move, only one that another replica then serves counts against this one.
        can_be_tested = "died" in pool.retry_on and pool.retries > 0 and not ticket.acquire.replica
        is_in_doubt = failure is Failure.ERRORED and can_be_tested
        self._remarks = Remarks(
            decision is not Decision.GIVE_UP,
            is_in_doubt,
            failure is Failure.LEAVING,
            was_crowded_out=failure is Failure.CROWDED,
        )
        if decision is Decision.GIVE_UP:
            if resumer := self.begun and self.begun.resumer:
                self._note_obstacle(resumer.obstacle() or resumer.last_miss or retry.why_not(situation))
            return False
        (self.begun.request if self.begun else self._request).body.is_spare = False
        needs_new_pair = leg and lease.prefill and not leg.replica.engine.decodes_alone
        if decision is not Decision.RESEND or not leg or needs_new_pair:
            self._move(failure, error, decision, lease.replica if is_in_doubt else "", pause_s)
        else:
            self._add_to_bill(failure.outcome)
            self._stop_leg()
            self._render(lease, leg.replica, may_reuse=False)
        return True

    def _move(
        self, failure: Failure, error: HttpError, decision: Decision, doubted: str, pause_s: float
    ) -> None:
        """Gives its lease back, and has the ticket ask for the next where `decision` says."""
        ticket, handover, suits = self.ticket, self._handover, what_suits(failure, self.leg, self.begun)
        prefill, pool = handover and handover.prefill, ticket.target.pool
        may_suit = what_may_suit(failure, self.leg, self.begun)
        is_new_load = not self.begun and decision is not Decision.GO_ON
        if is_new_load and retry.costs_budget(failure, self._runs):
            self._shared.retry_budget.spend(pool, self._request.tenant.name)
        if handover and (self.begun or decision is Decision.WAIT):  # Its next prompt is computed anew.
            handover.discard()
        granted_at = ticket.lease.granted_at if ticket.lease else monotonic()
        self._release(failure.outcome)
        if prefill and failure.is_of_prefill:
            ticket.tried = (*ticket.tried[:-1], doubted := prefill.lease.replica)
        elif decision in (Decision.RESEND, Decision.REQUEUE):  # Its own replica may get it again.
            ticket.tried = ticket.tried[:-1]
            ticket.other_tries += pool.provider
        elif decision is Decision.WAIT and pool.provider:
            ticket.other_tries += len(ticket.tried)
        self._record.retried(pool.name, is_resumed=self.begun is not None)
        if self.begun:
            self.begun.move()
        self.phase = SeriesPhase.WAITING
        if decision is Decision.WAIT:
            ticket.start_over(error, granted_at, pause_s)
        elif decision is Decision.GO_ON:
            ticket.go_on(error, may_suit, doubted)
        elif decision is Decision.FALL_BACK:
            ticket.move(error, lambda _: False, doubted="", has_prefill=False)
        else:
            has_prefill = bool(handover and handover.fields)
            ticket.move(
                error, suits, doubted=doubted, has_prefill=has_prefill, runs_alone=failure is Failure.CROWDED
            )

    def _note_obstacle(self, obstacle: str) -> None:
        if self._request.streams:
            self._remarks = self._remarks._replace(not_resumed=obstacle)
            self._record.not_resumed(self.ticket.target.pool.name, obstacle)

    # Ending a lease, and paying for what was done under it.

    def _stop_leg(self) -> bool:
        """Stops whatever it does under its lease, and says whether a socket may have been open."""
        leg, task, self.leg, self._task, self._remarks = self.leg, self._task, None, None, NO_REMARKS
        if task:
            task.cancel()
        if self.begun:
            self.begun.splice = None
        return leg.stop() if leg else task is not None

    def _add_to_bill(self, outcome: Outcome) -> None:
        """Notes the work done under its lease. That of a resumed stream is in what its client has."""
        bill, leg, acquire = self._bill, self.leg, self.ticket.acquire
        if acquire.tokenless or (self.begun and self.begun.has_moved):
            return
        if prefill := self._handover and self._handover.prefill:
            bill.add_prefill(prefill.leg)
            if prefill.style.is_simultaneous and prefill.outcome is not Outcome.SERVED and not self.begun:
                return  # The decode replica has only waited for the prompt.
        if leg:
            bill.add(leg, outcome, acquire, self._shared.paces[acquire.pool])

    def _release(self, outcome: Outcome) -> None:
        """Stops its leg, and gives its lease back with the usage. Only a request's last lease pays."""
        driver, leg, remarks = self._admission.driver, self.leg, self._remarks
        usage = (
            self.begun.usage() if self.begun and self.begun.has_moved else leg.usage() if leg else NO_USAGE
        )
        self._add_to_bill(outcome)
        if self._handover:
            usage = self._handover.stop(usage)
        bill, is_paid = self._bill, False
        if not remarks.continues:
            # The grant of one that waits may be on its way, and `close` pays for the legs before it.
            if not (bill.is_taken and self.ticket.lease and self.ticket.lease.replica):
                remarks = remarks._replace(is_untaken=True)
            else:
                is_paid = outcome not in UNTAKEN
                if outcome is not Outcome.SERVED or bill.is_empty:
                    usage = bill.total(usage)
        lease, was_open = self.ticket.take_lease(), self._stop_leg()
        may_hold = self._path.holdable and not lease.acquire.tokenless
        if leg and may_hold and (work_id := work_that_goes_on(self._request, leg)):
            pace = self._shared.paces[self.ticket.target.pool.name]
            hold_slot(self._admission, self.ticket, lease, self._record, leg.replica, work_id, pace)
        elif was_open or lease.prefill:  # A slot is free only once its socket has closed.
            driver.release_soon(lease, outcome, usage, remarks)
        else:
            driver.release(lease, outcome, usage, remarks)
        self._record.released(lease, outcome)
        if is_paid:
            self._record.paid(lease.acquire, outcome, usage)
