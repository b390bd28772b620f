"""The broker core's CPU for each request, from its acquire to its release. The best of a few runs."""

import gc
import random
import struct
import time
from collections import deque

from capq.broker.core.broker import Broker
from capq.broker.core.health import Probe
from capq.broker.core.ledger import Link
from capq.config.broker import BrokerConfig
from capq.config.pools import PoolConfig
from capq.protocol.messages import HASH_VERSION, Acquire, Grant, Hello, Outcome, Release

REQUESTS, RUNS, BATCH, CHATS = 8000, 3, 8, 1000
SMALL, LARGE = (20, 512, 990, 1010), (*range(1400, 64_000, 1400), 64_000)

# name: (placement, replicas, capacity, clients, block ends)
CASES = {
    "least-loaded, 2 replicas": ("least-loaded", 2, 1000, 64, SMALL),
    "1 KB, 2 replicas": ("cache-aware", 2, 1000, 64, SMALL),
    "64 KB, 2 replicas": ("cache-aware", 2, 1000, 64, LARGE),
    "1 KB, 8 replicas": ("cache-aware", 8, 1000, 64, SMALL),
    "1 KB, 8 replicas, 100 waiters": ("cache-aware", 8, 4, 132, SMALL),
    "1 KB, 1,000 replicas": ("cache-aware", 1000, 4, 2000, SMALL),
    "1 KB, 1,000 replicas, 10,000 waiters": ("cache-aware", 1000, 4, 14_000, SMALL),
}


def cpu_us(placement, replicas, capacity, clients, ends):
    """Each request opens like one of a thousand chats, and ends with something new."""
    urls = [f"http://replica-{number}" for number in range(replicas)]
    pool = PoolConfig(replicas=urls, capacity=capacity, placement=placement, max_waiting=clients)
    broker, link, running = Broker("b", BrokerConfig(), {"p": pool}, 0, recover=False), Link(), deque()
    for url in urls:
        broker.fleet.probed(url, Probe.PASSED, "", 0)
    rng, packed = random.Random(0), struct.pack(f"<{len(ends)}I", *ends)
    chats = [rng.randbytes(8 * (len(ends) - 1)) for _ in range(CHATS)]
    acquires = [
        Acquire(number, "p", block_hashes=chats[number % CHATS] + rng.randbytes(8), block_ends=packed)
        for number in range(clients + REQUESTS)
    ]

    def send(messages):
        broker.receive(link, messages, time.monotonic())
        broker.flush(time.monotonic())
        running.extend(message.lease for message in link.outbox if type(message) is Grant)
        link.outbox.clear()

    send([Hello("s", hash_version=HASH_VERSION), *acquires[:clients]])
    start = time.process_time()
    for first in range(clients, len(acquires), BATCH):
        releases = [Release(running.popleft(), Outcome.SERVED) for _ in range(BATCH)]
        send(releases + acquires[first : first + BATCH])
    return (time.process_time() - start) / REQUESTS * 1e6


if __name__ == "__main__":
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)  # as capq's processes do
    for name, case in CASES.items():
        print(f"{name:38} {min(cpu_us(*case) for _ in range(RUNS)):5.1f} µs", flush=True)
