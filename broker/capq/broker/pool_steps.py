"""Cuts a change of very many pools into steps, so that answers keep flowing between them.

Each pool changes whole, in one step. Nearly every change is a single step.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from capq.config.pools import PoolConfig
from capq.net.addresses import replica_key

ENTRIES_IN_A_STEP = 2000  # Pools and their replicas. A step takes about 0.1 s.

Pools = Mapping[str, PoolConfig]


def next_step(current: Pools, wanted: Pools) -> tuple[dict[str, PoolConfig], bool]:
    """Gives the pools to have next, and says whether those are the wanted ones.

    A pool that does not change keeps its object, which tells the core so. Only the last step removes a pool,
    or takes a replica that another pool is to have. So no route is missing meanwhile, and no cache forgotten.
    """
    changed = {name: pool for name, pool in wanted.items() if not _is_same(pool, current.get(name))}
    step = changed
    if sum(map(_entries, changed.values())) > ENTRIES_IN_A_STEP:
        step = _first_part(changed, current, wanted) or changed
    is_last = len(step) == len(changed)
    names = wanted if is_last else {**wanted, **current}
    return {name: pool for name in names if (pool := step.get(name) or current.get(name))}, is_last


def _first_part(changed: Pools, current: Pools, wanted: Pools) -> dict[str, PoolConfig]:
    part, room = {}, ENTRIES_IN_A_STEP
    staying = cache(lambda: {key for pool in wanted.values() for key in _keys(pool)})
    for name, pool in changed.items():
        leaving = _keys(current[name]) - _keys(pool) if name in current else set()
        if not leaving or leaving.isdisjoint(staying()):
            part[name] = pool
            if (room := room - _entries(pool)) <= 0:
                break
    return part


def _is_same(pool: PoolConfig, other: PoolConfig | None) -> bool:
    return pool is other or pool == other  # Comparing their fields is slow.


def _entries(pool: PoolConfig) -> int:
    return 1 + len(pool.replicas)


def _keys(pool: PoolConfig) -> set[str]:
    return {replica_key(entry.url) for entry in pool.replicas}
