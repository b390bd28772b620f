"""A pool's queue.

Waiters of one tenant and priority that may use the same replicas share a lane. Dispatch skips a lane whose
replicas are all full, so a saturated model never blocks an idle one. Among lanes, the higher priority goes
first, then the tenant whose turn it is, then the waiter that is due first.
"""

from __future__ import annotations

import heapq
import itertools
import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from capq.broker.core.fairness import Turns
from capq.broker.core.ledger import Lease, Replica
from capq.broker.core.patience import Patience
from capq.broker.core.placement.estimates import Estimates
from capq.broker.core.placement.plan import Hold
from capq.broker.core.tenants import Account
from capq.broker.core.timings import Timings
from capq.config.pools import PoolConfig
from capq.protocol.messages import ReplicaState

# How many waiters of a lane placement may pass over in one dispatch. It bounds the work per event.
LOOKAHEAD = 8

Replicas = dict[Replica, None]  # an ordered set
LaneKey = tuple[str, Replica | None, frozenset[Replica]]  # model, the only replica, excluded replicas

_order = attrgetter("order")


@dataclass(eq=False, slots=True)
class Lane:
    key: LaneKey
    account: Account | None
    priority: int
    replicas: Replicas
    waiters: list[Lease] = field(default_factory=list)
    parked: dict[Lease, None] = field(default_factory=dict)

    def is_rival_of(self, other: Lane) -> bool:
        """Whether it is another tenant's, and wants some of the same replicas."""
        mine, theirs = self.replicas, other.replicas
        return self.account is not other.account and (mine is theirs or not mine.keys().isdisjoint(theirs))

    def remove(self, lease: Lease) -> None:
        waiters = self.waiters
        del waiters[0 if waiters[0] is lease else bisect_left(waiters, lease.order, key=_order)]


