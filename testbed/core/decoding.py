"""Streams through the real core, in virtual time, on replicas that make them token by token."""

import math
from collections import Counter
from dataclasses import dataclass

from capq.broker.core import TICK_S
from capq.protocol.enums import Outcome
from capq.protocol.messages import CLIENT_LEFT, Acquire, Beat, FirstToken, Grant, Release
from testbed.core.observed import Observed
from testbed.core.stage import POOL

URLS = ["http://gpu-0", "http://gpu-1", "http://gpu-2"]
TOKENS = 40


@dataclass
class Stream:
    url: str
    granted_at: float
    tokens: float = 0.0


class Decoding(Observed):
    def __init__(self, urls=URLS, capacity=8, **settings):
        super().__init__(dict.fromkeys(urls, capacity), **settings)
        self.peer = self.hello("frontend", frontend=True)
        self.token_s = dict.fromkeys(urls, 0.03)  # A stream stops where this is infinite.
        self.is_step_per_stream = False  # If set, a replica's streams share its speed, as on a CPU.
        self.patience_s = math.inf  # A client leaves so long after its grant.
        self.streams, self.placed = {}, Counter()
        self._due = 0.0

    def request(self, **fields):
        self._say(Acquire(next(self._leases), POOL, **{"streaming": True} | fields))

    def run(self, seconds, rate=0.0, fields=dict):
        """Sends `rate` requests a second. `placed` then counts where they went."""
        self.placed.clear()
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            self.core.tick(self.now)
            self._decode()
            self._due += rate * TICK_S
            while self._due >= 1:
                self._due -= 1
                self.request(**fields())

    def findings(self):
        return self.observer.status().findings

    def _decode(self):
        running = Counter(each.url for each in self.streams.values())
        active, silent = set(), []
        for lease, stream in list(self.streams.items()):
            token_s = self.token_s[stream.url] * (running[stream.url] if self.is_step_per_stream else 1)
            if self.now - stream.granted_at > self.patience_s:
                del self.streams[lease]
                self._say(Release(lease, status=CLIENT_LEFT, output_tokens=int(stream.tokens)))
                continue
            if not stream.tokens:
                stream.tokens = 1
                self._say(FirstToken(lease, self.now - stream.granted_at))
            elif token_s == math.inf:
                silent.append(lease)
                continue
            active.add(stream.url)
            stream.tokens += TICK_S / token_s
            if stream.tokens >= TOKENS:
                del self.streams[lease]
                self._say(Release(lease, Outcome.SERVED, output_tokens=TOKENS))
        self._say(Beat(active_replicas=tuple(active), silent_leases=tuple(silent)))

    def _say(self, message):
        self.peer.says(message)
        for grant in self.peer.hears(Grant):
            self.streams[grant.lease] = Stream(grant.replica, self.now)
            self.placed[grant.replica] += 1
