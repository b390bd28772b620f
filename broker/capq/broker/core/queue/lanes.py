"""The parts of a queue. A group has waiters of equal priority and needs, in a lane for each tenant."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter
from typing import Final

from capq.broker.core.fleet.members import Needs, Replicas
from capq.broker.core.ledger import LeaseRecord
from capq.broker.core.queue.fairness import TenantStanding
from capq.broker.core.tenants.accounts import Account

# A round looks at only so many lanes of a group, so that its work does not grow with the tenants.
FRONT: Final = 8

_order: Final = attrgetter("order")
_place: Final = attrgetter("place")
_entries: Final = itertools.count()


class Waiter:
    """A lease's entry in its lane."""

    def __init__(self, lease: LeaseRecord, lane: Lane, order: tuple[float, int]) -> None:
        self.lease = lease
        self.lane = lane
        self.order = order  # When it is due, and its number among the arrivals.


class Lane:
    """One tenant's waiters in a group, in the order in which they are due."""

    def __init__(self, group: LaneGroup, account: Account | None, standing: TenantStanding) -> None:
        self.group = group
        self.account = account
        self.standing = standing
        self.waiters: list[Waiter] = []
        self.parked: dict[Waiter, None] = {}  # These are not in `waiters`.
        self.place: tuple[float, int] = (0.0, 0)  # In its group's `in_turn`.

    def add(self, waiter: Waiter) -> None:
        if not self.waiters:
            self.group.enter(self)
        insort(self.waiters, waiter, key=_order)

    def remove(self, waiter: Waiter) -> None:
        waiters = self.waiters
        if waiter in self.parked:
            del self.parked[waiter]
            return
        del waiters[0 if waiters[0] is waiter else bisect_left(waiters, waiter.order, key=_order)]
        if not waiters:
            self.group.leave(self)

    def park(self, waiter: Waiter) -> None:
        self.remove(waiter)
        self.parked[waiter] = None

    def unpark(self, waiter: Waiter) -> None:
        if waiter in self.parked:
            del self.parked[waiter]
            self.add(waiter)


class LaneGroup:
    """The waiters of one priority that have the same needs, with their lanes in the order of turns."""

    def __init__(self, needs: Needs, priority: int, replicas: Replicas) -> None:
        self.needs = needs
        self.priority = priority
        self.replicas = replicas  # Those that meet the needs.
        self.lanes: dict[Account | None, Lane] = {}
        self.in_turn: list[Lane] = []  # Those with a waiter that is not parked.
        self.last_served: Account | None = None

    def enter(self, lane: Lane) -> None:
        lane.place = lane.standing.position, next(_entries)
        insort(self.in_turn, lane, key=_place)

    def leave(self, lane: Lane) -> None:
        lanes = self.in_turn
        del lanes[0 if lanes[0] is lane else bisect_left(lanes, lane.place, key=_place)]

    def front(self) -> list[Lane]:
        """Lists the lanes whose turn is next. Tenants only move back, so a lane moves when it is met."""
        lanes, settled = self.in_turn, 0
        while settled < FRONT < len(lanes):
            if lanes[settled].place[0] < lanes[settled].standing.position:
                self.enter(lanes.pop(settled))
            else:
                settled += 1
        return lanes[:FRONT]

    def sample(self) -> Iterator[Lane]:
        """Yields all its lanes, or of many, a few that include the next and the last to be served."""
        yield from itertools.islice(self.lanes.values(), FRONT)
        if len(self.lanes) > FRONT:
            yield from self.front()
            if last := self.lanes.get(self.last_served):
                yield last

    def awaits_turn(self) -> bool:
        """Says whether all its replicas sleep, or are making way for others."""
        return bool(self.replicas) and all(each.is_resting for each in self.replicas)

    def turn_at(self) -> float:
        """Says when one of them is expected to serve, if it awaits that and the time is known."""
        return min([each.turn_at for each in self.replicas]) if self.awaits_turn() else math.inf

    def overlaps(self, other: LaneGroup) -> bool:
        return self.replicas is other.replicas or not self.replicas.keys().isdisjoint(other.replicas.keys())
