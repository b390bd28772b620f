"""The parts of a pool's queue.

A line has the waiters of one priority that may use the same replicas, in a lane for each tenant.
"""

from __future__ import annotations

import itertools
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import attrgetter

from capq.broker.core.fairness import Turn
from capq.broker.core.ledger import Lease, Replica
from capq.broker.core.tenants import Account

FRONT = 8  # the lanes of a line that dispatch looks at, so that its work does not grow with the tenants

Replicas = dict[Replica, None]  # an ordered set
LaneKey = tuple[str, Replica | None, frozenset[Replica]]  # model, the only replica, excluded replicas

_order, _place = attrgetter("order"), attrgetter("place")
_tickets = itertools.count()


@dataclass(eq=False, slots=True)
class Lane:
    line: Line
    account: Account | None
    turn: Turn
    waiters: list[Lease] = field(default_factory=list)
    parked: dict[Lease, None] = field(default_factory=dict)
    place: tuple[float, int] = (0.0, 0)  # in its line

    @property
    def replicas(self) -> Replicas:
        return self.line.replicas

    def add(self, lease: Lease) -> None:
        if not self.waiters:
            self.line.enter(self)
        insort(self.waiters, lease, key=_order)

    def remove(self, lease: Lease) -> None:
        waiters = self.waiters
        del waiters[0 if waiters[0] is lease else bisect_left(waiters, lease.order, key=_order)]
        if not waiters:
            self.line.leave(self)


@dataclass(eq=False, slots=True)
class Line:
    key: LaneKey
    priority: int
    replicas: Replicas
    lanes: dict[Account | None, Lane] = field(default_factory=dict)
    in_turn: list[Lane] = field(default_factory=list)  # those with a waiter that is not parked
    last_served: Account | None = None

    def enter(self, lane: Lane) -> None:
        lane.place = lane.turn.position, next(_tickets)
        insort(self.in_turn, lane, key=_place)

    def leave(self, lane: Lane) -> None:
        lanes = self.in_turn
        del lanes[0 if lanes[0] is lane else bisect_left(lanes, lane.place, key=_place)]

    def front(self) -> list[Lane]:
        """The lanes whose turn is next. A tenant only moves back, so its lane is moved when it is met."""
        lanes, settled = self.in_turn, 0
        while settled < FRONT < len(lanes):
            if lanes[settled].place[0] < lanes[settled].turn.position:
                self.enter(lanes.pop(settled))
            else:
                settled += 1
        return lanes[:FRONT]

    def some_lanes(self) -> Iterator[Lane]:
        """All of a short line. Of a long one, among others, the next to be served and the last."""
        yield from itertools.islice(self.lanes.values(), FRONT)
        if len(self.lanes) > FRONT:
            yield from self.front()
            if last := self.lanes.get(self.last_served):
                yield last

    def overlaps(self, other: Line) -> bool:
        return self.replicas is other.replicas or not self.replicas.keys().isdisjoint(other.replicas.keys())
