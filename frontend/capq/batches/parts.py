"""Long contents, as rows of objects of one size. So no upload is ever half done, and none is held whole."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

from capq.batches.store import BatchStore

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

PART_BYTES = 4 << 20


class PartWriter:
    def __init__(self, store: BatchStore, folder: str) -> None:
        self.size = 0
        self._store = store
        self._folder = folder
        self._buffer = bytearray()
        self._parts = 0

    @property
    def has_whole_part(self) -> bool:
        return len(self._buffer) >= PART_BYTES

    def add(self, data: bytes) -> None:
        """Only buffers, so it does not block."""
        self._buffer += data
        self.size += len(data)

    def write(self, data: bytes = b"") -> None:
        """Adds the data, and stores the parts that are whole."""
        self.add(data)
        while self.has_whole_part:
            self._store_part()

    def close(self) -> None:
        while self._buffer:
            self._store_part()

    def _store_part(self) -> None:
        self._store.put(f"{self._folder}/{self._parts}", bytes(memoryview(self._buffer)[:PART_BYTES]))
        del self._buffer[:PART_BYTES]
        self._parts += 1


class PartReader(io.RawIOBase):
    def __init__(self, store: BatchStore, folder: str, size: int) -> None:
        self._store = store
        self._folder = folder
        self._size = size
        self._offset = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer)
        data = read(self._store, self._folder, self._offset, min(self._size, self._offset + len(view)))
        view[: len(data)] = data
        self._offset += len(data)
        return len(data)


def read(store: BatchStore, folder: str, start: int, end: int) -> bytes:
    pieces = []
    while start < end:
        part, offset = divmod(start, PART_BYTES)
        length = min(end - start, PART_BYTES - offset)
        pieces.append(store.get_range(f"{folder}/{part}", offset, offset + length))
        start += length
    return b"".join(pieces)
