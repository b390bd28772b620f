"""Which replica holds each stored response. Past its memory, the least recently used are forgotten."""

from __future__ import annotations

from collections import OrderedDict

ENTRY_BYTES = 150


class Pins:
    """Maps the hash of a stored answer's id to its replica's URL."""

    def __init__(self, memory_bytes: int) -> None:
        self._urls: OrderedDict[int, str] = OrderedDict()
        self._max_entries = max(1, memory_bytes // ENTRY_BYTES)

    def add(self, key: int, url: str) -> None:
        self._urls[key] = url
        if len(self._urls) > self._max_entries:
            self._urls.popitem(last=False)

    def find(self, key: int) -> str | None:
        if url := self._urls.get(key):
            self._urls.move_to_end(key)
        return url
