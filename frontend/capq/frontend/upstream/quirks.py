"""Remembers what one replica has shown that it does not take."""

from __future__ import annotations

from typing import Final

from capq.apis.rewriting import Quirk

TRUSTED_S: Final = 60.0  # A request then goes as it is again, since the server may have been upgraded.
MAX_KEPT: Final = 1024


class Quirks:
    """One replica's quirks, by route and by model, since a provider's models have different APIs."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], tuple[Quirk, float]] = {}

    def of(self, route: str, model: str, now: float) -> Quirk:
        known = self._known.get((route, model)) if self._known else None
        return known[0] if known and now < known[1] else Quirk.NONE

    def served(self, route: str, model: str, quirks: Quirk, now: float) -> None:
        """Notes what it took for a request to be served. What differs by request is not kept."""
        quirks &= ~(Quirk.NO_REASONING | Quirk.NO_SUCH_EFFORT)
        if quirks not in self.of(route, model, now):
            if len(self._known) >= MAX_KEPT:
                self._known.clear()
            self._known[route, model] = quirks, now + TRUSTED_S
