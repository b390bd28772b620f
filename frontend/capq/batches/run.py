"""Runs one batch for as long as this worker holds its claim.

validating ──▶ in_progress ──▶ finalizing ──▶ completed, expired
    │               └────────▶ cancelling ──▶ cancelled
    └──▶ failed
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from time import monotonic, time

import anyio

from capq.batches import claims, finalize
from capq.batches.attempt import knows_all_keys
from capq.batches.feeder import TICK_S, Feeder
from capq.batches.helper import HelperFailed, Helpers
from capq.batches.layout import ENDED, Batch, Problem, Progress, Result, pack
from capq.batches.prepare import prepare
from capq.batches.store import BatchStore, BatchStoreError
from capq.batches.threads import Threads
from capq.frontend.exchange import Services
from capq.protocol.messages import BatchProgress

BEAT_S = 1.0
SILENCE_S = 8.0  # After this, another worker takes the batch over.
LEAVING_S = 5.0  # For the running lines of a worker that drains.
MAX_UNSAVED_BYTES = 16 << 20
REVOKED = Problem("key_revoked", "the batch was cancelled, since the key that made it was revoked")

log = logging.getLogger(__name__)


@dataclass
class Means:
    """What the runs of one worker share."""

    services: Services
    store: BatchStore
    claim_threads: Threads
    line_threads: Threads
    helpers: Helpers
    is_leaving: Callable[[], bool]
    share_of: Callable[[Batch], float]


class Run:
    def __init__(
        self, means: Means, batch: Batch, epoch: int, progress: Progress, *, is_cancelled: bool
    ) -> None:
        self._means = means
        self._store = means.store
        self._batch = batch
        self._epoch = epoch
        self._progress = progress
        self._is_cancelled = is_cancelled
        self._is_revoked = self._lacks_key()
        self._unsaved: list[Result] = []
        self._unsaved_bytes = 0
        self._saving = asyncio.Lock()
        self._writes = count(1)
        self._renewed_at = monotonic()

    async def run(self) -> None:
        """Returns once the batch has ended, or is another worker's to run.

        Raises BatchStoreError and HelperFailed.
        """
        failure: Exception | None = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._beat, tasks.cancel_scope)
            try:
                await self._advance()
            except BatchStoreError as error:
                failure = error
                with suppress(BatchStoreError):
                    await self._until_saved()
            except HelperFailed as error:
                failure = error
                # The claim shows this to the batch's owner, until a later run gets further.
                self._progress.problems = [Problem("helper_failed", f"{error}; capq will try again")]
                with suppress(BatchStoreError):
                    await self._renew()
            tasks.cancel_scope.cancel()
        if failure:
            raise failure
        if self._progress.status in ENDED:
            self._tell()
            log.info("Batch %s has ended: %s", self._batch.id, self._progress.status)
            for folder in ("open", "work"):
                await self._means.line_threads.run(self._store.clear, f"{folder}/{self._batch.path}")

    async def _advance(self) -> None:
        means, batch, threads = self._means, self._batch, self._means.claim_threads
        if not (end := await threads.run(self._store.load, f"ends/{batch.path}", Progress)):
            status = self._early_end() or await self._run_lines()
            await self._until_saved()
            if not status:
                await self._renew()
                return await threads.run(claims.give_up, self._store, batch.path, self._epoch)
            self._progress.enter("cancelling" if status == "cancelled" else "finalizing")
            end = await means.helpers.run(finalize.write_files, batch, self._progress, status)
            if status == "cancelled" and self._is_revoked:
                end.problems = [REVOKED]
            if not await self._renew():
                return None
        if cancelled_at := await threads.run(self._store.load, f"open/{batch.path}/{claims.CANCEL}", int):
            end.reached_at["cancelling"] = cancelled_at
        with anyio.CancelScope(shield=True):  # The next beat would take the end for the loss of its claim.
            self._progress = await threads.run(finalize.wind_up, self._store, batch, end)
        return None

    def _early_end(self) -> str:
        if self._is_cancelled or self._is_revoked:
            return "cancelled"
        return "expired" if time() >= self._batch.expires_at else ""

    def _lacks_key(self) -> bool:
        session, batch = self._means.services.admission.driver.session, self._batch
        return knows_all_keys(session) and session.routes.keys.was_revoked(batch.key_id, batch.tenant)

    async def _run_lines(self) -> str:
        """Gives the status with which the batch ends, or nothing if this worker leaves it."""
        means = self._means
        routes = means.services.admission.driver.session.routes
        replicas = max((len(routes.up(pool, "")) for pool in routes.pools.values()), default=1)
        work = await means.helpers.run(prepare, self._batch, replicas)
        work.progress.reached_at, self._progress = self._progress.reached_at, work.progress
        if self._progress.problems:
            return "failed"
        self._progress.enter("in_progress")
        feeder = Feeder(means.services, self._store, means.line_threads, self._batch, work, self._keep)
        try:
            while not (feeder.is_done or self._early_end() or means.is_leaving()):
                if self._unsaved_bytes < MAX_UNSAVED_BYTES and monotonic() - self._renewed_at < SILENCE_S:
                    feeder.top_up(means.share_of(self._batch))
                await anyio.sleep(TICK_S)
            with anyio.move_on_after(LEAVING_S):
                while feeder.is_running and not self._early_end():
                    feeder.stop(spares_running=True)
                    await anyio.sleep(TICK_S)
        finally:
            feeder.stop()
        return "completed" if feeder.is_done else self._early_end()

    def _keep(self, result: Result) -> None:
        self._unsaved.append(result)
        self._unsaved_bytes += len(result.text)

    async def _save(self) -> None:
        """Stores the new results. They count only then, so that no count ever falls."""
        async with self._saving:
            if segment := self._unsaved.copy():
                key = f"work/{self._batch.path}/results/{self._epoch:06}-{next(self._writes):09}"
                await self._means.claim_threads.run(self._store.put, key, pack(segment))
                del self._unsaved[: len(segment)]
                for result in segment:
                    self._progress.count(result)
                    self._unsaved_bytes -= len(result.text)

    async def _until_saved(self) -> None:
        """Waits out a store that is full or away, since the next run would run and bill those lines again."""
        while True:
            try:
                return await self._save()
            except BatchStoreError:
                if self._means.is_leaving():
                    raise
            await anyio.sleep(BEAT_S)

    async def _beat(self, scope: anyio.CancelScope) -> None:
        has_failed = False
        while True:
            self._tell()
            await anyio.sleep(BEAT_S)
            try:
                await self._save()
                if not await self._renew():
                    return scope.cancel()
                has_failed = False
            except BatchStoreError as error:
                if not has_failed:
                    log.warning("Batch %s waits for its store: %s", self._batch.id, error)
                has_failed = True

    async def _renew(self) -> bool:
        """Rewrites its claim with its progress, and says whether it still holds that."""
        claim = pack(claims.Claim(next(self._writes), self._progress))
        standing = await self._means.claim_threads.run(
            claims.renew, self._store, self._batch.path, self._epoch, claim
        )
        if standing:
            self._is_revoked = self._is_revoked or self._lacks_key()
            self._renewed_at, self._is_cancelled = monotonic(), standing.is_cancelled
        return standing is not None

    def _tell(self) -> None:
        batch, now = self._batch, self._progress
        news = BatchProgress(batch.id, batch.tenant, now.status, now.total, now.completed, now.failed)
        self._means.services.admission.driver.tell(news)
