"""How long something took, as counts in fixed buckets. They only grow, so a reader subtracts two copies."""

from __future__ import annotations

from bisect import bisect_left
from typing import Final

BOUNDS_S: Final[tuple[float, ...]] = (
    0.001,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1.0,
    2.5,
    5.0,
    10.0,
    30.0,
    60.0,
    120.0,
    300.0,
)


class Histogram:
    def __init__(self) -> None:
        # Each counts what is up to its bound and over the one before. The last counts the rest.
        self.counts: list[int] = [0] * (len(BOUNDS_S) + 1)
        self.sum_s = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += 1
        self.sum_s += seconds

    def copy(self) -> Histogram:
        copy = Histogram()
        copy.counts, copy.sum_s = self.counts.copy(), self.sum_s
        return copy
