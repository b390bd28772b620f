"""Counts a replica's server errors by model, and takes out one model alone, such as one that cannot load.

A server error may be the request's own fault. So errors in a row only put a replica in doubt. The next
request that fails there is repeated on another replica, and only if that one serves it is anything ejected.
"""

from __future__ import annotations

from collections import Counter

from capq.broker.core.fleet.health import ejection_s
from capq.config.pools import Health


class ModelHealth:
    """Keeps one replica's errors and ejections by model. A model that returns keeps its count of errors."""

    def __init__(self) -> None:
        self.errors: Counter[str] = Counter()  # In a row, by model.
        self.ejected_until: dict[str, float] = {}
        self._ejections: Counter[str] = Counter()

    def served(self, model: str) -> None:
        if model in self.errors:
            del self.errors[model], self._ejections[model]

    def is_doubted(self, model: str, settings: Health) -> bool:
        """Says whether one more error would be enough for an ejection."""
        return self.errors.get(model, 0) + 1 >= settings.eject_after

    def eject(self, model: str, settings: Health, now: float) -> None:
        self.ejected_until[model] = now + ejection_s(settings, self._ejections[model])
        self._ejections[model] += 1

    def readmit_due(self, now: float) -> bool:
        """Brings back the models whose time is up, and says whether there were any."""
        before = len(self.ejected_until)
        self.ejected_until = {model: until for model, until in self.ejected_until.items() if until > now}
        return len(self.ejected_until) < before
