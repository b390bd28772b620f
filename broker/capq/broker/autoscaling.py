"""How many replicas a pool wants: its mean load of late, in replicas, over its `target_use`."""

from __future__ import annotations

import math
from collections import deque
from statistics import fmean
from time import monotonic
from weakref import WeakKeyDictionary

import anyio

from capq.broker.core.broker import Broker
from capq.broker.core.pool import Pool
from capq.config.pools import DEFAULT_CAPACITY
from capq.protocol.messages import ReplicaState

SAMPLE_INTERVAL_S = 1.0
SAMPLES = 30
A_TRACE = 0.001  # the load of a second whose requests all ended, or were refused, before its sample
ROUNDING = 1e-9


class _Demand:
    def __init__(self) -> None:
        self.loads: deque[float] = deque(maxlen=SAMPLES)
        self.capacity = 0.0  # the mean of its replicas, when it last had one up
        self.requests = 0


_demands: WeakKeyDictionary[Pool, _Demand] = WeakKeyDictionary()


def wanted_replicas(pool: Pool) -> int:
    """It means nothing on a standby or in the recovery window, where the ledger is not whole."""
    demand = _demands.get(pool)
    load = fmean(demand.loads) if demand else _measure(pool, _Demand(), prefilling=0)
    return math.ceil(load / pool.settings.target_use - ROUNDING)


async def follow_demand(core: Broker) -> None:
    """On a timer of its own: the core's ticks come when holds end, so they would see too long a queue."""
    while True:
        await anyio.sleep(SAMPLE_INTERVAL_S)
        sample_demand(core, monotonic())


def sample_demand(core: Broker, now: float) -> None:
    for pool in core.fleet.pools.values():
        if core.recovering or core.is_standby:
            _demands.pop(pool, None)
        else:
            demand = _demands.get(pool) or _demands.setdefault(pool, _Demand())
            pending = (
                core.placement.pending_prefill(each, pool, now) for each in pool.replicas if each.leases
            )
            demand.loads.append(_measure(pool, demand, prefilling=sum(seconds > 0 for _, seconds in pending)))


def _measure(pool: Pool, demand: _Demand, prefilling: int) -> float:
    if up := [replica.capacity for replica in pool.replicas if replica.state is ReplicaState.UP]:
        demand.capacity = fmean(up)
    requests_before, demand.requests = demand.requests, pool.grants + pool.refusals
    was_asked = demand.requests > requests_before and not pool.settings.drained
    load = _load(pool, demand.capacity or pool.settings.capacity or DEFAULT_CAPACITY, prefilling)
    return max(load, A_TRACE if was_asked else 0.0)


def _load(pool: Pool, capacity: float, prefilling: int) -> float:
    """How many replicas of that capacity its requests would fill now."""
    # The first counts those on removed replicas, and the second those of pools that share its replicas.
    running = max(len(pool.running), sum(len(replica.leases) for replica in pool.replicas))
    waiting = len(pool.waiting)
    by_slots = (running + waiting) / capacity
    working = sum(1 for replica in pool.replicas if replica.leases)
    if not working:
        return by_slots
    # An engine may be full long before its slots are: while it prefills, or when it lacks KV memory.
    # Requests then wait beside free slots, so each waiter shows one replica to be full with what it runs.
    each_runs, full = running / working, max(prefilling, min(working, waiting))
    return max(by_slots, full + waiting / each_runs + (working - full) * each_runs / capacity)
