"""Tells an engine that has stopped working from one that is busy. Its probe passes either way.

An engine has stalled when it has had requests for a while, and neither its counters nor its answers have
moved. Before that it is sent a test request, since the requests that it holds may all be idle or finished.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from capq.broker.core.fleet.work import Work
from capq.engines.engine import EngineLoad

TEST_AFTER_S = 4.0
STALL_S = 10.0
PREFILLING_STALL_S = 60.0  # For an engine whose last sign of life was to take in work that made no token.


class StallDetector:
    """Measures how long one engine has had requests without any sign of life."""

    def __init__(self) -> None:
        self.is_stalled = False
        self.silent_s = 0.0  # Only time with requests open counts, since their clients may come and go.
        self._looked_at = -math.inf
        self._is_prefilling = self._was_busy = self._has_moved = False

    def reset(self) -> None:
        self.is_stalled, self.silent_s, self._is_prefilling = False, 0.0, False

    def compare(self, old: EngineLoad, new: EngineLoad) -> bool:
        """Says whether two readings show life. Even a paused engine queues requests, and drops them."""
        has_moved_before, self._has_moved = self._has_moved, old.progress != new.progress
        if self.is_stalled and not (has_moved_before and self._has_moved):
            return False  # A paused vLLM shows one more step as its requests are taken away.
        has_taken_more = sum(new.running) > sum(old.running) or (new.kv_use or 0) > (old.kv_use or 0)
        if not (self._has_moved or has_taken_more):
            return False
        self.reset()
        self._is_prefilling = not self._has_moved and any(new.running)
        return True

    def look(self, works: Collection[Work], alive_at: float, now: float, *, is_frozen: bool) -> None:
        """Adds the time since the last look to the silence, and decides whether the engine has stalled.

        `is_frozen` says that its HTTP server is silent too, which no long prefill would explain.
        """
        looked_at, self._looked_at = self._looked_at, now
        busy_since = next((looked_at if self._was_busy else work.granted_at for work in works), math.inf)
        self._was_busy = bool(works)
        if looked_at < alive_at < now:
            self.reset()
        self.silent_s += max(0.0, now - max(looked_at, alive_at, busy_since))
        step_s = max((work.prefill_step_s for work in works if work.first_token_at > now), default=0.0)
        patience_s = max(PREFILLING_STALL_S * self._is_prefilling, STALL_S + step_s)
        self.is_stalled |= self.silent_s >= (STALL_S if is_frozen else patience_s)
