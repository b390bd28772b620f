"""Chooses replicas within this worker's shares, while it is out of touch with the broker."""

from __future__ import annotations

from random import Random

from capq.protocol.messages import PoolRoute


class OwnShares:
    def __init__(self, random: Random) -> None:
        self.by_replica: dict[str, int] | None = None  # None until the broker has allotted any.
        self.in_use: dict[str, int] = {}  # Requests that the broker granted count too.
        self._random = random

    def started(self, url: str) -> None:
        self.in_use[url] = self.in_use.get(url, 0) + 1

    def ended(self, url: str) -> None:
        if count := self.in_use.pop(url) - 1:  # Replicas come and go, and their entries must not pile up.
            self.in_use[url] = count

    def with_room(self, pool: PoolRoute, urls: list[str]) -> list[str]:
        """Returns those of `urls` where one more request may start."""
        shares, in_use = self.by_replica or {}, self.in_use
        if any(url in shares for url in urls):
            return [url for url in urls if in_use.get(url, 0) < shares.get(url, 0)]
        # Workers outnumber slots. One request in the pool keeps this worker's clients moving.
        return [] if any(url in in_use for url in pool.replicas) else urls

    def choose(self, urls: list[str], home: str | None) -> str:
        """Chooses the replica that has the prompt cached, or else the emptier of two."""
        if home in urls:
            return home
        shares = self.by_replica or {}
        pair = self._random.sample(urls, min(2, len(urls)))
        return min(pair, key=lambda url: self.in_use.get(url, 0) / shares.get(url, 1))
