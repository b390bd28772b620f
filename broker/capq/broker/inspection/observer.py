"""Samples the core on a timer, and shares one status among all watchers."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, Callable, Collection
from itertools import islice
from time import monotonic
from typing import NamedTuple

import anyio

from capq.broker.core.broker import Broker
from capq.broker.core.ledger import capacity_up
from capq.broker.core.pool import Pool
from capq.broker.election.standing import Standing
from capq.broker.inspection.activity import Reading, Tally, of_fleet
from capq.broker.inspection.findings import findings
from capq.broker.inspection.status import status
from capq.v1 import broker_pb2 as pb

WATCH_S = 1.0
SAMPLE_S = 2.0
RECENT_SAMPLES = 15  # the span of `recent` in the status
SMOOTHING_SAMPLES = 5  # the span of `recent` in the history
KEPT_SAMPLES = 150
MOST_POOLS_SAMPLED = 100
WHOLE_FLEET = ""


class _Point(NamedTuple):
    in_flight: int
    waiting: int
    capacity: int
    longest_wait_s: float
    change: Tally


class _Sample(NamedTuple):
    at: float
    span_s: float
    points: dict[str, _Point]  # by pool


class Observer:
    def __init__(self, core: Broker, clock: Callable[[], float] = monotonic) -> None:
        self.core = core
        self.now = clock
        self.standing = Standing()
        self._readings = deque([Reading(core, clock())], maxlen=RECENT_SAMPLES)
        self._samples: deque[_Sample] = deque(maxlen=KEPT_SAMPLES)
        self._shared: tuple[float, pb.WatchStatusResponse] | None = None
        self._closed = anyio.Event()

    async def run(self) -> None:
        """It samples while nobody looks too, so that a chart has a past when it is opened."""
        while True:
            await anyio.sleep(SAMPLE_S)
            self.sample()

    def close(self) -> None:
        """Ends every `watch`."""
        self._closed.set()

    def sample(self) -> None:
        core, readings = self.core, self._readings
        reading, old = Reading(core, self.now()), readings[-min(SMOOTHING_SAMPLES, len(readings))]
        changes, pools = reading.since(old), core.fleet.pools.values()
        waits = {pool: pool.longest_wait_s(reading.at) for pool in pools}
        points = {
            pool.name: _Point(*_load([pool]), capacity_up(pool.replicas), waits[pool], changes[pool])
            for pool in islice(pools, MOST_POOLS_SAMPLED)
        }
        capacity = capacity_up(core.fleet.replicas.values())
        points[WHOLE_FLEET] = _Point(
            *_load(pools), capacity, max(waits.values(), default=0.0), of_fleet(changes)
        )
        readings.append(reading)
        self._samples.append(_Sample(reading.at, reading.at - old.at, points))

    def history(self, pool: str) -> pb.GetHistoryResponse:
        answer, now = pb.GetHistoryResponse(), self.now()
        for at, span_s, points in self._samples:
            if point := points.get(pool):
                sample = answer.samples.add(
                    age_s=now - at, in_flight=point.in_flight, waiting=point.waiting, capacity=point.capacity
                )
                sample.longest_wait_s = point.longest_wait_s
                point.change.describe(sample.recent, span_s)
        return answer

    def status(self) -> pb.GetStatusResponse:
        core, now, old = self.core, self.now(), self._readings[0]
        answer = status(core, Reading(core, now).since(old), now - old.at, now)
        answer.leader, answer.election_trouble = self.standing.leader, self.standing.trouble
        answer.findings.extend(findings(answer))
        return answer

    async def watch(self) -> AsyncGenerator[pb.WatchStatusResponse, None]:
        """However many watch, the status is made once in `WATCH_S`."""
        while not self._closed.is_set():
            if self._shared is None or self.now() >= self._shared[0]:
                self._shared = self.now() + WATCH_S, pb.WatchStatusResponse(status=self.status())
            stale_at, answer = self._shared
            yield answer
            while (left_s := stale_at - self.now()) > 0 and not self._closed.is_set():  # timers may be early
                with anyio.move_on_after(left_s):
                    await self._closed.wait()


def _load(pools: Collection[Pool]) -> tuple[int, int]:
    return sum(len(pool.running) for pool in pools), sum(len(pool.waiting) for pool in pools)
