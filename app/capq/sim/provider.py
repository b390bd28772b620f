"""A model of a hosted API, to which a router may send what the fleet cannot take."""

from __future__ import annotations

import math
from bisect import bisect_left

from capq.sim.workload import BLOCK_TOKENS, Turn


class ProviderModel:
    """Takes any load at one speed, and keeps each prompt cached for a time after its last use."""

    def __init__(
        self,
        first_token_s: float = 0.8,
        next_token_s: float = 0.02,
        cache_s: float = 300.0,
        block_tokens: int = BLOCK_TOKENS,
    ) -> None:
        self.first_token_s, self.next_token_s = first_token_s, next_token_s
        self._cache_s, self._block_tokens = cache_s, block_tokens
        self._expires_at: dict[int, float] = {}

    def read(self, turn: Turn, now: float) -> int:
        """Caches a prompt, and counts those of its tokens that were cached before."""
        hits = bisect_left(turn.blocks, True, key=lambda each: self._expires_at.get(each, -math.inf) < now)
        self._expires_at |= dict.fromkeys(turn.blocks, now + self._cache_s)
        return hits * self._block_tokens
