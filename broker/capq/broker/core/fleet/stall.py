"""Tells an engine that has stopped working from one that is busy. Its probe passes either way.

An engine has stalled when it has had requests for a while, and neither its counters nor its answers have
moved. Before that it is sent a test request, since the requests that it holds may all be idle or finished.
"""

from __future__ import annotations

import math

from capq.engines.engine import EngineLoad

TEST_AFTER_S = 4.0
STALL_S = 10.0
PREFILLING_STALL_S = 60.0  # For an engine whose last sign of life was to take in work that made no token.


class StallDetector:
    def __init__(self) -> None:
        self.is_stalled = False
        self.silent_s = 0.0  # Only time with requests open counts, since their clients may come and go.
        self._looked_at = -math.inf
        self._is_prefilling = False

    def lives(self) -> None:
        self.is_stalled, self.silent_s, self._is_prefilling = False, 0.0, False

    def compare(self, old: EngineLoad, new: EngineLoad) -> bool:
        """Says whether two readings show life. The waiting requests do not, since they grow in a stall."""
        if (old.progress, old.running, old.kv_use) == (new.progress, new.running, new.kv_use):
            return False
        self.lives()
        self._is_prefilling = old.progress == new.progress and any(new.running)
        return True

    def look(self, busy_since: float, alive_at: float, prefill_step_s: float, now: float) -> None:
        """Adds to the silence. `busy_since` is infinite for an engine that has no request."""
        looked_at, self._looked_at = self._looked_at, now
        if looked_at < alive_at < now:
            self.lives()
        self.silent_s += max(0.0, now - max(looked_at, alive_at, busy_since))
        patience_s = max(PREFILLING_STALL_S * self._is_prefilling, STALL_S + prefill_step_s)
        self.is_stalled |= self.silent_s >= patience_s
