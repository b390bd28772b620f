"""Held waiters that most events cannot help. They leave their lane, so that dispatch does not look at them.

In a large fleet hundreds may each wait for one engine. They would otherwise be costed at every event,
and would keep dispatch from reaching the waiters behind them.
"""

from __future__ import annotations

import heapq
import math
from typing import TYPE_CHECKING

from capq.broker.core.placement.rank import Rank

if TYPE_CHECKING:
    from capq.broker.core.ledger import Lease

LONGEST_S = 2.0  # timers are never cancelled, so this bounds how many there are


class Parking:
    def __init__(self) -> None:
        self._timers: list[tuple[float, int, Lease]] = []
        self._parked: dict[Lease, tuple[float, Rank | None]] = {}

    def park(
        self, lease: Lease, until: float, now: float, rank: Rank | None = None, work: float = 0
    ) -> float:
        """Until a time, or until a rank changes. Returns when `tick` is due."""
        assert lease.pool
        lease.pool.park(lease)
        until = min(until, now + LONGEST_S)
        self._parked[lease] = until, rank
        heapq.heappush(self._timers, (until, id(lease), lease))
        if rank:
            rank.parked.append(lease)
            rank.promised += work
        return until

    def changed(self, rank: Rank) -> None:
        leases, rank.parked, rank.promised = rank.parked, [], 0.0
        for lease in leases:
            self._unpark(lease)

    def tick(self, now: float) -> float:
        """Returns when it is due next."""
        timers = self._timers
        while timers:
            at, _, lease = timers[0]
            until, rank = self._parked.get(lease, (None, None))
            if until == at > now:
                return at
            heapq.heappop(timers)
            if until == at:
                self._unpark(lease)
                if rank:
                    self.changed(rank)
        return math.inf

    def _unpark(self, lease: Lease) -> None:
        if self._parked.pop(lease, None) and lease.pool:
            lease.pool.unpark(lease)
