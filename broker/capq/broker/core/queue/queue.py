"""A pool's queue: who waits, who is shed when it is full, and whose timer has run out."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import Final

from capq.broker.core.fleet.members import Needs, Pool
from capq.broker.core.ledger import LeaseRecord
from capq.broker.core.queue.fairness import Fairness, TenantStanding
from capq.broker.core.queue.lanes import Lane, LaneGroup, Waiter
from capq.broker.core.queue.line import Line
from capq.broker.core.queue.overflow import Overflow
from capq.broker.core.queue.overload import AdaptiveLifo

# A whole queue may time out at once. It goes in steps, so that beats are answered.
TIMEOUTS_AT_ONCE: Final = 2000
SHORTLIST: Final = 8

_NO_STANDING: Final = TenantStanding()  # Every lane has this where there are no tenants.


class Queue:
    """Keeps one pool's waiters in their lanes. A `Round` takes them out in order."""

    def __init__(self, pool: Pool, *, is_batch: bool = False) -> None:
        self.pool = pool
        self.is_batch = is_batch
        self.waiting: dict[LeaseRecord, Waiter] = {}
        self.groups: dict[tuple[Needs, int], LaneGroup] = {}  # By needs and priority.
        self.fairness = Fairness()
        self.line = Line()
        self.lifo = AdaptiveLifo()
        self.overflow = Overflow()
        self.most_waiting = 0
        self.ageing_counts = True  # For every other grant. `Round._precedence` says why.
        self._has_parked = False
        self._to_shed: list[Lane] = []
        self._sheds_left = 0  # Until `_to_shed` is made anew.
        self._arrivals = itertools.count()
        self._none_before = math.inf  # No waiter arrived earlier.

    @property
    def is_overfull(self) -> bool:
        return len(self.waiting) > self.pool.settings.max_waiting

    def add(self, lease: LeaseRecord, needs: Needs, due: float) -> Waiter:
        account, priority = lease.charge.account if lease.charge else None, lease.acquire.priority
        if (group := self.groups.get((needs, priority))) is None:
            group = self.groups[needs, priority] = LaneGroup(needs, priority, self.pool.eligible(needs))
        if (lane := group.lanes.get(account)) is None:
            lane = group.lanes[account] = Lane(
                group, account, self.fairness.of(account) if account else _NO_STANDING
            )
        if account:
            self.fairness.arrived(account, self._rivals(lane))
        due -= priority * self.pool.settings.priority_ageing
        waiter = self.waiting[lease] = Waiter(lease, lane, (due, next(self._arrivals)))
        lane.add(waiter)
        lease.lacked_replica = not group.replicas
        self._none_before = min(self._none_before, lease.arrived_at)
        return waiter

    def remove(self, lease: LeaseRecord) -> None:
        waiter = self.waiting.pop(lease)
        lane, group = waiter.lane, waiter.lane.group
        lane.remove(waiter)
        self.line.leave(waiter)
        self.overflow.removed(lease)
        if not (lane.waiters or lane.parked):
            del group.lanes[lane.account]
            if not group.lanes:
                del self.groups[group.needs, group.priority]
        if lane.account:
            self.fairness.left(lane.account)

    def park(self, waiter: Waiter) -> None:
        """Lets rounds pass over a waiter at no cost, until it is unparked."""
        waiter.lane.park(waiter)
        self._has_parked = True

    def unpark_all(self) -> None:
        if self._has_parked:
            self._has_parked = False
            for waiter in [waiter for lane in self._lanes() for waiter in lane.parked]:
                waiter.lane.unpark(waiter)

    def regroup(self) -> list[Waiter]:
        """Finds each group's replicas anew, and returns the waiters that have none."""
        self.unpark_all()
        for group in self.groups.values():
            group.replicas = self.pool.eligible(group.needs)
        unserved = [each for lane in self._lanes() if not lane.group.replicas for each in lane.waiters]
        for waiter in unserved:
            waiter.lease.lacked_replica = True
        return unserved

    def place_of(self, lease: LeaseRecord) -> int:
        """Counts a waiter's place among its own tenant's, since other tenants take turns with it."""
        own = self.waiting[lease]
        return 1 + sum(
            each.lane.account is own.lane.account and each.order < own.order for each in self.waiting.values()
        )

    def first_to_shed(self, newest: LeaseRecord) -> LeaseRecord:
        """Chooses the last waiter of the lowest priority, and of the tenant with the most for its weight.

        With many lanes, the choice is from a shortlist that serves for a number of calls.
        """
        own_lane = self.waiting[newest].lane

        def worth(lane: Lane) -> tuple[int, float, bool]:
            crowd = lane.standing.waiting / lane.account.settings.weight if lane.account else 0
            return lane.group.priority, -crowd, lane is not own_lane

        self._to_shed = [lane for lane in self._to_shed if lane.waiters or lane.parked]
        if not (self._sheds_left and self._to_shed):
            lanes = list(self._lanes())
            self._to_shed = heapq.nsmallest(SHORTLIST, lanes, key=worth)
            self._sheds_left = len(lanes) // SHORTLIST + 1
        self._sheds_left -= 1
        lane = min(*self._to_shed, own_lane, key=worth)
        if lane is own_lane:
            return newest
        return (lane.waiters[-1] if lane.waiters else next(reversed(lane.parked))).lease

    def first_due(self) -> float:
        lanes = (lane for group in self.groups.values() for lane in group.front())
        return min((lane.waiters[0].order[0] for lane in lanes), default=0.0)

    def longest_wait_s(self, now: float) -> float:
        return now - min((lease.arrived_at for lease in self.waiting), default=now)

    def overdue(self, now: float) -> list[LeaseRecord]:
        arrived_by = now - self.pool.settings.timeouts.queue
        if self._none_before > arrived_by:
            return []
        overdue = [lease for lease in self.waiting if lease.arrived_at <= arrived_by]
        if len(overdue) <= TIMEOUTS_AT_ONCE:
            arrivals = (lease.arrived_at for lease in self.waiting if lease.arrived_at > arrived_by)
            self._none_before = min(arrivals, default=math.inf)
        return overdue[:TIMEOUTS_AT_ONCE]

    def _lanes(self) -> Iterator[Lane]:
        return (lane for group in self.groups.values() for lane in group.lanes.values())

    def _rivals(self, lane: Lane) -> Iterator[TenantStanding]:
        for group in self.groups.values():
            if group.overlaps(lane.group):
                for other in group.sample():
                    if other.account and other.account is not lane.account:
                        yield other.standing
