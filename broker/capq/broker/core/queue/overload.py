"""Keeps an overloaded pool useful when its clients have timeouts.

Once the wait is as long as their timeout, serving in order grants each request just before its client
leaves, and the fleet finishes nothing. So while that is seen, the newest waiter goes first.
"""

from __future__ import annotations

import math
from typing import Final

LEARNING: Final = 0.2
COLLAPSED: Final = 0.6  # The share of long waiters whose clients then left in mid-request.
# A waiter will probably leave before its answer if its age is between these multiples of the usual timeout.
# An older one has outlasted that timeout, so it is served in its turn and no wait grows without bound.
MIN_RISKY_AGE: Final = 0.5
MAX_RISKY_AGE: Final = 2.0


class AdaptiveLifo:
    """Learns how long clients wait, and says when a lane should be served from its back."""

    def __init__(self) -> None:
        self._until = -math.inf
        self._timeout_s = 0.0
        self._wasted_share = 0.0

    def ended(self, age_s: float, now: float, *, was_granted: bool, client_left: bool) -> None:
        """Learns from a lease that spent most of its life waiting."""
        if was_granted:
            self._wasted_share += LEARNING * (client_left - self._wasted_share)
        if client_left:
            self._timeout_s += LEARNING * (age_s - self._timeout_s) if self._timeout_s else age_s
            if now < self._until or self._wasted_share > COLLAPSED:
                self._until = now + MAX_RISKY_AGE * self._timeout_s

    def serves_newest(self, oldest_age_s: float, now: float) -> bool:
        timeout_s = self._timeout_s
        return now < self._until and MIN_RISKY_AGE * timeout_s < oldest_age_s < MAX_RISKY_AGE * timeout_s
