"""A model of one engine's prefix cache: least recently used, tail first, with running prompts pinned.

Each cached node belongs to the last entry that used it, and the LRU is over entries. An entry uses all
that is above its tip, so a node is never older than its children, and evicting in order takes tails first.

An engine may keep more than its KV memory holds, so what leaves that memory is not forgotten at once. It
sinks through depths that each double the text that is remembered. Depth 0 is the KV memory.
"""

from __future__ import annotations

import itertools
import math
from typing import Final

from capq.broker.core.placement.cache import holders
from capq.broker.core.placement.cache.lru import Lru
from capq.broker.core.placement.cache.nodes import CacheEntry, Node
from capq.broker.core.placement.cache.tree import PrefixTree

DEPTHS: Final = 5  # The last ends at 16 times the KV memory.
PAGE: Final = 256  # what a prompt's last, partly filled page wastes. It also bounds the number of entries
ENTRY_MEMORY: Final = 340
EVICTIONS_AT_ONCE: Final = 32

_keys: Final = itertools.count()


class CacheModel:
    """Follows what one engine caches and evicts. Sizes are in bytes of prompt text."""

    def __init__(self, tree: PrefixTree, owner: object) -> None:
        self.key = next(_keys)  # stands for it in nodes, where the collector would follow the cache itself
        self.used = 0  # of the KV memory
        self.pinned = 0  # the part of `used` that belongs to running entries
        self.overflow = 0.0  # how much of the oldest entry is gone already: engines evict by the page
        self.partly_evicted: CacheEntry | None = None  # that entry
        self.entries_at = [Lru() for _ in range(DEPTHS)]
        self.entries = self.entries_at[0]
        self.used_at = [0] * DEPTHS  # for the depths from 1 on
        self._tree = tree
        self._owner = owner

    @property
    def oldest_at(self) -> float:
        entry = self._oldest()
        return entry.used_at if entry else math.inf

    @property
    def entry_count(self) -> int:
        return sum([each.count for each in self.entries_at])

    def start(self, tip: Node, size: float, depths: int, now: float) -> CacheEntry:
        """Adds a running prompt. What no longer fits in a KV memory of `size` sinks, or is forgotten."""
        entry, entries = CacheEntry(self._owner, self.key, tip), self.entries
        entries.append(entry)
        self.used += PAGE
        self._tree.memory += ENTRY_MEMORY
        self._touch(entry, now)
        self.overflow, self.partly_evicted, evictions = 0.0, None, 0
        while self.used > size and evictions < EVICTIONS_AT_ONCE and (oldest := entries.oldest):
            evictions += 1
            if oldest.running:
                if self.used == self.pinned + PAGE * entries.count:  # all that it holds is running
                    break
                self._touch(oldest, now)
            elif self.used - size >= oldest.size:
                self._sink(oldest, size, depths)
            else:
                self.overflow, self.partly_evicted = self.used - size, oldest
                break
        return entry

    def finish(self, entry: CacheEntry, now: float) -> None:
        if not self.entries.has(entry):  # the cache was cleared since
            return
        if entry.whole:
            self.entries.move_to_end(entry)
            entry.used_at = now
        else:
            self._touch(entry, now)
        self.pinned -= entry.size
        entry.running = False

    def in_kv(self, node: Node | None) -> int:
        """Says how much the KV memory has of the text up to the end of a node that this cache holds."""
        while node and (entry := holders.find(node, self.key)):
            if entry is self.partly_evicted:
                return min(node.end, entry.tip.end - min(entry.size, int(self.overflow)))
            if not entry.depth:
                return node.end
            node = node.parent
        return 0

    def evict_oldest(self, now: float) -> None:
        """Evicts the least recently used entry. A running one is made the most recently used instead."""
        if not (entry := self._oldest()):
            return
        if not entry.depth:
            self.overflow, self.partly_evicted = 0.0, None
        if entry.running:
            self._touch(entry, now)
        else:
            self._evict(entry)

    def clear(self) -> None:
        while entry := self._oldest():
            self._evict(entry)
        self.pinned, self.overflow, self.partly_evicted = 0, 0.0, None

    def _oldest(self) -> CacheEntry | None:
        for entries in reversed(self.entries_at):
            if entries.count:
                return entries.oldest
        return None

    def _sink(self, entry: CacheEntry, size: float, depths: int) -> None:
        """Moves the oldest entry out of the KV memory, and passes on what then overflows each depth."""
        entries_at, used_at = self.entries_at, self.used_at
        self.entries.remove(entry)
        self.used -= entry.size + PAGE
        entry.depth = 1
        entries_at[1].append(entry)
        used_at[1] += entry.size + PAGE
        for depth in range(1, DEPTHS):
            entries = entries_at[depth]
            for _ in range(EVICTIONS_AT_ONCE):
                if used_at[depth] <= size or (oldest := entries.oldest) is None:
                    break
                # An entry may own the start of a deeper one's prompt, so it cannot be forgotten first.
                if depth + 1 >= depths and not any(each.count for each in entries_at[depth + 1 :]):
                    self._evict(oldest)
                    continue
                entries.remove(oldest)
                entries_at[depth + 1].append(oldest)
                oldest.depth, moved = depth + 1, oldest.size + PAGE
                used_at[depth] -= moved
                used_at[depth + 1] += moved
            size = 2 * size if depth + 1 < depths else 0

    def _touch(self, entry: CacheEntry, now: float) -> None:
        """Makes a running entry's whole prompt the most recently used."""
        self.entries.move_to_end(entry)
        node: Node | None = entry.tip
        while node:
            owner = holders.put(node, entry)
            if owner is None:
                self.used += node.size
            elif owner is not entry:
                owner.size -= node.size
                owner.whole = False
                if owner.running:
                    self.pinned -= node.size
                elif owner.depth:
                    self.used_at[owner.depth] -= node.size
                    self.used += node.size
                if owner.tip is node and not owner.running:
                    self._remove(owner, 0)
            node = node.parent
        self.pinned += entry.tip.end - entry.size
        entry.size, entry.whole, entry.used_at = entry.tip.end, True, now

    def _evict(self, entry: CacheEntry) -> None:
        self._remove(entry, entry.size)
        node: Node | None = entry.tip
        while node and holders.find(node, self.key) is entry:
            holders.remove(node, entry)
            node = node.parent
        self._tree.prune(entry.tip)

    def _remove(self, entry: CacheEntry, freed: int) -> None:
        self.entries_at[entry.depth].remove(entry)
        if entry.depth:
            self.used_at[entry.depth] -= freed + PAGE
        else:
            self.used -= freed + PAGE
        self._tree.memory -= ENTRY_MEMORY
