"""A worker's files and batches. It imports the rest, and obstore, only once there is a store to look at."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio import to_thread

from capq.apis.errors import HttpError
from capq.batches.survey import ApiSurvey
from capq.frontend.exchange import Services
from capq.frontend.own_call import OwnCall
from capq.protocol.messages import PoolRoute

if TYPE_CHECKING:
    from capq.batches.api import Api
    from capq.batches.runner import Runner

FOLDER_POLL_S, URL_POLL_S = 1.0, 2.0

log = logging.getLogger(__name__)


class BatchService:
    """Answers a worker's requests for files and batches, and looks for batches that it should run."""

    def __init__(self, kept_in: Path | None, services: Services) -> None:
        """`kept_in` is the folder for what must outlive the process, if there is one."""
        named = services.admission.settings.batches.store
        folder = Path(named).expanduser().absolute() if named else kept_in
        self._place = named if named and "://" in named else folder and folder / "batches"
        self._services = services
        self._opened: tuple[Api, Runner] | None = None
        self._opening = asyncio.Lock()
        self._news = asyncio.Event()
        self._is_stopping: Callable[[], bool] = lambda: False
        self._has_trouble = False  # Only the first failure of a row is logged.
        self._survey = ApiSurvey(services)

    def replicas_have_it(self, pool: PoolRoute, urls: list[str]) -> bool | None:
        return self._survey.may_have_it(pool, urls)

    @property
    def is_in_use(self) -> bool:
        return self._opened is not None

    async def serve(self, call: OwnCall) -> None:
        from capq.batches.store import BatchStoreError

        try:
            await (await self._open())[0].serve(call)
        except BatchStoreError as error:
            self._note_trouble(error)
            raise HttpError(
                503, "store_away", "the store of batches failed; this frontend's log says why"
            ) from None

    async def run(self, is_stopping: Callable[[], bool]) -> None:
        self._is_stopping, place = is_stopping, self._place
        admission = self._services.admission
        while place:
            self._news.clear()
            try:
                is_due = (
                    admission.settings.batches.serve != "never"
                    and admission.driver.session.routes.is_populated
                )
                if is_due and (self._opened or await _may_have_batches(place)):
                    await (await self._open())[1].look()
                    self._has_trouble = False
            except Exception as error:  # No fault of the store may end the worker's streams.
                self._note_trouble(error)
            with anyio.move_on_after(FOLDER_POLL_S if isinstance(place, Path) else URL_POLL_S):
                await self._news.wait()

    async def _open(self) -> tuple[Api, Runner]:
        if not self._place:
            cause = "this frontend has no folder for batches; give it --run-dir, or `frontend.batches.store`"
            raise HttpError(501, "no_store", cause)
        async with self._opening:
            if not self._opened:
                # On the event loop, these imports would stall the streams.
                for module in ("capq.batches.api", "capq.batches.runner"):
                    await to_thread.run_sync(import_module, module)
                from capq.batches.api import Api, mark_of_store
                from capq.batches.runner import Runner
                from capq.batches.store import BatchStore

                store = await to_thread.run_sync(BatchStore, self._place, abandon_on_cancel=True)
                mark = await to_thread.run_sync(mark_of_store, store, abandon_on_cancel=True)
                api = Api(self._services.admission, store, mark, self._news.set)
                self._opened = api, Runner(self._services, store, self._is_leaving)
                if isinstance(self._place, Path):
                    log.info(
                        "Batches are kept in %s. Only frontends that share it can serve them", self._place
                    )
            return self._opened

    def _is_leaving(self) -> bool:
        is_off = self._services.admission.settings.batches.serve == "never"
        return is_off or self._is_stopping() or self._services.drain.is_on

    def _note_trouble(self, error: Exception) -> None:
        if not self._has_trouble:
            log.warning("The store of batches failed: %s", error)
        self._has_trouble = True


async def _may_have_batches(place: Path | str) -> bool:
    return isinstance(place, str) or await to_thread.run_sync(place.exists, abandon_on_cancel=True)
