"""Keeps a worker's unstored usage on disk while the broker is slow to store it, and sends what others left.

Each worker has a folder, named after its session, that it holds locked. Whoever can lock such a folder opens
that session again, sends its reports, and deletes it. The serials see to it that nothing is counted twice.
"""

from __future__ import annotations

import logging
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from time import time

import anyio
import msgspec
from anyio import to_thread

from capq.net.files import replace_file
from capq.net.locks import try_lock
from capq.protocol.messages import UsageReport
from capq.session.connector import Transport
from capq.session.driver import SessionDriver
from capq.session.machine import Session

FILE_NAME = "usage.json"
VERSION = 1
SAVE_S = 0.5
OVERDUE_S = 1.5  # While all is well, usage is stored and confirmed sooner.
LOOK_S = 2.0

log = logging.getLogger(__name__)


class _Saved(msgspec.Struct):
    version: int
    reports: list[UsageReport]


class UsageSpool:
    def __init__(self, root: Path | None, session: Session, transport: Transport) -> None:
        self._root = root
        self._session = session
        self._transport = transport
        self._own_lock = ExitStack()
        self._has_folder = False
        self._saved: list[UsageReport] = []
        self._unreadable: set[Path] = set()

    async def run(self) -> None:
        """Runs until it is cancelled, and then leaves what is still unstored to the next worker."""
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._send_leftovers)
                while True:
                    await anyio.sleep(SAVE_S)
                    with suppress(OSError):
                        await self._save()
        finally:
            with anyio.CancelScope(shield=True), self._own_lock:
                await self._save_for_good()

    async def _save_for_good(self) -> None:
        requests = sum(each.requests for each in self._session.usage.all())
        try:
            await self._save(is_last=True)
            if requests:
                log.warning(
                    "The usage of %d requests is not stored yet. It is kept in %s", requests, self._root
                )
        except OSError as error:
            log.error("The usage of %d requests is lost, since it cannot be kept: %s", requests, error)

    async def _save(self, *, is_last: bool = False) -> None:
        usage = self._session.usage
        is_caught_up = usage.is_empty or (not is_last and time() - usage.oldest_at <= OVERDUE_S)
        reports = [] if is_caught_up else usage.all()
        if reports != self._saved or (is_last and reports):  # The file may have been deleted since.
            if not self._root:
                raise OSError("there is no run dir")
            await to_thread.run_sync(self._replace, self._root / self._session.id, reports)
            self._saved = reports

    def _replace(self, folder: Path, reports: list[UsageReport]) -> None:
        if not reports:
            shutil.rmtree(folder, ignore_errors=True)
            self._own_lock.close()
            self._has_folder = False
            return
        if not (self._has_folder and folder.exists()):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._has_folder = try_lock(folder, self._own_lock)
        replace_file(folder / FILE_NAME, msgspec.json.encode(_Saved(VERSION, reports)))

    async def _send_leftovers(self) -> None:
        while root := self._root:
            if self._session.stream:
                for path in await to_thread.run_sync(
                    lambda: list(root.glob(f"*/{FILE_NAME}")), abandon_on_cancel=True
                ):
                    with ExitStack() as lock, suppress(OSError):
                        is_own = path.parent.name == self._session.id
                        if not is_own and path not in self._unreadable and try_lock(path.parent, lock):
                            await self._send(path)
            await anyio.sleep(LOOK_S if self._session.stream else SAVE_S / 5)

    async def _send(self, path: Path) -> None:
        try:
            saved = msgspec.json.decode(await anyio.Path(path).read_bytes(), type=_Saved)
            if saved.version != VERSION:
                raise msgspec.DecodeError(f"it is in format {saved.version}")
        except msgspec.MsgspecError as error:
            self._unreadable.add(path)
            log.error("The usage in %s is left alone, and not sent: %s", path, error)
            return
        driver = SessionDriver(self._transport, "wait", frontend=False)
        driver.session.stand_in_for(path.parent.name, saved.reports, generation=int(time()))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(driver.connector.run)
            while not driver.session.usage.is_empty:
                await anyio.sleep(SAVE_S / 5)
            await driver.connector.leave()
            tasks.cancel_scope.cancel()
        await to_thread.run_sync(shutil.rmtree, path.parent)
        log.info("Sent the usage that an earlier worker had left in %s", path.parent)
