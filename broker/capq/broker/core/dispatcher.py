"""The life of a lease: it waits, is granted or refused, and is released.

`_grant` is the only place where the broker takes a token, and it takes one only from a replica with room.
"""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from msgspec.structs import replace

from capq.broker.core.fleet.members import Needs, Pool, Replica, Replicas
from capq.broker.core.fleet.registry import Fleet
from capq.broker.core.fleet.states import FleetChanges
from capq.broker.core.fleet.work import Work
from capq.broker.core.ledger import NO_RELEASE, Lease, LeaseState, Outgoing, Session, rejected_lease
from capq.broker.core.pins import Pins
from capq.broker.core.placement.plan import Hold, Place
from capq.broker.core.placement.policy import Placement
from capq.broker.core.placement.rank import Rank
from capq.broker.core.queue.parking import Parking
from capq.broker.core.queue.queue import Queue
from capq.broker.core.queue.round import Round
from capq.broker.core.tenants.accounts import OTHER_MODELS, Tenants
from capq.engines import engine_named
from capq.protocol.acquires import prefill_of
from capq.protocol.messages import (
    END_BYTES,
    HASH_BYTES,
    MAX_BLOCKS,
    RESUMING_PRIORITY,
    Acquire,
    FirstToken,
    Grant,
    Outcome,
    Pin,
    Recall,
    Refusal,
    RefusalReason,
    Rejection,
    Release,
    Running,
    UsageReport,
)

RECENT_LEASES = 10_000
RECENT_REJECTIONS = 1000  # They are kept apart, so that strangers cannot push real requests out.
KEPT_HASH_BYTES = 256  # An ended lease keeps so many, since dropping them would cost more than it saves.


class FinishedLease(NamedTuple):
    acquire: Acquire
    release: Release
    arrived_at: float


