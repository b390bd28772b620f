"""A model of one engine's prefix cache: least recently used, tail first, with running prompts pinned.

Each cached node belongs to the last entry that used it, and the LRU is over entries. An entry uses all
that is above its tip, so a node is never older than its children, and evicting in order takes tails first.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict

from capq.broker.core.placement.cache.tree import CacheEntry, Node, PrefixTree

PAGE = 256  # what a prompt's last, partly filled page wastes. It also bounds the number of entries
ENTRY_MEMORY = 260
EVICTIONS_AT_ONCE = 32

_keys = itertools.count()


class CacheModel:
    """Follows what one engine caches and evicts. Sizes are in bytes of prompt text."""

    def __init__(self, tree: PrefixTree, owner: object) -> None:
        self.key = next(_keys)  # stands for it in nodes, where the collector would follow the cache itself
        self.used = 0
        self.pinned = 0  # the part of `used` that belongs to running entries
        self.overflow = 0.0  # how much of the oldest entry is gone already: engines evict by the page
        self.entries: OrderedDict[CacheEntry, None] = OrderedDict()
        self._tree = tree
        self._owner = owner

    @property
    def oldest_at(self) -> float:
        return next(iter(self.entries)).used_at if self.entries else math.inf

    def start(self, tip: Node, size: float, now: float) -> CacheEntry:
        """Adds a running prompt, and evicts what no longer fits in `size`."""
        entry, entries = CacheEntry(self._owner, tip), self.entries
        entries[entry] = None
        self.used += PAGE
        self._tree.memory += ENTRY_MEMORY
        self._touch(entry, now)
        self.overflow, evictions = 0.0, 0
        while self.used > size and evictions < EVICTIONS_AT_ONCE:
            evictions += 1
            oldest = next(iter(entries))
            if oldest.running:
                if self.used == self.pinned + PAGE * len(entries):  # all that it holds is running
                    break
                self._touch(oldest, now)
            elif self.used - size >= oldest.size:
                self._evict(oldest)
            else:
                self.overflow = self.used - size
                break
        return entry

    def finish(self, entry: CacheEntry, now: float) -> None:
        if entry not in self.entries:  # the cache was cleared since
            return
        if entry.whole:
            self.entries.move_to_end(entry)
            entry.used_at = now
        else:
            self._touch(entry, now)
        self.pinned -= entry.size
        entry.running = False

    def held(self, node: Node) -> int:
        """Says how much is left of the text up to the end of a node that this cache holds."""
        entry = node.holders[self.key]
        if entry.running or entry is not next(iter(self.entries)):
            return node.end
        return min(node.end, entry.tip.end - min(entry.size, int(self.overflow)))

    def evict_oldest(self, now: float) -> None:
        """Evicts the least recently used entry. A running one is made the most recently used instead."""
        entry, self.overflow = next(iter(self.entries)), 0.0
        if entry.running:
            self._touch(entry, now)
        else:
            self._evict(entry)

    def clear(self) -> None:
        for entry in list(self.entries):
            self._evict(entry)
        self.pinned, self.overflow = 0, 0.0

    def _touch(self, entry: CacheEntry, now: float) -> None:
        """Makes a running entry's whole prompt the most recently used."""
        self.entries.move_to_end(entry)
        key = self.key
        node: Node | None = entry.tip
        while node:
            holders = node.holders
            owner = holders.pop(key, None)
            holders[key] = entry  # at the back, so that the first few holders are the least recently used
            if owner is None:
                self.used += node.size
            elif owner is not entry:
                owner.size -= node.size
                owner.whole = False
                if owner.running:
                    self.pinned -= node.size
                elif owner.tip is node:
                    self._remove(owner)
            node = node.parent
        self.pinned += entry.tip.end - entry.size
        entry.size, entry.whole, entry.used_at = entry.tip.end, True, now

    def _evict(self, entry: CacheEntry) -> None:
        self._remove(entry)
        self.used -= entry.size
        node: Node | None = entry.tip
        while node and node.holders.get(self.key) is entry:
            del node.holders[self.key]
            node = node.parent
        self._tree.prune(entry.tip)

    def _remove(self, entry: CacheEntry) -> None:
        del self.entries[entry]
        self.used -= PAGE
        self._tree.memory -= ENTRY_MEMORY
