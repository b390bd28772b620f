"""Who has how much of a prompt. A node's holders hold its parent too, so one walk up answers for all."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any, Final

from capq.broker.core.placement import fitted
from capq.broker.core.placement.cache import holders
from capq.broker.core.placement.cache.hits import NOTHING, Found
from capq.broker.core.placement.cache.model import CacheModel
from capq.broker.core.placement.cache.nodes import CacheEntry, Node

SHARED_STARTS: Final = 2
MAX_HOLDERS: Final = 6


class Match:
    """Finds a prompt in every cache at once. Lengths are in bytes of prompt text."""

    __slots__ = ("_steps", "home", "longest", "shared", "size")

    def __init__(self, tip: Node, replicas: int) -> None:
        steps: list[Node] = []  # from the tip up, the nodes that have more holders than the last
        copies = shared = 0
        node: Node | None = tip
        while node:
            if (count := holders.count(node)) > copies:
                copies = count
                steps.append(node)
            fork = node.fork
            if (
                fork
                and not shared
                and fork.starts >= SHARED_STARTS
                and fork.gap * copies < fitted.COPIES * replicas
            ):
                shared = node.end
            node = node.parent
        self._steps = steps
        self.size = tip.end
        self.longest = steps[0].end if steps else 0
        self.shared = shared
        """The start that so many conversations have in common that it is worth copying.

        Copying every prefix that several conversations use would fill each cache with the same documents.
        """
        self.home: Any = None
        """The owner of the only cache with the longest match, if that is more than is shared."""
        if self.longest > shared and (entry := steps[0].holder) and not steps[0].earlier_holders:
            self.home = entry.owner

    @property
    def continued(self) -> CacheEntry | None:
        """The conversation's last turn: a cached prompt that has most of what this one does not share."""
        return self._steps[0].holder if 2 * self.longest > self.size + self.shared else None

    def is_return_to(self, entry: CacheEntry) -> bool:
        """Says whether the prompt is the next turn of a client that has waited for the answer to `continued`.

        It is not if others have branched off there, as from a document, or if it has not waited.
        """
        fork = self._steps[0].fork
        return not (entry.running or entry.awaited or (fork and fork.starts))

    def found(self, cache: CacheModel) -> Found:
        for node in self._steps:
            if entry := holders.find(node, cache.key):
                if not (entry.depth or entry is cache.partly_evicted):
                    return Found(node.end)
                in_kv = cache.in_kv(node)
                return Found(in_kv, node.end - in_kv, entry.depth or 1)
        return NOTHING

    def longest_found(self) -> Found:
        """Gives what the cache has that last used the longest match."""
        entry = self._steps[0].holder if self._steps else None
        return self.found(entry.owner.cache) if entry else NOTHING

    def pinned(self, cache: CacheModel) -> int:
        """Says how much of the prompt running requests keep in a cache already."""
        for node in self._steps:
            if (entry := holders.find(node, cache.key)) and entry.running:
                return node.end
        return self.shared

    def owners(self, rates: Sequence[float]) -> list[Any]:
        """Lists the owners of a few caches that have more than is shared, at a depth that hits."""
        owners: list[Any] = []
        for node in self._steps:
            if node.end <= self.shared or len(owners) >= MAX_HOLDERS:
                break
            # The least recently used go first, so that they take turns, unless those have lost the prompt.
            does_oldest_hit = rates[next(holders.oldest_first(node)).depth]
            in_order = holders.oldest_first(node) if does_oldest_hit else holders.latest_first(node)
            owners += [
                each.owner for each in islice(in_order, MAX_HOLDERS - len(owners)) if rates[each.depth]
            ]
        return owners
