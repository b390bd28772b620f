"""Keeps requests of the class `batch` out of the way of those that wait.

They get no replica that another request waits for. Those that run there already are asked to give their slots
back, the youngest first, since it has the least to lose.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Final

from capq.broker.core.fleet.members import Replica, Replicas
from capq.broker.core.ledger import LeaseRecord, OutgoingMessages
from capq.broker.core.placement.estimates import STEP_WORK
from capq.broker.core.placement.plan import HoldReason, PlacementPlan
from capq.broker.core.queue.lanes import Waiter
from capq.broker.core.queue.queue import Queue
from capq.broker.core.waiting import WaitingLeases
from capq.protocol.messages import Preemption

WAITERS_LOOKED_AT: Final = 32  # This bounds the work of a pass. Behind so many, nothing is idle anyway.
REPLICAS_LOOKED_AT: Final = 64
ANSWER_S: Final = 1.0  # A lease that still runs after this has begun its answer, so another must go.

_OF_ONE_RANK: Final = (HoldReason.SLOT, HoldReason.MEMORY, HoldReason.PREFILL)


class Preemptions:
    def __init__(self, waiting: WaitingLeases, outgoing: OutgoingMessages) -> None:
        self._waiting = waiting
        self._outgoing = outgoing

    def unwanted(self, eligible: Replicas) -> Replicas:
        """Leaves out the replicas that a request of a higher class waits for."""
        for queue in [each for each in self._waiting.queues.values() if each.waiting]:
            if len(queue.waiting) > WAITERS_LOOKED_AT:
                wanted = [group.replicas for group in queue.groups.values()]
            else:
                wanted = [_wanted_by(waiter) for waiter in queue.waiting.values()]
            for replicas in {id(each): each for each in wanted}.values():
                if replicas is eligible:
                    return {}
                if not replicas.keys().isdisjoint(eligible.keys()):
                    eligible = {each: None for each in eligible if each not in replicas}
        return eligible

    def make_room(self, queue: Queue, now: float) -> None:
        """Preempts one lease for each waiter that batch work is in the way of."""
        claimed: set[LeaseRecord] = set()
        for waiter in islice(queue.waiting.values(), WAITERS_LOOKED_AT):
            leases = [each for each in _in_the_way_of(waiter, queue) if each not in claimed]
            leaving = [each for each in leases if each.is_preempted and now - each.preempted_at < ANSWER_S]
            untold = [each for each in leases if not each.is_preempted]
            if lease := max(leaving or untold, key=_granted_at, default=None):
                claimed.add(lease)
                self._preempt(lease, now)

    def empty(self, leases: Iterable[LeaseRecord], now: float) -> None:
        for lease in leases:
            self._preempt(lease, now)

    def clear_prefills(self, plan: PlacementPlan, now: float) -> None:
        """Preempts the batch prompts that a request would wait behind for longer than an engine's step."""
        if (rank := plan.rank) and (ahead := rank.backlog - plan.work) > STEP_WORK:
            done = plan.mark - plan.work - ahead + STEP_WORK
            leases = batch_leases_on(rank.replica)
            self.empty([e for e in leases if e.plan and e.plan.rank is rank and e.plan.mark > done], now)

    def _preempt(self, lease: LeaseRecord, now: float) -> None:
        if lease.acquire.is_preemptible and lease.pool and lease.session.link and not lease.is_preempted:
            lease.is_preempted, lease.preempted_at = True, now
            lease.pool.preemptions += 1
            self._outgoing.send(lease.session, Preemption(lease.acquire.lease))


def batch_leases_on(replica: Replica) -> list[LeaseRecord]:
    leases = [each for each in replica.preemptible if isinstance(each, LeaseRecord)]
    return [each for each in leases if each.session.link]


def _wanted_by(waiter: Waiter) -> Replicas:
    hold = waiter.lease.plan.hold if waiter.lease.plan else None
    if hold and hold.reason is HoldReason.BUDGET:
        return {}
    if hold and hold.rank and hold.reason in _OF_ONE_RANK:
        return {hold.rank.replica: None}
    return waiter.lane.group.replicas


def _in_the_way_of(waiter: Waiter, queue: Queue) -> list[LeaseRecord]:
    """Lists the leases of which any one's end would help a waiter."""
    replicas, plan = waiter.lane.group.replicas, waiter.lease.plan
    hold = plan.hold if plan else None
    is_full = not queue.pool.has_room_among(replicas)
    if hold and hold.rank and hold.reason in (HoldReason.SLOT, HoldReason.MEMORY):
        on_rank = [
            each for each in batch_leases_on(hold.rank.replica) if each.plan and each.plan.rank is hold.rank
        ]
        if on_rank or not is_full:
            return on_rank
    if hold and hold.room and not is_full:
        return batch_leases_on(hold.room[0])
    is_over_budget = bool(hold and hold.reason is HoldReason.BUDGET)
    if not (is_full or is_over_budget):
        return []
    with_batch = islice(
        [each for each in replicas if each.preemptible and not each.is_resting], REPLICAS_LOOKED_AT
    )
    leases = [lease for replica in with_batch for lease in batch_leases_on(replica)]
    tenant = waiter.lease.acquire.tenant
    return [each for each in leases if each.acquire.tenant == tenant] if is_over_budget else leases


def _granted_at(lease: LeaseRecord) -> float:
    return lease.wait_ended_at
