"""A broker core with one session, for tests of where requests go."""

import hashlib
import heapq
import itertools
import struct
from collections import Counter

from capq.config.broker import BrokerConfig
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts
from capq.protocol.enums import Outcome
from capq.protocol.messages import Acquire, FirstToken, Release
from capq.sim.core_driver import CoreDriver
from capq.v1.broker_pb2 import ExplainResponse

BYTE_S = 1e-5  # the prefill speed that `learn` teaches


def prompt(*parts):
    """The hashes and ends of a prompt of blocks, each given as (name, bytes)."""
    names = [name for name, _ in parts]
    hashes = [hashlib.sha1(repr(names[: n + 1]).encode()).digest()[:8] for n in range(len(parts))]
    ends = itertools.accumulate(size for _, size in parts)
    return {"block_hashes": b"".join(hashes), "block_ends": struct.pack(f"<{len(parts)}I", *ends)}


class Rig(CoreDriver):
    def __init__(self, capacities, *, facts=None, memory=1 << 28, zones=(), own_zone="", **settings):
        self.urls = [f"http://replica-{n}" for n in range(len(capacities))]
        replicas = [{"url": url, "capacity": each} for url, each in zip(self.urls, capacities, strict=True)]
        for replica, zone in zip(replicas, zones, strict=False):
            replica["zone"] = zone
        super().__init__({"p": PoolConfig(replicas=replicas, **settings)}, BrokerConfig(index_memory=memory))
        self.index = self.core._placement.index
        for url in self.urls:
            self.bring_up(url, facts or EngineFacts())
        self.grants = {}
        self.on_grant = lambda lease: None
        self._leases = itertools.count(1)
        self._timers = []
        self._link = None  # The Hello flushes.
        self._link = self.connect("s", zone=own_zone)

    @property
    def pool(self):
        (pool,) = self.core.views.fleet(self.now).pools
        return pool

    def says(self, *messages):
        self.send(self._link, *messages)

    def flush(self):
        super().flush()
        for grant in self.take_grants(self._link):
            self.grants[grant.lease] = grant
            self.on_grant(grant.lease)

    def acquire(self, *parts, **fields):
        lease = next(self._leases)
        self.says(Acquire(lease, "p", request_id=str(lease), streaming=True, **(prompt(*parts) | fields)))
        return lease

    def release(self, lease, **usage):
        self.says(Release(lease, Outcome.SERVED, **usage))

    def serve(self, *parts, **fields):
        """A request that is granted and ends at once. Returns its replica's number."""
        lease = self.acquire(*parts, **fields)
        self.release(lease)
        return self.where(lease)

    def where(self, lease):
        return self.urls.index(self.grants[lease].replica) if lease in self.grants else None

    def open_counts(self):
        return [replica.in_flight for replica in self.core.views.replicas(self.now)]

    def spread(self, numbers):
        counts = Counter(numbers)
        return [counts[number] for number in range(len(self.urls))]

    def explain(self, lease):
        return ExplainResponse(**self.core.requests.explain(str(lease), self.now))

    def later(self, seconds, *messages):
        heapq.heappush(self._timers, (self.now + seconds, next(self._leases), messages))

    def wait(self, seconds):
        end = self.now + seconds
        while (at := min(self.wake_at, self._timers[0][0] if self._timers else end)) < end:
            self.now = at
            if self._timers and self._timers[0][0] <= at:
                self.says(*heapq.heappop(self._timers)[2])
            else:
                self.tick([self._link])
        self.now = end

    def learn(self, first_token_s=lambda size: size * BYTE_S):
        """Shows the broker a few first tokens, one request at a time."""
        for number in range(12):
            size = 500 + 300 * number
            lease = self.acquire((f"lesson {number}", size))
            self.wait(first_token_s(size))
            self.says(FirstToken(lease, first_token_s(size)))
            self.release(lease)
        return self
