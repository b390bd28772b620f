"""Finds how many requests an engine works on, from its gauges of those that run and those that wait.

It works on all that capq has sent and that do not wait. The gauge of running requests alone would miss many:
vLLM sets it as a step ends, when embeddings and one-token requests are already over.
"""

from __future__ import annotations

import math
from typing import Final

from capq.broker.core.fleet.learning import Uptake
from capq.engines.engine import EngineLoad

ROUND_S: Final = 1.0  # Requests wait for less than this in any burst, until their prefill starts.
# A round also lasts until its seconds, times the part of the limit that proves too much, come to this. So a
# limit that is nearly right stays still.
EXCESS_S: Final = 0.5
LONGEST_ROUND_S: Final = 10.0  # Then it starts anew, since an old peak says little of today's traffic.
# After so many reads in a row that showed nothing of the answers between them, it is not trusted.
MISSES: Final = 3


class Gauges:
    """Follows the reads of one engine's load."""

    def __init__(self) -> None:
        self.source = ""  # The path that tells the load. It is empty while none does.
        self.has_answered = False  # Since the last read. Its owner sets this.
        self._shown: object = None
        self._misses = 0
        self._sent = 0  # For each rank, at the last read that had news.
        self._peak, self._round_began_at = 0, math.inf

    def read(self, load: EngineLoad | None, slots_used: int, limit: int, now: float) -> Uptake | None:
        """Says what a rank works on, or None with no news, as in a long step. `limit` is for one rank."""
        has_answered, self.has_answered = self.has_answered, False
        if not (load and load.running and load.waiting and self._is_current(load, slots_used)):
            self._misses += has_answered
            self.source = self.source if self._misses < MISSES else ""
            return None
        self.source, self._shown, self._misses = load.source, _shown(load), 0
        # A request that came during the last step is in no gauge yet, so only older ones count.
        earlier, self._sent = self._sent, math.ceil(slots_used / len(load.running))
        waiting = min(load.waiting)  # A rank that has none waiting could take more.
        requests = max(*load.running, min(earlier, self._sent) - waiting)
        self._peak = max(self._peak, requests)
        if not (waiting and self._sent > self._peak and 0 <= now - self._round_began_at <= LONGEST_ROUND_S):
            self._peak, self._round_began_at = requests, now if waiting else math.inf
        lasted_s = now - self._round_began_at
        if lasted_s < ROUND_S or lasted_s * (1 - self._peak / limit) < EXCESS_S:
            return Uptake(requests)
        most, self._peak, self._round_began_at = self._peak, requests, now
        return Uptake(most, is_its_most=True)

    def _is_current(self, load: EngineLoad, slots_used: int) -> bool:
        return _shown(load) != self._shown or sum(load.running) + sum(load.waiting) == slots_used


def _shown(load: EngineLoad) -> object:
    return load.running, load.waiting, load.progress
