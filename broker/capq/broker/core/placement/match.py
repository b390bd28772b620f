"""Who has how much of a prompt. A node's holders hold its parent too, so one walk up answers for all."""

from __future__ import annotations

from itertools import chain, islice

from capq.broker.core.placement.cache import Visit
from capq.broker.core.placement.prefixes import Node
from capq.broker.core.placement.rank import Rank

SHARED_STARTS = 2
# A prefix is worth copying until its share of the replicas is this many times its share of the requests.
# Copying every prefix that several conversations use would fill each cache with the same documents.
COPIES = 2.0
MOST_HOLDERS = 8


class Match:
    """Lengths are in bytes of prompt text."""

    __slots__ = ("_steps", "home", "longest", "shared", "size")

    def __init__(self, tip: Node, replicas: int) -> None:
        steps: list[Node] = []  # from the tip up, the nodes that have more holders than the last
        holders = shared = 0
        node: Node | None = tip
        while node:
            if len(node.holders) > holders:
                holders = len(node.holders)
                steps.append(node)
            fork = node.fork
            if (
                fork
                and not shared
                and fork.starts >= SHARED_STARTS
                and fork.gap * holders < COPIES * replicas
            ):
                shared = node.end
            node = node.parent
        self._steps = steps
        self.size = tip.end
        self.longest = steps[0].end if steps else 0
        self.shared = shared
        """The start that so many conversations have in common that it is worth copying."""
        self.home: Rank | None = None
        """The only rank with the longest match, if that is more than is shared."""
        if self.longest > shared and len(steps[0].holders) == 1:
            (visit,) = steps[0].holders.values()
            self.home = visit.cache

    @property
    def continued(self) -> Visit | None:
        """The conversation's last turn: a cached prompt that has most of what this one does not share."""
        if 2 * self.longest > self.size + self.shared:
            return next(reversed(self._steps[0].holders.values()))
        return None

    def cached(self, rank: Rank) -> int:
        for node in self._steps:
            if rank.key in node.holders:
                return rank.held(node) if rank.overflow else node.end
        return 0

    def pinned(self, rank: Rank) -> int:
        """How much of the prompt running requests keep in a rank's memory already."""
        for node in self._steps:
            if (visit := node.holders.get(rank.key)) and visit.running:
                return node.end
        return self.shared

    def holders(self, home: Rank | None) -> list[Rank]:
        """`home`, and a few ranks that have more than is shared, the longest match first."""
        visits = chain.from_iterable(node.holders.values() for node in self._steps if node.end > self.shared)
        ranks = [visit.cache for visit in islice(visits, MOST_HOLDERS)]
        return [home, *ranks] if home else ranks
