"""Compares the cache model with an engine's counters, which give only totals over many requests."""

from __future__ import annotations

from typing import Final

from capq.broker.core.placement.cache.hits import Found, Hits
from capq.broker.core.placement.cache.model import DEPTHS
from capq.engines.engine import EngineLoad

MANY_REQUESTS: Final = 32  # Among so many, it matters little that the engine has yet to count the last few.
# If the totals differ by more, the engine has other clients or counts otherwise.
MOST_DISAGREEMENT: Final = 2.0


class CacheTally:
    """Adds up what the model had of the prompts that one replica was sent, until its counters cover them."""

    def __init__(self) -> None:
        self._counts: tuple[int, int] | None = None  # The engine's, when the sums began.
        self._start_again()

    def sent(self, size: int, found: Found, expected: int) -> None:
        self._requests += 1
        self._size += size
        self._expected += expected
        self._matched[0] += found.in_kv
        self._matched[found.depth] += found.below

    def read(self, load: EngineLoad, open_requests: int, hits: Hits, bytes_per_token: float) -> None:
        """Teaches `hits`, unless a request is on its way. An engine counts a prompt when it starts on it."""
        if load.prompt_tokens is None:
            return
        if sum(load.running) < open_requests and self._requests < MANY_REQUESTS:
            return
        # Some engines count hits in host memory apart, and some do not.
        before, self._counts = self._counts, (load.prompt_tokens, load.cached_tokens + load.offloaded_tokens)
        if before and self._size:
            tokens, cached_tokens = self._counts[0] - before[0], max(0, self._counts[1] - before[1])
            if 1 / MOST_DISAGREEMENT < tokens * bytes_per_token / self._size < MOST_DISAGREEMENT:
                cached = self._size * cached_tokens / tokens
                hits.counted(self._matched, self._expected, cached, self._size, self._requests)
        self._start_again()

    def _start_again(self) -> None:
        self._requests = self._size = self._expected = 0
        self._matched = [0] * DEPTHS
