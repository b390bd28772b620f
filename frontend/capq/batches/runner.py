"""Watches the open batches, and claims those that no worker runs."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from time import monotonic, time

from capq.batches import claims
from capq.batches.helper import HelperFailed, Helpers
from capq.batches.layout import Batch
from capq.batches.run import SILENCE_S, Means, Run
from capq.batches.store import BatchStore, BatchStoreError
from capq.batches.threads import Threads
from capq.batches.tidy import tidy
from capq.frontend.exchange import Services

MAX_RUNS, MAX_RUNS_OF_TENANT = 64, 4  # In one worker. Later batches wait their turn, as `validating`.
TIDY_S = 3600.0
MAX_RETRY_S = 300.0

log = logging.getLogger(__name__)


class Runner:
    def __init__(self, services: Services, store: BatchStore, is_leaving: Callable[[], bool]) -> None:
        self._store = store
        self._threads = Threads(8)
        self._means = Means(
            services, store, self._threads, Threads(4), Helpers(store), is_leaving, self._share_of
        )
        self._batches: dict[str, Batch] = {}  # The open ones. These four go by `OWNER/ID`.
        self._heard: dict[str, tuple[object, float]] = {}  # The last beat, and when it was first seen.
        self._running: set[str] = set()
        self._helper_failures: dict[str, int] = {}
        self._runs_of: Counter[str] = Counter()  # By tenant.
        self._tidying: asyncio.Task[None] | None = None
        self._tidy_at = 0.0

    async def look(self) -> None:
        """Lists the open batches, and claims those whose holder has left or is silent.

        Raises BatchStoreError.
        """
        standings, now = await self._threads.run(claims.standings, self._store), monotonic()
        standings = {path: each for path, each in standings.items() if each.is_open}
        self._batches = {path: each for path, each in self._batches.items() if path in standings}
        self._helper_failures = {path: n for path, n in self._helper_failures.items() if path in standings}
        heard, self._heard = self._heard, {}
        for path, standing in standings.items():
            beat, since = heard.get(path, (None, now))
            self._heard[path] = standing.last_beat, since if beat == standing.last_beat else now
        for path in sorted(standings, key=lambda each: each.partition("/")[2]):  # The oldest first.
            # Each try leaves a claim behind, and a worker whose helper works should get the batch first.
            patience_s = min(SILENCE_S * max(1, self._helper_failures.get(path, 0)), MAX_RETRY_S)
            is_unheld = standings[path].is_free or now - self._heard[path][1] >= patience_s
            if is_unheld and path not in self._running:
                await self._claim(path, standings[path])
        if now >= self._tidy_at:
            self._tidy_at, self._tidying = now + TIDY_S, asyncio.create_task(self._tidy())

    async def _claim(self, path: str, standing: claims.Standing) -> None:
        batch = self._batches.get(path) or await self._threads.run(self._store.load, f"batches/{path}", Batch)
        if not batch:
            return
        self._batches[path], epoch = batch, standing.epoch + 1
        has_room = len(self._running) < MAX_RUNS and self._runs_of[batch.tenant] < MAX_RUNS_OF_TENANT
        if self._means.is_leaving() or not (has_room or standing.is_cancelled or time() >= batch.expires_at):
            return
        if progress := await self._threads.run(claims.take, self._store, path, epoch):
            log.info("%s batch %s", "Taking over" if standing.epoch else "Starting", batch.id)
            self._running.add(path)
            self._runs_of[batch.tenant] += 1
            run = Run(self._means, batch, epoch, progress, is_cancelled=standing.is_cancelled)
            self._means.services.admission.start_task(self._run(batch, run))

    async def _run(self, batch: Batch, run: Run) -> None:
        """Runs a batch. After a failure its claim falls silent, so it is tried again, here or elsewhere."""
        try:
            await run.run()
        except BatchStoreError as error:
            log.warning("Batch %s will be tried again, since its store failed: %s", batch.id, error)
        except HelperFailed as error:
            self._helper_failures[batch.path] = self._helper_failures.get(batch.path, 0) + 1
            advice = "If capq was replaced while this frontend ran, restart it"
            log.warning("Batch %s will be tried again, since %s. %s", batch.id, error, advice)
        except Exception:
            log.exception("Running batch %s failed", batch.id)
        finally:
            self._running.discard(batch.path)
            self._runs_of -= Counter([batch.tenant])

    def _share_of(self, batch: Batch) -> float:
        """Tenants get equal shares of the worker, and a tenant's batches equal shares of that."""
        return 1 / (len(self._runs_of) * self._runs_of[batch.tenant])

    async def _tidy(self) -> None:
        try:
            await self._threads.run(tidy, self._store)
        except BatchStoreError as error:
            log.warning("Expired files could not be removed: %s", error)
