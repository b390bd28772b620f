"""What a pool learns about its engines and its traffic. Nothing here starts from a guess in seconds."""

from __future__ import annotations

import math

# Attention makes a token cost more the later it comes. In common transformers the cost has doubled
# at about 32,000 tokens, whatever the hardware.
DOUBLING_BYTES = 128_000
MEMORY = 0.995  # what a sample's weight is multiplied by at each later one
FEWEST_SAMPLES = 4


def prefill_work(cached: int, size: int) -> float:
    """The work of computing a prompt from `cached` on. Its unit is one byte at the start of a prompt."""
    return (size - cached) * (1 + (size + cached) / (2 * DOUBLING_BYTES))


class Ratio:
    """A ratio of two sums in which old terms fade."""

    __slots__ = ("_over", "_under", "value")

    def __init__(self, value: float, weight: float = 0.0) -> None:
        self.value = value
        self._over, self._under = value * weight, weight

    def add(self, over: float, under: float = 1.0) -> None:
        self._over = self._over * MEMORY + over
        self._under = self._under * MEMORY + under
        self.value = self._over / self._under


class Line:
    """A least-squares line in which old points fade."""

    def __init__(self) -> None:
        self.slope = 0.0
        """Zero unless it is clearly positive."""
        self.intercept = 0.0
        self._count = self._x = self._y = self._xx = self._xy = self._yy = 0.0

    def add(self, x: float, y: float) -> None:
        count = self._count = self._count * MEMORY + 1
        dx, dy = x - self._x, y - self._y
        self._x += dx / count
        self._y += dy / count
        xx = self._xx = self._xx * MEMORY + dx * (x - self._x)
        xy = self._xy = self._xy * MEMORY + dx * (y - self._y)
        yy = self._yy = self._yy * MEMORY + dy * (y - self._y)
        self.slope = 0.0
        if count > FEWEST_SAMPLES and xx > 0 and xy > 0:
            slope = xy / xx
            error = math.sqrt(max(0.0, yy - slope * xy) / (count - 2) / xx)
            if slope > 4 * error:
                self.slope = slope
        self.intercept = max(0.0, self._y - self.slope * self._x)


class Estimates:
    def __init__(self) -> None:
        self.first_token = Line()
        """Seconds to the first token, by the work up to it. No slope means no prefill to speak of."""
        self.bytes_per_token = Ratio(4.0, weight=100)
        self.work = Ratio(0.0)
        """Of a request."""
        self.running_s = Ratio(0.0)
        """From a grant to its release."""
        self.returning = Ratio(0.0)
        """The share of arriving text that continues a cached conversation."""
        self.away_s = Ratio(0.0)
        """How long such text had been idle."""
        self.reports_cached = False
        """Whether `usage` has ever counted cached tokens. Many engines always say 0."""

    def chance_of_return(self, idle_s: float) -> float:
        away_s, returning = self.away_s.value, self.returning.value
        still_away = returning * math.exp(-idle_s / away_s) if away_s > 0 else 0.0
        return still_away and still_away / (still_away + 1 - returning)
