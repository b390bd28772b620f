"""Keeps the run-time changes of a broker that takes part in no election, as a file in its run dir."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import anyio
from anyio import to_thread

from capq.broker.changes.record import Unreadable
from capq.broker.changes.storage import Stored, StoreError
from capq.broker.changes.stored import StoredChanges
from capq.broker.overlay import Overlay
from capq.net.files import replace_file

FILE_NAME = "changes.json"
SYNC_S = 1.0


class ChangesInFolder(StoredChanges):
    max_record_bytes = 64 << 20

    def __init__(self, folder: Path, overlay: Overlay, on_restored: Callable[[], object]) -> None:
        self._path = folder / FILE_NAME
        super().__init__(_RecordFile(self._path), overlay, lambda: True, on_restored)

    async def run(self) -> None:
        """Keeps the file up to date, since reloads and discovery drop changes, and someone may delete it."""
        while True:
            await anyio.sleep(SYNC_S)
            with suppress(StoreError, Unreadable, OSError):
                if not await anyio.Path(self._path).exists():
                    self._stored = None
                await self.repair()


class _RecordFile:
    """A record with one writer, which needs no versions."""

    def __init__(self, path: Path) -> None:
        self._path = path

    async def read(self) -> Stored:
        try:
            return Stored(await anyio.Path(self._path).read_bytes(), "")
        except FileNotFoundError:
            return Stored(b"", "")
        except OSError as error:
            raise StoreError(f"cannot read {self._path}: {error.strerror}") from None

    async def write(self, data: bytes, version: str) -> bool:
        try:
            await to_thread.run_sync(self._replace, data)
        except OSError as error:
            raise StoreError(f"cannot write {self._path}: {error.strerror}") from None
        return True

    def _replace(self, data: bytes) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # The record may hold keys.
        replace_file(self._path, data)
