"""The core in virtual time. Each message comes alone, which costs the most, and only the core is timed."""

import gc
import math
import time
import tracemalloc
from dataclasses import replace

from benchmarks.size import sized
from capq.protocol.messages import HASH_BYTES
from testbed.large_fleet import SMALL, Run
from testbed.traffic import CAPACITY, Size

LARGE = sized(Size(1000, 100, 10_000), Size(4, 2, 10))
CASES = {
    "default": (SMALL, LARGE),
    "tenants and zones": (replace(SMALL, tenants=10, zones=3), replace(LARGE, tenants=1000, zones=3)),
}
HALF_FULL = sized(Size(60, 6, -30 * CAPACITY, zones=3), Size(4, 2, -2 * CAPACITY, zones=3))
FIRST_GRANTS = sized(1000, 100)
TIMED_GRANTS = sized(4000, 20)


def timed(size):
    """Returns the run, its CPU for each grant, and a description. The first queue is served untimed."""
    run = Run(size).serve(max(FIRST_GRANTS, size.waiters + size.replicas * CAPACITY // 2))
    traffic = run.traffic
    run.cpu_s = run.local_grants = traffic.grants = traffic.prompt_bytes = traffic.cached_bytes = 0
    run.serve(TIMED_GRANTS)
    (pool,) = run.core.views.fleet(run.now).pools
    notes = f"{pool.waiting:6,} waiting, {traffic.cached_bytes / traffic.prompt_bytes:.0%} cached"
    if size.zones:
        notes += f", {run.local_grants / traffic.grants:.0%} in the zone"
    return run, run.cpu_s / traffic.grants, notes


def full_collection_s(run):
    """Times a garbage collection, with the index at its budget and the fleet and the queue full."""
    placement, replicas = run.core._placement, list(run.core._fleet.replicas.values())
    tree, before = placement.index.tree, -1
    while tree.memory > before * 1.001:
        before = sized(tree.memory, math.inf)
        for replica in replicas * 5:
            placement.recall(run.traffic.acquire(run.traffic.new_chat()), replica, 0, run.now)
    run.traffic = None  # its objects are not the broker's
    gc.collect()
    start = time.process_time()
    gc.collect()
    return time.process_time() - start


def bytes_per_block():
    """Measures what emptying every cache frees for each block: as allocated, and as the index counts."""
    tracemalloc.start()
    run = Run(SMALL).serve(FIRST_GRANTS)
    index = run.core._placement.index
    blocks, traced, counted = _blocks(index.tree._tops), tracemalloc.get_traced_memory()[0], index.tree.memory
    for replica in list(index.ranks):
        run.core._placement.forget(replica)
    blocks, traced = blocks - _blocks(index.tree._tops), traced - tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return traced / blocks, (counted - index.tree.memory) / blocks


def _blocks(children):
    return sum(len(node.hashes) // HASH_BYTES + _blocks(node.children) for node in children.values())


def main():
    gc.freeze()
    gc.set_threshold(20_000, 5, 80)  # as capq's processes do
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
    print(f"{HALF_FULL.replicas} replicas in 3 zones, half full: {timed(HALF_FULL)[2].strip()}", flush=True)
