"""Entries in the order of their last use, as a list that is linked through the entries themselves.

Each entry passes through several of these. An OrderedDict would miss the processor's cache at each step.
"""

from __future__ import annotations

from collections.abc import Iterator

from capq.broker.core.placement.cache.nodes import CacheEntry


class Lru:
    """An entry is in at most one of these at a time. It is freed only after it has been removed."""

    def __init__(self) -> None:
        self.oldest: CacheEntry | None = None
        self.count = 0
        self._newest: CacheEntry | None = None

    def __iter__(self) -> Iterator[CacheEntry]:
        """Goes from the oldest on. Nothing may be removed meanwhile."""
        entry = self.oldest
        while entry is not None:
            yield entry
            entry = entry.newer

    def has(self, entry: CacheEntry) -> bool:
        """Says whether an entry is here, given that it is in no other."""
        return entry.newer is not None or entry is self._newest

    def append(self, entry: CacheEntry) -> None:
        last = entry.older = self._newest
        if last is None:
            self.oldest = entry
        else:
            last.newer = entry
        self._newest = entry
        self.count += 1

    def remove(self, entry: CacheEntry) -> None:
        older, newer = entry.older, entry.newer
        if older is None:
            self.oldest = newer
        else:
            older.newer, entry.older = newer, None
        if newer is None:
            self._newest = older
        else:
            newer.older, entry.newer = older, None
        self.count -= 1

    def move_to_end(self, entry: CacheEntry) -> None:
        if entry is not self._newest:
            self.remove(entry)
            self.append(entry)
