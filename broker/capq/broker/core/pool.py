"""A pool's queue.

Dispatch skips a line (see lanes.py) whose replicas are all full, so a saturated model never blocks an idle
one. Among lanes, the higher priority goes first, then the tenant whose turn it is, then the waiter that is
due first.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator

from capq.broker.core.fairness import Turn, Turns
from capq.broker.core.lanes import FRONT, Lane, LaneKey, Line, Replicas
from capq.broker.core.ledger import Lease, Replica
from capq.broker.core.patience import Patience
from capq.broker.core.placement.estimates import Estimates
from capq.broker.core.placement.plan import Hold
from capq.broker.core.timings import Timings
from capq.config.pools import PoolConfig

__all__ = ["Lane", "LaneKey", "Pool", "Replicas"]

# How many waiters placement may pass over in one dispatch: of a lane, and of a line. They bound the work
# for each event.
LOOKAHEAD, LINE_LOOKAHEAD = 8, 16
# A whole queue may be granted, or time out, at once. That is done in steps, between which beats are answered.
GRANTS_AT_ONCE, TIMEOUTS_AT_ONCE = 50, 2000
SHORTLIST = 8

Offer = Callable[[Lease, "Pool", Replicas, float], bool]

_NO_TURN = Turn()  # of every lane where there are no tenants


class Pool:
    def __init__(self, name: str, settings: PoolConfig) -> None:
        self.name = name
        self.settings = settings
        self.replicas: Replicas = {}
        self.free: Replicas = {}  # those with a token to give, least recently touched first
        self.opened: Replicas = {}  # of a large pool, those that lately got less to do while requests waited
        self.all_busy: Replicas | None = None  # in this dispatch, placement found none of these clear
        self.starting: set[Replica] = set()
        self.zones: dict[str, Replicas] = {}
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
        self._lines: dict[tuple[LaneKey, int], Line] = {}
        self._has_parked = False
        self._to_shed: list[Lane] = []
        self._sheds_left = 0  # until `_to_shed` is made anew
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

    def open_to(self, key: LaneKey) -> Replicas | None:
        """The eligible replicas, if one of them has room."""
        model, only, excluded = key
        eligible = self.eligible(key) if only or excluded else self.serving(model)
        return None if self.free.keys().isdisjoint(eligible.keys()) else eligible

    def is_hopeless(self, lane: Lane) -> bool:
        return not lane.replicas and not self._is_starting()

    def replicas_changed(self) -> list[Lease]:
        """Returns the waiters that no replica can serve any more."""
        self.models = {model for replica in self.replicas for model in replica.facts.models}
        self._serving.clear()
        self._unpark_all()
        if self.replicas.keys() != set(self.rotation):
            self.rotation = deque(self.replicas)
        self.zones, self.opened = {}, {}
        for replica in self.replicas:
            if replica.zone:
                self.zones.setdefault(replica.zone, {})[replica] = None
        for line in self._lines.values():
            line.replicas = self.eligible(line.key)
        return [lease for lane in self._lanes() if self.is_hopeless(lane) for lease in lane.waiters]

    def enqueue(self, lease: Lease, key: LaneKey, due: float) -> Lane:
        account, priority = lease.charge.account if lease.charge else None, lease.acquire.priority
        line = self._lines.get((key, priority))
        if line is None:
            line = self._lines[key, priority] = Line(key, priority, self.eligible(key))
        lane = line.lanes.get(account)
        if lane is None:
            lane = line.lanes[account] = Lane(line, account, self.turns.of(account) if account else _NO_TURN)
        if account:
            self.turns.arrived(account, self._rivals(lane))
        if priority:
            due -= priority * self.settings.priority_ageing
        lease.lane, lease.order = lane, (due, next(self._arrivals))
        lane.add(lease)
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
            line = lane.line
            del line.lanes[lane.account]
            if not line.lanes:
                del self._lines[line.key, line.priority]
        if lane.account:
            self.turns.left(lane.account)

    def park(self, lease: Lease) -> None:
        """Dispatch passes over a waiter, at no cost, until `unpark`."""
        assert lease.lane
        lease.lane.remove(lease)
        lease.lane.parked[lease] = None
        self._has_parked = True

    def unpark(self, lease: Lease) -> None:
        if (lane := lease.lane) and lease in lane.parked:
            del lane.parked[lease]
            lane.add(lease)

    def place_of(self, lease: Lease) -> int:
        """Among its own tenant's waiters, since other tenants take turns with it."""
        account = lease.lane and lease.lane.account
        own = (other for other in self.waiting if other.lane and other.lane.account is account)
        return 1 + sum(other.order < lease.order for other in own)

    def first_to_shed(self, newest: Lease) -> Lease:
        """Of the lowest priority, and of the tenant with the most waiters for its weight.

        With many lanes, the choice is from a shortlist that serves for a number of calls.
        """
        assert newest.lane

        def worth(lane: Lane) -> tuple[int, float, bool]:
            crowd = lane.turn.waiting / lane.account.settings.weight if lane.account else 0
            return lane.line.priority, -crowd, lane is not newest.lane

        self._to_shed = [lane for lane in self._to_shed if lane.waiters or lane.parked]
        if not (self._sheds_left and self._to_shed):
            lanes = list(self._lanes())
            self._to_shed = heapq.nsmallest(SHORTLIST, lanes, key=worth)
            self._sheds_left = len(lanes) // SHORTLIST + 1
        self._sheds_left -= 1
        lane = min(*self._to_shed, newest.lane, key=worth)
        if lane is newest.lane:
            return newest
        return lane.waiters[-1] if lane.waiters else next(reversed(lane.parked))

    def first_due(self) -> float:
        lanes = (lane for line in self._lines.values() for lane in line.front())
        return min((lane.waiters[0].order[0] for lane in lanes), default=0.0)

    def longest_wait_s(self, now: float) -> float:
        return now - min((lease.arrived_at for lease in self.waiting), default=now)

    def overdue(self, now: float) -> list[Lease]:
        arrived_by = now - self.settings.timeouts.queue
        if self._none_before > arrived_by:
            return []
        overdue = [lease for lease in self.waiting if lease.arrived_at <= arrived_by]
        if len(overdue) <= TIMEOUTS_AT_ONCE:
            arrivals = (lease.arrived_at for lease in self.waiting if lease.arrived_at > arrived_by)
            self._none_before = min(arrivals, default=math.inf)
        return overdue[:TIMEOUTS_AT_ONCE]

    def dispatch(self, offer: Offer, now: float) -> bool:
        """Offers waiters a token in their order. `offer` dequeues one that it grants, and says so.

        Returns whether it stopped early, and should be called again soon.
        """
        if len(self.waiting) > self.settings.max_waiting:
            self._unpark_all()
        has_more = bool(self.free) and self._offer_in_order(offer, now)
        self.all_busy = None
        self.most_waiting = max(self.most_waiting, len(self.waiting))
        return has_more

    def _offer_in_order(self, offer: Offer, now: float) -> bool:
        free, lines = self.free.keys(), self._lines.values()
        lanes = [lane for line in lines if not free.isdisjoint(line.replicas.keys()) for lane in line.front()]
        top = max(line.priority for line in lines) if len(lanes) > 1 else None
        cursors = [(self._standing(lane, 0, top, now), 0, lane) for lane in lanes]
        heapq.heapify(cursors)
        taken_up, steps_left = set(lanes), GRANTS_AT_ONCE
        short_of_memory: Lane | None = None
        while cursors and free and steps_left:
            _, passed, lane = heapq.heappop(cursors)
            line = lane.line
            if line.replicas is self.all_busy or free.isdisjoint(line.replicas.keys()):
                continue
            if short_of_memory and _are_rivals(short_of_memory, lane):
                continue  # or another tenant's small prompts would take each byte as it is freed
            lease = lane.waiters[passed]
            if now < self.patience.until and self.patience.is_doomed(now - lane.waiters[0].arrived_at):
                lease = lane.waiters[-1 - passed]
            is_long, lookahead = len(line.in_turn) > FRONT, LINE_LOOKAHEAD // min(FRONT, len(line.in_turn))
            if (is_granted := offer(lease, self, line.replicas, now)) or lease in lane.parked:
                steps_left -= 1
                if is_granted:
                    line.last_served = lane.account
                if is_long:  # the lane may have made way for another
                    taken_up.remove(lane)
                    for each in line.front():
                        if each not in taken_up:
                            taken_up.add(each)
                            heapq.heappush(cursors, (self._standing(each, 0, top, now), 0, each))
                    continue
            else:
                passed += 1
                if lane.account and lease.plan and lease.plan.hold is Hold.MEMORY:
                    short_of_memory = short_of_memory or lane
            if passed < min(LOOKAHEAD, lookahead, len(lane.waiters)):
                heapq.heappush(cursors, (self._standing(lane, passed, top, now), passed, lane))
        return not steps_left

    def _standing(self, lane: Lane, index: int, top: int | None, now: float) -> tuple[float, ...]:
        """Ageing lifts a waiter only to the `top` class that waits, so no old flood passes a light tenant."""
        if top is None:
            return ()  # a lone lane has no rival
        lease, aged = lane.waiters[index], float(lane.line.priority)
        if aged < top:
            aged = min(top, aged + (now - lease.arrived_at) // self.settings.priority_ageing)
        return -aged, lane.turn.position, *lease.order

    def _lanes(self) -> Iterator[Lane]:
        return (lane for line in self._lines.values() for lane in line.lanes.values())

    def _rivals(self, lane: Lane) -> Iterator[Turn]:
        for line in self._lines.values():
            if line.overlaps(lane.line):
                for other in line.some_lanes():
                    if other.account and other.account is not lane.account:
                        yield other.turn

    def _unpark_all(self) -> None:
        if self._has_parked:
            self._has_parked = False
            for lease in [lease for lane in self._lanes() for lease in lane.parked]:
                self.unpark(lease)

    def _is_starting(self) -> bool:
        return self.settings.is_discovering or bool(self.starting)


def _are_rivals(one: Lane, other: Lane) -> bool:
    return one.account is not other.account and one.line.overlaps(other.line)
