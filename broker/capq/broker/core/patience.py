"""Keeps an overloaded pool useful when its clients have timeouts.

Once the queue is as long as their patience, serving in order grants each request just before its client
leaves, and the fleet finishes nothing. So while that is seen, the newest waiter goes first.
"""

from __future__ import annotations

import math

LEARNING = 0.2
COLLAPSED = 0.6  # the share of long waiters whose clients then left in mid-request
SAFE, PATIENT = 0.5, 2.0  # ages, in patiences, between which a waiter will probably leave before its answer


class Patience:
    def __init__(self) -> None:
        self.until = -math.inf  # when the pool returns to its order, unless more clients leave
        self._seconds = 0.0
        self._wasted_share = 0.0

    def ended(self, age_s: float, now: float, *, was_granted: bool, client_left: bool) -> None:
        """For a lease that spent most of its life waiting."""
        if was_granted:
            self._wasted_share += LEARNING * (client_left - self._wasted_share)
        if client_left:
            self._seconds += LEARNING * (age_s - self._seconds) if self._seconds else age_s
            if now < self.until or self._wasted_share > COLLAPSED:
                self.until = now + PATIENT * self._seconds

    def is_doomed(self, age_s: float) -> bool:
        """One that has outlasted the usual patience is not, so no wait grows without bound."""
        return SAFE * self._seconds < age_s < PATIENT * self._seconds
