"""Replicas that this worker could not connect to. Others may reach them, so the broker keeps them up."""

from __future__ import annotations

from collections.abc import Container
from typing import Final

FIRST_PAUSE_S: Final = 1.0
MAX_PAUSE_S: Final = 30.0


class Unreachable:
    def __init__(self) -> None:
        self.pauses: dict[str, tuple[float, float]] = {}  # URL: until when, and how long that was

    def add(self, url: str, now: float) -> None:
        until, pause_s = self.pauses.get(url, (now, FIRST_PAUSE_S / 2))
        if now >= until:  # failures of one burst count once
            pause_s = min(2 * pause_s, MAX_PAUSE_S)
            self.pauses[url] = now + pause_s, pause_s

    def remove(self, url: str) -> None:
        self.pauses.pop(url, None)

    def keep_only(self, urls: Container[str]) -> None:
        self.pauses = {url: pause for url, pause in self.pauses.items() if url in urls}

    def to_avoid(self, candidates: list[str], now: float) -> tuple[str, ...]:
        """Returns the paused candidates, unless that is all of them: trying is better than refusing."""
        paused = tuple(url for url in candidates if url in self.pauses and now < self.pauses[url][0])
        return paused if len(paused) < len(candidates) else ()
