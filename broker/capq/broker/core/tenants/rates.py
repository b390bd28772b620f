"""A bucket that refills with time."""

from __future__ import annotations

import math


class RateBucket:
    """Holds an allowance. It goes below zero when a request outgrows its estimate, which delays the next."""

    def __init__(self, per_minute: int, size: int, now: float) -> None:
        self.per_minute = per_minute
        self.size = size
        self._level = float(size)
        self._at = now

    def resize(self, per_minute: int, size: int, now: float) -> None:
        self.take(0, now)
        self.per_minute, self.size = per_minute, size

    def level(self, now: float) -> float:
        return min(self.size, self._level + (now - self._at) * self.per_minute / 60)

    def take(self, amount: float, now: float) -> None:
        """Takes an amount out. A negative one is a refund."""
        self._level, self._at = min(self.size, self.level(now) - amount), now

    def wait_s(self, amount: float, now: float) -> float:
        """Gives the time until the amount can be taken. One larger than the bucket can when that is full."""
        return max(0.0, min(amount, self.size) - self.level(now)) * 60 / self.per_minute

    def remaining(self, now: float) -> int:
        return max(0, math.floor(self.level(now)))
