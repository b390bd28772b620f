"""Exponentially weighted statistics. They count samples, not seconds, so they suit any hardware."""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import deque
from typing import Final

SAMPLES: Final = 200
MIN_SAMPLES: Final = 4
SIGNIFICANCE: Final = 4  # in standard errors

_KEPT: Final = 1 - 1 / SAMPLES


class Ratio:
    """A ratio of two sums, or a mean."""

    __slots__ = ("_over", "_under", "value")

    def __init__(self, value: float = 0.0, weight: float = 0.0) -> None:
        self.value = value
        self._over, self._under = value * weight, weight

    def add(self, over: float, under: float = 1.0) -> None:
        self._over = over = self._over * _KEPT + over
        self._under = under = self._under * _KEPT + under
        self.value = over / under


class Regression:
    """The slope of a least-squares line. A fixed delay goes into the intercept, and so counts for nothing."""

    def __init__(self) -> None:
        self.slope = 0.0
        """Zero unless it is clearly positive."""
        self.error = 0.0
        self._count = self._x = self._y = self._xx = self._xy = self._yy = 0.0

    def x_at(self, y: float) -> float:
        """Reads the line backwards. It must have a slope."""
        return self._x + (y - self._y) / self.slope

    def add(self, x: float, y: float) -> None:
        count = self._count = self._count * _KEPT + 1
        dx, dy = x - self._x, y - self._y
        self._x += dx / count
        self._y += dy / count
        xx = self._xx = self._xx * _KEPT + dx * (x - self._x)
        xy = self._xy = self._xy * _KEPT + dx * (y - self._y)
        yy = self._yy = self._yy * _KEPT + dy * (y - self._y)
        self.slope = 0.0
        if count > MIN_SAMPLES and xx > 1 and xy > 0:
            slope = xy / xx
            self.error = math.sqrt(max(0.0, yy - slope * xy) / (count - 2) / xx)
            if slope > SIGNIFICANCE * self.error:
                self.slope = slope


class Distribution:
    """The latest samples, in order of size."""

    def __init__(self) -> None:
        self._in_order: deque[float] = deque()
        self._sorted: list[float] = []

    def add(self, value: float) -> None:
        self._in_order.append(value)
        insort(self._sorted, value)
        if len(self._sorted) > SAMPLES:
            del self._sorted[bisect_left(self._sorted, self._in_order.popleft())]

    def share_over(self, value: float) -> float:
        return 1 - bisect_left(self._sorted, value) / len(self._sorted) if self._sorted else 0.0
