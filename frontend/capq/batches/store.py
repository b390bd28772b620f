"""Objects by their keys, in a folder or in object storage. Every call blocks."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import msgspec
from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import LocalStore, ObjectStore, from_url

if TYPE_CHECKING:
    from obstore.store import RetryConfig

T = TypeVar("T")

# The default of three minutes would outlast a claim, and every client's patience.
_RETRIES: RetryConfig = {"max_retries": 3, "retry_timeout": timedelta(seconds=5)}
MAX_RESERVE_BYTES = 2 << 30


class BatchStoreError(Exception):
    """The store has failed, or lacks something that it should have."""


class Entry(NamedTuple):
    size: int
    version: str  # It changes with each write.


class BatchStore:
    def __init__(self, place: Path | str) -> None:
        """`place` is a folder, or a URL such as `s3://bucket/prefix`."""
        self.place = place
        self._objects: ObjectStore
        with _translated():
            if isinstance(place, Path):
                place.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._objects = LocalStore(place, automatic_cleanup=True)
            else:
                self._objects = from_url(place, retry_config=_RETRIES)

    def put(self, key: str, data: bytes) -> None:
        with _translated():
            self._objects.put(key, data, use_multipart=False)
            self._secure(key)

    def create(self, key: str, data: bytes) -> bool:
        """Writes an object unless it exists, and says whether it did. Of several who try, one does."""
        with _translated():
            try:
                self._objects.put(key, data, mode="create", use_multipart=False)
            except AlreadyExistsError:
                return False
            self._secure(key)
        return True

    def get(self, key: str) -> bytes | None:
        with _translated(), suppress(FileNotFoundError):
            return bytes(self._objects.get(key).bytes())
        return None

    def get_range(self, key: str, start: int, end: int) -> bytes:
        with _translated():
            return bytes(self._objects.get_range(key, start=start, end=end))

    def load(self, key: str, kind: type[T]) -> T | None:
        """Decodes an object. One that a power cut has left unfinished counts as missing."""
        with suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(self.get(key) or b"", type=kind)
        return None

    def under(self, folder: str) -> dict[str, Entry]:
        """Lists the objects at any depth below a folder, sorted, by their keys from there."""
        with _translated():
            return {
                each["path"][len(folder) + 1 :]: Entry(each["size"], each["e_tag"] or "")
                for each in sorted(self._objects.list(folder).collect(), key=lambda each: each["path"])
            }

    def delete(self, key: str) -> None:
        with _translated(), suppress(FileNotFoundError):
            self._objects.delete(key)

    def clear(self, folder: str) -> None:
        for name in self.under(folder):
            self.delete(f"{folder}/{name}")

    def keep_mark(self, mark: str) -> None:
        """Restores a store that was deleted while in use. With a new mark, it would disown what comes now."""
        if self.get("mark") is None:
            if isinstance(self.place, Path):
                with _translated():
                    self.place.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.create("mark", mark.encode())

    def has_room(self, size: int) -> bool:
        """Keeps a tenth of a disk free, up to a limit, for results and for whatever else is on it."""
        if not isinstance(self.place, Path):
            return True
        with _translated():
            disk = shutil.disk_usage(self.place)
        return disk.free - size >= min(MAX_RESERVE_BYTES, disk.total // 10)

    def _secure(self, key: str) -> None:
        """Makes a local object private and durable, since obstore does neither."""
        if not isinstance(self.place, Path):
            return
        with suppress(FileNotFoundError):  # Another worker has deleted it already.
            for each, mode in [(Path(key), 0o600), *((folder, 0o700) for folder in Path(key).parents)]:
                descriptor = os.open(self.place / each, os.O_RDONLY)
                try:
                    if os.fstat(descriptor).st_mode & 0o077:
                        os.fchmod(descriptor, mode)
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError) as error:
        raise BatchStoreError(str(error).partition("\n")[0]) from None
