"""Learns how long a tenant's clients wait in line before they leave, where they do not say."""

from __future__ import annotations

from typing import Final

# Each client that stays raises the estimate by a factor, so that a wrong one heals. Testing a real timeout
# fails a request, so that is done about once in 200 waits. A wait that outlasts the last leaver's shows that
# this one had another reason.
SLOW_RISE: Final = 1.001
QUICK_RISE: Final = 1.02


class SeenPatience:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._left_after_s = seconds

    def left(self, after_s: float) -> None:
        """Notes a client that left unanswered. It may have changed its mind, so one can only halve it."""
        self.seconds, self._left_after_s = min(self.seconds, max(after_s, self.seconds / 2)), after_s

    def stayed(self, waited_s: float) -> None:
        self.seconds *= QUICK_RISE if waited_s > self._left_after_s else SLOW_RISE
