"""A pool's queue.

Waiters that may use the same replicas share a lane. Dispatch skips a lane whose replicas are all
full, so a saturated model never blocks an idle one.
"""

from __future__ import annotations

import heapq
import itertools
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from capq.broker.core.ledger import Lease, Replica
from capq.broker.core.placement.estimates import Estimates
from capq.config.schema import PoolConfig
from capq.protocol.messages import ReplicaState

# How many waiters of a lane placement may pass over in one dispatch. It bounds the work per event.
LOOKAHEAD = 32

Replicas = dict[Replica, None]  # an ordered set
LaneKey = tuple[str, Replica | None, frozenset[Replica]]  # model, the only replica, excluded replicas

_order = attrgetter("order")


@dataclass(eq=False, slots=True)
class Lane:
    key: LaneKey
    replicas: Replicas
    waiters: list[Lease] = field(default_factory=list)


class Pool:
    def __init__(self, name: str, settings: PoolConfig) -> None:
        self.name = name
        self.settings = settings
        self.replicas: Replicas = {}
        self.free: Replicas = {}  # those with a token to give, least recently touched first
        self.rotation: deque[Replica] = deque()  # for round robin
        self.estimates = Estimates()
        self.running: set[Lease] = set()
        self.waiting: dict[Lease, None] = {}
        self.models: set[str] = set()
        self.grants = self.releases = self.timeouts = self.refusals = self.most_waiting = 0
        self._lanes: dict[LaneKey, Lane] = {}
        self._serving: dict[str, Replicas] = {}
        self._arrivals = itertools.count()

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
        if self.replicas.keys() != set(self.rotation):
            self.rotation = deque(self.replicas)
        for lane in self._lanes.values():
            lane.replicas = self.eligible(lane.key)
        return [lease for lane in self._lanes.values() if self.is_hopeless(lane) for lease in lane.waiters]

    def enqueue(self, lease: Lease, key: LaneKey, due: float) -> Lane:
        lane = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = Lane(key, self.eligible(key))
        lease.lane, lease.order = lane, (due, next(self._arrivals))
        insort(lane.waiters, lease, key=_order)
        self.waiting[lease] = None
        return lane

    def dequeue(self, lease: Lease) -> None:
        lane, lease.lane = lease.lane, None
        assert lane
        del self.waiting[lease]
        waiters = lane.waiters
        del waiters[0 if waiters[0] is lease else bisect_left(waiters, lease.order, key=_order)]
        if not waiters:
            del self._lanes[lane.key]

    def place_of(self, lease: Lease) -> int:
        return 1 + sum(bisect_left(lane.waiters, lease.order, key=_order) for lane in self._lanes.values())

    def first_due(self) -> float:
        return min((lane.waiters[0].order[0] for lane in self._lanes.values()), default=0.0)

    def longest_wait_s(self, now: float) -> float:
        return now - min((lease.arrived_at for lease in self.waiting), default=now)

    def overdue(self, now: float) -> Iterator[Lease]:
        arrived_by = now - self.settings.timeouts.queue
        return iter([lease for lease in self.waiting if lease.arrived_at <= arrived_by])

    def dispatch(self, offer: Callable[[Lease, Pool, Replicas, float], bool], now: float) -> None:
        """Offers waiters a token in their order. `offer` dequeues one that it grants, and says so."""
        cursors = [(lane.waiters[0].order, 0, lane) for lane in self._lanes.values()]
        heapq.heapify(cursors)
        while cursors and self.free:
            _, passed, lane = heapq.heappop(cursors)
            if self.free.keys().isdisjoint(lane.replicas.keys()):
                continue
            if not offer(lane.waiters[passed], self, lane.replicas, now):
                passed += 1
            if passed < min(LOOKAHEAD, len(lane.waiters)):
                heapq.heappush(cursors, (lane.waiters[passed].order, passed, lane))
        self.most_waiting = max(self.most_waiting, len(self.waiting))

    def _is_starting(self) -> bool:
        return any(replica.state is ReplicaState.STARTING for replica in self.replicas)
