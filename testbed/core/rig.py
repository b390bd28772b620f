"""A broker core with one session and a clock that the test moves."""

import hashlib
import heapq
import itertools
import struct
from collections import Counter

from capq.broker.core import Broker, Link, Probe
from capq.config.broker import BrokerConfig
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts
from capq.protocol.messages import HASH_VERSION, Acquire, Beat, FirstToken, Grant, Hello, Outcome, Release
from capq.v1.broker_pb2 import ExplainResponse

BYTE_S = 1e-5  # the prefill speed that `learn` teaches


def prompt(*parts):
    """The hashes and ends of a prompt of blocks, each given as (name, bytes)."""
    names = [name for name, _ in parts]
    hashes = [hashlib.sha1(repr(names[: n + 1]).encode()).digest()[:8] for n in range(len(parts))]
    ends = itertools.accumulate(size for _, size in parts)
    return {"block_hashes": b"".join(hashes), "block_ends": struct.pack(f"<{len(parts)}I", *ends)}


class Rig:
    def __init__(self, capacities, *, facts=None, memory=1 << 28, zones=(), own_zone="", **settings):
        self.urls = [f"http://replica-{n}" for n in range(len(capacities))]
        replicas = [{"url": url, "capacity": each} for url, each in zip(self.urls, capacities, strict=True)]
        for replica, zone in zip(replicas, zones, strict=False):
            replica["zone"] = zone
        pools = {"p": PoolConfig(replicas=replicas, **settings)}
        self.now = 0.0
        self.broker = Broker("b", BrokerConfig(index_memory=memory), pools, 0.0, recover=False)
        self.index = self.broker._placement.index
        for url in self.urls:
            self.broker.described(url, facts or EngineFacts(), 0.0)
            self.broker.probed(url, Probe.PASSED, "", 0.0)
        self.grants = {}
        self.on_grant = lambda lease: None
        self._link = Link()
        self._leases = itertools.count(1)
        self._timers = []
        self.send(Hello(session="s", hash_version=HASH_VERSION, zone=own_zone))

    @property
    def pool(self):
        (pool,) = self.broker.views.fleet(self.now).pools
        return pool

    def send(self, *messages):
        self.broker.receive(self._link, messages, self.now)
        ready = self.broker.flush(self.now)
        self._wake_at = ready.wake_at
        for grant in ready.messages.get(self._link, ()):
            if type(grant) is Grant:
                self.grants[grant.lease] = grant
                self.on_grant(grant.lease)

    def acquire(self, *parts, **fields):
        lease = next(self._leases)
        self.send(Acquire(lease, "p", request_id=str(lease), streaming=True, **(prompt(*parts) | fields)))
        return lease

    def release(self, lease, **usage):
        self.send(Release(lease, Outcome.SERVED, **usage))

    def serve(self, *parts, **fields):
        """A request that is granted and ends at once. Returns its replica's number."""
        lease = self.acquire(*parts, **fields)
        self.release(lease)
        return self.where(lease)

    def where(self, lease):
        return self.urls.index(self.grants[lease].replica) if lease in self.grants else None

    def open_counts(self):
        return [replica.in_flight for replica in self.broker.views.replicas(self.now)]

    def spread(self, numbers):
        counts = Counter(numbers)
        return [counts[number] for number in range(len(self.urls))]

    def explain(self, lease):
        return ExplainResponse(**self.broker.requests.explain(str(lease), self.now))

    def later(self, seconds, *messages):
        heapq.heappush(self._timers, (self.now + seconds, next(self._leases), messages))

    def wait(self, seconds):
        end = self.now + seconds
        while (at := min(self._wake_at, self._timers[0][0] if self._timers else end)) < end:
            self.now = at
            if self._timers and self._timers[0][0] <= at:
                self.send(*heapq.heappop(self._timers)[2])
            else:
                self.broker.tick(at)
                self.send(Beat())
        self.now = end

    def learn(self, first_token_s=lambda size: size * BYTE_S):
        """Shows the broker a few first tokens, one request at a time."""
        for number in range(12):
            size = 500 + 300 * number
            lease = self.acquire((f"lesson {number}", size))
            self.wait(first_token_s(size))
            self.send(FirstToken(lease, first_token_s(size)))
            self.release(lease)
        return self
