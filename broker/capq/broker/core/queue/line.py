"""The order in which the conversations that wait for a place in the caches get one."""

from __future__ import annotations

from bisect import bisect_left, insort

from capq.broker.core.fleet.members import Needs
from capq.broker.core.queue.lanes import Lane, Waiter


class Line:
    """Picks the first of those that want the same replicas: by priority, by tenants' turns, and then as due.

    All of them stay in their lanes, where they are parked but for the first.
    """

    def __init__(self) -> None:
        self._order: dict[Waiter, tuple[float, int]] = {}
        self._lanes: dict[Needs, dict[Lane, list[Waiter]]] = {}
        self._first: dict[Needs, Waiter] = {}

    def join(self, waiter: Waiter, due: float) -> None:
        self._order[waiter], needs = (due, waiter.order[1]), waiter.lane.group.needs
        waiters = self._lanes.setdefault(needs, {}).setdefault(waiter.lane, [])
        insort(waiters, waiter, key=self._order.__getitem__)
        self._pick_first(needs)

    def leave(self, waiter: Waiter) -> None:
        if waiter not in self._order:
            return
        lanes = self._lanes[needs := waiter.lane.group.needs]
        waiters = lanes[waiter.lane]
        del waiters[bisect_left(waiters, self._order[waiter], key=self._order.__getitem__)]
        del self._order[waiter]
        if not waiters:
            del lanes[waiter.lane]
        self._pick_first(needs)

    def _pick_first(self, needs: Needs) -> None:
        if last := self._first.pop(needs, None):
            _mark(last, is_first=False)
        if not (lanes := self._lanes[needs]):
            del self._lanes[needs]
            return
        first = self._first[needs] = min([waiters[0] for waiters in lanes.values()], key=self._precedence)
        _mark(first, is_first=True)
        first.lane.unpark(first)

    def _precedence(self, waiter: Waiter) -> tuple[int, float, tuple[float, int]]:
        return -waiter.lane.group.priority, waiter.lane.standing.position, self._order[waiter]


def _mark(waiter: Waiter, *, is_first: bool) -> None:
    assert waiter.lease.plan
    waiter.lease.plan.is_first_in_line = is_first
