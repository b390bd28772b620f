"""A broker core under the load of traffic.py, in virtual time. Each message comes alone, the worst case."""

import time

from capq.broker.core import Broker, Link, Probe
from capq.config.broker import BrokerConfig
from capq.config.pools import PoolConfig
from capq.config.tenants import TenantConfig
from capq.engines.engine import EngineFacts
from capq.protocol.messages import Grant, Shares, SharesHeld
from testbed.traffic import CAPACITY, MODEL, POOL, Size, Traffic

SMALL = Size(8, 1, 100)
TIMER_S, BEAT_S = 0.001, 0.5
FACTS = EngineFacts(kv_tokens=450_000, models={MODEL: "{}"})


class Run:
    def __init__(self, size, settings=None):
        self.size, self.traffic, self.now, self.cpu_s, self.local_grants = size, Traffic(size), 0.0, 0.0, 0
        self.zones = {f"http://replica-{number}": size.zone(number) for number in range(size.replicas)}
        replicas = [{"url": url, "zone": zone} for url, zone in self.zones.items()]
        pool = PoolConfig(replicas=replicas, capacity=CAPACITY, max_waiting=size.open_requests)
        self.broker = Broker("broker", settings or BrokerConfig(), {POOL: pool}, 0.0, recover=False)
        self.broker.configure_tenants({f"tenant-{n}": TenantConfig() for n in range(size.tenants)}, 0.0)
        for url in self.zones:
            self.broker.described(url, FACTS, 0.0)
            self.broker.probed(url, Probe.PASSED, "", 0.0)
        self._links = [Link() for _ in range(size.frontends)]
        self._frontends = {link: number for number, link in enumerate(self._links)}
        self._beat_at = self._ticked_at = self._wake_at = 0.0
        for frontend in range(size.frontends):
            self.tell(frontend, self.traffic.hello(frontend))
        for _ in range(size.open_requests):
            self.tell(*self.traffic.ask())

    def tell(self, frontend, message):
        self._call(self.broker.receive, self._links[frontend], [message], self.now)

    def serve(self, grants):
        """Runs until the broker has made that many more grants."""
        until = self.traffic.grants + grants
        while self.traffic.grants < until:
            tick_at = max(self._wake_at, self._ticked_at + TIMER_S, self.now)
            self.now = min(tick_at, self.traffic.next_at, self._beat_at)
            if self.now == tick_at:
                self._ticked_at = self.now
                self._call(self.broker.tick, self.now)
            if self.now == self._beat_at:
                self._beat_at += BEAT_S
                for frontend in range(self.size.frontends):
                    self.tell(frontend, self.traffic.beat(frontend))
            for event in self.traffic.due(self.now):
                self.tell(*event)
        return self

    def _call(self, method, *arguments):
        start = time.process_time()
        method(*arguments)
        ready = self.broker.flush(self.now)
        self.cpu_s += time.process_time() - start
        self._wake_at = ready.wake_at
        for link, messages in ready.messages.items():
            frontend = self._frontends[link]
            for message in messages:
                if type(message) is Grant:
                    self.traffic.granted(frontend, message, self.now)
                    self.local_grants += self.zones[message.replica] == self.size.zone(frontend)
                elif type(message) is Shares:
                    self.tell(frontend, SharesHeld(message.version))
