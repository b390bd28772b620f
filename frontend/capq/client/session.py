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
from random import Random
from typing import Literal

from msgspec.structs import replace

from capq.client.claims import Claim
from capq.client.history import History
from capq.client.routes import RouteTable
from capq.client.shares import OwnShares
from capq.client.unreachable import Unreachable
from capq.protocol.messages import (
    HASH_VERSION,
    Ack,
    Acquire,
    Beat,
    BrokerMessage,
    FirstToken,
    FrontendMessage,
    Goodbye,
    Grant,
    Hello,
    Outcome,
    Pin,
    PoolRoute,
    Refusal,
    RefusalReason,
    Release,
    ReplicaInfo,
    ReplicaState,
    Routes,
    Running,
    Shares,
    SharesHeld,
)

OnBrokerLoss = Literal["share", "wait", "abort"]
Usage = tuple[int, int, int]  # prompt, cached and output tokens

NO_USAGE = (0, 0, 0)
LEASES_PER_HELLO_PART = 128
_SERVED, _UNREACHABLE = Outcome.SERVED, Outcome.UNREACHABLE  # an enum's members are slow to look up
_UNTIL_TOLD = Ack(timeout_s=3.0, beat_s=0.5)


class Session:
    def __init__(
        self, name: str, on_broker_loss: OnBrokerLoss, random: Random, *, frontend: bool, zone: str = ""
    ) -> None:
        self.routes = RouteTable()
        self.waiting: dict[int, Claim] = {}
        self.running: dict[int, Claim] = {}
        self.shares = OwnShares(random)
        self.active_replicas: set[str] = set()  # owners add a replica that sent bytes
        self.stream = 0  # the generation of the open stream; 0 if there is none
        self.in_touch = False
        self.covered_until = -math.inf

        self.outbox: list[FrontendMessage] = []
        self.changed: list[Claim] = []
        self.due: list[Callable[[], None]] = []

        self._hello = Hello(
            session=f"{random.getrandbits(128):032x}",
            name=name,
            frontend=frontend,
            hash_version=HASH_VERSION,
            wants_shares=on_broker_loss == "share",
            zone=zone,
            takes_packed=True,
        )
        self._aborts = on_broker_loss == "abort"
        self._waiting_in: defaultdict[str, int] = defaultdict(int)  # by pool
        self._history = History()
        self._unreachable = Unreachable()
        self._leases = itertools.count(1)
        self._generations = itertools.count(1)
        self._last_ack = _UNTIL_TOLD
        self._opened_at = self._beat_at = -math.inf
        self._beats_sent = 0
        self._unanswered: deque[tuple[int, float, Callable[[], None] | None]] = deque()

    # What owners of leases call.

    def acquire(self, acquire: Acquire, listener: Callable[[Claim], None], now: float) -> Claim:
        """Takes over `acquire`, and names its lease."""
        acquire.lease = next(self._leases)
        if acquire.pin and not acquire.replica:
            acquire.replica = self._history.pins.get(acquire.pin, "")
        if self._unreachable.pauses and not (acquire.pin or acquire.replica):
            self._avoid_unreachable(acquire, now)
        claim = self.waiting[acquire.lease] = Claim(acquire, listener, now)
        self._waiting_in[acquire.pool] += 1
        if self.in_touch and not acquire.tokenless:
            self.outbox.append(acquire)
        else:
            self._acquire_alone(claim, now)
        return claim

    def declare(self, acquire: Acquire, replica: str, now: float) -> Claim:
        """Counts a request that its owner has started without a grant."""
        acquire.lease = next(self._leases)
        claim = self.running[acquire.lease] = Claim(acquire, lambda _: None, now, replica, granted_at=now)
        self.shares.in_use[replica] += 1
        if self.stream:
            self.outbox.append(_declaration(claim))
        return claim

    def first_token(self, claim: Claim, now: float) -> None:
        claim.decoding = True
        if self.stream:
            self.outbox.append(FirstToken(claim.acquire.lease, now - claim.granted_at))

    def release(self, claim: Claim, outcome: Outcome, usage: Usage, now: float) -> None:
        """Ends a lease in any state. Harmless when repeated."""
        claim.released = True
        acquire = claim.acquire
        if self.running.pop(acquire.lease, None):
            self.shares.in_use[claim.replica] -= 1
            if acquire.block_hashes and (claim.decoding or outcome is _SERVED):
                self._history.add_prompt(acquire, claim.replica, claim.rank)
        elif not self._stop_waiting(acquire.lease):
            return
        if outcome is _UNREACHABLE:
            self._unreachable.add(claim.replica, now)
        elif self._unreachable.pauses and outcome is _SERVED:
            self._unreachable.remove(claim.replica)
        if self.stream:
            prompt_tokens, cached_tokens, output_tokens = usage
            self.outbox.append(Release(acquire.lease, outcome, prompt_tokens, cached_tokens, output_tokens))
        if not self.in_touch and claim.replica:
            self._serve_alone(now, only_one=True)  # a long queue is not worth a pass for each release

    def pin(self, pin: Pin, then: Callable[[], None], now: float) -> None:
        """Calls `then` once the broker has the pin, or is found to be away."""
        self._history.add_pin(pin)
        if self.stream:
            self.outbox.append(pin)
            self._beat(now, then)
        else:
            self.due.append(then)

    # What the driver calls.

    def connect(self, now: float) -> int:
        """Opens a new stream with a Hello, and returns its generation."""
        self.stream, self.in_touch = next(self._generations), False
        self._opened_at = self._beat_at = now
        self._beats_sent = 0
        self._answer_beats(math.inf)
        self._unanswered.append((0, now, None))
        self._history.retell_pins()  # the last stream may have lost some
        hello = replace(self._hello, generation=self.stream, shares=self.shares.tokens or {}, more=True)
        running = tuple(_declaration(claim) for claim in self.running.values())
        waiting = tuple(_aged(claim, now) for claim in self.waiting.values() if not _needs_pin(claim.acquire))
        size = LEASES_PER_HELLO_PART
        self.outbox = [hello]
        self.outbox += [Hello(running=running[i : i + size], more=True) for i in range(0, len(running), size)]
        self.outbox += [Hello(waiting=waiting[i : i + size], more=True) for i in range(0, len(waiting), size)]
        self.outbox.append(Hello())
        return self.stream

    def receive(self, stream: int, messages: Iterable[BrokerMessage], now: float) -> None:
        self._check_timer(now)  # after a stall, what waited in the socket may be void
        for message in messages:
            if stream != self.stream:  # also in mid-batch, if an Ack came too late
                return
            if type(message) is not Grant:
                self._receive_rare(message, now)
            elif claim := self.waiting.get(message.lease):  # else we have told the broker
                self._start(claim, message.replica, message.rank, now)
        if not self.in_touch:
            self._serve_alone(now)

    def disconnected(self, stream: int, now: float) -> None:
        if stream and stream == self.stream:
            self.stream, self.in_touch, self.outbox = 0, False, []
            self._answer_beats(math.inf)
            self._serve_alone(now)

    def tick(self, now: float) -> None:
        self._check_timer(now)
        if self.stream and now - self._beat_at >= self._last_ack.beat_s:
            self._beat(now, None)
        if not self.in_touch:
            self._time_out_waiters(now)
            self._serve_alone(now)

    def goodbye(self) -> None:
        """Call only when no request is open: the broker frees everything at once."""
        if self.stream:
            self.outbox.append(Goodbye())

    # The timer.

    def _check_timer(self, now: float) -> None:
        if now < self.covered_until:
            return
        if self.covered_until > -math.inf:
            self.covered_until = -math.inf
            for claim in self.running.values() if self._aborts else ():
                claim.aborted = True
                self.changed.append(claim)
        if now >= self._opened_at + self._last_ack.timeout_s:
            self.disconnected(self.stream, now)

    def _beat(self, now: float, then: Callable[[], None] | None) -> None:
        self._beats_sent += 1
        self._beat_at = now
        self._unanswered.append((self._beats_sent, now, then))
        self.outbox.append(Beat(self._beats_sent, tuple(self.active_replicas)))
        self.active_replicas.clear()

    def _answer_beats(self, number: float) -> float:
        """Returns when the last of them was sent."""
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
        if (sent_at := self._answer_beats(ack.beat)) > -math.inf:  # else it only ends the recovery window
            self.covered_until = sent_at + ack.timeout_s
        self.outbox += self._history.tell(ack.recall)
        if not (self.in_touch or ack.recovering):
            self.in_touch = True
            self.outbox += [_aged(claim, now) for claim in self.waiting.values() if _needs_pin(claim.acquire)]
        self._check_timer(now)  # this broker's T may be shorter than we assumed

    def _receive_rare(self, message: BrokerMessage, now: float) -> None:
        match message:
            case Ack():
                self._acknowledged(message, now)
            case Refusal() if claim := self._stop_waiting(message.lease):
                claim.refusal = message
                self.changed.append(claim)
            case ReplicaInfo():
                self.routes.set_replica(message)
                if message.state is not ReplicaState.UP:
                    self._unreachable.remove(message.url)  # the broker knows; start afresh when it is back
            case Routes():
                self.routes.set_routes(message, keep_others=self._last_ack.recovering)
            case Shares():
                self.shares.tokens = message.tokens
                self.outbox.append(SharesHeld(message.version))

    def _start(self, claim: Claim, replica: str, rank: int, now: float) -> None:
        claim.replica, claim.rank, claim.granted_at = replica, rank, now
        acquire = claim.acquire
        del self.waiting[acquire.lease]
        self._waiting_in[acquire.pool] -= 1
        if not acquire.tokenless:
            self.running[acquire.lease] = claim
            self.shares.in_use[replica] += 1
        self.changed.append(claim)

    def _stop_waiting(self, lease: int) -> Claim | None:
        if claim := self.waiting.pop(lease, None):
            self._waiting_in[claim.acquire.pool] -= 1
        return claim

    # Without the broker.

    def _acquire_alone(self, claim: Claim, now: float) -> None:
        acquire, pool = claim.acquire, self.routes.pools.get(claim.acquire.pool)
        if pool and self._try_alone(claim, pool, now):
            return
        if self.in_touch or (self.stream and not _needs_pin(acquire)):
            self.outbox.append(acquire)
        elif pool and self._waiting_in[pool.name] > pool.max_waiting:
            self._refuse_alone(claim, RefusalReason.QUEUE_FULL, f"the queue of pool {pool.name!r} is full")

    def _serve_alone(self, now: float, *, only_one: bool = False) -> None:
        full: set[tuple[object, ...]] = set()
        for claim in list(self.waiting.values()):
            acquire = claim.acquire
            lane = (
                acquire.pool,
                acquire.model,
                acquire.pin,
                acquire.replica,
                acquire.exclude,
                acquire.tokenless,
            )
            pool = self.routes.pools.get(acquire.pool)
            if not pool or lane in full:
                continue
            if not self._try_alone(claim, pool, now):
                full.add(lane)
            elif only_one:
                return

    def _try_alone(self, claim: Claim, pool: PoolRoute, now: float) -> bool:
        """Starts or refuses a waiter if that needs no broker, and says whether it did."""
        acquire = claim.acquire
        if _needs_pin(acquire):
            return False
        if not acquire.tokenless and self.shares.tokens is None:
            return False
        urls = self._candidates(acquire, pool)
        if not urls and not self.stream and (pool.when_down != "wait" or pool.fallback):
            self._refuse_alone(claim, RefusalReason.NO_REPLICA, f"no replica of pool {pool.name!r} is up")
            return True
        if not acquire.tokenless:
            urls = self.shares.with_room(pool, urls)
        if not urls:
            return False
        home = self._history.home_of(acquire) if acquire.block_hashes else None
        self._start(claim, self.shares.choose(urls, home), 0, now)
        if self.stream and not acquire.tokenless:
            self.outbox.append(_declaration(claim))
        return True

    def _avoid_unreachable(self, acquire: Acquire, now: float) -> None:
        if pool := self.routes.pools.get(acquire.pool):
            acquire.exclude += self._unreachable.to_avoid(self._candidates(acquire, pool), now)

    def _candidates(self, acquire: Acquire, pool: PoolRoute) -> list[str]:
        urls = self.routes.up(pool, acquire.model)
        return [url for url in urls if url not in acquire.exclude and acquire.replica in ("", url)]

    def _time_out_waiters(self, now: float) -> None:
        for claim in list(self.waiting.values()):
            pool = self.routes.pools.get(claim.acquire.pool)
            if pool and claim.waited_s(now) >= pool.queue_timeout_s:
                cause = f"the queue timer of pool {pool.name!r} ran out after {pool.queue_timeout_s:g} s"
                self._refuse_alone(claim, RefusalReason.QUEUE_TIMEOUT, cause)

    def _refuse_alone(self, claim: Claim, reason: RefusalReason, cause: str) -> None:
        lease = claim.acquire.lease
        self._stop_waiting(lease)
        claim.refusal = Refusal(lease, reason, f"{cause}, and the broker is away")
        self.changed.append(claim)
        if self.stream:
            self.outbox.append(Release(lease))


def _needs_pin(acquire: Acquire) -> bool:
    """Only a broker can place it, and only once the recovery window has let other workers tell their pins."""
    return bool(acquire.pin and not acquire.replica)


def _aged(claim: Claim, now: float) -> Acquire:
    return replace(claim.acquire, waited_s=claim.waited_s(now))


def _declaration(claim: Claim) -> Running:
    return Running(claim.acquire, claim.replica, claim.rank, claim.decoding)
