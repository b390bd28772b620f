"""How many replicas a pool wants: its mean load of late, in replicas, over its `target_use`.

Requests of the class `batch` are no load. They only ask for a first replica, without which they never end.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable
from statistics import fmean

from msgspec.structs import replace

from capq.broker.core import PoolView
from capq.config.pools import DEFAULT_CAPACITY
from capq.protocol.enums import ReplicaState
from capq.protocol.messages import DECODE, PREFILL

SAMPLES = 30
DEMAND_SAMPLE_S = 1.0
MIN_LOAD = 0.001  # That of a second whose requests all ended, or were refused, before its sample.
FULL_KV = 0.8  # Past this share of an engine's KV memory, a long prompt no longer fits.
ROUNDING = 1e-9


class Demand:
    """Keeps each pool's latest loads. They are too low until all frontends have declared their leases."""

    def __init__(self) -> None:
        self._pools: dict[Hashable, _PoolDemand] = {}

    def sample(self, pools: list[PoolView]) -> None:
        """Notes the load of these pools, and forgets all others."""
        self._pools = {pool.identity: self._pools.get(pool.identity) or _PoolDemand() for pool in pools}
        for pool in pools:
            demand = self._pools[pool.identity]
            demand.loads.append(demand.measure(pool))
            if demand.roles or any(replica.role for replica in pool.replicas):
                for role, part in _by_role(pool).items():
                    each = demand.roles.setdefault(role, _PoolDemand())
                    each.loads.append(each.measure(part))

    def wanted_replicas(self, pool: PoolView) -> int:
        if by_role := self.wanted_by_role(pool):
            return sum(by_role.values())
        demand = self._pools.get(pool.identity)
        return _replicas_for(fmean(demand.loads) if demand else _PoolDemand().measure(pool), pool)

    def wanted_by_role(self, pool: PoolView) -> dict[str, int]:
        """Gives the replicas that each role wants. It is empty for a pool that has never had a role."""
        roles = demand.roles if (demand := self._pools.get(pool.identity)) else {}
        return {role: _replicas_for(fmean(each.loads), pool) for role, each in roles.items()}


class _PoolDemand:
    def __init__(self) -> None:
        self.loads: deque[float] = deque(maxlen=SAMPLES)
        self.roles: dict[str, _PoolDemand] = {}
        self._capacity = 0.0  # The mean of its replicas, when it last had one up.
        self._requests = 0
        self._overflowed_s: float | None = None

    def measure(self, pool: PoolView) -> float:
        if up := [replica.capacity for replica in pool.replicas if replica.state is ReplicaState.UP]:
            self._capacity = fmean(up)
        requests_before, self._requests = self._requests, pool.grants + pool.refusals + pool.overflows
        has_work = self._requests > requests_before or pool.batch_in_flight or pool.batch_waiting
        was_asked = has_work and not pool.settings.drained
        capacity = self._capacity or pool.settings.capacity or DEFAULT_CAPACITY
        # Those who wait for a wake would fill slots, but do not show that any replica is full.
        load = _load(pool, capacity) + pool.awaiting_turn / capacity
        serving = sum(replica.is_serving for replica in pool.replicas) or min(1, len(up))
        if self._overflowed_s is not None and (missed_s := pool.overflowed_s - self._overflowed_s):
            # What went on to another target is demand too, and shows each replica full with what it runs.
            load = max(load, serving) + missed_s / DEMAND_SAMPLE_S * serving / max(1, pool.in_flight)
        self._overflowed_s = pool.overflowed_s
        if pool.cache_shortfall:  # Every cache is full, and the conversations in line would fill more.
            load = max(load, serving * (1 + pool.cache_shortfall))
        return max(load, MIN_LOAD if was_asked else 0.0)


def _replicas_for(load: float, pool: PoolView) -> int:
    return math.ceil(load / pool.settings.target_use - ROUNDING)


def _by_role(pool: PoolView) -> dict[str, PoolView]:
    """Divides a pool in two. Its waiters wait for prefill, unless every decode replica is full."""
    prefillers = [replica for replica in pool.replicas if replica.role == PREFILL]
    decoders = [replica for replica in pool.replicas if replica.role != PREFILL]
    has_room = any(
        each.ordinary_in_flight < each.limit
        and (each.batch_in_flight or not (each.load and (each.load.kv_use or 0) >= FULL_KV))
        for each in decoders
    )
    waiting, pool = _waiting_for_slots(pool), replace(pool, in_flight=0, in_line=0, awaiting_budget=0)
    pool = replace(pool, awaiting_turn=0)
    return {
        PREFILL: replace(pool, replicas=prefillers, waiting=waiting * has_room),
        DECODE: replace(pool, replicas=decoders, waiting=waiting * (not has_room), cache_shortfall=0.0),
    }


def _waiting_for_slots(pool: PoolView) -> int:
    """Counts the waiters that lack only a slot, and not a place in the caches, a turn or budget."""
    return max(0, pool.waiting - pool.in_line - pool.awaiting_turn - pool.awaiting_budget)


def _load(pool: PoolView, capacity: float) -> float:
    """Says how many replicas of that capacity the pool's requests would fill now."""
    # The first counts those on removed replicas, and the second those of pools that share its replicas.
    running = max(pool.in_flight, sum(replica.ordinary_in_flight for replica in pool.replicas))
    waiting = _waiting_for_slots(pool)
    by_slots = (running + waiting) / capacity
    working = sum(1 for replica in pool.replicas if replica.ordinary_in_flight)
    if not working:
        return by_slots
    # An engine may be full long before its slots are: while it prefills, or when it lacks KV memory.
    # Requests then wait beside free slots, so each waiter shows one replica to be full with what it runs.
    prefilling = sum(replica.is_prefilling for replica in pool.replicas)
    each_runs, full = running / working, max(prefilling, min(working, waiting))
    return max(by_slots, full + waiting / each_runs + (working - full) * each_runs / capacity)