class Pool:
    def __init__(self, name: str, settings: PoolConfig) -> None:
        self.name = name
        self.settings = settings
        self.replicas: Replicas = {}
        self.free: Replicas = {}  # those with a token to give, least recently touched first
        self.rotation: deque[Replica] = deque()  # for round robin
        self.estimates = Estimates()
        self.turns = Turns()
        self.patience = Patience()
        self.running: set[Lease] = set()
        self.waiting: dict[Lease, None] = {}
        self.models: set[str] = set()
        self.discovery_trouble = ""  # the shell sets it, for the status
        self.grants = self.releases = self.timeouts = self.refusals = self.most_waiting = 0
        self.queue_waits, self.first_tokens = Timings(), Timings()
        self._lanes: dict[tuple[LaneKey, Account | None, int], Lane] = {}
        self._serving: dict[str, Replicas] = {}
        self._arrivals = itertools.count()
        self._none_before = math.inf  # no waiter arrived earlier

    def serving(self, model: str) -> Replicas:
        """The usable replicas for a model. One that lists no model is taken to serve any."""
        if model not in self.models:
            if model and self.models and self._is_starting():
                return {}  # the replica that lists it may be about to say so
            model = ""
        if (replicas := self._serving.get(model)) is None:
            replicas = self._serving[model] = {
                replica: None
                for replica in self.replicas
                if replica.usable
                and not self.settings.drained
                and (not model or model in replica.facts.models or not replica.facts.models)
            }
        return replicas

    def eligible(self, key: LaneKey) -> Replicas:
        model, only, excluded = key
        if only:
            return {only: None} if only in self.serving("") and only not in excluded else {}
        replicas = self.serving(model)
        return {r: None for r in replicas if r not in excluded} if excluded else replicas

    def is_hopeless(self, lane: Lane) -> bool:
        return not lane.replicas and not self._is_starting()

    def replicas_changed(self) -> list[Lease]:
        """Returns the waiters that no replica can serve any more."""
        self.models = {model for replica in self.replicas for model in replica.facts.models}
        self._serving.clear()
        self._unpark_all()
        if self.replicas.keys() != set(self.rotation):
            self.rotation = deque(self.replicas)
        for lane in self._lanes.values():
            lane.replicas = self.eligible(lane.key)
        return [lease for lane in self._lanes.values() if self.is_hopeless(lane) for lease in lane.waiters]

    def enqueue(self, lease: Lease, key: LaneKey, due: float) -> Lane:
        account, priority = lease.charge.account if lease.charge else None, lease.acquire.priority
        lane = self._lanes.get((key, account, priority))
        if lane is None:
            lane = self._lanes[key, account, priority] = Lane(key, account, priority, self.eligible(key))
        if account:
            self.turns.arrived(account, self._rivals(lane))
        if priority:
            due -= priority * self.settings.priority_ageing
        lease.lane, lease.order = lane, (due, next(self._arrivals))
        insort(lane.waiters, lease, key=_order)
        self.waiting[lease] = None
        if lease.arrived_at < self._none_before:
            self._none_before = lease.arrived_at
        return lane

    def dequeue(self, lease: Lease) -> None:
        lane, lease.lane = lease.lane, None
        assert lane
        del self.waiting[lease]
        if lease in lane.parked:
            del lane.parked[lease]
        else:
            lane.remove(lease)
        if not (lane.waiters or lane.parked):
            del self._lanes[lane.key, lane.account, lane.priority]
        if lane.account:
            self.turns.left(lane.account)

    def park(self, lease: Lease) -> None:
        """Dispatch passes over a waiter, at no cost, until `unpark`."""
        assert lease.lane
        lease.lane.remove(lease)
        lease.lane.parked[lease] = None

    def unpark(self, lease: Lease) -> None:
        if (lane := lease.lane) and lease in lane.parked:
            del lane.parked[lease]
            insort(lane.waiters, lease, key=_order)

    def place_of(self, lease: Lease) -> int:
        """Among its own tenant's waiters, since other tenants take turns with it."""
        account = lease.lane and lease.lane.account
        own = (other for other in self.waiting if other.lane and other.lane.account is account)
        return 1 + sum(other.order < lease.order for other in own)

    def first_to_shed(self, newest: Lease) -> Lease:
        """Of the lowest priority, and of the tenant with the most waiters for its weight."""

        def worth(lane: Lane) -> tuple[int, float, bool]:
            account = lane.account
            crowd = self.turns.of(account).waiting / account.settings.weight if account else 0
            return lane.priority, -crowd, lane is not newest.lane

        lane = min(self._lanes.values(), key=worth)
        if lane is newest.lane:
            return newest
        return lane.waiters[-1] if lane.waiters else next(reversed(lane.parked))

    def first_due(self) -> float:
        return min((lane.waiters[0].order[0] for lane in self._lanes.values() if lane.waiters), default=0.0)

    def longest_wait_s(self, now: float) -> float:
        return now - min((lease.arrived_at for lease in self.waiting), default=now)

    def overdue(self, now: float) -> list[Lease]:
        arrived_by = now - self.settings.timeouts.queue
        if self._none_before > arrived_by:
            return []
        arrivals = (lease.arrived_at for lease in self.waiting if lease.arrived_at > arrived_by)
        self._none_before = min(arrivals, default=math.inf)
        return [lease for lease in self.waiting if lease.arrived_at <= arrived_by]

    def dispatch(self, offer: Callable[[Lease, Pool, Replicas, float], bool], now: float) -> None:
        """Offers waiters a token in their order. `offer` dequeues one that it grants, and says so."""
        if len(self.waiting) > self.settings.max_waiting:
            self._unpark_all()
        lanes = self._lanes.values()
        top = max(lane.priority for lane in lanes) if len(lanes) > 1 else None
        cursors = [(self._standing(lane, 0, top, now), 0, lane) for lane in lanes if lane.waiters]
        heapq.heapify(cursors)
        short_of_memory: Lane | None = None
        while cursors and self.free:
            _, passed, lane = heapq.heappop(cursors)
            if self.free.keys().isdisjoint(lane.replicas.keys()):
                continue
            if short_of_memory and short_of_memory.is_rival_of(lane):
                continue  # or another tenant's small prompts would take each byte as it is freed
            lease = lane.waiters[passed]
            if now < self.patience.until and self.patience.is_doomed(now - lane.waiters[0].arrived_at):
                lease = lane.waiters[-1 - passed]
            if not offer(lease, self, lane.replicas, now) and lease not in lane.parked:
                passed += 1
                if lane.account and lease.plan and lease.plan.hold is Hold.MEMORY:
                    short_of_memory = short_of_memory or lane
            if passed < min(LOOKAHEAD, len(lane.waiters)):
                heapq.heappush(cursors, (self._standing(lane, passed, top, now), passed, lane))
        self.most_waiting = max(self.most_waiting, len(self.waiting))

    def _standing(self, lane: Lane, index: int, top: int | None, now: float) -> tuple[float, ...]:
        """Ageing lifts a waiter only to the `top` class that waits, so no old flood passes a light tenant."""
        if top is None:
            return ()  # a lone lane has no rival
        lease = lane.waiters[index]
        aged = lane.priority + (now - lease.arrived_at) // self.settings.priority_ageing
        return -min(aged, top), self.turns.of(lane.account).position if lane.account else 0.0, *lease.order

    def _rivals(self, lane: Lane) -> Iterator[Account]:
        return (other.account for other in self._lanes.values() if other.account and lane.is_rival_of(other))

    def _unpark_all(self) -> None:
        for lane in self._lanes.values():
            for lease in list(lane.parked):
                self.unpark(lease)

    def _is_starting(self) -> bool:
        return any(replica.state is ReplicaState.STARTING for replica in self.replicas)
