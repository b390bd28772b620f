"""The usual rule for overflow, as a baseline: spill while a fixed count of requests is open."""

from __future__ import annotations

from collections.abc import Sequence

from capq.sim.broker_router import BrokerRouter
from capq.sim.hardware import Hardware
from capq.sim.score import SimulatedRequest


class FixedCountRouter(BrokerRouter):
    """Has capq place what stays in the fleet. The count is of the whole fleet, and includes its waiters."""

    def __init__(self, fleet: Sequence[Hardware], most_open: int) -> None:
        super().__init__(fleet)
        self._room = most_open

    def arrived(self, request: SimulatedRequest, now: float) -> None:
        if self._room:
            self._room -= 1
            super().arrived(request, now)
        else:
            self.spilled.append(request)

    def done(self, request: SimulatedRequest, now: float) -> None:
        self._room += 1
        super().done(request, now)
