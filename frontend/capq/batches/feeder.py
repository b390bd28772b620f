"""Sends a batch's lines in their order, a few ahead of the broker's grants, until each has a result."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from time import monotonic

import msgspec

from capq.batches import parts, results
from capq.batches.attempt import Attempt, Verdict
from capq.batches.layout import Batch, Result
from capq.batches.prepare import WorkLeft
from capq.batches.store import BatchStore
from capq.batches.threads import Threads
from capq.frontend.exchange import Services

TICK_S = 0.02
MAX_WAITING = 32  # Of each batch.
MAX_OPEN_LINES, MAX_OPEN_BYTES = 2048, 64 << 20  # Of all of a worker's batches.
MAX_BREAKS = 4
BREAKS_OF_SUSPECT = 2
FIRST_PAUSE_S, MAX_PAUSE_S, MAX_ADVISED_PAUSE_S = 0.5, 8.0, 60.0
ENGINE_START_S = 900.0


@dataclass(eq=False)
class _OpenLine:
    index: int
    size: int
    attempt: Attempt | None = None

    @property
    def is_running(self) -> bool:
        return bool(self.attempt and self.attempt.is_running)


class Feeder:
    def __init__(
        self,
        services: Services,
        store: BatchStore,
        threads: Threads,
        batch: Batch,
        work: WorkLeft,
        keep: Callable[[Result], None],
    ) -> None:
        self._services = services
        self._store = store
        self._threads = threads
        self._batch = batch
        self._left, self._offsets = work.left[::-1], work.offsets
        self._keep = keep
        self._began_at = monotonic()
        self._open: dict[_OpenLine, asyncio.Task[None]] = {}
        self._pausing: dict[asyncio.Event, None] = {}  # The longest first.
        # Lines that were beside several failures run one at a time, so that only the cause has more of them.
        self._suspects = asyncio.Lock()

    @property
    def is_done(self) -> bool:
        return not (self._left or self._open)

    @property
    def is_running(self) -> bool:
        return any(line.is_running for line in self._open)

    def top_up(self, share: float) -> None:
        """Opens more lines, within its share of the worker's bounds. Raises what a line has raised."""
        for line in [line for line, task in self._open.items() if task.done()]:
            self._open.pop(line).result()
        room = MAX_WAITING - sum(not line.is_running for line in self._open)
        room = min(room, max(1, int(share * MAX_OPEN_LINES)) - len(self._open))
        free_bytes = share * MAX_OPEN_BYTES - sum(line.size for line in self._open)
        while self._left and room > 0 and free_bytes > 0:
            index = self._left.pop()
            line = _OpenLine(index, self._offsets[index + 1] - self._offsets[index])
            self._open[line] = asyncio.create_task(self._run(line))
            room, free_bytes = room - 1, free_bytes - line.size

    def stop(self, *, spares_running: bool = False) -> None:
        for line, task in self._open.items():
            if task.done() and not task.cancelled():
                task.exception()  # Its line has no result, so whoever goes on runs it again.
            elif not (spares_running and line.is_running):
                task.cancel()

    async def _run(self, line: _OpenLine) -> None:
        batch, start = self._batch, self._offsets[line.index]
        folder = f"work/{batch.path}/lines"
        record = await self._threads.run(parts.read, self._store, folder, start, start + line.size)
        name, _, body = record.partition(b"\n")
        del record
        breaks, pause_s = 0, FIRST_PAUSE_S
        while True:
            attempt = line.attempt = Attempt()
            async with self._suspects if breaks >= BREAKS_OF_SUSPECT else nullcontext():
                await attempt.run(self._services, batch, results.request_id(batch, line.index), body)
            breaks += attempt.verdict is Verdict.BROKEN
            is_early = attempt.head.status == 404 and self._may_lack_models()
            if (attempt.verdict is Verdict.FINAL and not is_early) or breaks == MAX_BREAKS:
                break
            if attempt.verdict is Verdict.BROKEN:
                await asyncio.sleep(FIRST_PAUSE_S * 2 ** (breaks - 1) * random.uniform(1, 1.5))
            else:
                await self._pause(max(pause_s, min(attempt.retry_after_s, MAX_ADVISED_PAUSE_S)))
                pause_s = min(2 * pause_s, MAX_PAUSE_S)
        custom_id = msgspec.json.decode(name, type=str)
        self._keep(results.answered(batch, line.index, custom_id, attempt.head.status, attempt.body))
        if self._pausing:  # What has ended may have been what its tenant's `max_concurrent` counted.
            self._wake(next(iter(self._pausing)))

    def _may_lack_models(self) -> bool:
        """After a host's restart, capq is up long before its engines have told their models."""
        routes = self._services.admission.driver.session.routes
        urls = (url for pool in routes.pools.values() if not pool.provider for url in pool.replicas)
        is_recent = monotonic() - self._began_at < ENGINE_START_S
        return is_recent and any(routes.replicas[url].is_unheard for url in urls)

    async def _pause(self, seconds: float) -> None:
        self._pausing[woken := asyncio.Event()] = None
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds * random.uniform(1, 1.5)):
                    await woken.wait()
        finally:
            self._wake(woken)

    def _wake(self, pause: asyncio.Event) -> None:
        self._pausing.pop(pause, None)
        pause.set()
