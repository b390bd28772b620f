"""Random traffic through the real core, in virtual time, on replicas whose pace a test can spoil."""

import heapq
import itertools
import math
from random import Random

from capq.broker.core import TICK_S, Probe
from capq.config.pools import PoolConfig
from capq.protocol.enums import Outcome
from capq.protocol.messages import PRIORITIES, Acquire, Beat, FirstToken, Grant, Release
from testbed.core.observed import Observed

FIRST_TOKEN_S, DECODE_S = 0.15, 0.85
ANSWER_S = FIRST_TOKEN_S + DECODE_S
TENANTS = ("search", "batch", "ads")


def urls_of(pool, count):
    return [f"http://{pool}-{number}" for number in range(count)]


class Traffic(Observed):
    """Pool `code` has the size that is asked for. Pool `chat` is there so that it must not be confused."""

    def __init__(self, replicas, capacity, *, seed=0, spread=0.5, **settings):
        super().__init__(tenants={name: {} for name in TENANTS})
        self.urls, self.slots = urls_of("code", replicas), replicas * capacity
        self.pools = {
            "chat": PoolConfig(replicas=urls_of("chat", 6), capacity=2),
            "code": PoolConfig(replicas=self.urls, capacity=capacity, **settings),
        }
        self.core.configure(self.pools, self.now)
        for url in urls_of("chat", 6) + self.urls:
            self.probe(url, Probe.PASSED)
        self.peer = self.hello("frontend", frontend=True)
        self.slowdown = {}  # By URL. It is infinite for a replica that has hung.
        self.patience_s = math.inf
        self._random, self._spread = Random(seed), spread
        self._sources, self._asked, self._events, self._order = [], {}, [], itertools.count()
        self._decoding = {}

    def load(self, use, tenants=TENANTS, pool="code", **fields):
        """Adds arrivals that would keep this part of the pool's slots in use."""
        slots = self.slots if pool == "code" else 12
        self._sources.append((use * slots / ANSWER_S, tenants, pool, fields))

    def request(self, tenant, pool="code", *, length=1.0, priority="normal", **fields):
        """Sends a request that takes `length` times as long as usual."""
        lease = next(self._leases)
        acquire = Acquire(lease, pool, tenant=tenant, priority=PRIORITIES[priority], **fields)
        self._asked[lease] = acquire, length
        self._say(acquire)

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            start = self.now
            for rate, tenants, pool, fields in self._sources:
                at = start
                while (at := at + self._random.expovariate(rate)) < start + TICK_S:
                    self._at(at, self.request, self._random.choice(tenants), pool, **fields)
            while self._events and self._events[0][0] <= start + TICK_S:
                self.now, _, action = heapq.heappop(self._events)
                action()
            self.now = start + TICK_S
            self.core.tick(self.now)
            sending = {url for url in self._decoding.values() if self.slowdown.get(url) != math.inf}
            self._say(Beat(active_replicas=tuple(sending)))
            if round(self.now / TICK_S) % 20 == 0:
                self.observer.sample(self.observer.fleet())

    def findings(self, pool=""):
        return self.observer.status(pool).findings

    def _at(self, at, function, *arguments, **fields):
        heapq.heappush(self._events, (at, next(self._order), lambda: function(*arguments, **fields)))

    def _say(self, message):
        self.peer.says(message)
        for grant in self.peer.hears(Grant):
            self._serve(grant.lease, grant.replica)

    def _serve(self, lease, url):
        acquire, length = self._asked.pop(lease)
        first_s, decode_s = (
            mean
            * self.slowdown.get(url, 1)
            * self._random.lognormvariate(-(self._spread**2) / 2, self._spread)
            for mean in (FIRST_TOKEN_S, DECODE_S * length)
        )
        if (first_s if acquire.streaming else first_s + decode_s) > self.patience_s:
            self._at(self.now + self.patience_s, self._say, Release(lease, status=499))
            return
        if acquire.streaming:
            self._at(self.now + first_s, self._first_token, lease, url, first_s)
        self._at(self.now + first_s + decode_s, self._end, lease, url)

    def _first_token(self, lease, url, after_s):
        if self.slowdown.get(url) != math.inf:
            self._decoding[lease] = url
            self._say(FirstToken(lease, after_s))

    def _end(self, lease, url):
        if self.slowdown.get(url) != math.inf:
            self._decoding.pop(lease, None)
            self._say(Release(lease, Outcome.SERVED))
