"""Who goes next, and where. The rest of the core knows placement only through `Placement`.

prefixes.py   every remembered prompt, as one tree
cache.py      which of them an engine has cached
rank.py       an engine's cache, load and speed
index.py      all ranks, within one memory budget
match.py      who has how much of a prompt
estimates.py  what a pool has learned, with the arithmetic of fading.py
costs.py      what each engine would cost a request
holding.py    when a request should wait at the broker
parking.py    held requests that dispatch need not look at
plain.py      least loaded and round robin
zones.py      when the frontend's own zone is good enough
plan.py       what is kept for each lease
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from capq.broker.core.placement import costs, holding, zones
from capq.broker.core.placement.estimates import prefill_work
from capq.broker.core.placement.index import Index
from capq.broker.core.placement.match import Match
from capq.broker.core.placement.parking import Parking
from capq.broker.core.placement.plain import SAMPLE, is_nearly_as_free, least_loaded, round_robin, sample_free
from capq.broker.core.placement.plan import Hold, Plan
from capq.broker.core.placement.rank import Rank
from capq.protocol.messages import Acquire, Release

if TYPE_CHECKING:
    from capq.broker.core.ledger import Lease, Replica
    from capq.broker.core.pool import Pool, Replicas

__all__ = ["Placement", "Plan"]

AGEING = 10.0  # a request lets cheaper ones pass for this many times its own prefill
LARGE_POOL = 32  # replicas. Beyond that, events are too many to cost the held waiters again at each
OPTIONS_KEPT = 4  # for Explain


class Placement:
    def __init__(self, memory_bytes: int) -> None:
        self.wake_at = math.inf
        """When a held waiter should be offered again. `tick` is called then, and moves it on."""
        self.index = Index(memory_bytes)
        self._parking = Parking()

    def arrived(self, lease: Lease, pool: Pool, now: float) -> float:
        """Returns when the waiter is due. The queue is in that order."""
        plan = lease.plan = self._plan(lease.acquire, pool)
        estimates = pool.estimates
        if not (plan.tip and estimates.work_s):
            return lease.arrived_at
        match = Match(plan.tip, len(pool.replicas))
        if visit := match.continued:
            visit.awaited, plan.awaits = True, visit
        work = prefill_work(match.longest, plan.size)
        estimates.arrived(work, plan.size - match.shared, now - visit.used_at if visit else None)
        estimates.offered(prefill_work(match.shared, plan.size), now)
        return lease.arrived_at + AGEING * work * estimates.work_s

    def left(self, lease: Lease, now: float) -> None:
        """A waiter left without a token."""
        if (plan := lease.plan) and plan.tip:
            plan.stop_awaiting()
            self.index.tree.release(plan.tip)
            plan.tip = None

    def choose(self, lease: Lease, pool: Pool, eligible: Replicas, now: float) -> tuple[Replica, int] | None:
        """An eligible replica with room and its rank, or None to hold the waiter. At least one has room."""
        plan, rule = lease.plan, pool.settings.placement
        assert plan
        if rule == "cache-aware" and lease.acquire.conversation:
            plan.home = self.index.home_of(lease.acquire.conversation)
        if plan.tip and rule == "cache-aware":
            return self._cheapest(lease, plan, pool, eligible, now)
        if rule == "round-robin":
            replica = round_robin(pool, eligible)
        else:
            zone, home = lease.session.zone, plan.home
            free = sample_free(pool, eligible, zone)
            replica = least_loaded(free)
            if home and home.replica in eligible and is_nearly_as_free(home.replica, replica):
                return home.replica, home.number
            if zone and replica.zone != zone and (local := zones.local_replica(replica, free, zone)):
                replica, plan.zone_decided = local, True
        if replica.facts.ranks == 1:
            return replica, 0
        return replica, min(self.index[replica], key=lambda rank: (rank.running, rank.turn)).number

    def started(self, lease: Lease, now: float) -> None:
        """A lease holds a token: it was granted, or declared without having arrived."""
        assert lease.replica
        index, pool, plan = self.index, lease.pool, lease.plan
        if plan is None:
            plan = lease.plan = self._plan(lease.acquire, pool)
        rank = plan.rank = index[lease.replica][lease.rank]
        rank.turn = next(index.turns)
        rank.running += 1
        rank.context += plan.size
        if lease.acquire.conversation:
            index.set_home(lease.acquire.conversation, rank)
        if not (plan.tip and pool):
            return
        if plan.awaits:
            plan.stop_awaiting()
        if not plan.options:
            plan.cached = Match(plan.tip, 0).cached(rank)
        if not lease.decoding:
            plan.mark = rank.send(prefill_work(plan.cached, plan.size), pool.estimates.work_s, now)
            if plan.options:  # a declared lease cannot be timed: its start is not known
                plan.work_to_first_token = rank.backlog
        plan.visit = index.start(plan.tip, rank, pool.estimates.bytes_per_token.value, now)

    def cached_share(self, lease: Lease) -> float:
        """How much of a started lease's prompt its replica is thought to have."""
        plan = lease.plan
        return min(1.0, plan.cached / plan.size) if plan and plan.size else 0.0

    def pending_prefill(self, replica: Replica, pool: Pool, now: float) -> tuple[int, float]:
        """What a replica is thought to have left to prefill: tokens, and seconds once the speed is known."""
        estimates, work, seconds = pool.estimates, 0.0, 0.0
        for rank in self.index.get(replica, ()):
            ahead = rank.ahead(estimates.work_s, now) if estimates.work_s else rank.backlog
            work += ahead
            seconds = max(seconds, ahead * estimates.work_s * rank.slowness)  # ranks work side by side
        return round(work / estimates.bytes_per_token.value), seconds

    def first_token(self, lease: Lease, after_s: float, now: float) -> None:
        """Its prefill is done."""
        plan = lease.plan
        assert plan and plan.rank
        plan.rank.answered(plan.mark, now)
        self._eased(plan.rank, lease.pool)
        if lease.pool and plan.work_to_first_token and after_s >= 0:
            estimates, after_s = lease.pool.estimates, min(after_s, now - lease.wait_ended_at)
            estimates.timed(plan.work_to_first_token, after_s)
            plan.rank.timed(plan.work_to_first_token, after_s, estimates.first_token.slope)

    def ended(self, lease: Lease, release: Release, now: float) -> None:
        """It gave its token back."""
        plan = lease.plan
        assert plan and plan.rank
        rank, visit, pool = plan.rank, plan.visit, lease.pool
        rank.running -= 1
        rank.context -= plan.size
        if rank.parked or (pool and pool.waiting):
            self._eased(rank, pool)
        if not (visit and pool):
            return
        plan.tip = plan.visit = None
        rank.finish(visit, now)
        self.index.tree.release(visit.tip)
        estimates, untimed_work = pool.estimates, 0.0
        if not lease.decoding:
            rank.reached(plan.mark, now)
            untimed_work = plan.work_to_first_token
        estimates.ended(plan.size, untimed_work, release, now - lease.wait_ended_at)
        if estimates.reports_cached and release.prompt_tokens and plan.size:
            rank.checked(plan.cached / plan.size, release.cached_tokens / release.prompt_tokens)

    def recall(self, acquire: Acquire, replica: Replica, rank: int, now: float) -> None:
        """A prompt ran there before this broker started."""
        index, pool = self.index, replica.pools[0]
        if rank >= len(index[replica]):
            return
        where = index[replica][rank]
        if acquire.conversation:
            index.set_home(acquire.conversation, where)
        if tip := self._plan(acquire, pool).tip:
            where.finish(index.start(tip, where, pool.estimates.bytes_per_token.value, now), now)
            index.tree.release(tip)

    def described(self, replica: Replica) -> None:
        """Its `facts` changed."""
        if len(self.index[replica]) != replica.facts.ranks:
            self.forget(replica)
        for rank in self.index[replica]:
            rank.describe()

    def forget(self, replica: Replica) -> None:
        """It restarted or was removed, so its caches are empty. Leases may still be open on it."""
        for rank in self.index.forget(replica):
            self._parking.changed(rank)

    def tick(self, now: float) -> None:
        """Called at least ten times a second, before every waiter is offered again."""
        self.wake_at = self._parking.tick(now)
        self.index.sweep()

    def _plan(self, acquire: Acquire, pool: Pool | None) -> Plan:
        if not (acquire.block_hashes and pool and pool.settings.placement == "cache-aware"):
            return Plan()
        tip = self.index.tree.acquire(acquire.block_hashes, acquire.block_ends, next(pool.estimates.turns))
        return Plan(tip, tip.end)

    def _cheapest(
        self, lease: Lease, plan: Plan, pool: Pool, eligible: Replicas, now: float
    ) -> tuple[Replica, int] | None:
        assert plan.tip
        estimates, zone = pool.estimates, lease.session.zone
        may_hold = estimates.first_token.slope and len(pool.waiting) <= pool.settings.max_waiting
        free = sample_free(pool, eligible, zone)
        if pool.opened and (opened := self._opened(pool, eligible, now)) and opened not in free:
            free.append(opened)
        ranks: list[Rank] = []
        for replica in free:
            ranks += self.index[replica]
        if may_hold and now < plan.held_until:
            # A large pool nearly always has a few free replicas that are busy. This waiter and those
            # behind it wait until one is clear.
            clear_at = min([holding.clear_at(rank, estimates) for rank in ranks])
            if clear_at > now + holding.TIMER_S:
                pool.all_busy, self.wake_at = eligible, min(self.wake_at, clear_at, plan.held_until)
                return None

        match = Match(plan.tip, len(eligible))
        if may_hold and now < plan.offered_at:
            plan.offered_at = now
        session_home = plan.home if lease.acquire.conversation else None
        home = plan.home = session_home or match.home
        if len(free) < len(eligible):
            for rank in match.holders(home):
                if rank in ranks or rank.replica not in eligible:
                    continue
                if rank.replica.has_room or (may_hold and now < holding.slot_deadline(lease, match, rank)):
                    ranks.append(rank)
        options = costs.options(match, ranks, home, estimates, now)
        if zone:
            plan.zone_decided = options[0][2] is not session_home and zones.put_local_first(options, zone)
        plan.options, plan.shared = options[:OPTIONS_KEPT], match.shared
        _, _, best, plan.cached, _, _ = options[0]
        if not (may_hold and (hold := holding.hold(lease, match, best, now))):
            return best.replica, best.number
        if not lease.lane:
            return None  # it is offered again once it is in the queue

        plan.hold, until = hold
        plan.held_for, plan.held_until = best, -math.inf
        is_large = len(eligible) > LARGE_POOL
        waits_for_best = plan.cached > match.shared and (is_large or costs.is_unrivalled(options))
        if plan.hold is Hold.WARM_CACHES:
            until = self._parking.park(lease, until, now)
        elif plan.hold is Hold.SLOT or waits_for_best:
            until = self._parking.park(lease, until, now, best, prefill_work(plan.cached, plan.size))
        elif plan.hold is Hold.PREFILL and is_large:
            plan.held_until = until
        self.wake_at = min(self.wake_at, until)
        return None

    def _opened(self, pool: Pool, eligible: Replicas, now: float) -> Replica | None:
        """One that could start a prefill now. In a large, busy pool a sample would seldom have it."""
        while pool.opened:
            del pool.opened[replica := next(iter(pool.opened))]
            ranks = self.index[replica] if replica in eligible and replica.has_room else ()
            if any(holding.clear_at(rank, pool.estimates) <= now + holding.TIMER_S for rank in ranks):
                pool.opened[replica] = None
                return replica
        return None

    def _eased(self, rank: Rank, pool: Pool | None) -> None:
        """A rank has less to do."""
        self._parking.changed(rank)
        if pool and pool.waiting and len(pool.replicas) > LARGE_POOL and len(pool.free) > SAMPLE:
            pool.opened[rank.replica] = None
