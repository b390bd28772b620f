"""What placement knows about one engine: a replica, or one data-parallel rank of it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from capq.broker.core.placement.cache import Cache
from capq.broker.core.placement.estimates import Ratio
from capq.broker.core.placement.prefixes import PrefixTree

if TYPE_CHECKING:
    from capq.broker.core.ledger import Replica

# Where the size is not told, guess high: a hit that fails to come costs less than a cache passed over.
UNTOLD_CACHE_TOKENS = 1_000_000
FEWEST_CACHE_TOKENS = 16_000
SPEED_STEP = 1.3


class Rank(Cache):
    """A prefix cache, and the load in front of it. Prefill is taken to be first come, first served."""

    def __init__(self, tree: PrefixTree, replica: Replica, number: int) -> None:
        super().__init__(tree)
        self.replica = replica
        self.number = number
        self.retired = False
        self.turn = 0  # when it was last chosen, counted in grants, so that ties rotate
        self.running = 0
        self.context = 0  # bytes that its running requests read at each step
        self.pinned = 0  # the same, less prefixes that they may share
        self.kv_tokens = 0
        self.cache_tokens: float = UNTOLD_CACHE_TOKENS
        self.slowness = 1.0  # against the rest of its pool
        self.backlog = 0.0  # prefill work not yet done at `backlog_at`
        self.backlog_at = 0.0
        self._sent = 0.0  # all the work ever sent
        self._lateness = Ratio(1.0, weight=10)

    def describe(self) -> None:
        facts = self.replica.facts
        # llama.cpp's slots are its KV memory, and it keeps many more prompts in RAM.
        kv_tokens = 0 if facts.engine == "llama.cpp" else facts.kv_tokens
        if kv_tokens != self.kv_tokens:
            self.kv_tokens, self.cache_tokens = kv_tokens, kv_tokens or UNTOLD_CACHE_TOKENS

    def ahead(self, work_s: float, now: float) -> float:
        """The prefill work that a request sent now would wait for."""
        if not work_s:
            return self.backlog
        return max(0.0, self.backlog - (now - self.backlog_at) / (work_s * self.slowness))

    def send(self, work: float, ahead: float, now: float) -> float:
        """Returns a mark for `reached`."""
        self.backlog, self.backlog_at = ahead + work, now
        self._sent += work
        return self._sent

    def reached(self, mark: float, now: float) -> None:
        """The work up to a mark is done."""
        left = self._sent - mark
        if left < self.backlog:
            self.backlog, self.backlog_at = left, now

    def timed(self, lateness: float) -> None:
        """Takes a first token's time over the pool's usual. Speeds move in steps, so that equals tie."""
        self._lateness.add(min(max(lateness, self.slowness / 3), self.slowness * 3))
        if self._lateness.value > self.slowness * SPEED_STEP:
            self.slowness *= SPEED_STEP
        elif self._lateness.value < self.slowness / SPEED_STEP:
            self.slowness /= SPEED_STEP

    def checked(self, expected: float, cached: float) -> None:
        """Corrects the cache's size by the share of a prompt that the engine found cached."""
        if cached < expected - 0.5:
            fewest = self.kv_tokens or FEWEST_CACHE_TOKENS
            self.cache_tokens = max(fewest, self.cache_tokens * 0.9)
        elif cached > expected + 0.5:
            self.cache_tokens *= 1.1
