"""A model of one engine's prefix cache: least recently used, tail first, with running prompts pinned.

Each cached node belongs to the last visit that used it, and the LRU is over visits. A visit uses all
that is above its tip, so a node is never older than its children, and evicting in order takes tails first.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict
from typing import Any

from msgspec import Struct

from capq.broker.core.placement.prefixes import Node, PrefixTree
from capq.protocol.structs import often_assigned

PAGE = 256  # what a prompt's last, partly filled page wastes. It also bounds the number of visits
VISIT_MEMORY = 260
EVICTIONS_AT_ONCE = 32

_keys = itertools.count()


@often_assigned
class Visit(Struct, eq=False, gc=False):
    """One prompt's stay in a cache."""

    cache: Any
    tip: Node
    size: int = 0  # of the nodes that belong to it
    whole: bool = False  # whether all of its prompt does
    used_at: float = 0.0
    running: bool = True
    awaited: bool = False  # the next turn of its conversation is in the queue


class Cache:
    """Sizes are in bytes of prompt text."""

    def __init__(self, tree: PrefixTree) -> None:
        self.key = next(_keys)  # stands for it in nodes, where the collector would follow the cache itself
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
        visit, visits = Visit(self, tip), self.visits
        visits[visit] = None
        self.used += PAGE
        self._tree.memory += VISIT_MEMORY
        self._touch(visit, now)
        self.overflow, evictions = 0.0, 0
        while self.used > size and evictions < EVICTIONS_AT_ONCE:
            evictions += 1
            oldest = next(iter(visits))
            if oldest.running:
                if self.used == self.pinned + PAGE * len(visits):  # all that it holds is running
                    break
                self._touch(oldest, now)
            elif self.used - size >= oldest.size:
                self._evict(oldest)
            else:
                self.overflow = self.used - size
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
        visit = node.holders[self.key]
        if visit.running or visit is not next(iter(self.visits)):
            return node.end
        return min(node.end, visit.tip.end - min(visit.size, int(self.overflow)))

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
        key = self.key
        node: Node | None = visit.tip
        while node:
            holders = node.holders
            owner = holders.pop(key, None)
            holders[key] = visit  # at the back, so that the first few holders are the least recently used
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
        while node and node.holders.get(self.key) is visit:
            del node.holders[self.key]
            node = node.parent
        self._tree.prune(visit.tip)

    def _remove(self, visit: Visit) -> None:
        del self.visits[visit]
        self.used -= PAGE
        self._tree.memory -= VISIT_MEMORY