class Dispatcher:
    """Moves leases between the queues, placement and the replicas' tokens."""

    def __init__(
        self, fleet: Fleet, placement: Placement, tenants: Tenants, outgoing: Outgoing, pins: Pins
    ) -> None:
        self.granting = False
        self.wake_at = math.inf  # When a waiter should be offered again, if nothing happens before.
        self.queues: dict[Pool, Queue] = {}
        self.recent: deque[Lease] = deque(maxlen=RECENT_LEASES)  # In the order of their ends.
        self.rejected: deque[Lease] = deque(maxlen=RECENT_REJECTIONS)
        self.finished: list[FinishedLease] | None = None  # They are collected only if this is a list.
        self._fleet = fleet
        self._placement = placement
        self._tenants = tenants
        self._outgoing = outgoing
        self._pins = pins
        self._parking = Parking()
        self._due: dict[Queue, None] = {}  # Something has happened that may let their waiters go.
        self._paused: set[Queue] = set()  # They have granted many at once, and rest until the next tick.

    @property
    def has_work(self) -> bool:
        return bool(self._due)

    # What frontends say.

    def acquire(self, session: Session, acquire: Acquire, now: float, *, is_new: bool = True) -> None:
        """Grants, queues or refuses a lease. Those that a Hello brings back all join the queue, in order."""
        if acquire.lease in session.leases:
            return None
        pool = self._pool(acquire.pool)
        lease = Lease(session, _readable(session, acquire), pool, now - acquire.waited_s)
        if pool is None:
            return self._refuse(lease, RefusalReason.UNKNOWN_POOL, f"there is no pool {acquire.pool!r}", now)
        if not (_has_valid_blocks(acquire) and 0 <= acquire.waited_s < math.inf):
            cause = f"the acquire is malformed, or has more than {MAX_BLOCKS} prompt hashes"
            return self._refuse(lease, RefusalReason.INVALID, cause, now)
        if acquire.pin and acquire.tenant and not self._pins.may_name(acquire):
            return self._refuse(lease, RefusalReason.NOT_FOUND, "nothing is stored under this id", now)
        needs = self._needs(acquire, pool)
        if acquire.tokenless:
            return self._locate(lease, pool, needs, now)
        if refusal := self._charge(lease, pool, now):
            return self._send_refusal(lease, refusal, now)

        session.leases[acquire.lease] = lease
        queue = self.queues.get(pool) or self.queues.setdefault(pool, Queue(pool))
        plan = lease.plan = self._placement.plan(lease.acquire, pool, lease.arrived_at)
        plan.zone, plan.shares_queue = session.zone, lease.charge is not None
        due = self._placement.arrived(plan, now)
        # The usual case needs no queue, since nobody is owed a token first.
        if is_new and self.granting and not (queue.waiting or self._due):
            eligible = pool.eligible(needs)
            if pool.has_room_among(eligible) and type(place := self._choose(lease, eligible, now)) is Place:
                return self._grant(lease, queue, place, now)
        return self._enqueue(lease, queue, needs, due, now)

    def declare(self, session: Session, running: Running, now: float) -> None:
        """Records a request that is open already. The frontend owns that truth, so it is never refused."""
        acquire = running.acquire
        if known := session.leases.get(acquire.lease):
            if known.replica and known.replica is self._fleet.find(running.replica):
                if running.decoding:  # Its first token may have come while there was no stream.
                    self._first_token(known, None, now)
                return
            self.end(known, now)
        replica, pool = self._fleet.find_or_add(running.replica), self._pool(acquire.pool)
        lease = session.leases[acquire.lease] = Lease(session, _readable(session, acquire), pool, now)
        lease.plan = self._placement.plan(lease.acquire, pool, now)
        lease.plan.decoding = running.decoding
        if not acquire.is_prefill and (account := self._tenants.accounts.get(acquire.tenant)):
            lease.charge = account.estimate(acquire)
            account.reserve(lease.charge, now)
        rank = running.rank if 0 < running.rank < replica.facts.ranks else 0
        self._start(lease, Place(replica, rank), now, is_granted=False)

    def first_token(self, session: Session, message: FirstToken, now: float) -> None:
        if lease := session.leases.get(message.lease):
            self._first_token(lease, message.after_s if 0 <= message.after_s < math.inf else None, now)

    def release(self, session: Session, release: Release, now: float) -> None:
        if lease := session.leases.get(release.lease):
            if release.serial:
                self._tenants.is_new_usage(session.id, release.serial)
            self.end(lease, now, release)
            queue, age_s = self._queue_of(lease), now - lease.arrived_at
            if queue and queue.waiting and lease.wait_ended_at - lease.arrived_at > age_s / 2:
                client_left = release.outcome is Outcome.UNSPECIFIED
                queue.lifo.ended(age_s, now, was_granted=bool(lease.replica), client_left=client_left)

    def count_usage(self, session: Session, report: UsageReport) -> None:
        account, pool = self._tenants.accounts.get(report.tenant), self._fleet.pools.get(report.pool)
        if self._tenants.is_new_usage(session.id, report.serial) and account:
            model = pool.models.find(report.model) if pool else OTHER_MODELS
            account.count(
                model, report.requests, report.prompt_tokens, report.cached_tokens, report.output_tokens
            )

    def recall(self, session: Session, recall: Recall, now: float) -> None:
        replica = self._fleet.find(recall.replica)
        if replica and replica.pools:
            self._placement.recall(_readable(session, recall.acquire), replica, recall.rank, now)

    def reject(self, session: Session, rejection: Rejection, now: float) -> None:
        """Records a request that its frontend has refused by itself."""
        if min(rejection.took_s, rejection.ago_s) >= 0 and math.isfinite(rejection.took_s + rejection.ago_s):
            self.rejected.append(rejected_lease(session, rejection, now))

    def pin(self, pin: Pin) -> None:
        if replica := self._fleet.find(pin.replica):
            self._pins.add(pin.key, replica.url, pin.tenant)

    def end(self, lease: Lease, now: float, release: Release = NO_RELEASE) -> None:
        """Frees a lease's token or its place in the queue, whichever it has."""
        replica, pool = lease.replica, lease.pool
        if replica is None:
            lease.release = release
            self._stop_waiting(lease, "cancelled", now)
            return
        if lease.state == "finished":  # A prefill ends with its request, which may have come first.
            return
        assert lease.plan
        if lease.prefill:
            self.end(lease.prefill, now)  # Its frontend may never have heard of that one.
        del lease.session.leases[lease.acquire.lease]
        lease.state, lease.release, lease.ended_at = "finished", release, now
        if not lease.acquire.is_prefill:
            self.recent.append(lease)
        if release.outcome is Outcome.SERVED and not lease.plan.decoding:
            self._settle_doubt(lease, now)
        if pool:
            pool.leases.remove(lease)
            pool.releases += not lease.acquire.is_prefill
            if lease.charge:
                pool.tenants[lease.acquire.tenant].ended(release)
        # The cached tokens of a split request were those of its prefill replica.
        own = replace(release, cached_tokens=0) if lease.prefill else release
        self._fleet.evidence.return_token(replica, lease, own, now)
        self._eased(self._placement.ended(lease.plan, own, now))
        if self.finished is not None and not lease.acquire.is_prefill:
            self.finished.append(FinishedLease(lease.acquire, release, lease.arrived_at))
        if charge := lease.charge:
            if release is NO_RELEASE and lease.session.generation:
                charge.account.abandon(charge)
            else:
                charge.account.settle(charge, _listed_model(lease) or OTHER_MODELS, release, now)
            if queue := self._queue_of(lease):
                queue.fairness.settled(charge)
        _drop_hashes(lease)

    # What the fleet and the clock do.

    def fleet_changed(self, changes: FleetChanges, now: float) -> None:
        for replica in changes.described:
            self._placement.described(replica)
        for replica in changes.emptied:
            for rank in self._placement.forget(replica):
                self._eased(rank)
        for pool in changes.regrouped:
            self._placement.regrouped(pool)
            unserved = queue.regroup() if (queue := self.queues.get(pool)) else []
            for lease in unserved if pool.refuses_when_down and not pool.is_starting else ():
                self._refuse_for_no_replica(lease, pool, now)
        for pool in (*changes.regrouped, *changes.roomier):
            self._make_due(pool)
        for pool in changes.removed:
            for lease in list(queue.waiting) if (queue := self.queues.get(pool)) else ():
                self._refuse(lease, RefusalReason.NO_REPLICA, f"pool {pool.name!r} was removed", now)
            self.queues.pop(pool, None)
            self._placement.pool_removed(pool)

    def dispatch(self, now: float) -> None:
        """Grants what can be granted after the events since the last call."""
        queues = [queue for queue in self._due if queue.waiting and queue not in self._paused]
        self._due.clear()
        if len(queues) > 1:
            queues.sort(key=Queue.first_due)  # Pools may share a replica.
        for queue in queues:
            self._serve(queue, now)

    def wake(self, now: float) -> None:
        """Has every waiter offered again, since time has passed."""
        for rank in self._parking.wake_due(now):
            self._eased(rank)
        self.wake_at = self._parking.wake_at
        self._paused.clear()
        self._due.update((queue, None) for queue in self.queues.values() if queue.waiting)

    def time_out_waiters(self, now: float) -> None:
        for pool, queue in self.queues.items():
            for lease in queue.overdue(now):
                pool.timeouts += 1
                cause = (
                    f"the queue timer of pool {pool.name!r} ran out after {pool.settings.timeouts.queue:g} s"
                )
                self._refuse(lease, RefusalReason.QUEUE_TIMEOUT, cause, now)

    # Arriving.

    def _pool(self, name: str) -> Pool | None:
        """Finds a pool. Whoever added one at run time gets the recovery window to add it again."""
        return self._fleet.pools.get(name) or (None if self.granting else self._fleet.expect(name))

    def _queue_of(self, lease: Lease) -> Queue | None:
        return self.queues.get(lease.pool) if lease.pool else None

    def _needs(self, acquire: Acquire, pool: Pool) -> Needs:
        length = 0
        if len(pool.context_lengths) > 1:
            length = pool.context_length_for(
                self._placement.prompt_tokens(acquire, pool) + acquire.max_tokens
            )
        if not (acquire.pin or acquire.replica or acquire.exclude):
            return Needs(acquire.model, context_length=length)
        url = acquire.replica or self._pins.find(acquire.pin)
        only = (self._fleet.find(url) or Replica(url)) if url else None
        excluded = frozenset(filter(None, map(self._fleet.find, acquire.exclude)))
        return Needs(acquire.model, only, excluded, length)

    def _charge(self, lease: Lease, pool: Pool, now: float) -> Refusal | None:
        """Reserves the lease's estimate from its tenant's buckets, or says why it cannot."""
        if not self._tenants.accounts:
            return None
        acquire, account = lease.acquire, self._tenants.accounts.get(lease.acquire.tenant)
        if account is None or (account.settings.pools and pool.name not in account.settings.pools):
            cause = f"tenant {acquire.tenant!r} is not known, or may not use pool {pool.name!r}"
            return Refusal(acquire.lease, RefusalReason.FORBIDDEN, cause)
        charge = account.estimate(acquire)
        if not (refusal := account.refusal(acquire.lease, charge, now)):
            lease.charge = charge
            account.reserve(charge, now)
        return refusal

    def _locate(self, lease: Lease, pool: Pool, needs: Needs, now: float) -> None:
        """Names a replica for a request that needs no token. A draining one answers for what it stores."""
        replicas = [needs.only] if needs.only and needs.only.health.passing else pool.eligible(needs)
        if replica := min(replicas, key=lambda each: len(each.leases), default=None):
            self._stop_waiting(lease, "finished", now)
            self._outgoing.send(lease.session, Grant(lease.acquire.lease, replica.url))
        else:
            self._refuse_for_no_replica(lease, pool, now)

    def _enqueue(self, lease: Lease, queue: Queue, needs: Needs, due: float, now: float) -> None:
        pool, waiter = queue.pool, queue.add(lease, needs, due)
        self._due[queue], lease.has_queued, lease.met_recovery = None, True, not self.granting
        if not waiter.lane.group.replicas and pool.refuses_when_down and not pool.is_starting:
            self._refuse_for_no_replica(lease, pool, now)
        elif queue.is_overfull:
            self._serve(queue, now)  # Tokens that were freed earlier in this batch may make room.
            if lease in queue.waiting and queue.is_overfull:
                cause = f"the queue of pool {pool.name!r} is full ({pool.settings.max_waiting} waiting)"
                self._refuse(queue.first_to_shed(lease), RefusalReason.QUEUE_FULL, cause, now)

    # Granting.

    def _serve(self, queue: Queue, now: float) -> None:
        """Offers a queue's waiters a token in their order, and grants or holds each as placement decides."""
        if not self.granting:
            return
        if queue.is_overfull:
            queue.unpark_all()
        offers = Round(queue, now) if queue.pool.free else None
        while offers and (waiter := offers.next()):
            lease, plan = waiter.lease, waiter.lease.plan
            assert plan
            decision = self._choose(lease, waiter.lane.group.replicas, now)
            if isinstance(decision, Place):
                self._grant(lease, queue, decision, now)
                offers.granted()
                continue
            self._placement.held(plan, decision)
            if decision.parks:
                queue.park(waiter)
                self._parking.add(waiter, decision, now)
            self.wake_at = min(self.wake_at, decision.until, self._parking.wake_at)
            offers.held(decision)
        if offers and not offers.steps_left:
            self._paused.add(queue)
            self.wake_at = now
        queue.most_waiting = max(queue.most_waiting, len(queue.waiting))

    def _choose(self, lease: Lease, eligible: Replicas, now: float) -> Place | Hold:
        assert lease.plan and lease.pool
        if lease.acquire.splits:
            prefillers = lease.pool.eligible(self._needs(lease.acquire, lease.pool), prefilling=True)
            if prefillers:
                return self._placement.choose_pair(lease.plan, eligible, prefillers, now)
        for preference in lease.acquire.prefer:
            named = map(self._fleet.find, preference.replicas)
            if preferred := {each: None for each in named if each in eligible and each.has_room}:
                return self._placement.choose(lease.plan, preferred, now)
        return self._placement.choose(lease.plan, eligible, now)

    def _grant(self, lease: Lease, queue: Queue, place: Place, now: float) -> None:
        assert place.replica.has_room and lease.plan
        if lease in queue.waiting:
            queue.remove(lease)
            if place.replica.limit < place.replica.capacity:
                lease.lowered_limit = place.replica.limit
        elif lease.charge:
            queue.fairness.passed_through(lease.charge.account)
        queue.pool.grants += 1
        queue.pool.queue_waits.add(now - lease.arrived_at)
        plan = lease.plan
        if place.prefill:
            self._start_prefill(lease, place.prefill, now)
        self._start(lease, place, now, is_granted=True)
        if lease.charge:
            lease.charge.cached_share = min(1.0, plan.cached / (plan.size or 1))
            queue.fairness.granted(lease.charge)
        replica = place.replica
        is_doubted = replica.model_health.is_doubted(replica.leases[lease].model, replica.health.settings)
        grant = Grant(lease.acquire.lease, replica.url, place.rank, is_doubted)
        if place.prefill:
            grant.prefill_replica, grant.prefill_rank = place.prefill.replica.url, place.prefill.rank
        self._outgoing.send(lease.session, grant)

    def _start_prefill(self, lease: Lease, place: Place, now: float) -> None:
        """Takes a second token for a request, under a lease that gets the plan by which it has waited."""
        assert place.replica.has_room and lease.plan
        prefill = Lease(
            lease.session, prefill_of(lease.acquire), lease.pool, lease.arrived_at, plan=lease.plan
        )
        if known := lease.session.leases.get(prefill.acquire.lease):
            self.end(known, now)  # Its frontend has not kept the number free.
        lease.prefill = lease.session.leases[prefill.acquire.lease] = prefill
        lease.plan = self._placement.plan_decode(lease.plan)
        self._start(prefill, place, now, is_granted=True)

    def _start(self, lease: Lease, place: Place, now: float, *, is_granted: bool) -> None:
        assert lease.plan
        lease.state, lease.replica, lease.wait_ended_at = "running", place.replica, now
        acquire, replica = lease.acquire, place.replica
        work = Work(now, _listed_model(lease), streams=acquire.streaming, is_handed_over=bool(lease.prefill))
        if acquire.sequences > 1 and (acquire.generates or engine_named(replica.facts.engine).counts_inputs):
            work.slots = acquire.sequences
        if lease.plan.decoding:
            work.first_token_at = now
        work.prefill_step_s = self._placement.longest_step_s(lease.plan)
        self._fleet.evidence.take_token(replica, lease, work, is_granted=is_granted)
        if lease.pool:
            lease.pool.leases.add(lease)
            if lease.charge:
                lease.pool.tenants[acquire.tenant].in_flight += 1
        self._placement.started(lease.plan, place, work.slots, now)

    def _first_token(self, lease: Lease, after_s: float | None, now: float) -> None:
        if not (lease.replica and lease.plan) or lease.plan.decoding:
            return
        if after_s is not None:
            lease.first_token_s = after_s
            if lease.prefill and lease.prefill.first_token_s:
                self._placement.handed_over(lease.plan, after_s - lease.prefill.first_token_s)
            if lease.pool and not (lease.acquire.is_prefill or lease.acquire.priority == RESUMING_PRIORITY):
                lease.pool.first_tokens.add(lease.wait_ended_at - lease.arrived_at + after_s)
        self._fleet.evidence.first_token(lease.replica, lease, after_s, now)
        self._settle_doubt(lease, now)
        self._eased(self._placement.first_token(lease.plan, after_s, now))

    def _settle_doubt(self, lease: Lease, now: float) -> None:
        """Blames the replica that answered a request with a server error, since the request works here."""
        if lease.acquire.doubted and (replica := self._fleet.find(lease.acquire.doubted)):
            self._fleet.evidence.blame(replica, _listed_model(lease), now)
        if (prefill := lease.prefill) and prefill.replica and prefill.release and prefill.release.is_in_doubt:
            self._fleet.evidence.blame(prefill.replica, _listed_model(lease), now)

    def _eased(self, rank: Rank) -> None:
        """Has the waiters that a rank could serve offered again, now that it has less to do."""
        self._parking.wake(rank)
        self._placement.woken(rank)
        for pool in rank.replica.pools:
            self._make_due(pool)

    def _make_due(self, pool: Pool) -> None:
        if (queue := self.queues.get(pool)) and queue.waiting:
            self._due[queue] = None

    # Refusing.

    def _refuse_for_no_replica(self, lease: Lease, pool: Pool, now: float) -> None:
        acquire = lease.acquire
        which = f" for model {acquire.model!r}" if pool.models.find(acquire.model) else ""
        cause = f"no replica of pool {pool.name!r} is up{which}"
        if pool.settings.drained:
            cause = f"pool {pool.name!r} is drained"
        elif acquire.replica or self._pins.find(acquire.pin):
            cause = "the only replica that can serve this request is not up"
        self._refuse(lease, RefusalReason.NO_REPLICA, cause, now)

    def _refuse(self, lease: Lease, reason: RefusalReason, cause: str, now: float) -> None:
        self._send_refusal(lease, Refusal(lease.acquire.lease, reason, cause), now)

    def _send_refusal(self, lease: Lease, refusal: Refusal, now: float) -> None:
        self._stop_waiting(lease, "refused", now)
        lease.refusal = refusal
        if lease.pool:
            lease.pool.refusals[refusal.reason] += 1
            if refusal.reason is RefusalReason.RATE_LIMITED:
                lease.pool.tenants[lease.acquire.tenant].rate_limited += 1
        self._outgoing.send(lease.session, refusal)

    def _stop_waiting(self, lease: Lease, state: LeaseState, now: float) -> None:
        lease.state, lease.wait_ended_at, lease.ended_at = state, now, now
        self.recent.append(lease)
        if lease.plan and (queue := self._queue_of(lease)):
            del lease.session.leases[lease.acquire.lease]
            queue.remove(lease)
            self._placement.left(lease.plan)
            self._make_due(queue.pool)
        if lease.charge:
            lease.charge.account.refund(lease.charge, now)
        _drop_hashes(lease)


def _listed_model(lease: Lease) -> str:
    """Gives a lease's model as its pool lists it. Clients could make up other names without end."""
    return lease.pool.models.find(lease.acquire.model) if lease.pool else ""


def _drop_hashes(lease: Lease) -> None:
    """Frees the hashes of an ended lease, which is kept for Explain."""
    if len(lease.acquire.block_hashes) > KEPT_HASH_BYTES:
        lease.acquire = replace(lease.acquire, block_hashes=b"", block_ends=b"")
        if lease.plan:
            lease.plan.acquire = lease.acquire


def _has_valid_blocks(acquire: Acquire) -> bool:
    blocks, rest = divmod(len(acquire.block_hashes), HASH_BYTES)
    return not rest and blocks <= MAX_BLOCKS and len(acquire.block_ends) == blocks * END_BYTES


def _readable(session: Session, acquire: Acquire) -> Acquire:
    """Drops hashes that placement could misread."""
    if session.same_hashing and _has_valid_blocks(acquire):
        return acquire
    return replace(acquire, block_hashes=b"", block_ends=b"")
