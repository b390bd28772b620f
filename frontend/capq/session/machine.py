"""The frontend's side of a session, as a state machine. docs/guarantees.md has the rules.

    no stream  --connect-->  stream  --Ack from a broker that has recovered-->  in touch
        ^------------------ the stream breaks, or the timer lapses ------------------'

After each call its driver sends `outbox` on the stream, calls the listeners of `changed` and the
callbacks in `due`, and closes the stream if `stream` no longer names it.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from random import Random
from typing import Final, Literal

from msgspec.structs import replace

from capq.config.form import is_compiled
from capq.protocol.acquires import is_free, prefill_of
from capq.protocol.enums import Outcome, RefusalReason, ReplicaState
from capq.protocol.messages import (
    NO_REMARKS,
    NO_USAGE,
    PROTOCOL,
    Ack,
    Acquire,
    Beat,
    BrokerMessage,
    Checkpoint,
    FirstToken,
    FrontendMessage,
    Goodbye,
    Grant,
    Hello,
    KeyShard,
    Pin,
    PoolRoute,
    ProviderLimits,
    Refusal,
    Rejection,
    Release,
    Remarks,
    ReplicaInfo,
    Routes,
    Running,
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
from capq.session.history import History
from capq.session.leases import OwnLease
from capq.session.limits import OwnLimits
from capq.session.routes import RouteTable
from capq.session.shares import OwnShares
from capq.session.unreachable import Unreachable
from capq.session.usage import UnstoredUsage

OnBrokerLoss = Literal["share", "wait", "abort"]

LEASES_PER_HELLO_PART: Final = 128
REJECTIONS_PER_BEAT: Final = 50  # Anyone can cause them, so a flood must not load the broker.
_UNTIL_TOLD: Final = Ack(timeout_s=3.0, beat_s=0.5)


class Session:
    """Holds one process's leases, tells the broker of them, and serves them by itself while it is away."""

    def __init__(
        self, name: str, on_broker_loss: OnBrokerLoss, random: Random, *, frontend: bool, zone: str = ""
    ) -> None:
        self.routes = RouteTable()
        self.waiting: dict[int, OwnLease] = {}
        self.running: dict[int, OwnLease] = {}
        self.shares = OwnShares(random)
        self.usage = UnstoredUsage()
        self.limits = OwnLimits(self.routes)
        self.active_replicas: set[str] = set()  # owners add a replica that sent bytes
        self.silent_leases: set[int] = set()  # and a stream that should have, but has not
        self.stream = 0  # the generation of the open stream; 0 if there is none
        self.in_touch = False
        self.covered_until = -math.inf

        self.outbox: list[FrontendMessage] = []
        self.changed: list[OwnLease] = []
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
        self._aborts = on_broker_loss == "abort"
        self._waiting_in: defaultdict[str, int] = defaultdict(int)  # by pool
        self._history = History()
        self._unreachable = Unreachable()
        self._questions: dict[int, Callable[[UsageAnswer], None]] = {}
        self._rejections: deque[tuple[Rejection, float]] = deque(maxlen=REJECTIONS_PER_BEAT)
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
        if (pin := self._history.pins.get(acquire.pin)) and pin.tenant in ("", acquire.tenant):
            acquire.replica, acquire.knows_pin = acquire.replica or pin.replica, True
        if self._unreachable.pauses and not (acquire.pin or acquire.replica):
            self._avoid_unreachable(acquire, now)
        lease = self.waiting[acquire.lease] = OwnLease(acquire, listener, now)
        self._waiting_in[acquire.pool] += 1
        if self.in_touch and not acquire.tokenless:
            self.outbox.append(acquire)
        else:
            self._acquire_alone(lease, now)
        return lease

    def declare(self, acquire: Acquire, replica: str, now: float) -> OwnLease:
        """Counts a request that its owner has started without a grant."""
        acquire.lease = next(self._leases)
        lease = self.running[acquire.lease] = OwnLease(acquire, lambda _: None, now, replica, granted_at=now)
        self.shares.started(replica)
        if self.stream:
            self.outbox.append(_declaration(lease))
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
                self._history.add_prompt(acquire, lease.replica, lease.rank or 0)
        elif not self._stop_waiting(acquire.lease):
            return
        if self.stream:
            self.outbox.append(release)
        if acquire.to_fallback:
            return
        if outcome is Outcome.UNREACHABLE and lease.replica in self.routes.replicas:
            self._unreachable.add(lease.replica, now)
        elif self._unreachable.pauses and outcome is Outcome.SERVED:
            self._unreachable.remove(lease.replica)
        if not self.in_touch and lease.replica:
            self._serve_alone(now, only_one=True)  # a long queue is not worth a pass for each release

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
        self.usage.missed(report_of(acquire, release, now + self.limits.unix_offset))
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
        self._history.add_pin(pin)
        if self.stream:
            self.outbox.append(pin)
            self._beat(now, then)
        else:
            self.due.append(then)

    def tell_limits(self, limits: ProviderLimits) -> None:
        if self.stream:
            self.outbox.append(limits)

    def rejected(self, rejection: Rejection, now: float) -> None:
        """Has the next beat tell of a request that the broker knows nothing of."""
        self._rejections.append((rejection, now))

    # What the driver calls.

    def connect(self, now: float) -> int:
        """Opens a new stream with a Hello, and returns its generation."""
        self.stream, self.in_touch = next(self._generations), False
        self._opened_at = self._beat_at = now
        self._beats_sent = 0
        self._answer_beats(math.inf)
        self._unanswered.append((0, now, None))
        self._history.retell_pins()  # the last stream may have lost some
        hello = replace(self._hello, generation=self.stream, shares=self.shares.by_replica or {}, more=True)
        self._drop_questions()
        hello.key_digests = dict(self.routes.keys.digests)
        learned = ((url, info.learned_slots) for url, info in self.routes.replicas.items())
        hello.learned_slots = {url: slots for url, slots in learned if slots}
        running = tuple(_declaration(lease) for lease in self.running.values())
        waiting = tuple(_aged(lease, now) for lease in self.waiting.values() if not _needs_pin(lease.acquire))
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
                self._start(lease, message.replica, message.rank, now)
        if not self.in_touch:
            self._serve_alone(now)

    def disconnected(self, stream: int, now: float) -> None:
        if stream and stream == self.stream:
            self.stream, self.in_touch, self.outbox = 0, False, []
            self._answer_beats(math.inf)
            self._drop_questions()
            self._serve_alone(now)

    def tick(self, now: float) -> None:
        self._check_timer(now)
        if self.stream and now - self._beat_at >= self._last_ack.beat_s:
            self._beat(now, None)
        if not self.in_touch:
            self._time_out_waiters(now)
            self._serve_alone(now)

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
        self.outbox += [replace(each, ago_s=now - at) for each, at in self._rejections]
        self._rejections.clear()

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
            self._history.retell_prompts()
        self._last_ack = ack
        self.usage.stored(ack.stored_serial)
        self.outbox += self.usage.take_lines()
        if (sent_at := self._answer_beats(ack.beat)) > -math.inf:  # else it only ends the recovery window
            self.covered_until = sent_at + ack.timeout_s
        self.outbox += self._history.tell(ack.recall)
        if not (self.in_touch or ack.recovering):
            self.in_touch = True
            self.limits.stop()
            self.outbox += [_aged(lease, now) for lease in self.waiting.values() if _needs_pin(lease.acquire)]
        self._check_timer(now)  # this broker's T may be shorter than we assumed

    def _receive_rare(self, message: BrokerMessage, now: float) -> None:
        match message:
            case Ack():
                self._acknowledged(message, now)
            case Refusal() if lease := self._stop_waiting(message.lease):
                lease.refusal = message
                self.changed.append(lease)
            case ReplicaInfo():
                self.routes.set_replica(message)
                if message.state is not ReplicaState.UP:
                    self._unreachable.remove(message.url)  # the broker knows; start afresh when it is back
            case Routes():
                self.routes.set_routes(message, keep_others=self._last_ack.recovering)
                self._unreachable.keep_only(self.routes.replicas)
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

    def _start(self, lease: OwnLease, replica: str, rank: int | None, now: float) -> None:
        acquire = lease.acquire
        lease.replica, lease.granted_at = replica, now
        del self.waiting[acquire.lease]
        self._waiting_in[acquire.pool] -= 1
        if not acquire.tokenless:
            self.running[acquire.lease] = lease
            if not acquire.to_fallback:
                lease.rank = rank
                self.shares.started(replica)
        self.changed.append(lease)

    def _start_prefill(self, lease: OwnLease, grant: Grant, now: float) -> OwnLease:
        acquire = prefill_of(lease.acquire)
        prefill = OwnLease(
            acquire, lambda _: None, now, grant.prefill_replica, grant.prefill_rank, granted_at=now
        )
        self.running[acquire.lease] = prefill
        self.shares.started(prefill.replica)
        return prefill

    def _stop_waiting(self, number: int) -> OwnLease | None:
        if lease := self.waiting.pop(number, None):
            self._waiting_in[lease.acquire.pool] -= 1
        return lease

    # Without the broker.

    def _acquire_alone(self, lease: OwnLease, now: float) -> None:
        acquire, pool = lease.acquire, self.routes.pools.get(lease.acquire.pool)
        if not acquire.tokenless and (refusal := self._own_limits(now).admit(acquire, now)):
            self._refuse_with(lease, refusal, now)
            return
        if pool and self._try_alone(lease, pool, now):
            return
        if self.in_touch or (self.stream and not _needs_pin(acquire)):
            self.outbox.append(acquire)
        elif pool and self._waiting_in[pool.name] > pool.max_waiting:
            self._refuse_alone(
                lease, RefusalReason.QUEUE_FULL, f"the queue of pool {pool.name!r} is full", now
            )

    def _serve_alone(self, now: float, *, only_one: bool = False) -> None:
        full: set[tuple[object, ...]] = set()
        for lease in list(self.waiting.values()):
            acquire = lease.acquire
            lane = (
                acquire.pool,
                acquire.model,
                acquire.pin,
                acquire.replica,
                acquire.exclude,
                acquire.tokenless,
                acquire.to_fallback,
                acquire.tenant,
                acquire.is_retry,
            )
            pool = self.routes.pools.get(acquire.pool)
            if not pool or lane in full:
                continue
            if not self._try_alone(lease, pool, now):
                full.add(lane)
            elif only_one:
                return

    def _try_alone(self, lease: OwnLease, pool: PoolRoute, now: float) -> bool:
        """Starts or refuses a waiter if that needs no broker, and says whether it did."""
        acquire = lease.acquire
        if acquire.tenant and not (acquire.tokenless or self._own_limits(now).has_room(acquire, now)):
            if not self.stream and (refusal := self.limits.over_budget(acquire, now)):
                self._refuse_with(lease, refusal, now)
            return acquire.lease not in self.waiting
        if acquire.to_fallback:
            if pool.fallback:
                self._start_alone(lease, pool.fallback, now)
            elif not self.stream:
                self._refuse_alone(
                    lease, RefusalReason.NO_REPLICA, f"pool {pool.name!r} has no fallback", now
                )
            return acquire.lease not in self.waiting
        if _needs_pin(acquire):
            return False
        if not acquire.tokenless and self.shares.by_replica is None:
            return False
        urls = self._candidates(acquire, pool)
        if not urls and not self.stream and (pool.when_down != "wait" or pool.fallback):
            cause = self.routes.facts(pool).models.why_withheld(acquire.model)
            self._refuse_alone(
                lease, RefusalReason.NO_REPLICA, cause or f"no replica of pool {pool.name!r} is up", now
            )
            return True
        if not acquire.tokenless and self.routes.facts(pool).prefillers:  # Only the broker pairs replicas.
            urls = [url for url in urls if not self.routes.needs_prefiller(url)]
        if not acquire.tokenless:
            urls = self.shares.with_room(pool, urls)
        if not urls:
            return False
        home = self._history.home_of(acquire) if acquire.block_hashes else None
        self._start_alone(lease, self.shares.choose(urls, home), now)
        return True

    def _start_alone(self, lease: OwnLease, url: str, now: float) -> None:
        self._start(lease, url, None, now)
        if self.limits.is_started and not lease.acquire.tokenless:
            self.limits.started(lease.acquire, now)
        if self.stream and not lease.acquire.tokenless:
            self.outbox.append(_declaration(lease))

    def _own_limits(self, now: float) -> OwnLimits:
        if not self.limits.is_started:
            self.limits.start([lease.acquire for lease in self.running.values()], self.usage.all(), now)
        return self.limits

    def _avoid_unreachable(self, acquire: Acquire, now: float) -> None:
        if pool := self.routes.pools.get(acquire.pool):
            acquire.exclude += self._unreachable.to_avoid(self._candidates(acquire, pool), now)

    def _candidates(self, acquire: Acquire, pool: PoolRoute) -> list[str]:
        urls = self.routes.up(pool, acquire.model)
        return [url for url in urls if url not in acquire.exclude and acquire.replica in ("", url)]

    def _time_out_waiters(self, now: float) -> None:
        for lease in list(self.waiting.values()):
            pool = self.routes.pools.get(lease.acquire.pool)
            if 0 < lease.acquire.max_wait_s <= lease.waited_s(now):
                self._refuse_alone(lease, RefusalReason.OVERFLOW, "its wait has passed its limit", now)
            elif pool and lease.waited_s(now) >= pool.queue_timeout_s:
                cause = f"the queue timer of pool {pool.name!r} ran out after {pool.queue_timeout_s:g} s"
                self._refuse_alone(lease, RefusalReason.QUEUE_TIMEOUT, cause, now)

    def _refuse_alone(self, lease: OwnLease, reason: RefusalReason, cause: str, now: float) -> None:
        self._refuse_with(
            lease, Refusal(lease.acquire.lease, reason, f"{cause}, and the broker is away"), now
        )

    def _refuse_with(self, lease: OwnLease, refusal: Refusal, now: float) -> None:
        acquire, number = lease.acquire, lease.acquire.lease
        self._stop_waiting(number)
        lease.refusal = refusal
        self.changed.append(lease)
        if self.stream:
            self.outbox.append(Release(number, error=lease.refusal.message))
        else:
            names = acquire.request_id, acquire.pool, acquire.model, acquire.tenant
            self.rejected(Rejection(*names, error=lease.refusal.message, took_s=lease.waited_s(now)), now)


def _needs_pin(acquire: Acquire) -> bool:
    """Says whether only the broker knows the replica. It knows once other workers have told it their pins."""
    return bool(acquire.pin and not (acquire.knows_pin or (acquire.replica and not acquire.tenant)))


def _aged(lease: OwnLease, now: float) -> Acquire:
    return replace(lease.acquire, waited_s=lease.waited_s(now))


def _declaration(lease: OwnLease) -> Running:
    return Running(lease.acquire, lease.replica, lease.rank or 0, lease.decoding)
