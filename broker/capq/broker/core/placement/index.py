"""Each replica's ranks, what they have cached, and where conversations are, within one memory budget."""

from __future__ import annotations

import itertools
from collections import OrderedDict, deque
from typing import Final

from capq.broker.core.fleet.members import Replica
from capq.broker.core.placement.cache.nodes import CacheEntry, Node
from capq.broker.core.placement.cache.tree import PrefixTree
from capq.broker.core.placement.estimates import Estimates
from capq.broker.core.placement.rank import Rank

HOMES_SHARE: Final = 0.1
HOME_MEMORY: Final = 150
EVICTIONS_AT_ONCE: Final = 16
SWEPT_AT_ONCE: Final = 2000


class Index:
    """Maps each replica to its ranks, which are made when they are first asked for."""

    def __init__(self, memory_bytes: int) -> None:
        self.tree = PrefixTree()
        self.ranks: dict[Replica, list[Rank]] = {}
        self.choices = itertools.count(1)
        self._tree_memory = memory_bytes * (1 - HOMES_SHARE)
        self._max_homes = memory_bytes * HOMES_SHARE / HOME_MEMORY
        self._homes: OrderedDict[int, Rank] = OrderedDict()
        self._to_shrink: deque[Rank] = deque()
        self._to_sweep: list[Rank] = []

    def __del__(self) -> None:
        self.tree.clear()

    def __getitem__(self, replica: Replica) -> list[Rank]:
        if ranks := self.ranks.get(replica):
            return ranks
        numbers = range(max(1, replica.facts.ranks))
        ranks = self.ranks[replica] = [
            Rank(self.tree, replica, number, next(self.choices)) for number in numbers
        ]
        self._to_shrink += ranks
        return ranks

    def forget(self, replica: Replica) -> list[Rank]:
        ranks = self.ranks.pop(replica, [])
        for rank in ranks:
            self._to_shrink.remove(rank)
            if replica.pools or replica.leases:
                rank.cache.clear()
            else:  # it is never chosen again, and a whole pool may be going with it
                self._to_sweep.append(rank)
        return ranks

    def sweep(self) -> None:
        """Frees some of what removed replicas had cached."""
        swept = 0
        while self._to_sweep and swept < SWEPT_AT_ONCE:
            rank = self._to_sweep.pop()
            swept += rank.cache.entry_count
            rank.cache.clear()

    def home_of(self, conversation: int) -> Rank | None:
        rank = self._homes.get(conversation)
        return rank if rank and rank in self.ranks.get(rank.replica, ()) else None

    def set_home(self, conversation: int, rank: Rank) -> None:
        self._homes[conversation] = rank
        self._homes.move_to_end(conversation)
        if len(self._homes) > self._max_homes:
            self._homes.popitem(last=False)

    def start(self, tip: Node, rank: Rank, estimates: Estimates, now: float) -> CacheEntry:
        """Puts a prompt in a rank's cache, pinned until that cache's `finish`."""
        size = rank.cache_tokens * estimates.bytes_per_token.value
        entry = rank.cache.start(tip, size, estimates.hits.depths, now)
        if self.tree.memory > self._tree_memory:
            self._shrink(rank, now)
        return entry

    def _shrink(self, grown: Rank, now: float) -> None:
        """Evicts from the staler of two caches each time, which comes close to one LRU over the fleet."""
        for _ in range(EVICTIONS_AT_ONCE):
            self._to_shrink.rotate()
            min(grown.cache, self._to_shrink[0].cache, key=lambda cache: cache.oldest_at).evict_oldest(now)
            if self.tree.memory <= self._tree_memory:
                return
