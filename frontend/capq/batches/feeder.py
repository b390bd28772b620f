"""Sends a batch's lines in their order, a few ahead of the broker's grants, until each has a result.

The models take turns, so that those which share a device swap seldom. A turn lasts until the model has no
line left, or until the batch has had no result for a while, whatever the cause. The model then goes last, and
its open lines keep trying.
"""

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
MAX_WAITING = 32  # Of each batch, besides those of models that were passed over.
MAX_OPEN_LINES, MAX_OPEN_BYTES = 2048, 64 << 20  # Of all of a worker's batches.
MAX_BREAKS = 4
BREAKS_OF_SUSPECT = 2
FIRST_PAUSE_S, MAX_PAUSE_S, MAX_ADVISED_PAUSE_S = 0.5, 8.0, 60.0
ENGINE_START_S = 900.0
MIN_PATIENCE_S, MAX_PATIENCE_S = 10.0, 300.0  # How long a turn lasts without a result.


@dataclass(eq=False)
class _OpenLine:
    index: int
    model: int  # Its place in `WorkLeft.left`.
    size: int
    attempt: Attempt | None = None

    @property
    def is_running(self) -> bool:
        return bool(self.attempt and self.attempt.is_running)

    @property
    def is_limited(self) -> bool:
        return bool(self.attempt and self.attempt.is_limited)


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
        self._left = {model: indexes[::-1] for model, indexes in enumerate(work.left)}  # In turn.
        self._offsets = work.offsets
        self._keep = keep
        self._began_at = self._result_at = self._waits_since = monotonic()
        self._patience_s = MIN_PATIENCE_S
        self._open: dict[_OpenLine, asyncio.Task[None]] = {}
        self._pausing: dict[asyncio.Event, _OpenLine] = {}  # The longest first.
        self._passed_over: set[int] = set()  # Their lines keep no other model from starting.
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
        if all(line.is_limited for line in self._open if line.model not in self._passed_over):
            self._waits_since = monotonic()  # Another model would meet the same limits.
        elif self._left and monotonic() - self._waits_since > self._patience_s:
            self._pass_turn()
        while self._left and self._fill_turn(share):
            pass

    def stop(self, *, spares_running: bool = False) -> None:
        for line, task in self._open.items():
            if task.done() and not task.cancelled():
                task.exception()  # Its line has no result, so whoever goes on runs it again.
            elif not (spares_running and line.is_running):
                task.cancel()

    def _pass_turn(self) -> None:
        self._passed_over, self._waits_since = {line.model for line in self._open}, monotonic()
        if (model := next(iter(self._left))) in self._passed_over:
            self._left[model] = self._left.pop(model)

    def _fill_turn(self, share: float) -> bool:
        """Opens lines of the model whose turn it is, and says whether it has none left."""
        model, left = next(iter(self._left.items()))
        self._passed_over.discard(model)
        current = [line for line in self._open if line.model not in self._passed_over]
        room = MAX_WAITING - sum(not line.is_running for line in current)
        # It may stall with all that it has open, so it leaves half of the bounds' rest to later models.
        weight = 2 if len(self._left) > 1 else 1
        charged = [*self._open, *current * (weight - 1)]
        free_lines = share * MAX_OPEN_LINES - len(charged)
        free_bytes = share * MAX_OPEN_BYTES - sum(line.size for line in charged)
        while left and room > 0 and (not current or (free_lines >= 1 and free_bytes > 0)):
            index = left.pop()
            current.append(line := _OpenLine(index, model, self._offsets[index + 1] - self._offsets[index]))
            self._open[line] = asyncio.create_task(self._run(line))
            room, free_lines, free_bytes = room - 1, free_lines - weight, free_bytes - weight * line.size
        if not left:
            del self._left[model]
        return not left

    async def _run(self, line: _OpenLine) -> None:
        batch, start = self._batch, self._offsets[line.index]
        folder = f"work/{batch.path}/lines"
        record = await self._threads.run(parts.read, self._store, folder, start, start + line.size)
        name, _, body = record.partition(b"\n")
        del record
        breaks, pause_s = 0, FIRST_PAUSE_S
        while True:
            attempt = line.attempt = Attempt()
            tried_at = monotonic()
            async with self._suspects if breaks >= BREAKS_OF_SUSPECT else nullcontext():
                await attempt.run(self._services, batch, results.request_id(batch, line.index), body)
            breaks += attempt.verdict is Verdict.BROKEN
            is_early = attempt.head.status == 404 and self._may_lack_models()
            if (attempt.verdict is Verdict.FINAL and not is_early) or breaks == MAX_BREAKS:
                break
            if attempt.verdict is Verdict.BROKEN:
                await asyncio.sleep(FIRST_PAUSE_S * 2 ** (breaks - 1) * random.uniform(1, 1.5))
            else:
                await self._pause(line, max(pause_s, min(attempt.retry_after_s, MAX_ADVISED_PAUSE_S)))
                pause_s = min(2 * pause_s, MAX_PAUSE_S)
        custom_id = msgspec.json.decode(name, type=str)
        self._keep(results.answered(batch, line.index, custom_id, attempt.head.status, attempt.body))
        self._note_result(line.model, tried_at)
        # What has ended may have been what its tenant's `max_concurrent` counted, or what filled its model.
        pauses = (pause for pause, e in self._pausing.items() if e.is_limited or e.model == line.model)
        if longest := next(pauses, None):
            self._wake(longest)

    def _note_result(self, model: int, tried_at: float) -> None:
        """Learns how long slow wakes and long answers keep the batch silent, so that they end few turns."""
        silence_s = monotonic() - max(self._result_at, tried_at)
        self._patience_s = min(max(self._patience_s, 2 * silence_s), MAX_PATIENCE_S)
        self._result_at = self._waits_since = monotonic()
        if model == next(iter(self._left), None):  # It is served, so earlier models' last lines may be stuck.
            self._passed_over = {line.model for line in self._open} - {model}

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
