"""Chooses replicas within this worker's shares, while it is out of touch with the broker."""

from __future__ import annotations

from collections import defaultdict
from random import Random

from capq.protocol.messages import PoolRoute


class OwnShares:
    def __init__(self, random: Random) -> None:
        self.tokens: dict[str, int] | None = None  # None until the first deal
        self.in_use: defaultdict[str, int] = defaultdict(int)  # however the requests started
        self._random = random

    def with_room(self, pool: PoolRoute, urls: list[str]) -> list[str]:
        """Those of `urls` where one more request may start."""
        tokens, in_use = self.tokens or {}, self.in_use
        if any(url in tokens for url in urls):
            return [url for url in urls if in_use[url] < tokens.get(url, 0)]
        # Workers outnumber slots. One request in the pool keeps this worker's clients moving.
        return [] if any(in_use[url] for url in pool.replicas) else urls

    def choose(self, urls: list[str], home: str | None) -> str:
        """The replica with the cache, else the emptier of two."""
        if home in urls:
            return home
        tokens = self.tokens or {}
        pair = self._random.sample(urls, min(2, len(urls)))
        return min(pair, key=lambda url: self.in_use[url] / tokens.get(url, 1))
