"""What a match in the cache model is worth, as learned from what the engines then found.

Nothing tells capq of a cache in host memory, or of its size. But the model knows how deep each match lies, so
such a tier shows as hits below the KV memory, and its size as the depth at which those stop. Each depth is
first taken to hit: a conversation that stays in vain loses little, and one that moves loses its whole prefix.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from capq.broker.core.placement.cache.model import DEPTHS
from capq.broker.core.placement.ewma import Ratio

# A rate that is this close to 0 or 1 counts as that. Bytes are not tokens, and engines cache whole blocks.
NOISE: Final = 0.1
# Until it is timed, loading a prefix is taken to cost a tenth of computing it.
UNTIMED_LOAD_WORK: Final = 0.1


class Found:
    """What one cache's model has of a prompt, in bytes."""

    def __init__(self, in_kv: int = 0, below: int = 0, depth: int = 0) -> None:
        self.in_kv = in_kv
        self.below = below  # What follows that, and has left the KV memory.
        self.depth = depth  # Of the part below.

    def by_depth(self) -> list[int]:
        return [self.in_kv, *[0] * (self.depth - 1), self.below]


NOTHING: Final = Found()


class Hits:
    """One pool's hit rate at each depth, its cost of loading, and how well these have predicted."""

    def __init__(self) -> None:
        self.rates = [1.0] * DEPTHS
        self.depths = DEPTHS
        """How many depths are worth modelling: those that hit, and the next, in case the caches grow."""
        self.load_work = Ratio(UNTIMED_LOAD_WORK, weight=1)
        """The work of loading a byte from below the KV memory."""
        self.accuracy: float | None = None
        """The share of prompt text that was rightly predicted as a hit or a miss, if engines count hits."""
        self.deepest_seen = 0
        """Below this depth, a rate is only the hope that it starts as."""
        self._seen = [Ratio(1.0, weight=1) for _ in range(DEPTHS)]
        self._error = Ratio()

    def expected(self, found: Found) -> int:
        """Says how many bytes of a prompt the engine is expected to have."""
        return int(found.in_kv * self.rates[0] + found.below * self.rates[found.depth])

    def reach(self) -> float:
        """Says how much the caches hold, host memory included, as a multiple of the KV memory."""
        return max(1.0, sum([rate * (1 << max(0, depth - 1)) for depth, rate in enumerate(self.rates)]))

    def counted(self, matched: Sequence[int], expected: int, cached: float, size: int, requests: int) -> None:
        """Learns from an engine that had `cached` of `size` bytes, where the model had `matched` by depth.

        The hits go to the least depth first, since an engine evicts the deepest first.
        """
        self._error.add(min(size, abs(cached - expected)), size)
        self.accuracy = 1 - self._error.value
        for depth, length in enumerate(matched):
            if length > NOISE * size:
                self.saw(depth, min(1.0, cached / length), requests * length / size)
            cached = max(0.0, cached - length)

    def saw(self, depth: int, rate: float, weight: float = 1.0) -> None:
        self._seen[depth].add(rate * weight, weight)
        if depth > self.deepest_seen:
            self.deepest_seen = depth
        if rate == 1.0 == self.rates[depth]:
            return
        least, self.depths = 1.0, DEPTHS
        for each, seen in enumerate(self._seen):  # What lies deeper cannot hit more often.
            least = min(least, max(0.0, (seen.value - NOISE) / (1 - 2 * NOISE)))
            self.rates[each] = least
            if not least:
                self.depths = min(self.depths, each + 1)
