"""The leases that have no slot: when they are offered one, and how they end without one."""

from __future__ import annotations

import math

from capq.broker.core.fleet.allowance import AccountFault
from capq.broker.core.fleet.members import Needs, Pool, Replica
from capq.broker.core.history import EndedLeases
from capq.broker.core.ledger import LeaseRecord, LeaseState, OutgoingMessages
from capq.broker.core.placement.plan import Hold, HoldReason
from capq.broker.core.placement.policy import Placement
from capq.broker.core.placement.rank import Rank
from capq.broker.core.queue.lanes import Waiter
from capq.broker.core.queue.parking import Parking
from capq.broker.core.queue.queue import Queue
from capq.broker.core.queue.reserved import AwaitingBudget
from capq.protocol.enums import RefusalReason
from capq.protocol.messages import Refusal


class WaitingLeases:
    """Keeps each pool's queue, knows which queues are due to be served, and sends every refusal."""

    def __init__(self, placement: Placement, outgoing: OutgoingMessages, history: EndedLeases) -> None:
        self.queues: dict[Pool, Queue] = {}
        # The class `batch` waits apart, so it takes no place, turn or estimate of the others'.
        self.batch_queues: dict[Pool, Queue] = {}
        self.due: dict[Queue, None] = {}  # Something has happened that may let their waiters go.
        self.wake_at = math.inf  # When a waiter should be offered again, if nothing happens before.
        self._placement = placement
        self._outgoing = outgoing
        self._history = history
        self._parking = Parking()
        self._awaiting_budget = AwaitingBudget()
        self._paused: set[Queue] = set()

    # The queues.

    def queue_for(self, lease: LeaseRecord, pool: Pool) -> Queue:
        queues = self.batch_queues if lease.is_batch else self.queues
        return queues.get(pool) or queues.setdefault(pool, Queue(pool, is_batch=lease.is_batch))

    def queue_of(self, lease: LeaseRecord) -> Queue | None:
        return (self.batch_queues if lease.is_batch else self.queues).get(lease.pool) if lease.pool else None

    def all_queues(self) -> list[Queue]:
        return [*self.queues.values(), *self.batch_queues.values()]

    def _queues_in(self, pool: Pool) -> list[Queue]:
        return [each for each in (self.queues.get(pool), self.batch_queues.get(pool)) if each]

    def remove_queues(self, pool: Pool, now: float) -> None:
        for lease in [lease for queue in self._queues_in(pool) for lease in queue.waiting]:
            self.refuse(lease, RefusalReason.NO_REPLICA, f"pool {pool.name!r} was removed", now)
        self.queues.pop(pool, None)
        self.batch_queues.pop(pool, None)

    def add(self, lease: LeaseRecord, queue: Queue, needs: Needs, due: float, now: float) -> None:
        """Queues a lease. It is refused if no replica can serve it, and its pool does not wait for one."""
        pool, waiter = queue.pool, queue.add(lease, needs, due)
        self.due[queue], lease.has_queued = None, True
        queue.overflow.queued(lease, now)
        if not (waiter.lane.group.replicas or _awaits_replica(waiter, pool)):
            self.refuse_for_no_replica(lease, pool, needs, now)

    def regroup(self, pool: Pool, now: float) -> None:
        """Finds each waiter's replicas anew, and treats one that has none as `add` does."""
        for waiter in [waiter for queue in self._queues_in(pool) for waiter in queue.regroup()]:
            if not _awaits_replica(waiter, pool):
                self.refuse_for_no_replica(waiter.lease, pool, waiter.lane.group.needs, now)

    # When waiters are offered a slot.

    def take_due(self) -> list[Queue]:
        """Lists the queues to serve now. Pools may share a replica, so the one that is due first leads."""
        queues = [queue for queue in self.due if queue.waiting and queue not in self._paused]
        self.due.clear()
        if len(queues) > 1:
            queues.sort(key=lambda queue: (queue.is_batch, queue.first_due()))
        return queues

    def make_due(self, pool: Pool) -> None:
        if (queue := self.queues.get(pool)) and queue.waiting:
            self.due[queue] = None
        if self.batch_queues and (queue := self.batch_queues.get(pool)) and queue.waiting:
            self.due[queue] = None

    def hold(self, waiter: Waiter, queue: Queue, hold: Hold, now: float) -> None:
        """Keeps a waiter back as placement has decided, and notes when to offer it again."""
        plan = waiter.lease.plan
        assert plan
        self._placement.held(plan, hold)
        if hold.parks:
            queue.park(waiter)
            self._parking.add(waiter, hold, now)
        if hold.reason is HoldReason.BUDGET and hold.parks and waiter.lane.account:
            self._awaiting_budget.add(waiter.lane.account.budget, waiter)
        if hold.reason is HoldReason.PLACE and not plan.line_size:
            queue.line.join(waiter, self._placement.joined_line(plan))
        self.wake_at = min(self.wake_at, hold.until, self._parking.wake_at)

    def pause(self, queue: Queue, now: float) -> None:
        """Leaves the rest of a queue to the next tick, after many grants at once."""
        self._paused.add(queue)
        self.wake_at = now

    def eased(self, rank: Rank) -> None:
        """Has the waiters that a rank could serve offered again, now that it has less to do."""
        self._parking.wake(rank)
        self._placement.woken(rank)
        for pool in rank.replica.pools:
            self.make_due(pool)

    def pass_budget_on(self, lease: LeaseRecord) -> None:
        """Has the next waiter for a lease's budget offered again, since that lease has started or ended."""
        if lease.charge and self._awaiting_budget.by_budget:
            following = self._awaiting_budget.pass_on(lease.charge.account.budget, lease)
            if following and following.pool:
                self.make_due(following.pool)

    def wake(self, now: float) -> None:
        """Has every waiter offered again, since time has passed."""
        for rank in self._parking.wake_due(now):
            self.eased(rank)
        self.wake_at = self._parking.wake_at
        self._paused.clear()
        self.due.update((queue, None) for queue in self.all_queues() if queue.waiting)

    # Ending without a slot.

    def time_out(self, now: float) -> None:
        for queue in self.all_queues():
            pool = queue.pool
            for lease in queue.overflow.overdue(now):
                self.overflow(lease, queue, "has passed", now)
            for lease in queue.overdue(now):
                pool.timeouts += not queue.is_batch
                cause = (
                    f"the queue timer of pool {pool.name!r} ran out after {pool.settings.timeouts.queue:g} s"
                )
                self.refuse(lease, RefusalReason.QUEUE_TIMEOUT, cause, now)

    def overflow(self, lease: LeaseRecord, queue: Queue, verdict: str, now: float) -> None:
        """Sends a waiter on to its next target."""
        acquire, group = lease.acquire, queue.waiting[lease].lane.group
        replicas = group.replicas
        queue.overflow.left(acquire, now)
        if group.awaits_turn():
            queue.overflow.missed_turn(lease, now)
        if replicas and not (acquire.stays or lease.is_batch):
            queue.pool.overflowed_s += next(iter(replicas)).run_s
        cause = f"its wait in pool {queue.pool.name!r} {verdict} its limit, so it went to its next target"
        self.refuse(lease, RefusalReason.OVERFLOW, cause, now)

    def refuse_for_no_replica(self, lease: LeaseRecord, pool: Pool, needs: Needs, now: float) -> None:
        faults = {each.account_fault for each in pool.replicas} if pool.settings.provider else set()
        if faults == {AccountFault.NO_CREDIT}:
            cause = f"the provider of pool {pool.name!r} has no credit left"
            self.refuse(lease, RefusalReason.INSUFFICIENT_QUOTA, cause, now)
            return
        which = f" for model {needs.model!r}" if pool.models.find(needs.model) else ""
        cause = pool.models.why_withheld(needs.model) or f"no replica of pool {pool.name!r} is up{which}"
        if pool.settings.drained:
            cause = f"pool {pool.name!r} is drained"
        elif AccountFault.WRONG_KEY in faults:
            cause = f"the provider of pool {pool.name!r} has refused the `api_key` of that pool"
        elif pool.has_devices and (failed := _failed_to_wake(pool, needs)):
            cause = f"{cause}; {failed.url} is ejected, since {failed.health.detail}"
        elif needs.only:
            cause = "the only replica that can serve this request is not up"
        self.refuse(lease, RefusalReason.NO_REPLICA, cause, now)

    def refuse(self, lease: LeaseRecord, reason: RefusalReason, cause: str, now: float) -> None:
        self.send_refusal(lease, Refusal(lease.acquire.lease, reason, cause), now)

    def send_refusal(self, lease: LeaseRecord, refusal: Refusal, now: float) -> None:
        lease.refusal = refusal
        self.end(lease, "refused", now)
        if lease.pool and not lease.is_batch:  # Whoever runs a batch just asks again.
            lease.pool.refusals[refusal.reason] += 1
            if refusal.reason is RefusalReason.RATE_LIMITED:
                lease.pool.tenants[lease.acquire.tenant].rate_limited += 1
        self._outgoing.send(lease.session, refusal)

    def end(self, lease: LeaseRecord, state: LeaseState, now: float) -> None:
        """Takes a lease out of its queue, if it came so far, and refunds its charge."""
        lease.state, lease.wait_ended_at, lease.ended_at = state, now, now
        if lease.plan and (queue := self.queue_of(lease)):
            del lease.session.leases[lease.acquire.lease]
            queue.remove(lease)
            self._placement.left(lease.plan)
            self.make_due(queue.pool)
        if lease.charge:
            lease.charge.account.refund(lease.charge, now)
            self.pass_budget_on(lease)
        self._history.add(lease)


def _failed_to_wake(pool: Pool, needs: Needs) -> Replica | None:
    ejected = {each: each.facts for each in pool.replicas if each.is_resting and each.health.ejections}
    return next(iter(pool.models.who_may_serve(needs.model, ejected)), None)


def _awaits_replica(waiter: Waiter, pool: Pool) -> bool:
    """Says whether a waiter that no replica can serve now stays in the queue."""
    acquire, needs = waiter.lease.acquire, waiter.lane.group.needs
    if acquire.has_next_target and needs.only and needs.only not in pool.replicas:
        return False  # What it names is stored at another of its targets.
    return not pool.refuses_unserved or (acquire.waits_out_stall and pool.has_stalled_replica(needs))
