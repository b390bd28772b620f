"""Chooses the gap between a session's batches, from how many batches reach the broker at once.

gRPC costs about as much for a batch as the core does for a grant. So when batches queue behind one another,
both ends of every session send fewer and larger ones, until they hardly queue any more.
"""

from __future__ import annotations

import math

# A session is read once in a few turns of the loop, and gRPC's part of the work is in turns of its own.
# So reading every session once takes several times as long as the batches of one turn do.
GAP_IN_WAITS = 16
MEMORY_S = 0.25  # The time constant of the mean wait.
MIN_GAP_S = 0.001  # Event loops cannot wake sooner.


class BatchGap:
    """Measures how long the last batch of each turn of the loop has waited for the others."""

    def __init__(self, max_gap_s: float) -> None:
        self._max_gap_s = max_gap_s
        self._first_at: float | None = None  # In this turn.
        self._last_at = self._ended_at = self._wait_s = 0.0

    def arrived(self, now: float) -> bool:
        """Notes a batch. If it is the first of its turn, says so, and `turn_ended` must follow."""
        self._last_at = now
        if is_first := self._first_at is None:
            self._first_at = now
        return is_first

    def turn_ended(self, now: float) -> None:
        assert self._first_at is not None
        wait_s = min(self._last_at - self._first_at, self._max_gap_s / GAP_IN_WAITS)
        since_s = now - self._ended_at
        # A crowded turn does not speak for a long, quiet time before it.
        crowded_s = min(since_s, GAP_IN_WAITS * wait_s)
        self._wait_s = _kept(since_s) * self._wait_s + (1 - _kept(crowded_s)) * wait_s
        self._first_at, self._ended_at = None, now

    @property
    def gap_s(self) -> float:
        gap_s = GAP_IN_WAITS * self._wait_s
        return gap_s if gap_s >= MIN_GAP_S else 0.0


def _kept(span_s: float) -> float:
    return math.exp(-span_s / MEMORY_S)
