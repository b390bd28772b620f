"""A cache of prompt blocks that pins nothing, such as an engine's host memory."""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict


class BlockCache:
    """A cache that evicts the least recently used block. A prompt's tail goes before its start."""

    def __init__(self, size: float) -> None:
        self._size = size  # In blocks.
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def hits(self, blocks: list[int]) -> int:
        """Counts the blocks that it has of a prompt. Those are always its first."""
        return bisect_left(blocks, True, key=lambda block: block not in self._blocks)

    def store(self, blocks: list[int]) -> None:
        kept = self._blocks
        for block in reversed(blocks) if self._size else ():
            kept[block] = None
            kept.move_to_end(block)
        while len(kept) > self._size:
            kept.popitem(last=False)
