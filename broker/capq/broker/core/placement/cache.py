"""A model of one engine's prefix cache: least recently used, tail first, with running prompts pinned.

Each cached node belongs to the last visit that used it, and the LRU is over visits. A visit uses all
that is above its tip, so a node is never older than its children, and evicting in order takes tails first.
"""

from __future__ import annotations

import math
from collections import OrderedDict

from capq.broker.core.placement.prefixes import Node, PrefixTree

PAGE = 256  # what a prompt's last, partly filled page wastes. It also bounds the number of visits
VISIT_MEMORY = 260
EVICTIONS_AT_ONCE = 32


class Visit:
    """One prompt's stay in a cache."""

    __slots__ = ("awaited", "running", "size", "tip", "used_at", "whole")

    def __init__(self, tip: Node) -> None:
        self.tip = tip
        self.size = 0  # of the nodes that belong to it
        self.whole = False  # whether all of its prompt does
        self.used_at = 0.0
        self.running = True
        self.awaited = False  # the next turn of its conversation is in the queue


class Cache:
    """Sizes are in bytes of prompt text."""

    def __init__(self, tree: PrefixTree) -> None:
        self.used = 0
        self.pinned = 0  # the part of `used` that belongs to running visits
        self.overflow = 0.0  # how much of the oldest visit is gone already: engines evict by the page
        self.visits: OrderedDict[Visit, None] = OrderedDict()
        self._tree = tree

    @property
    def oldest_at(self) -> float:
        return next(iter(self.visits)).used_at if self.visits else math.inf

    def start(self, tip: Node, size: float, now: float) -> Visit:
        """Adds a running prompt, and evicts what no longer fits in `size`."""
        visit = Visit(tip)
        self.visits[visit] = None
        self.used += PAGE
        self._tree.memory += VISIT_MEMORY
        self._touch(visit, now)
        self.overflow = 0.0
        for _ in range(EVICTIONS_AT_ONCE):
            if (excess := self.used - size) <= 0:
                break
            oldest = next(iter(self.visits))
            if oldest.running:
                if self.used == self.pinned + PAGE * len(self.visits):  # all that it holds is running
                    break
                self._touch(oldest, now)
            elif excess >= oldest.size:
                self._evict(oldest)
            else:
                self.overflow = excess
                break
        return visit

    def finish(self, visit: Visit, now: float) -> None:
        if visit not in self.visits:  # the cache was cleared since
            return
        if visit.whole:
            self.visits.move_to_end(visit)
            visit.used_at = now
        else:
            self._touch(visit, now)
        self.pinned -= visit.size
        visit.running = False

    def held(self, node: Node) -> int:
        """How much is left of the text up to the end of a node that this cache holds."""
        if (visit := node.holders[self]) is next(iter(self.visits)) and not visit.running:
            return min(node.end, visit.tip.end - min(visit.size, int(self.overflow)))
        return node.end

    def evict_oldest(self, now: float) -> None:
        """A running visit gets another round instead."""
        visit, self.overflow = next(iter(self.visits)), 0.0
        if visit.running:
            self._touch(visit, now)
        else:
            self._evict(visit)

    def clear(self) -> None:
        for visit in list(self.visits):
            self._evict(visit)
        self.pinned, self.overflow = 0, 0.0

    def _touch(self, visit: Visit, now: float) -> None:
        """Makes a running visit's whole prompt the most recently used."""
        self.visits.move_to_end(visit)
        node: Node | None = visit.tip
        while node:
            holders = node.holders
            owner = holders.pop(self, None)
            holders[self] = visit  # at the back, so that the first few holders are the least recently used
            if owner is None:
                self.used += node.size
            elif owner is not visit:
                owner.size -= node.size
                owner.whole = False
                if owner.running:
                    self.pinned -= node.size
                elif owner.tip is node:
                    self._remove(owner)
            node = node.parent
        self.pinned += visit.tip.end - visit.size
        visit.size, visit.whole, visit.used_at = visit.tip.end, True, now

    def _evict(self, visit: Visit) -> None:
        self._remove(visit)
        self.used -= visit.size
        node: Node | None = visit.tip
        while node and node.holders.get(self) is visit:
            del node.holders[self]
            node = node.parent
        self._tree.prune(visit.tip)

    def _remove(self, visit: Visit) -> None:
        del self.visits[visit]
        self.used -= PAGE
        self._tree.memory -= VISIT_MEMORY
