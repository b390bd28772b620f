"""Checks what frontends ask for or declare, and makes a lease of it."""

from __future__ import annotations

import math

from capq.broker.core.dispatcher import Dispatcher
from capq.broker.core.fleet.members import Needs, Pool, Replica
from capq.broker.core.fleet.registry import Fleet
from capq.broker.core.ledger import LeaseRecord, SessionRecord, without_hashes
from capq.broker.core.pins import Pins
from capq.broker.core.placement.plan import Place
from capq.broker.core.placement.policy import Placement
from capq.broker.core.running import RunningLeases
from capq.broker.core.tenants.accounts import Tenants
from capq.broker.core.waiting import WaitingLeases
from capq.net.addresses import replica_key
from capq.protocol.enums import RefusalReason
from capq.protocol.messages import (
    END_BYTES,
    HASH_BYTES,
    MAX_BLOCKS,
    RESUMING_PRIORITY,
    Acquire,
    Pin,
    Recall,
    Refusal,
    Running,
)


class Arrivals:
    """Refuses the leases that may not wait, and hands the others to the dispatcher."""

    def __init__(
        self,
        fleet: Fleet,
        placement: Placement,
        tenants: Tenants,
        pins: Pins,
        waiting: WaitingLeases,
        running: RunningLeases,
        dispatcher: Dispatcher,
    ) -> None:
        self._fleet = fleet
        self._placement = placement
        self._tenants = tenants
        self._pins = pins
        self._waiting = waiting
        self._running = running
        self._dispatcher = dispatcher

    def acquire(self, session: SessionRecord, acquire: Acquire, now: float, *, is_new: bool = True) -> None:
        """Takes a request for a lease. It is not new if a Hello has brought it back."""
        if acquire.lease in session.leases:
            return None
        pool = self._fleet.pools.get(acquire.pool) or self._expected_pool(acquire.pool)
        is_valid = _has_valid_blocks(acquire)
        readable = acquire if is_valid else without_hashes(acquire)
        lease = LeaseRecord(session, readable, pool, now - acquire.waited_s)
        if pool is None:
            cause = f"there is no pool {acquire.pool!r}"
            return self._waiting.refuse(lease, RefusalReason.UNKNOWN_POOL, cause, now)
        has_times = 0 <= acquire.waited_s < math.inf and acquire.patience_s >= 0 and acquire.max_wait_s >= 0
        if not (is_valid and has_times):
            cause = f"the acquire is malformed, or has more than {MAX_BLOCKS} prompt hashes"
            return self._waiting.refuse(lease, RefusalReason.INVALID, cause, now)
        if acquire.pin and acquire.tenant and not self._pins.may_name(acquire):
            cause = "nothing is stored under this id"
            return self._waiting.refuse(lease, RefusalReason.NOT_FOUND, cause, now)
        needs = self._needs(acquire, pool)
        if acquire.tokenless:
            return self._dispatcher.locate(lease, pool, needs, now)
        if (self._tenants.accounts or self._tenants.lacks_some) and (
            refusal := self._charge(lease, pool, now)
        ):
            return self._waiting.send_refusal(lease, refusal, now)
        if acquire.to_fallback:
            return self._dispatcher.grant_fallback(lease, pool, now)

        session.leases[acquire.lease] = lease
        plan = lease.plan = self._placement.plan(readable, pool, lease.arrived_at)
        plan.zone = session.zone
        if lease.charge:
            plan.shares_queue, plan.weight = True, lease.charge.account.settings.weight
            plan.tenant = acquire.tenant
        due = self._placement.arrived(plan, now)
        return self._dispatcher.submit(lease, pool, needs, due, now, is_new=is_new)

    def declare(self, session: SessionRecord, running: Running, now: float) -> None:
        """Records a request that is open already. The frontend owns that truth, so it is never refused."""
        acquire = running.acquire
        if known := session.leases.get(acquire.lease):
            if known.replica and replica_key(known.replica.url) == replica_key(running.replica):
                known.is_preempted = False  # The last stream may have lost that message.
                if running.decoding:  # Its first token may have come while there was no stream.
                    self._running.first_token(known, None, now)
                return
            self._dispatcher.end(known, now)
        pool = self._fleet.pools.get(acquire.pool) or self._expected_pool(acquire.pool)
        lease = session.leases[acquire.lease] = LeaseRecord(session, _readable(acquire), pool, now)
        if not acquire.is_prefill and (account := self._tenants.accounts.get(acquire.tenant)):
            lease.charge = self._tenants.estimate(account, acquire, pool)
            account.take(lease.charge, now)
        if acquire.to_fallback:
            self._running.start_on_fallback(lease, running.replica, now)
            return
        replica = self._fleet.find_or_add(running.replica)
        lease.plan = self._placement.plan(lease.acquire, pool, now)
        lease.plan.decoding = running.decoding
        rank = _own_rank(replica, running.rank) or 0
        self._running.start(lease, Place(replica, rank), now, is_granted=False)

    def recall(self, recall: Recall, now: float) -> None:
        """Tells placement of a prompt that ran before this broker started."""
        replica = self._fleet.find(recall.replica)
        if replica and replica.pools and (rank := _own_rank(replica, recall.rank)) is not None:
            self._placement.recall(_readable(recall.acquire), replica, rank, now)

    def pin(self, pin: Pin) -> None:
        """Records which replica stores an answer, for the requests that will name it."""
        if replica := self._fleet.find(pin.replica):
            self._pins.add(pin.key, replica.url, pin.tenant)

    def _expected_pool(self, name: str) -> Pool | None:
        """Gives a stand-in for an unknown pool during recovery, since it may be about to be added again."""
        return None if self._dispatcher.granting else self._fleet.expect(name)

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

    def _charge(self, lease: LeaseRecord, pool: Pool, now: float) -> Refusal | None:
        """Takes the lease's estimate from its tenant's buckets, or says why it cannot."""
        tenants, acquire = self._tenants, lease.acquire
        account = tenants.accounts.get(acquire.tenant)
        if account is None and tenants.lacks_some:
            cause = f"the store is away, so the limits of tenant {acquire.tenant!r} are not known"
            return Refusal(acquire.lease, RefusalReason.STORE_AWAY, cause) if acquire.tenant else None
        if account is None or not account.may_use(pool):
            cause = f"tenant {acquire.tenant!r} is not known, or may not use pool {pool.name!r}"
            return Refusal(acquire.lease, RefusalReason.FORBIDDEN, cause)
        charge, refusal = tenants.estimate(account, acquire, pool), None
        is_resumed = acquire.priority == RESUMING_PRIORITY
        if charge.needs_reservation and not is_resumed:
            at = now + tenants.book.unix_offset
            refusal = account.budget.refusal(acquire.lease, at)
            if not refusal and acquire.to_fallback and not account.budget.has_room(at):  # That has no queue.
                cause = "has reserved what is left of its budget for its running requests"
                refusal = account.rates.limited(acquire.lease, cause, 0.0, now)
        if not (refusal := refusal or account.refusal(acquire, charge, now)):
            lease.charge = charge
            account.take(charge, now)
            if is_resumed:  # It takes over from a lease that had a reservation.
                charge.reserve(acquire, max(pool.context_lengths, default=0))
        return refusal


def _own_rank(replica: Replica, named: int) -> int | None:
    """Counts a rank that a Grant has named from the replica's first. Gives None if it has no such rank."""
    rank = named - (replica.facts.first_rank or 0)
    return rank if 0 <= rank < replica.facts.ranks else None


def _has_valid_blocks(acquire: Acquire) -> bool:
    blocks, rest = divmod(len(acquire.block_hashes), HASH_BYTES)
    return not rest and blocks <= MAX_BLOCKS and len(acquire.block_ends) == blocks * END_BYTES


def _readable(acquire: Acquire) -> Acquire:
    """Drops hashes that placement could misread."""
    return acquire if _has_valid_blocks(acquire) else without_hashes(acquire)
