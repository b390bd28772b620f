"""Who waits for which model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Final

from capq.broker.core.devices.device import Resident
from capq.broker.core.fleet.members import Pool, Replica, Replicas
from capq.broker.core.queue.lanes import LaneGroup
from capq.broker.core.queue.queue import Queue
from capq.protocol.messages import BATCH_PRIORITY

MISSED_FOR_S: Final = 10.0  # For so long after a request has overflowed, its model is still wanted.


class Want:
    """Requests of one priority that the same replicas could serve."""

    def __init__(self, pool: Pool, model: str, replicas: Replicas, priority: int) -> None:
        self.pool = pool
        self.model = model  # As its pool lists it.
        self.replicas = replicas
        self.priority = priority
        self.is_batch = priority == BATCH_PRIORITY
        self.count = 0
        self.arrived_at = math.inf  # The first of them.
        self.patience_s = pool.settings.timeouts.queue
        self.tenants: list[str] = []
        self.weight = 0.0  # Of all those tenants.
        self.is_stranded = False  # They are open on a replica that is not known to be awake.
        # These divide its replicas.
        self.serving: list[Replica] = []
        self.in_place: list[Resident] = []  # They are on their devices, though they may be making way.
        self.sleepers: list[Resident] = []

    def aged_priority(self, top: int, now: float) -> float:
        """Gives its priority as a queue would, where the highest that waits is `top`."""
        if self.is_batch:
            return self.priority
        return min(top, self.priority + (now - self.arrived_at) // self.pool.settings.priority_ageing)


def wants_in(queue: Queue, now: float) -> Iterator[Want]:
    """Lists a queue's waiters, and the requests that have left it because their model slept.

    Without those, a model whose wake is longer than its requests may wait would never be woken.
    """
    pool, missed = queue.pool, queue.overflow.missed
    for group in queue.groups.values():
        yield _of_group(pool, group)
    for (model, priority), (first_at, last_at, count) in list(missed.items()):
        want = Want(pool, model, pool.serving(model), priority)
        if now - last_at > MISSED_FOR_S or not all(each.is_resting for each in want.replicas):
            del missed[model, priority]
        else:
            want.count, want.arrived_at, want.weight = count, first_at, 1.0
            yield want


def stranded_on(replica: Replica) -> Want:
    """Describes requests that are open on a sleeper. A frontend that was stalled may have sent them."""
    first = next(iter(replica.leases.values()))
    want = Want(replica.pools[0], "", {replica: None}, first.acquire.priority)
    want.count, want.arrived_at, want.weight = len(replica.leases), first.granted_at, 1.0
    want.is_stranded = True
    want.is_batch = False  # They have started, and others may be waiting for the budget that they hold.
    return want


def _of_group(pool: Pool, group: LaneGroup) -> Want:
    want = Want(pool, pool.models.find(group.needs.model), group.replicas, group.priority)
    for account, lane in group.lanes.items():
        want.count += len(lane.waiters) + len(lane.parked)
        want.tenants.append(account.name if account else "")
        want.weight += account.settings.weight if account else 1.0
        lease = (lane.waiters[0] if lane.waiters else next(iter(lane.parked))).lease
        if lease.arrived_at < want.arrived_at:
            want.arrived_at = lease.arrived_at
            want.patience_s = min(pool.settings.timeouts.queue, lease.acquire.patience_s or math.inf)
    return want
