"""A broker core under the load of traffic.py, in virtual time. Each message comes alone, the worst case."""

import time

from capq.broker.core import Link
from capq.config.pools import PoolConfig
from capq.config.tenants import TenantConfig
from capq.engines.engine import EngineFacts
from capq.protocol.messages import Grant, Shares, SharesHeld
from capq.sim.core_driver import CoreDriver
from testbed.traffic import CAPACITY, MODEL, POOL, Size, Traffic

SMALL = Size(8, 1, 100)
TIMER_S, BEAT_S = 0.001, 0.5
FACTS = EngineFacts(kv_tokens=450_000, models={MODEL: "{}"})


class Run(CoreDriver):
    def __init__(self, size, settings=None):
        self.size, self.traffic, self.cpu_s, self.local_grants = size, Traffic(size), 0.0, 0
        self.zones = {f"http://replica-{number}": size.zone(number) for number in range(size.replicas)}
        replicas = [{"url": url, "zone": zone} for url, zone in self.zones.items()]
        pool = PoolConfig(replicas=replicas, capacity=CAPACITY, max_waiting=size.open_requests)
        super().__init__({POOL: pool}, settings)
        self.core.configure_tenants({f"tenant-{n}": TenantConfig() for n in range(size.tenants)}, 0.0)
        for url in self.zones:
            self.bring_up(url, FACTS)
        self._links = [Link() for _ in range(size.frontends)]
        self._frontends = {link: number for number, link in enumerate(self._links)}
        self._beat_at = self._ticked_at = 0.0
        for frontend in range(size.frontends):
            self.tell(frontend, self.traffic.hello(frontend))
        for _ in range(size.open_requests):
            self.tell(*self.traffic.ask())

    def tell(self, frontend, message):
        self._call(self.send, self._links[frontend], message)

    def serve(self, grants):
        """Runs until the broker has made that many more grants."""
        until = self.traffic.grants + grants
        while self.traffic.grants < until:
            tick_at = max(self.wake_at, self._ticked_at + TIMER_S, self.now)
            self.now = min(tick_at, self.traffic.next_at, self._beat_at)
            if self.now == tick_at:
                self._ticked_at = self.now
                self._call(self.tick)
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
        self.cpu_s += time.process_time() - start
        heard = list(self.inboxes.items())
        self.inboxes.clear()
        for link, messages in heard:
            frontend = self._frontends[link]
            for message in messages:
                if type(message) is Grant:
                    self.traffic.granted(frontend, message, self.now)
                    self.local_grants += self.zones[message.replica] == self.size.zone(frontend)
                elif type(message) is Shares:
                    self.tell(frontend, SharesHeld(message.version))
