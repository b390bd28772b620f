"""Remembers when to bring each parked waiter back.

In a large fleet, hundreds of waiters may each be held for one engine. Unless they were parked, they would be
costed at every event, and would keep a round from reaching the waiters behind them.
"""

from __future__ import annotations

import heapq
import math
from typing import Final

from capq.broker.core.placement.plan import Hold
from capq.broker.core.placement.rank import Rank
from capq.broker.core.queue.lanes import Waiter

MAX_PARKED_S: Final = 2.0  # Timers are never cancelled, so this bounds how many there are.


class Parking:
    """Unparks a waiter when its time has come, or when the rank that it waits for has less to do."""

    def __init__(self) -> None:
        self._timers: list[tuple[float, int, Waiter]] = []
        self._parked: dict[Waiter, tuple[float, Rank | None]] = {}
        self._by_rank: dict[Rank, list[Waiter]] = {}

    @property
    def wake_at(self) -> float:
        return self._timers[0][0] if self._timers else math.inf

    def add(self, waiter: Waiter, hold: Hold, now: float) -> None:
        until, rank = min(hold.until, now + MAX_PARKED_S), hold.rank if hold.awaits_rank else None
        self._parked[waiter] = until, rank
        heapq.heappush(self._timers, (until, id(waiter), waiter))
        if rank:
            self._by_rank.setdefault(rank, []).append(waiter)

    def wake(self, rank: Rank) -> None:
        """Brings back all that wait for a rank."""
        for waiter in self._by_rank.pop(rank, ()):
            self._unpark(waiter)

    def wake_due(self, now: float) -> list[Rank]:
        """Brings back those whose time has come, and returns the ranks that they waited for."""
        timers, ranks = self._timers, []
        while timers:
            at, _, waiter = timers[0]
            until, rank = self._parked.get(waiter, (None, None))
            if until == at > now:
                break
            heapq.heappop(timers)
            if until == at:
                self._unpark(waiter)
                ranks += [rank] if rank else []
        return ranks

    def _unpark(self, waiter: Waiter) -> None:
        if self._parked.pop(waiter, None):
            waiter.lane.unpark(waiter)
