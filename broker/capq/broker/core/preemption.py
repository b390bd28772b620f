"""Keeps requests of the class `batch` out of the way of those that wait.

They get no replica that another request waits for. Those that run there already are asked to give their slots
back, the youngest first, since it has the least to lose.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Final

from capq.broker.core.fleet.members import Replica, Replicas
from capq.broker.core.fleet.rooms import room_of
from capq.broker.core.ledger import LeaseRecord, OutgoingMessages
from capq.broker.core.placement.estimates import STEP_WORK
from capq.broker.core.placement.plan import HoldReason, PlacementPlan
from capq.broker.core.placement.rank import Rank
from capq.broker.core.queue.lanes import LaneGroup, Waiter
from capq.broker.core.queue.queue import Queue
from capq.broker.core.tenants.usage import UsageBook
from capq.broker.core.waiting import WaitingLeases
from capq.protocol.messages import Preemption

WAITERS_LOOKED_AT: Final = 32  # This bounds the work of a pass. Behind so many, nothing is idle anyway.
REPLICAS_LOOKED_AT: Final = 64
ANSWER_S: Final = 1.0  # A lease that still runs after this has begun its answer, so another must go.

_OF_ONE_RANK: Final = (HoldReason.SLOT, HoldReason.MEMORY, HoldReason.PREFILL)

Known = dict[LaneGroup | str, list[LeaseRecord]]
"""What one pass has found in the way of each group of waiters, and of each tenant that lacks budget."""


class Preemptions:
    """Chooses the batch leases that must give their slots back, and tells their frontends."""

    def __init__(
        self,
        waiting: WaitingLeases,
        preemptible: Iterable[LeaseRecord],
        book: UsageBook,
        outgoing: OutgoingMessages,
    ) -> None:
        self._waiting = waiting
        self._preemptible = preemptible  # Those that run, in any pool. Its owner keeps it up to date.
        self._book = book
        self._outgoing = outgoing

    def unwanted(self, eligible: Replicas, now: float) -> Replicas:
        """Leaves out the replicas that a request of a higher class waits for."""
        for queue in [each for each in self._waiting.queues.values() if each.waiting]:
            if len(queue.waiting) > WAITERS_LOOKED_AT:
                wanted = [group.replicas for group in queue.groups.values()]
            else:
                waiters = [each for each in queue.waiting.values() if not self._lacks_budget(each, now)]
                wanted = [_wanted_by(waiter, now) for waiter in waiters]
            for replicas in {id(each): each for each in wanted}.values():
                if replicas is eligible:
                    return {}
                if not replicas.keys().isdisjoint(eligible.keys()):
                    eligible = {each: None for each in eligible if each not in replicas}
        return eligible

    def make_room(self, queue: Queue, now: float) -> list[LeaseRecord]:
        """Preempts one lease for each waiter that batch work is in the way of, and lists those waiters."""
        claims: dict[LeaseRecord, LeaseRecord] = {}
        known: Known = {}
        for waiter in islice(queue.waiting.values(), WAITERS_LOOKED_AT):
            leases = self._in_the_way_of(waiter, queue, known, now)
            if lease := next((each for each in leases if each not in claims), None):
                claims[lease] = waiter.lease
                self._preempt(lease, now)
        return list(claims.values())

    def empty(self, leases: Iterable[LeaseRecord], now: float) -> None:
        for lease in leases:
            self._preempt(lease, now)

    def clear_prefills(self, plan: PlacementPlan, now: float) -> None:
        """Preempts the batch prompts that a request would wait behind for longer than an engine's step."""
        if plan.rank and plan.mark:
            self.empty(_prefilling_on(plan.rank, plan.rank.backlog, plan.work), now)

    def _in_the_way_of(self, waiter: Waiter, queue: Queue, known: Known, now: float) -> list[LeaseRecord]:
        """Lists the leases of which any one's end would help a waiter, the first to go first."""
        group, plan, tenant = waiter.lane.group, waiter.lease.plan, waiter.lease.acquire.tenant
        if self._lacks_budget(waiter, now):
            if tenant not in known:
                own = [e for e in self._preemptible if e.acquire.tenant == tenant and e.session.link]
                known[tenant] = _in_order(own, now)
            return known[tenant]
        hold = plan.hold if plan else None
        if plan and hold and (rank := _awaited_rank(waiter, now)):  # It would turn down a slot elsewhere.
            if hold.reason is HoldReason.PREFILL and rank.has_room:
                return _in_order(_prefilling_on(rank, rank.ahead(plan.state.estimates.work_s, now)), now)
            return _in_order(_batch_leases_of(rank), now)
        if queue.pool.has_room_among(group.replicas):
            return _in_order(_batch_leases_in(*hold.room), now) if hold and hold.room else []
        if group not in known:
            with_batch = [each for each in group.replicas if each.preemptible and not each.is_resting]
            leases = [lease for each in with_batch[:REPLICAS_LOOKED_AT] for lease in batch_leases_on(each)]
            known[group] = _in_order(leases, now)
        return known[group]

    def _lacks_budget(self, waiter: Waiter, now: float) -> bool:
        if not ((charge := waiter.lease.charge) and charge.needs_reservation):
            return False
        return not charge.account.budget.has_room(now + self._book.unix_offset)

    def _preempt(self, lease: LeaseRecord, now: float) -> None:
        if lease.acquire.is_preemptible and lease.pool and lease.session.link and not lease.is_preempted:
            lease.is_preempted, lease.preempted_at = True, now
            lease.pool.preemptions += 1
            self._outgoing.send(lease.session, Preemption(lease.acquire.lease))


def batch_leases_on(replica: Replica) -> list[LeaseRecord]:
    leases = [each for each in replica.preemptible if isinstance(each, LeaseRecord)]
    return [each for each in leases if each.session.link]


def _batch_leases_of(rank: Rank) -> list[LeaseRecord]:
    return [each for each in batch_leases_on(rank.replica) if each.plan and each.plan.rank is rank]


def _prefilling_on(rank: Rank, backlog: float, own_work: float = 0.0) -> list[LeaseRecord]:
    """Lists the batch leases whose prompts a rank will not have computed after its next step."""
    if backlog - own_work <= STEP_WORK:
        return []
    done = rank.sent - backlog + STEP_WORK
    return [each for each in _batch_leases_of(rank) if each.plan and each.plan.mark > done]


def _batch_leases_in(replica: Replica, room: str) -> list[LeaseRecord]:
    return [each for each in batch_leases_on(replica) if room_of(replica, replica.leases[each].model) == room]


def _awaited_rank(waiter: Waiter, now: float) -> Rank | None:
    hold = waiter.lease.plan.hold if waiter.lease.plan else None
    return hold.rank if hold and hold.reason in _OF_ONE_RANK and now < hold.until else None


def _wanted_by(waiter: Waiter, now: float) -> Replicas:
    rank = _awaited_rank(waiter, now)
    return {rank.replica: None} if rank else waiter.lane.group.replicas


def _in_order(leases: list[LeaseRecord], now: float) -> list[LeaseRecord]:
    """Puts those first that are leaving already, and then the youngest. It drops those that have stayed."""
    may_go = [each for each in leases if not each.is_preempted or now - each.preempted_at < ANSWER_S]
    return sorted(may_go, key=_turn_to_go)[::-1]


def _turn_to_go(lease: LeaseRecord) -> tuple[bool, float]:
    return lease.is_preempted, lease.wait_ended_at
