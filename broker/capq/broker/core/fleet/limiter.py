"""How many requests one replica may run now."""

from __future__ import annotations

import math

from capq.config.pools import DEFAULT_CAPACITY

FULL_FOR_S = 2.0


class Limiter:
    """Keeps a replica's capacity, and lowers its limit for a while after it joins or refuses."""

    def __init__(self) -> None:
        self.configured = 0  # Zero where the settings give no capacity.
        self.told = 0  # Zero where the engine tells none.
        self._ramp_started_at = self._ramp_ends_at = -math.inf
        self._ceiling = 0
        self._ceiling_until = -math.inf

    @property
    def capacity(self) -> int:
        return self.configured or self.told or DEFAULT_CAPACITY

    @property
    def source(self) -> str:
        """Where the capacity comes from, in words."""
        return "configured" if self.configured else "from the engine" if self.told else "default"

    def limit(self, now: float) -> int:
        """Gives the number of tokens that may be out now. It is at most the capacity, and at least 1."""
        limit = self.capacity
        if now < self._ramp_ends_at:
            progress = (now - self._ramp_started_at) / (self._ramp_ends_at - self._ramp_started_at)
            limit = max(1, math.ceil(limit * progress))
        return min(limit, self._ceiling) if now < self._ceiling_until else limit

    def is_steady(self, now: float) -> bool:
        """Says whether the limit will stay as it is until something happens."""
        return now >= max(self._ceiling_until, self._ramp_ends_at)

    def start_slowly(self, now: float, ramp_s: float) -> None:
        self._ramp_started_at, self._ramp_ends_at = now, now + ramp_s

    def refused(self, in_flight: int, now: float) -> None:
        """Takes the replica to be full with what it runs now."""
        self._ceiling, self._ceiling_until = max(1, in_flight), now + FULL_FOR_S
