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

    __slots__ = ("running", "size", "tip", "used_at")

    def __init__(self, tip: Node) -> None:
        self.tip = tip
        self.size = 0  # of the nodes that belong to it
        self.used_at = 0.0
        self.running = False


class Cache:
    """Sizes are in bytes of prompt text."""

    def __init__(self, tree: PrefixTree) -> None:
        self.used = 0
        self.visits: OrderedDict[Visit, None] = OrderedDict()
        self._tree = tree

    @property
    def oldest_at(self) -> float:
        return next(iter(self.visits)).used_at if self.visits else math.inf

    def touch(self, visit: Visit, now: float) -> None:
        """Makes the whole prompt the most recently used."""
        visits, tip = self.visits, visit.tip
        visit.used_at = now
        if visit in visits:
            visits.move_to_end(visit)
        else:
            visits[visit] = None
            self.used += PAGE
            self._tree.memory += VISIT_MEMORY
        node: Node | None = tip
        while node:
            owner = node.holders.get(self)
            if owner is not visit:
                node.holders[self] = visit
                if owner is None:
                    self.used += node.size
                else:
                    owner.size -= node.size
                    if owner.tip is node and not owner.running:
                        self._remove(owner)
            node = node.parent
        visit.size = tip.end

    def trim(self, size: float, now: float) -> None:
        """Engines evict by the page, so a visit stays while most of it would."""
        for _ in range(EVICTIONS_AT_ONCE):
            if self.used <= size or self.used - next(iter(self.visits)).size / 2 <= size:
                return
            self.evict_oldest(now)

    def evict_oldest(self, now: float) -> None:
        """A running visit gets another round instead."""
        visit = next(iter(self.visits))
        if visit.running:
            self.touch(visit, now)
        else:
            self._evict(visit)

    def clear(self) -> None:
        for visit in list(self.visits):
            self._evict(visit)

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
