"""Moves leases from waiting to running, and out of either.

`_grant` is the only place where the broker takes a slot, and it takes one only from a replica with room.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Final

from msgspec.structs import replace

from capq.broker.core.devices.turns import DeviceTurns
from capq.broker.core.fleet import rooms
from capq.broker.core.fleet.members import Needs, Pool, Replica, Replicas
from capq.broker.core.fleet.registry import Fleet
from capq.broker.core.fleet.states import FleetChanges
from capq.broker.core.ledger import NO_RELEASE, LeaseRecord, OutgoingMessages, SessionRecord
from capq.broker.core.placement import fitting
from capq.broker.core.placement.plan import LOOK_AGAIN_S, Hold, HoldReason, Place
from capq.broker.core.placement.policy import Placement
from capq.broker.core.preemption import Preemptions, batch_leases_on
from capq.broker.core.queue.queue import Queue
from capq.broker.core.queue.round import Round
from capq.broker.core.running import RunningLeases
from capq.broker.core.tenants.accounts import Tenants
from capq.broker.core.waiting import WaitingLeases
from capq.protocol.acquires import prefill_of
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import Acquire, Grant, Refusal, Release

BUDGET_LOOK_S: Final = 1.0  # A budget may also be raised, or renew, while a request waits for it.
# However short its `max_wait`, a request waits so long for a slot that is asked back.
PREEMPTION_S: Final = 0.2


class Dispatcher:
    """Offers slots to waiters in their order, and grants where placement says."""

    def __init__(
        self,
        fleet: Fleet,
        placement: Placement,
        tenants: Tenants,
        outgoing: OutgoingMessages,
        waiting: WaitingLeases,
        running: RunningLeases,
        turns: DeviceTurns,
    ) -> None:
        self.granting = False  # It does not on standby, or in the recovery window.
        self._fleet = fleet
        self._placement = placement
        self._tenants = tenants
        self._outgoing = outgoing
        self._waiting = waiting
        self._running = running
        self._turns = turns
        self._preemptions = Preemptions(waiting, running.preemptible, tenants.book, outgoing)

    def submit(
        self, lease: LeaseRecord, pool: Pool, needs: Needs, due: float, now: float, *, is_new: bool
    ) -> None:
        """Grants or queues a lease. Those that a Hello brings back all join the queue, in order."""
        queue = self._waiting.queue_for(lease, pool)
        is_kept_away = is_new and lease.acquire.max_wait_s > 0 and queue.overflow.keeps_away(lease, now)
        # The usual case needs no queue, since nobody is owed a slot first.
        if is_new and self.granting and not (is_kept_away or queue.waiting or self._waiting.due):
            eligible = pool.eligible(needs)
            if pool.has_room_among(eligible):
                decision = self._choose(lease, needs, eligible, now)
                if type(decision) is Place:
                    self._grant(lease, queue, decision, now)
                    return
        lease.met_recovery = not self.granting
        if pool.has_devices or pool.has_rooms:
            self._turns.is_due |= (needs, lease.acquire.priority) not in queue.groups
        self._waiting.add(lease, queue, needs, due, now)
        if lease.state == "waiting" and is_kept_away:
            self._waiting.overflow(lease, queue, "would have passed", now)
        elif lease.state == "waiting" and (lease.acquire.max_wait_s or pool.settings.provider):
            self._turn_away_if_hopeless(lease, queue, now)
        if lease.state == "waiting" and queue.is_overfull and not (lease.is_batch and lease.acquire.is_retry):
            # Slots that were freed earlier in this batch may make room, and so may batch work.
            preempting = self._serve(queue, now)
            if lease in queue.waiting and len(queue.waiting) - len(preempting) > pool.settings.max_waiting:
                cause = f"the queue of pool {pool.name!r} is full ({pool.settings.max_waiting} waiting)"
                self._waiting.refuse(queue.first_to_shed(lease), RefusalReason.QUEUE_FULL, cause, now)

    def _turn_away_if_hopeless(self, lease: LeaseRecord, queue: Queue, now: float) -> None:
        """Refuses a new waiter that would not get a slot in time, so that it loses none in the queue."""
        acquire, pool = lease.acquire, queue.pool
        if not self.granting or pool.is_starting:
            return
        if lease in self._serve(queue, now):
            queue.overflow.put_off(lease, now + PREEMPTION_S)
            return
        if not (waiter := queue.waiting.get(lease)) or acquire.stays:
            return
        if waiter.lane.group.awaits_turn() and waiter.lane.group.turn_at() == math.inf:
            self.plan_turns(now)
        replicas = waiter.lane.group.replicas if pool.settings.provider else {}
        pause_s = min([_opens_at(each, acquire) for each in replicas], default=now) - now
        waited_s, patience_s = lease.waited_s(now), acquire.patience_s or math.inf
        if pause_s > 0 and acquire.has_next_target and waited_s + pause_s > acquire.max_wait_s:
            cause = f"the provider of pool {pool.name!r} had asked for a pause, so it went to its next target"
            self._waiting.refuse(lease, RefusalReason.OVERFLOW, cause, now)
        elif pause_s > 0 and waited_s + pause_s > min(patience_s, pool.settings.timeouts.queue):
            cause = f"the provider of pool {pool.name!r} takes no more requests for {pause_s:.0f} s"
            refusal = Refusal(acquire.lease, RefusalReason.PROVIDER_LIMITED, cause, pause_s)
            self._waiting.send_refusal(lease, refusal, now)
        elif acquire.max_wait_s and queue.overflow.is_hopeless(waiter, list(queue.groups.values()), now):
            self._waiting.overflow(lease, queue, "would have passed", now)

    def locate(self, lease: LeaseRecord, pool: Pool, needs: Needs, now: float) -> None:
        """Names a replica for a request that needs no slot. A draining one answers for what it stores."""
        able = [needs.only] if needs.only and needs.only.health.passing else pool.eligible(needs)
        replicas = [each for each in able if not each.may_be_asleep]
        if pool.has_rooms:  # A router loads a model even to count tokens.
            model = lease.listed_model()
            replicas = [each for each in replicas if rooms.has_loaded(each, model)] or replicas
        if lease.acquire.to_fallback:
            self.grant_fallback(lease, pool, now)
        elif replica := min(replicas, key=lambda each: len(each.leases), default=None):
            self._waiting.end(lease, "finished", now)
            self._outgoing.send(lease.session, Grant(lease.acquire.lease, replica.url))
        else:
            self._waiting.refuse_for_no_replica(lease, pool, needs, now)

    def grant_fallback(self, lease: LeaseRecord, pool: Pool, now: float) -> None:
        """Grants a pool's fallback server at once. It has no capacity, so the recovery window is no bar."""
        if not pool.fallback:
            cause = f"pool {pool.name!r} {'is drained' if pool.settings.drained else 'has no fallback'}"
            self._waiting.refuse(lease, RefusalReason.NO_REPLICA, cause, now)
            return
        if lease.acquire.tokenless:
            self._waiting.end(lease, "finished", now)
        else:
            self._running.start_on_fallback(lease, pool.fallback, now)
        self._outgoing.send(lease.session, Grant(lease.acquire.lease, pool.fallback))

    def dispatch(self, now: float) -> None:
        """Grants what can be granted after the events since the last call."""
        for queue in self._waiting.take_due():
            self._serve(queue, now)

    def plan_turns(self, now: float) -> None:
        """Chooses who is next on each device. Batch work does not hold up a swap for a higher class."""
        for holder in self._turns.plan(now):
            works = holder.works()
            leases = batch_leases_on(holder.replica)
            self._preemptions.empty([each for each in leases if holder.replica.leases[each] in works], now)

    def release(self, session: SessionRecord, release: Release, now: float) -> None:
        if lease := session.leases.get(release.lease):
            if release.serial and not self._tenants.book.is_new(session.id, release.serial):
                release = replace(release, continues=True)  # A later stream overtook it, and has paid.
            self.end(lease, now, release)
            age_s = now - lease.arrived_at
            client_left = release.outcome is Outcome.UNSPECIFIED
            if lease.plan:
                self._placement.released(lease.plan, now, client_left=client_left)
            queue = self._waiting.queue_of(lease) if lease.plan and not lease.is_batch else None
            if queue and queue.waiting and lease.wait_ended_at - lease.arrived_at > age_s / 2:
                queue.lifo.ended(age_s, now, was_granted=bool(lease.replica), client_left=client_left)

    def end(self, lease: LeaseRecord, now: float, release: Release = NO_RELEASE) -> None:
        """Frees a lease's slot or its place in the queue, whichever it has."""
        if lease.replica:
            self._running.end(lease, release, now)
        else:
            lease.release = release
            self._waiting.end(lease, "cancelled", now)

    def fleet_changed(self, changes: FleetChanges, now: float) -> None:
        """Tells placement and the queues what has become of pools and replicas."""
        self._turns.fleet_changed(changes)
        for replica in changes.described:
            self._placement.described(replica)
        for replica in changes.emptied:
            for rank in self._placement.forget(replica):
                self._waiting.eased(rank)
        for pool in changes.regrouped:
            self._placement.regrouped(pool)
            self._waiting.regroup(pool, now)
        for pool in (*changes.regrouped, *changes.roomier):
            self._waiting.make_due(pool)
        for pool in changes.removed:
            self._waiting.remove_queues(pool, now)
            self._placement.pool_removed(pool)

    def _serve(self, queue: Queue, now: float) -> Sequence[LeaseRecord]:
        """Offers a queue's waiters a slot in their order, and grants or holds each as placement decides.

        It returns those for which batch work is making way.
        """
        if not self.granting:
            return ()
        if queue.is_overfull:
            queue.unpark_all()
        offers = Round(queue, now) if queue.pool.free else None
        while offers and (waiter := offers.next()):
            group = waiter.lane.group
            decision = self._choose(waiter.lease, group.needs, group.replicas, now)
            if isinstance(decision, Place):
                self._grant(waiter.lease, queue, decision, now)
                offers.granted()
                continue
            if decision.reason is HoldReason.BUDGET and (refusal := self._over_budget(waiter.lease, now)):
                self._waiting.send_refusal(waiter.lease, refusal, now)
            else:
                self._waiting.hold(waiter, queue, decision, now)
            offers.held(decision)
        queue.pool.awaited_rooms.clear()
        if offers and not offers.steps_left:
            self._waiting.pause(queue, now)
        queue.most_waiting = max(queue.most_waiting, len(queue.waiting))
        if self._running.preemptible and queue.waiting and not queue.is_batch:
            return self._preemptions.make_room(queue, now)
        return ()

    def _over_budget(self, lease: LeaseRecord, now: float) -> Refusal | None:
        assert lease.charge
        return lease.charge.account.budget.refusal(lease.acquire.lease, now + self._tenants.book.unix_offset)

    def _choose(self, lease: LeaseRecord, needs: Needs, eligible: Replicas, now: float) -> Place | Hold:
        assert lease.plan and lease.pool
        charge = lease.charge
        if (
            charge
            and charge.needs_reservation
            and not charge.account.budget.has_room(now + self._tenants.book.unix_offset)
        ):
            hold = Hold(HoldReason.BUDGET, now + BUDGET_LOOK_S)
            hold.parks = not lease.is_batch  # A freed reservation is passed on to the parked ones first.
            return hold
        if lease.is_batch:
            eligible = self._preemptions.unwanted(eligible, now)
            if not lease.pool.has_room_among(eligible):
                return Hold(HoldReason.BATCH, now + LOOK_AGAIN_S)
        if lease.pool.settings.provider:
            opening = {each: _opens_at(each, lease.acquire) for each in eligible if each.has_room}
            if not (eligible := {each: None for each, at in opening.items() if at <= now}):
                return Hold(HoldReason.PROVIDER, min(opening.values()))
        if lease.pool.has_rooms:
            narrowed = fitting.narrow(lease.plan, eligible, now)
            if isinstance(narrowed, Hold):
                return narrowed
            eligible = narrowed
        else:
            lease.plan.crowded = ()  # The pool may have had rooms at its last offer.
        if lease.acquire.splits and (prefillers := lease.pool.eligible(needs, prefilling=True)):
            return self._placement.choose_pair(lease.plan, eligible, prefillers, now)
        for preference in lease.acquire.prefer:
            named = map(self._fleet.find, preference.replicas)
            if preferred := {each: None for each in named if each in eligible and each.has_room}:
                return self._placement.choose(lease.plan, preferred, now)
        return self._placement.choose(lease.plan, eligible, now)

    def _grant(self, lease: LeaseRecord, queue: Queue, place: Place, now: float) -> None:
        assert place.replica.has_room and lease.plan
        if lease in queue.waiting:
            queue.remove(lease)
            if place.replica.limit < place.replica.capacity:
                lease.lowered_limit = place.replica.limit
        elif lease.charge:
            queue.fairness.passed_through(lease.charge.account)
        queue.overflow.granted(lease, now)
        queue.pool.grants += 1
        if not lease.is_batch:
            elsewhere_s = lease.acquire.waited_s if lease.acquire.target else 0.0  # At an earlier target.
            queue.pool.queue_waits.add(max(0.0, now - lease.arrived_at - elsewhere_s))
        plan = lease.plan
        if place.prefill:
            self._start_prefill(lease, place.prefill, now)
        self._running.start(lease, place, now, is_granted=True)
        if lease.charge:
            lease.charge.cached_share = min(1.0, plan.cached / (plan.size or 1))
            queue.fairness.granted(lease.charge)
        replica = place.replica
        if replica.preemptible and not lease.is_batch:
            self._preemptions.clear_prefills(plan, now)
        is_doubted = replica.model_health.is_doubted(replica.leases[lease].model, replica.health.settings)
        grant = Grant(lease.acquire.lease, replica.url, _named_rank(place), is_doubted)
        if place.prefill:
            grant.prefill_replica, grant.prefill_rank = place.prefill.replica.url, _named_rank(place.prefill)
        self._outgoing.send(lease.session, grant)

    def _start_prefill(self, lease: LeaseRecord, place: Place, now: float) -> None:
        """Takes a second slot for a request, under a lease that gets the plan by which it has waited."""
        assert place.replica.has_room and lease.plan
        prefill = LeaseRecord(lease.session, prefill_of(lease.acquire), lease.pool, lease.arrived_at)
        prefill.plan = lease.plan
        if known := lease.session.leases.get(prefill.acquire.lease):
            self.end(known, now)  # Its frontend has not kept the number free.
        lease.prefill = lease.session.leases[prefill.acquire.lease] = prefill
        lease.plan = self._placement.plan_decode(lease.plan)
        self._running.start(prefill, place, now, is_granted=True)


def _opens_at(replica: Replica, acquire: Acquire) -> float:
    return replica.allowance.opens_at(acquire) if replica.allowance else -math.inf


def _named_rank(place: Place) -> int:
    """Gives a rank's number as its replica wants it. Inside the broker, each replica's ranks start at 0."""
    return (place.replica.facts.first_rank or 0) + place.rank
