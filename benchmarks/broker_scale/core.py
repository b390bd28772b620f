"""The core in virtual time. Each message comes alone, which costs the most, and only the core is timed."""

import gc
import time
import tracemalloc
from dataclasses import replace

from benchmarks.broker_scale.traffic import CAPACITY, MODEL, POOL, Size, Traffic
from capq.broker.core.broker import Broker
from capq.broker.core.health import Probe
from capq.broker.core.ledger import EngineFacts, Link
from capq.config.broker import BrokerConfig
from capq.config.pools import PoolConfig
from capq.config.tenants import TenantConfig
from capq.protocol.messages import HASH_BYTES, Grant, Shares, SharesHeld

SMALL, LARGE = Size(8, 1, 100), Size(1000, 100, 10_000)
CASES = {
    "default": (SMALL, LARGE),
    "tenants and zones": (replace(SMALL, tenants=10, zones=3), replace(LARGE, tenants=1000, zones=3)),
}
HALF_FULL = Size(60, 6, -30 * CAPACITY, zones=3)
TIMED_GRANTS = 4000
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
            self.broker.fleet.described(url, FACTS, 0.0)
            self.broker.fleet.probed(url, Probe.PASSED, "", 0.0)
        self._links = [Link() for _ in range(size.frontends)]
        self._frontends = {link: number for number, link in enumerate(self._links)}
        self._beat_at = self._ticked_at = 0.0
        for frontend in range(size.frontends):
            self.tell(frontend, self.traffic.hello(frontend))
        for _ in range(size.open_requests):
            self.tell(*self.traffic.ask())

    def tell(self, frontend, message):
        self._call(self.broker.receive, self._links[frontend], [message], self.now)

    def serve(self, grants):
        """Goes on for so many more grants."""
        until = self.traffic.grants + grants
        while self.traffic.grants < until:
            tick_at = max(self.broker.wake_at, self._ticked_at + TIMER_S, self.now)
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
        links = self.broker.flush(self.now)
        self.cpu_s += time.process_time() - start
        for link in links:
            frontend, messages, link.outbox = self._frontends[link], link.outbox, []
            for message in messages:
                if type(message) is Grant:
                    self.traffic.granted(frontend, message, self.now)
                    self.local_grants += self.zones[message.replica] == self.size.zone(frontend)
                elif type(message) is Shares:
                    self.tell(frontend, SharesHeld(message.version))


def timed(size):
    """Returns the run, its CPU for each grant, and a description. The first queue is served untimed."""
    run = Run(size).serve(max(1000, size.waiters + size.replicas * CAPACITY // 2))
    traffic, pool = run.traffic, run.broker.fleet.pools[POOL]
    run.cpu_s = run.local_grants = traffic.grants = traffic.prompt_bytes = traffic.cached_bytes = 0
    run.serve(TIMED_GRANTS)
    notes = f"{len(pool.waiting):6,} waiting, {traffic.cached_bytes / traffic.prompt_bytes:.0%} cached"
    if size.zones:
        notes += f", {run.local_grants / traffic.grants:.0%} in the zone"
    return run, run.cpu_s / traffic.grants, notes


def full_collection_s(run):
    """With the index at its budget, and the fleet and the queue full."""
    placement, replicas = run.broker.placement, list(run.broker.fleet.replicas.values())
    tree, before = placement.index.tree, -1
    while tree.memory > before * 1.001:
        before = tree.memory
        for replica in replicas * 5:
            placement.recall(run.traffic.acquire(run.traffic.new_chat()), replica, 0, run.now)
    run.traffic = None  # its objects are not the broker's
    gc.collect()
    start = time.process_time()
    gc.collect()
    return time.process_time() - start


def bytes_per_block():
    """What emptying every cache frees, over the blocks that went."""
    tracemalloc.start()
    run = Run(SMALL).serve(1000)
    index = run.broker.placement.index
    blocks, traced, counted = _blocks(index.tree._tops), tracemalloc.get_traced_memory()[0], index.tree.memory
    for replica in list(index):
        run.broker.placement.forget(replica)
    blocks, traced = blocks - _blocks(index.tree._tops), traced - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return traced / blocks, (counted - index.tree.memory) / blocks


def _blocks(children):
    return sum(len(node.hashes) // HASH_BYTES + _blocks(node.children) for node in children.values())


def main():
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)  # as capq's processes do
    print("The core's CPU for each grant, from its acquire to its release")
    for name, sizes in CASES.items():
        cpus_s = []
        for size in sizes:
            run, cpu_s, notes = timed(size)
            cpus_s.append(cpu_s)
            figures = f"{cpu_s * 1e6:5.0f} µs {1 / cpu_s:6,.0f} a second"
            print(f"  {name:21}{size.replicas:6,} replicas {figures} {notes}", flush=True)
        print(f"  {name:21} large over small {cpus_s[1] / cpus_s[0]:.2f}", flush=True)
    print(f"A full garbage collection, with a full index: {full_collection_s(run) * 1e3:.0f} ms", flush=True)
    print("Bytes for each cached block: {:.0f} allocated, {:.0f} counted".format(*bytes_per_block()))
    print(f"60 replicas in 3 zones, half full: {timed(HALF_FULL)[2].strip()}", flush=True)
