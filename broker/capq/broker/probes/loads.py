"""Reads the load of engines that have requests, and tests those that are silent.

An idle engine's load comes with its facts, so it costs nothing more.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable
from time import monotonic

import aiohttp
import anyio
from anyio.abc import TaskGroup

from capq.broker.core import Broker, ReplicaView
from capq.broker.probes.http_probe import Test, read_load, send_test
from capq.engines import engine_named

ROUND_S = 0.25  # An engine whose capacity is being learned is read in every round.
USUAL_S = 1.0
SELDOM_S = 10.0  # For an engine that a read disturbs, or that has told nothing.
READS_IN_A_ROUND = 25  # This bounds the broker's work. In a large fleet, each engine is read less often.


class LoadReader:
    def __init__(self, core: Broker, on_result: Callable[[], object], http: aiohttp.ClientSession) -> None:
        self._core = core
        self._on_result = on_result
        self._http = http
        self._read_at: dict[str, float] = {}  # By URL. It lies in the future for one that is to rest.
        self._being_tested: set[tuple[str, int]] = set()  # By URL and rank.

    async def run(self) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                await anyio.sleep(ROUND_S)
                for url in self._due(monotonic()):
                    self._read_at[url] = math.inf
                    tasks.start_soon(self._read, url, tasks)

    def _due(self, now: float) -> list[str]:
        """Chooses the engines to read in this round, the most overdue first."""
        wanted = self._core.views.to_read()
        self._read_at = {url: at for url, at in self._read_at.items() if url in wanted or at > now}
        due_at = {
            url: self._read_at.get(url, 0.0) + (0.0 if is_urgent else USUAL_S - ROUND_S)
            for url, is_urgent in wanted.items()
        }
        return heapq.nsmallest(
            READS_IN_A_ROUND, (url for url in due_at if due_at[url] <= now), due_at.__getitem__
        )

    async def _read(self, url: str, tasks: TaskGroup) -> None:
        replica, rest_s = self._core.views.replica(url, monotonic()), SELDOM_S
        if replica and (engine := engine_named(replica.facts.engine)).read_load:
            try:
                load = await read_load(self._http, replica)
            except TimeoutError:
                load = None
            self._core.load_read(url, load, monotonic())
            self._on_result()
            if (replica := self._core.views.replica(url, monotonic())) and replica.load:
                rest_s = SELDOM_S if engine.is_disturbed_by_reads(replica.facts) else 0.0
                for rank in replica.ranks_to_test:
                    if (url, rank) not in self._being_tested:
                        self._being_tested.add((url, rank))
                        tasks.start_soon(self._test, replica, rank)
        self._read_at[url] = monotonic() + rest_s

    async def _test(self, replica: ReplicaView, rank: int) -> None:
        if (test := await send_test(self._http, replica, rank)) is not Test.FAILED:
            self._core.tested(replica.url, rank, monotonic(), was_refused=test is Test.REFUSED)
            self._on_result()
        self._being_tested.remove((replica.url, rank))
