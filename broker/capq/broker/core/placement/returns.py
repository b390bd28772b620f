"""Learns whether a pool's conversations return for another turn, and how soon."""

from __future__ import annotations

from typing import Final

from capq.broker.core.placement.cache.nodes import CacheEntry
from capq.broker.core.placement.ewma import Distribution, Ratio

LIKELY: Final = 0.5


class Returns:
    """Counts first turns apart from later ones, so that single requests do not hide the agents among them."""

    def __init__(self) -> None:
        # The shares of their text that another turn has followed.
        self._first = Ratio(0.0, weight=1)
        self._later = Ratio(0.0, weight=1)
        self._aways_s = Distribution()  # From the end of a turn to the next.

    @property
    def again(self) -> float:
        """The chance that a conversation which has returned does so again."""
        return min(1.0, self._later.value)

    def are_likely(self, within_s: float) -> bool:
        """Says whether such a conversation is more likely than not to return within some time."""
        return self.again * (1 - self._aways_s.share_over(within_s)) > LIKELY

    def arrived(self, size: int, last_turn: CacheEntry | None, now: float) -> None:
        if last_turn:
            (self._later if last_turn.is_return else self._first).add(last_turn.tip.end, 0)
            self._aways_s.add(now - last_turn.used_at)
        (self._later if last_turn else self._first).add(0, size)

    def chance(self, entry: CacheEntry, within_s: float, now: float) -> float:
        """Gives the chance that the turn after a cached one comes within some time."""
        share, idle_s = min(1.0, (self._later if entry.is_return else self._first).value), now - entry.used_at
        away = share * self._aways_s.share_over(idle_s)
        return away and (away - share * self._aways_s.share_over(idle_s + within_s)) / (away + 1 - share)
