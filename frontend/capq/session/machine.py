"""The frontend's side of a session, as a state machine. docs/guarantees.md has the rules.

    no stream  --connect-->  stream  --Ack from a broker that has recovered-->  in touch
        ^------------------ the stream breaks, or the timer lapses ------------------'

After each call its driver sends `outbox` on the stream, calls the listeners of `changed` and the
callbacks in `due`, and closes the stream if `stream` no longer names it. Until it is in touch, alone.py
decides what may start.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from random import Random
from typing import Final, Literal

from msgspec.structs import replace

from capq.config.form import is_compiled
from capq.protocol.acquires import is_free, prefill_of
from capq.protocol.enums import Outcome, ReplicaState
from capq.protocol.messages import (
    NO_REMARKS,
    NO_USAGE,
    PROTOCOL,
    Ack,
    Acquire,
    BatchProgress,
    Beat,
    BrokerMessage,
    Checkpoint,
    FirstToken,
    Goodbye,
    Grant,
    Hello,
    KeyShard,
    Pin,
    Preemption,
    ProviderLimits,
    Refusal,
    Release,
    Remarks,
    ReplicaInfo,
    Routes,
    Shares,
    SharesHeld,
    Spending,
    Usage,
    UsageAnswer,
    UsageQuery,
    UsageQuestion,
    UsageReport,
    UsageTable,
)
from capq.protocol.usage import report_of
from capq.session.alone import Alone
from capq.session.leases import OwnLease
from capq.session.state import SessionState, declaration, needs_pin

OnBrokerLoss = Literal["share", "wait", "abort"]

LEASES_PER_HELLO_PART: Final = 128
REJECTIONS_PER_BEAT: Final = 50  # Anyone can cause them, so a flood must not load the broker.
_UNTIL_TOLD: Final = Ack(timeout_s=3.0, beat_s=0.5)


class Session(SessionState):
    """Holds one process's leases, tells the broker of them, and does as the broker answers."""

    def __init__(
        self, name: str, on_broker_loss: OnBrokerLoss, random: Random, *, frontend: bool, zone: str = ""
    ) -> None:
        super().__init__(random, REJECTIONS_PER_BEAT)
        self.active_replicas: set[str] = set()  # owners add a replica that sent bytes
        self.silent_leases: set[int] = set()  # and a stream that should have, but has not
        self.covered_until = -math.inf
        self.due: list[Callable[[], None]] = []

        self._hello = Hello(
            session=f"{random.getrandbits(128):032x}",
            name=name,
            frontend=frontend,
            wants_shares=on_broker_loss == "share",
            zone=zone,
            protocol=PROTOCOL,
            is_compiled=is_compiled(),
        )
        self._alone = Alone(self)
        self._aborts = on_broker_loss == "abort"
        self._questions: dict[int, Callable[[UsageAnswer], None]] = {}
        self._leases = itertools.count(1)
        self._generations = itertools.count(1)
        self._last_ack = _UNTIL_TOLD
        self._opened_at = self._beat_at = -math.inf
        self._beats_sent = 0
        self._unanswered: deque[tuple[int, float, Callable[[], None] | None]] = deque()

    @property
    def id(self) -> str:
        return self._hello.session

    def stand_in_for(self, session_id: str, reports: list[UsageReport], generation: int) -> None:
        """Becomes a session whose process has ended, so as to send the usage that it has left."""
        self._hello.session, self._generations = session_id, itertools.count(generation)
        self.usage.take_over(reports)

    # What owners of leases call.

    def acquire(self, acquire: Acquire, listener: Callable[[OwnLease], None], now: float) -> OwnLease:
        """Takes over `acquire`, and names its lease."""
        acquire.lease = next(self._leases)
        if acquire.splits:
            next(self._leases)  # That number is for its prefill.
        if (pin := self.history.pins.get(acquire.pin)) and pin.tenant in ("", acquire.tenant):
            acquire.replica, acquire.knows_pin = acquire.replica or pin.replica, True
        if self.unreachable.pauses and not (acquire.pin or acquire.replica):
            self._alone.avoid_unreachable(acquire, now)
        lease = self.waiting[acquire.lease] = OwnLease(acquire, listener, now)
        self.waiting_in[acquire.pool] += 1
        if self.in_touch and not acquire.tokenless:
            self.outbox.append(acquire)
        else:
            self._alone.acquire(lease, now)
        return lease

    def declare(self, acquire: Acquire, replica: str, now: float) -> OwnLease:
        """Counts a request that its owner has started without a grant."""
        acquire.lease = next(self._leases)
        lease = self.running[acquire.lease] = OwnLease(acquire, lambda _: None, now, replica, granted_at=now)
        self.shares.started(replica)
        if self.stream:
            self.outbox.append(declaration(lease))
        return lease

    def first_token(self, lease: OwnLease, now: float) -> None:
        lease.decoding = True
        if self.stream:
            self.outbox.append(FirstToken(lease.acquire.lease, now - lease.granted_at))

    def release(
        self, lease: OwnLease, outcome: Outcome, usage: Usage, now: float, remarks: Remarks = NO_REMARKS
    ) -> None:
        """Ends a lease in any state. Harmless when repeated."""
        lease.released = True
        if lease.prefill and not lease.prefill.released:  # The broker ends them together too.
            self.release(lease.prefill, Outcome.UNSPECIFIED, NO_USAGE, now)
        acquire = lease.acquire
        release = Release(acquire.lease, outcome, *(usage + remarks))
        if self.running.pop(acquire.lease, None):
            if not acquire.to_fallback:
                self.shares.ended(lease.replica)
            self._count(acquire, release, now)
            if acquire.block_hashes and (lease.decoding or outcome is Outcome.SERVED):
                self.history.add_prompt(acquire, lease.replica, lease.rank or 0)
        elif self.stop_waiting(acquire.lease):
            release.is_untaken = True  # Its grant may be on its way.
        else:
            return
        if self.stream:
            self.outbox.append(release)
        if acquire.to_fallback:
            return
        if outcome is Outcome.UNREACHABLE and lease.replica in self.routes.replicas:
            self.unreachable.add(lease.replica, now)
        elif self.unreachable.pauses and outcome is Outcome.SERVED:
            self.unreachable.remove(lease.replica)
        if not self.in_touch and lease.replica:
            self._alone.serve(now, only_one=True)  # a long queue is not worth a pass for each release

    def _count(self, acquire: Acquire, release: Release, now: float) -> None:
        report = None
        if not is_free(acquire, release):
            release.model = self.routes.served_model(acquire)
            report = report_of(acquire, release, now + self.limits.unix_offset)
            if self.stream:
                self.usage.released(report, release)
            else:
                self.usage.missed(report)
        if self.limits.is_started:
            self.limits.ended(acquire, report, now)

    def report_usage(self, acquire: Acquire, usage: Usage, now: float) -> None:
        """Counts, once, a request that no lease has paid for."""
        release = Release(0, Outcome.UNSPECIFIED, *usage, model=self.routes.served_model(acquire))
        self.usage.missed(report := report_of(acquire, release, now + self.limits.unix_offset))
        if self.limits.is_started:
            self.limits.paid(report, now)
        if self.stream:
            self.outbox += self.usage.take_lines()

    def ask_for_usage(self, query: UsageQuery, then: Callable[[UsageAnswer], None]) -> None:
        """Calls `then` with the broker's answer, or with an error once the stream is found to be gone."""
        self._questions[number := next(self._leases)] = then
        if self.stream:
            self.outbox.append(UsageQuestion(number, query))
        else:
            self._drop_questions()

    def pin(self, pin: Pin, then: Callable[[], None], now: float) -> None:
        """Calls `then` once the broker has the pin, or is found to be away."""
        self.history.add_pin(pin)
        if self.stream:
            self.outbox.append(pin)
            self._beat(now, then)
        else:
            self.due.append(then)

    def tell(self, news: ProviderLimits | BatchProgress) -> None:
        """Sends what is of no use later, and so is not kept for another stream."""
        if self.stream:
            self.outbox.append(news)

    # What the driver calls.

    def connect(self, now: float) -> int:
        """Opens a new stream with a Hello, and returns its generation."""
        self.stream, self.in_touch = next(self._generations), False
        self._opened_at = self._beat_at = now
        self._beats_sent = 0
        self._answer_beats(math.inf)
        self._unanswered.append((0, now, None))
        self.history.retell_pins()  # the last stream may have lost some
        hello = replace(self._hello, generation=self.stream, shares=self.shares.by_replica or {}, more=True)
        self._drop_questions()
        hello.key_digests = dict(self.routes.keys.digests)
        learned = ((url, info.learned_slots) for url, info in self.routes.replicas.items())
        hello.learned_slots = {url: slots for url, slots in learned if slots}
        running = tuple(declaration(lease) for lease in self.running.values())
        waiting = tuple(_aged(lease, now) for lease in self.waiting.values() if not needs_pin(lease.acquire))
        size = LEASES_PER_HELLO_PART
        self.outbox = [hello]
        self.outbox += [Hello(running=running[i : i + size], more=True) for i in range(0, len(running), size)]
        self.outbox += [Hello(waiting=waiting[i : i + size], more=True) for i in range(0, len(waiting), size)]
        self.outbox += [Hello(), *self.usage.for_new_stream()]
        return self.stream

    def receive(self, stream: int, messages: Iterable[BrokerMessage], now: float) -> None:
        self._check_timer(now)  # after a stall, what waited in the socket may be void
        for message in messages:
            if stream != self.stream:  # also in mid-batch, if an Ack came too late
                return
            if type(message) is not Grant:
                self._receive_rare(message, now)
            elif lease := self.waiting.get(message.lease):  # else we have told the broker
                lease.is_doubted = message.is_doubted
                if message.prefill_replica and lease.acquire.splits:  # Else the next number is not free.
                    lease.prefill = self._start_prefill(lease, message, now)
                self.start(lease, message.replica, message.rank, now)
        if not self.in_touch:
            self._alone.serve(now)

    def disconnected(self, stream: int, now: float) -> None:
        if stream and stream == self.stream:
            self.stream, self.in_touch, self.outbox = 0, False, []
            self._answer_beats(math.inf)
            self._drop_questions()
            self._alone.serve(now)

    def tick(self, now: float) -> None:
        self._check_timer(now)
        if self.stream and now - self._beat_at >= self._last_ack.beat_s:
            self._beat(now, None)
        if not self.in_touch:
            self._alone.time_out_waiters(now)
            self._alone.serve(now)

    def hurry_usage(self, now: float) -> None:
        """Asks for its usage to be stored and confirmed at once."""
        if self.stream:
            self._beat(now, None, is_leaving=True)

    def goodbye(self) -> None:
        """Ends the session. The broker frees everything at once, so no request may be open."""
        if self.stream:
            self.outbox.append(Goodbye())

    # The timer.

    def _check_timer(self, now: float) -> None:
        if now < self.covered_until:
            return
        if self.covered_until > -math.inf:
            self.covered_until = -math.inf
            for lease in self.running.values() if self._aborts else ():
                if not lease.acquire.to_fallback:  # It holds no slot that the broker could give to another.
                    lease.aborted = True
                    self.changed.append(lease)
        if now >= self._opened_at + self._last_ack.timeout_s:
            self.disconnected(self.stream, now)

    def _beat(self, now: float, then: Callable[[], None] | None, *, is_leaving: bool = False) -> None:
        self._beats_sent += 1
        self._beat_at = now
        self._unanswered.append((self._beats_sent, now, then))
        self.outbox.append(
            Beat(self._beats_sent, tuple(self.active_replicas), tuple(self.silent_leases), is_leaving)
        )
        self.silent_leases.clear()
        self.active_replicas.clear()
        self.outbox += [replace(each, ago_s=now - at) for each, at in self.rejections]
        self.rejections.clear()

    def _answer_beats(self, number: float) -> float:
        """Marks the beats up to `number` as answered, and returns when the last of them was sent."""
        sent_at = -math.inf
        while self._unanswered and self._unanswered[0][0] <= number:
            _, sent_at, then = self._unanswered.popleft()
            if then:
                self.due.append(then)
        return sent_at

    def _acknowledged(self, ack: Ack, now: float) -> None:
        if ack.broker != self._last_ack.broker:
            self.history.retell_prompts()
        self._last_ack = ack
        self.usage.stored(ack.stored_serial)
        self.outbox += self.usage.take_lines()
        if (sent_at := self._answer_beats(ack.beat)) > -math.inf:  # else it only ends the recovery window
            self.covered_until = sent_at + ack.timeout_s
        self.outbox += self.history.tell(ack.recall)
        if not (self.in_touch or ack.recovering):
            self.in_touch = True
            self.limits.stop()
            self.outbox += [_aged(lease, now) for lease in self.waiting.values() if needs_pin(lease.acquire)]
        self._check_timer(now)  # this broker's T may be shorter than we assumed

    def _receive_rare(self, message: BrokerMessage, now: float) -> None:
        match message:
            case Ack():
                self._acknowledged(message, now)
            case Refusal() if lease := self.stop_waiting(message.lease):
                lease.refusal = message
                self.changed.append(lease)
            case Preemption() if lease := self.running.get(message.lease):
                lease.is_preempted = True
                self.changed.append(lease)
            case ReplicaInfo():
                self.routes.set_replica(message)
                if message.state is not ReplicaState.UP:
                    self.unreachable.remove(message.url)  # the broker knows; start afresh when it is back
            case Routes():
                self.routes.set_routes(message, keep_others=self._last_ack.recovering)
                self.unreachable.keep_only(self.routes.replicas)
            case Shares():
                self.shares.by_replica = message.tokens
                self.outbox.append(SharesHeld(message.version))
            case Spending():
                self.limits.told(message, now)
            case KeyShard():
                self.routes.keys.set_shard(message)
            case Checkpoint():
                self.outbox.append(message)
            case UsageAnswer() if then := self._questions.pop(message.number, None):
                self.due.append(partial(then, message))

    def _drop_questions(self) -> None:
        for number, then in self._questions.items():
            self.due.append(partial(then, UsageAnswer(number, UsageTable(), "the broker is away")))
        self._questions = {}

    def _start_prefill(self, lease: OwnLease, grant: Grant, now: float) -> OwnLease:
        acquire = prefill_of(lease.acquire)
        prefill = OwnLease(
            acquire, lambda _: None, now, grant.prefill_replica, grant.prefill_rank, granted_at=now
        )
        self.running[acquire.lease] = prefill
        self.shares.started(prefill.replica)
        return prefill


def _aged(lease: OwnLease, now: float) -> Acquire:
    return replace(lease.acquire, waited_s=lease.waited_s(now))
