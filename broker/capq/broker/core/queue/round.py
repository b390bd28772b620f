"""One pass over a queue, which names the waiters in the order in which they are to be offered a slot.

A group whose replicas are all full is skipped, so a saturated model never blocks an idle one. Among lanes,
the higher priority goes first, then the tenant whose turn it is, and then the waiter that is due first.
"""

from __future__ import annotations

import heapq
from typing import Final

from capq.broker.core.fleet.members import Replicas
from capq.broker.core.placement.plan import Hold, HoldReason
from capq.broker.core.queue.lanes import FRONT, Lane, Waiter
from capq.broker.core.queue.queue import Queue

# A round passes over only so many held waiters of a lane, and of a group. That bounds its work.
LANE_LOOKAHEAD: Final = 8
GROUP_LOOKAHEAD: Final = 16
# A whole queue may be granted at once. It goes in steps, so that beats are answered.
GRANTS_AT_ONCE: Final = 50


class Round:
    """Gives a queue's waiters one by one. After each that `next` gives, call `granted` or `held`."""

    _lane: Lane  # That of the last waiter.

    def __init__(self, queue: Queue, now: float) -> None:
        self.steps_left = GRANTS_AT_ONCE
        self._queue, self._pool, self._now = queue, queue.pool, now
        groups = queue.groups.values()
        lanes = [
            lane for group in groups if self._pool.has_room_among(group.replicas) for lane in group.front()
        ]
        self._top_priority = max(group.priority for group in groups) if len(lanes) > 1 else None
        self._cursors = [(self._precedence(lane, 0), 0, lane) for lane in lanes]
        heapq.heapify(self._cursors)
        self._taken_up = set(lanes)
        self._passed = self._lanes_in_group = 0
        self._all_busy: Replicas | None = None
        self._short_of_memory: Lane | None = None

    def next(self) -> Waiter | None:
        """Gives the next waiter that has an eligible replica with room."""
        while self._cursors and self._pool.free and self.steps_left:
            _, passed, lane = heapq.heappop(self._cursors)
            if self._may_be_served(lane):
                self._lane, self._passed, self._lanes_in_group = lane, passed, len(lane.group.in_turn)
                oldest_age_s = self._now - lane.waiters[0].lease.arrived_at
                return lane.waiters[
                    -1 - passed if self._queue.lifo.serves_newest(oldest_age_s, self._now) else passed
                ]
        return None

    def granted(self) -> None:
        """Goes on after the waiter has left the queue."""
        group, queue = self._lane.group, self._queue
        group.last_served = self._lane.account
        was_below_top = self._top_priority is not None and group.priority < self._top_priority
        if was_below_top or not queue.ageing_counts:
            queue.ageing_counts = not queue.ageing_counts
            self._cursors = [
                (self._precedence(lane, passed), passed, lane) for _, passed, lane in self._cursors
            ]
            heapq.heapify(self._cursors)
        self._step()

    def held(self, hold: Hold) -> None:
        """Goes on after the waiter was kept back, and parked if the hold says so."""
        if hold.parks:
            self._step()
            return
        if hold.reason in (HoldReason.MODEL, HoldReason.ROOM, HoldReason.PROVIDER):
            return  # Those behind it wait for the same.
        if hold.reason is HoldReason.ALL_BUSY or (hold.reason is HoldReason.BATCH and not hold.rank):
            self._all_busy = self._lane.group.replicas
        elif hold.reason is HoldReason.MEMORY and self._lane.account:
            self._short_of_memory = self._short_of_memory or self._lane
        self._continue(self._lane, self._passed + 1)

    def _may_be_served(self, lane: Lane) -> bool:
        group, short = lane.group, self._short_of_memory
        if group.replicas is self._all_busy or not self._pool.has_room_among(group.replicas):
            return False
        # While one tenant waits for KV memory, another's small prompts must not take all that is freed.
        return not (short and short.account is not lane.account and short.group.overlaps(group))

    def _step(self) -> None:
        self.steps_left -= 1
        if self._lanes_in_group <= FRONT:
            self._continue(self._lane, self._passed)
            return
        self._taken_up.remove(self._lane)  # It may have made way for a lane that was not at the front.
        for lane in self._lane.group.front():
            if lane not in self._taken_up:
                self._taken_up.add(lane)
                heapq.heappush(self._cursors, (self._precedence(lane, 0), 0, lane))

    def _continue(self, lane: Lane, passed: int) -> None:
        if passed < min(
            LANE_LOOKAHEAD, GROUP_LOOKAHEAD // min(FRONT, self._lanes_in_group), len(lane.waiters)
        ):
            heapq.heappush(self._cursors, (self._precedence(lane, passed), passed, lane))

    def _precedence(self, lane: Lane, index: int) -> tuple[float, ...]:
        """Gives a waiter's sort key. Ageing lifts it only to the top priority that waits.

        If it went higher, an old flood would pass a light tenant. It counts only for every other grant, or
        a flood that has waited long would keep a request of a higher class behind all of it.
        """
        if self._top_priority is None:
            return ()  # A lone lane has no rival.
        waiter, priority = lane.waiters[index], float(lane.group.priority)
        if priority < self._top_priority and self._queue.ageing_counts:
            aged = (self._now - waiter.lease.arrived_at) // self._pool.settings.priority_ageing
            priority = min(self._top_priority, priority + aged)
        return -priority, lane.standing.position, *waiter.order
