"""Counts the requests of the class `batch`, which every other figure of load leaves out."""

from __future__ import annotations

from collections import Counter
from typing import Any

from capq.broker.core.fleet.members import Pool, Replica
from capq.broker.core.ledger import LeaseRecord
from capq.broker.core.queue.queue import Queue
from capq.protocol.messages import BATCH_PRIORITY


class BatchLoad:
    """One pool's batch requests, by tenant."""

    def __init__(self, pool: Pool, batch_queue: Queue | None) -> None:
        leases: set[Any] = pool.batch_leases
        # The lease of a prefill has no charge, and counts for no tenant.
        self.in_flight = Counter[str](each.charge.account.name for each in leases if each.charge)
        self.waiting = Counter[str]()
        for group in batch_queue.groups.values() if batch_queue else ():
            for account, lane in group.lanes.items():
                if account:
                    self.waiting[account.name] += len(lane.waiters) + len(lane.parked)


def batch_in_flight_on(replica: Replica) -> int:
    if replica.pools and not any(pool.batch_leases for pool in replica.pools):
        return 0
    return sum(work.acquire.priority == BATCH_PRIORITY for work in replica.leases.values())


def has_ordinary_prefill(replica: Replica, now: float) -> bool:
    """Says whether a request of another class is thought to await its first token on a replica."""
    leases: list[Any] = list(replica.leases)
    return any(
        now - each.wait_ended_at < expected_prefill_s(each)
        for each in leases
        if not (each.is_batch or each.plan.decoding)
    )


def expected_prefill_s(lease: LeaseRecord) -> float:
    """Gives the time that the prompts at its grant accounted for."""
    return lease.plan.work_to_first_token * lease.plan.state.estimates.work_s if lease.plan else 0.0
