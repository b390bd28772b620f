"""Sends a batch's lines in their order, a few ahead of the broker's grants, until each has a result.

The models go one after another, so that those which share a device swap once. A model that cannot be served
keeps trying with the lines that it has open, and the next goes ahead of it meanwhile.
"""

from __future__ import annotations

import asyncio
import random
from collections import Counter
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
MAX_WAITING = 32  # Of each batch, besides those whose model cannot be served.
MAX_OPEN_LINES, MAX_OPEN_BYTES = 2048, 64 << 20  # Of all of a worker's batches.
MAX_BREAKS = 4
BREAKS_OF_SUSPECT = 2
FIRST_PAUSE_S, MAX_PAUSE_S, MAX_ADVISED_PAUSE_S = 0.5, 8.0, 60.0
ENGINE_START_S = 900.0


@dataclass(eq=False)
class _OpenLine:
    index: int
    model: int  # Its place in `WorkLeft.left`.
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
        self._left = {model: indexes[::-1] for model, indexes in enumerate(work.left)}
        self._offsets = work.offsets
        self._keep = keep
        self._began_at = monotonic()
        self._open: dict[_OpenLine, asyncio.Task[None]] = {}
        self._pausing: dict[asyncio.Event, _OpenLine] = {}  # The longest first.
        self._turned_away: set[int] = set()  # The models that were refused a line since their last result.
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
        for ended in [line for line, task in self._open.items() if task.done()]:
            self._open.pop(ended).result()
        down = self._models_down()
        room = MAX_WAITING - sum(not (line.is_running or line.model in down) for line in self._open)
        room = min(room, max(1, int(share * MAX_OPEN_LINES)) - len(self._open))
        free_bytes = share * MAX_OPEN_BYTES - sum(line.size for line in self._open)
        while room > 0 and free_bytes > 0 and (line := self._next_line(down)):
            self._open[line] = asyncio.create_task(self._run(line))
            room, free_bytes = room - 1, free_bytes - line.size

    def stop(self, *, spares_running: bool = False) -> None:
        for line, task in self._open.items():
            if task.done() and not task.cancelled():
                task.exception()  # Its line has no result, so whoever goes on runs it again.
            elif not (spares_running and line.is_running):
                task.cancel()

    def _models_down(self) -> set[int]:
        """Finds the models to pass over. One line may be refused for its own sake, so many must be open."""
        idle = self._turned_away - {line.model for line in self._open if line.is_running}
        counts = Counter(line.model for line in self._open if line.model in idle)
        return {model for model in idle if counts[model] >= MAX_WAITING or model not in self._left}

    def _next_line(self, down: set[int]) -> _OpenLine | None:
        """Takes a line of the first model that has one left and is not down."""
        if (model := next((each for each in self._left if each not in down), None)) is None:
            return None
        index = self._left[model].pop()
        if not self._left[model]:
            del self._left[model]
        return _OpenLine(index, model, self._offsets[index + 1] - self._offsets[index])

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
                if attempt.head.status != 429:  # A tenant's limits would hold its other models back too.
                    self._turned_away.add(line.model)
                await self._pause(line, max(pause_s, min(attempt.retry_after_s, MAX_ADVISED_PAUSE_S)))
                pause_s = min(2 * pause_s, MAX_PAUSE_S)
        custom_id = msgspec.json.decode(name, type=str)
        self._keep(results.answered(batch, line.index, custom_id, attempt.head.status, attempt.body))
        self._turned_away.discard(line.model)
        # What has ended may have been what its tenant's `max_concurrent` counted.
        pauses = (pause for pause, each in self._pausing.items() if each.model not in self._turned_away)
        if longest := next(pauses, None):
            self._wake(longest)

    def _may_lack_models(self) -> bool:
        """Says whether an engine may be starting. After a host's restart, capq is up long before they are."""
        routes = self._services.admission.driver.session.routes
        urls = (url for pool in routes.pools.values() if not pool.provider for url in pool.replicas)
        is_recent = monotonic() - self._began_at < ENGINE_START_S
        return is_recent and any(routes.replicas[url].is_unheard for url in urls)

    async def _pause(self, line: _OpenLine, seconds: float) -> None:
        self._pausing[woken := asyncio.Event()] = line
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds * random.uniform(1, 1.5)):
                    await woken.wait()
        finally:
            self._wake(woken)

    def _wake(self, pause: asyncio.Event) -> None:
        self._pausing.pop(pause, None)
        pause.set()
