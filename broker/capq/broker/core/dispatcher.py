"""The life of a lease: it waits, is granted or refused, and is released.

`_grant` is the only place where the broker takes a token, and it takes one only from a replica with room.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from capq.broker.core.fleet import Fleet
from capq.broker.core.ledger import Lease, LeaseState, Outgoing, Replica, Session
from capq.broker.core.pins import Pins
from capq.broker.core.placement import Placement
from capq.broker.core.pool import LaneKey, Pool, Replicas
from capq.broker.core.tenants import OTHER_MODELS, Tenants
from capq.protocol.messages import (
    END_BYTES,
    HASH_BYTES,
    MAX_BLOCKS,
    Acquire,
    FirstToken,
    Grant,
    Outcome,
    Pin,
    Recall,
    Refusal,
    RefusalReason,
    Release,
    Running,
)

RECENT_LEASES = 10_000
KEPT_HASH_BYTES = 256  # by a lease that has ended; dropping so few would cost more than it saves
_END_BYTES_FOR = {count * HASH_BYTES: count * END_BYTES for count in range(MAX_BLOCKS + 1)}  # hash bytes
_NO_RELEASE = Release()
_NONE_EXCLUDED: frozenset[Replica] = frozenset()


class Dispatcher:
    def __init__(self, fleet: Fleet, placement: Placement, outgoing: Outgoing, pin_memory: int) -> None:
        self.granting = False
        self.recent: deque[Lease] = deque(maxlen=RECENT_LEASES)
        self.on_finish: Callable[[Lease, Release], None] | None = None
        self.tenants = Tenants()
        self._fleet = fleet
        self._placement = placement
        self._outgoing = outgoing
        self._pins = Pins(pin_memory)
        self._paused: set[Pool] = set()  # until the next tick, having granted many at once

    def acquire(self, session: Session, acquire: Acquire, now: float, *, is_new: bool = True) -> None:
        """Waiters that a Hello brings back are not new: they all join the queue, which orders them."""
        if acquire.lease in session.leases:
            return None
        fleet, is_valid = self._fleet, _has_valid_blocks(acquire)
        if fleet.to_regroup:
            self._regroup(now)
        pool = fleet.pools.get(acquire.pool) or self._pool(acquire.pool)
        readable = acquire if is_valid and session.same_hashing else _readable(session, acquire)
        lease = Lease(session, readable, pool, now - acquire.waited_s)
        self.recent.append(lease)
        if pool is None:
            return self._refuse(lease, RefusalReason.UNKNOWN_POOL, f"there is no pool {acquire.pool!r}", now)
        if not (is_valid and 0 <= acquire.waited_s < math.inf):
            cause = f"the acquire is malformed, or has more than {MAX_BLOCKS} prompt hashes"
            return self._refuse(lease, RefusalReason.INVALID, cause, now)
        is_narrowed = acquire.pin or acquire.replica or acquire.exclude
        key = self._narrow_key(acquire) if is_narrowed else (acquire.model, None, _NONE_EXCLUDED)
        if acquire.tokenless:
            return self._locate(lease, pool, key, now)
        if self.tenants.accounts and not self._admit(lease, pool, now):
            return None
        session.leases[acquire.lease] = lease
        due = self._placement.arrived(lease, pool, now)
        # The usual case needs no queue: nobody is owed a token first, and frontends know the fleet as it is.
        is_next = is_new and not (pool.waiting or fleet.to_dispatch or fleet.to_announce)
        if (
            is_next
            and self.granting
            and (eligible := pool.open_to(key))
            and self._offer(lease, pool, eligible, now)
        ):
            return None
        lane = pool.enqueue(lease, key, due)
        fleet.to_dispatch[pool] = None
        if not lane.replicas and pool.is_hopeless(lane) and _refuses_when_down(pool):
            self._refuse_for_no_replica(lease, pool, now)
        elif len(pool.waiting) > pool.settings.max_waiting:
            self._shed(lease, pool, now)
        return None

    def declare(self, session: Session, running: Running, now: float) -> None:
        """Records a request that is open already. The frontend owns that truth, so it is never refused."""
        acquire = running.acquire
        if known := session.leases.get(acquire.lease):
            if known.replica and known.replica is self._fleet.find(running.replica):
                return
            self.end(known, now)
        replica = self._fleet.find_or_add(running.replica)
        lease = Lease(session, _readable(session, acquire), self._pool(acquire.pool), now)
        lease.decoding = running.decoding
        session.leases[acquire.lease] = lease
        if account := self.tenants.accounts.get(acquire.tenant):
            lease.charge = account.estimate(acquire)
            account.reserve(lease.charge, now)
        self._start(lease, replica, running.rank, now)
        if not replica.pools:
            self._fleet.review(replica, now)

    def first_token(self, session: Session, message: FirstToken, now: float) -> None:
        lease = session.leases.get(message.lease)
        if lease and (replica := lease.replica) and not lease.decoding:
            lease.decoding = True
            if 0 <= message.after_s < math.inf:
                lease.first_token_s = message.after_s
                replica.first_tokens.add(message.after_s)
                if lease.pool:
                    lease.pool.first_tokens.add(lease.wait_ended_at - lease.arrived_at + message.after_s)
            self._placement.first_token(lease, message.after_s, now)
            replica.health.progress_at = now
            for pool in replica.pools:
                if pool.waiting:
                    self._fleet.to_dispatch[pool] = None

    def release(self, session: Session, release: Release, now: float) -> None:
        if lease := session.leases.get(release.lease):
            self.end(lease, now, release)
            pool = lease.pool
            if not (pool and pool.waiting):
                return
            age_s = now - lease.arrived_at
            if lease.wait_ended_at - lease.arrived_at > age_s / 2:
                client_left = release.outcome is Outcome.UNSPECIFIED
                pool.patience.ended(age_s, now, was_granted=bool(lease.replica), client_left=client_left)

    def end(self, lease: Lease, now: float, release: Release = _NO_RELEASE) -> None:
        """Frees a lease's token or its place in the queue, whichever it has."""
        replica = lease.replica
        if replica is None:
            self._stop_waiting(lease, "cancelled", now)
            return
        del lease.session.leases[lease.acquire.lease]
        lease.state, lease.release, lease.ended_at = "finished", release, now
        replica.leases.remove(lease)
        replica.prompt_tokens += release.prompt_tokens
        replica.cached_tokens += release.cached_tokens
        if pool := lease.pool:
            pool.running.remove(lease)
            pool.releases += 1
        self._placement.ended(lease, release, now)
        self._fleet.judge(lease, replica, release.outcome, now)
        if self.on_finish:
            self.on_finish(lease, release)
        if charge := lease.charge:
            # Only listed models get a line of usage, or clients could add lines without end.
            is_listed = pool and lease.acquire.model in pool.models
            charge.account.settle(charge, lease.acquire.model if is_listed else OTHER_MODELS, release, now)
            if pool:
                pool.turns.settled(charge)
        if len(lease.acquire.block_hashes) > KEPT_HASH_BYTES:
            _drop_hashes(lease)

    def recall(self, session: Session, recall: Recall, now: float) -> None:
        replica = self._fleet.find(recall.replica)
        if replica and replica.pools:
            self._placement.recall(_readable(session, recall.acquire), replica, recall.rank, now)

    def pin(self, pin: Pin) -> None:
        if replica := self._fleet.find(pin.replica):
            self._pins.add(pin.key, replica.url)

    def dispatch(self, now: float) -> None:
        """Grants what can be granted after the events since the last call."""
        fleet = self._fleet
        if not (fleet.to_dispatch or fleet.to_regroup):
            return
        self._regroup(now)
        pools = [pool for pool in fleet.to_dispatch if pool.waiting and pool not in self._paused]
        fleet.to_dispatch.clear()
        if self.granting:
            if len(pools) > 1:
                pools.sort(key=Pool.first_due)  # pools may share a replica
            for pool in pools:
                if pool.dispatch(self._offer, now):
                    self._paused.add(pool)
                    self._placement.wake_at = now

    def wake(self) -> None:
        """Time has passed, so every pool's waiters are offered again."""
        self._paused.clear()
        self._fleet.to_dispatch.update(dict.fromkeys(self._fleet.pools.values()))

    def tick(self, now: float) -> None:
        for pool in self._fleet.pools.values():
            for lease in pool.overdue(now):
                pool.timeouts += 1
                cause = (
                    f"the queue timer of pool {pool.name!r} ran out after {pool.settings.timeouts.queue:g} s"
                )
                self._refuse(lease, RefusalReason.QUEUE_TIMEOUT, cause, now)

    def close_pool(self, pool: Pool, now: float) -> None:
        for lease in list(pool.waiting):
            self._refuse(lease, RefusalReason.NO_REPLICA, f"pool {pool.name!r} was removed", now)

    def start_granting(self, now: float) -> None:
        self.granting = True
        while self._fleet.expected:
            self.close_pool(self._fleet.expected.popitem()[1], now)

    def _regroup(self, now: float) -> None:
        """Until then, a pool's idea of who serves which model is stale."""
        fleet = self._fleet
        while fleet.to_regroup:
            pool, _ = fleet.to_regroup.popitem()
            fleet.to_dispatch[pool] = None
            hopeless = pool.replicas_changed()
            for lease in hopeless if _refuses_when_down(pool) else ():
                self._refuse_for_no_replica(lease, pool, now)

    def _pool(self, name: str) -> Pool | None:
        """Whoever added a pool at run time gets the recovery window to add it again."""
        return self._fleet.pools.get(name) or (None if self.granting else self._fleet.expect(name))

    def _admit(self, lease: Lease, pool: Pool, now: float) -> bool:
        """Reserves the lease's estimate from its tenant's buckets, or refuses it."""
        acquire = lease.acquire
        account = self.tenants.accounts.get(acquire.tenant)
        if account is None or (account.settings.pools and pool.name not in account.settings.pools):
            cause = f"tenant {acquire.tenant!r} is not known, or may not use pool {pool.name!r}"
            self._refuse(lease, RefusalReason.FORBIDDEN, cause, now)
            return False
        charge = account.estimate(acquire)
        if refusal := account.refusal(acquire.lease, charge, now):
            self._send_refusal(lease, refusal, now)
            return False
        lease.charge = charge
        account.reserve(charge, now)
        return True

    def _narrow_key(self, acquire: Acquire) -> LaneKey:
        url = acquire.replica or self._pins.find(acquire.pin)
        only = (self._fleet.find(url) or Replica(url)) if url else None
        return acquire.model, only, frozenset(filter(None, map(self._fleet.find, acquire.exclude)))

    def _locate(self, lease: Lease, pool: Pool, key: LaneKey, now: float) -> None:
        """A draining replica still answers for what it holds."""
        only = key[1]
        replicas = [only] if only and only.health.passing else pool.eligible(key)
        if replica := min(replicas, key=lambda each: len(each.leases), default=None):
            lease.state, lease.wait_ended_at = "finished", now
            self._outgoing.send(lease.session, Grant(lease.acquire.lease, replica.url))
        else:
            self._refuse_for_no_replica(lease, pool, now)

    def _shed(self, lease: Lease, pool: Pool, now: float) -> None:
        if self.granting:
            pool.dispatch(self._offer, now)  # tokens freed earlier in this batch may make room
        if lease.lane and len(pool.waiting) > pool.settings.max_waiting:
            cause = f"the queue of pool {pool.name!r} is full ({pool.settings.max_waiting} waiting)"
            self._refuse(pool.first_to_shed(lease), RefusalReason.QUEUE_FULL, cause, now)

    def _offer(self, lease: Lease, pool: Pool, eligible: Replicas, now: float) -> bool:
        for preference in lease.acquire.prefer:
            named = map(self._fleet.find, preference.replicas)
            if preferred := {each: None for each in named if each in eligible and each.has_room}:
                eligible = preferred
                break
        choice = self._placement.choose(lease, pool, eligible, now)
        if choice is None:
            return False
        self._grant(lease, pool, choice[0], choice[1], now)
        return True

    def _grant(self, lease: Lease, pool: Pool, replica: Replica, rank: int, now: float) -> None:
        assert replica.has_room
        if lease.lane:
            pool.dequeue(lease)
        elif lease.charge:
            pool.turns.passed_through(lease.charge.account)
        pool.grants += 1
        pool.queue_waits.add(now - lease.arrived_at)
        self._start(lease, replica, rank, now)
        if lease.charge:
            lease.charge.cached_share = self._placement.cached_share(lease)
            pool.turns.granted(lease.charge)
        if replica.health.ejections:
            replica.health.trial = lease
            self._fleet.review(replica, now)
        self._outgoing.send(lease.session, Grant(lease.acquire.lease, replica.url, rank))

    def _start(self, lease: Lease, replica: Replica, rank: int, now: float) -> None:
        lease.state, lease.replica, lease.wait_ended_at = "running", replica, now
        if 0 < rank < replica.facts.ranks:
            lease.rank = rank
        replica.leases.add(lease)
        replica.restock()
        if lease.pool:
            lease.pool.running.add(lease)
        self._placement.started(lease, now)

    def _refuse_for_no_replica(self, lease: Lease, pool: Pool, now: float) -> None:
        acquire = lease.acquire
        which = f" for model {acquire.model!r}" if acquire.model in pool.models else ""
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
        lease.refusal = refusal.message
        if lease.pool:
            lease.pool.refusals += 1
        self._outgoing.send(lease.session, refusal)

    def _stop_waiting(self, lease: Lease, state: LeaseState, now: float) -> None:
        lease.state, lease.wait_ended_at = state, now
        if lease.pool and lease.lane:
            del lease.session.leases[lease.acquire.lease]
            lease.pool.dequeue(lease)
            self._placement.left(lease, now)
            self._fleet.to_dispatch[lease.pool] = None
        if lease.charge:
            lease.charge.account.refund(lease.charge, now)
        if len(lease.acquire.block_hashes) > KEPT_HASH_BYTES:
            _drop_hashes(lease)


def _drop_hashes(lease: Lease) -> None:
    """Ended leases are kept for Explain, which needs only the last end: the prompt's size."""
    lease.acquire = replace(lease.acquire, block_hashes=b"", block_ends=lease.acquire.block_ends[-END_BYTES:])


def _refuses_when_down(pool: Pool) -> bool:
    settings = pool.settings
    return settings.when_down == "refuse" or settings.drained or settings.fallback is not None


def _has_valid_blocks(acquire: Acquire) -> bool:
    return _END_BYTES_FOR.get(len(acquire.block_hashes)) == len(acquire.block_ends)


def _readable(session: Session, acquire: Acquire) -> Acquire:
    """Placement never sees hashes that it could misread."""
    if session.same_hashing and _has_valid_blocks(acquire):
        return acquire
    return replace(acquire, block_hashes=b"", block_ends=b"")
