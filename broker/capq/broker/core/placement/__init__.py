"""Who goes next, and where. The rest of the core knows placement only through `Placement`.

prefixes.py   every remembered prompt, as one tree
cache.py      which of them an engine has cached
rank.py       an engine's cache, load and speed
estimates.py  what a pool has learned
costs.py      what each engine would cost a request
holding.py    when a request should wait at the broker
plain.py      least loaded and round robin
plan.py       what is kept for each lease
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from typing import TYPE_CHECKING

from capq.broker.core.placement import holding
from capq.broker.core.placement.cache import Visit
from capq.broker.core.placement.costs import REQUEST_BYTES, Match, option
from capq.broker.core.placement.estimates import Estimates, prefill_work
from capq.broker.core.placement.plain import least_loaded, round_robin, sample_free
from capq.broker.core.placement.plan import Plan
from capq.broker.core.placement.prefixes import PrefixTree
from capq.broker.core.placement.rank import Rank
from capq.protocol.messages import Acquire, Release

if TYPE_CHECKING:
    from capq.broker.core.ledger import Lease, Replica
    from capq.broker.core.pool import Pool, Replicas

__all__ = ["Placement", "Plan"]

HOMES_SHARE_OF_MEMORY = 0.1
HOME_MEMORY = 150
EVICTIONS_FOR_MEMORY = 8


class Placement:
    def __init__(self, memory_bytes: int) -> None:
        self.wake_at = math.inf
        """When a held waiter should be offered again. `tick` is called then, and moves it on."""
        self.tree = PrefixTree()
        self._tree_memory = memory_bytes * (1 - HOMES_SHARE_OF_MEMORY)
        self._ranks: dict[Replica, list[Rank]] = {}
        self._to_trim: deque[Rank] = deque()
        self._homes: OrderedDict[int, Rank] = OrderedDict()  # by conversation
        self._most_homes = memory_bytes * HOMES_SHARE_OF_MEMORY / HOME_MEMORY
        self._turn = 0
        self._without_pool = Estimates()

    def arrived(self, lease: Lease, pool: Pool, now: float) -> float:
        """Returns when the waiter is due. The queue is in that order."""
        plan = lease.plan = self._plan(lease.acquire, pool)
        estimates = pool.estimates
        work_s = estimates.first_token.slope
        if not (plan.tip and work_s):
            return lease.arrived_at
        match = Match(plan.tip)
        cached = match.steps[0].end if match.steps else 0
        if own := plan.size - match.shared:
            returning = max(0, cached - match.shared)
            estimates.returning.add(returning, own)
            if returning:
                visit = next(iter(match.steps[0].holders.values()))
                estimates.away_s.add(returning * (now - visit.used_at), returning)
        work = prefill_work(cached, plan.size)
        estimates.work.add(work)
        return lease.arrived_at + holding.AGEING * work * work_s

    def left(self, lease: Lease, now: float) -> None:
        """A waiter left without a token."""
        if (plan := lease.plan) and plan.tip:
            self.tree.release(plan.tip)
            plan.tip = None

    def choose(self, lease: Lease, pool: Pool, eligible: Replicas, now: float) -> tuple[Replica, int] | None:
        """An eligible replica with room and its rank, or None to hold the waiter. At least one has room."""
        plan, rule = lease.plan, pool.settings.placement
        assert plan
        if rule == "round-robin":
            replica = round_robin(pool, eligible)
        elif rule == "least-loaded":
            replica = least_loaded(pool, eligible)
        else:
            home = plan.home = self._homes.get(lease.acquire.conversation)
            if plan.tip:
                return self._choose_by_cost(lease, plan, pool, eligible, now)
            replica = least_loaded(pool, eligible, home.replica if home else None)
            if home and home.replica is replica and not home.retired:
                return replica, home.number
        if replica.facts.ranks == 1:
            return replica, 0
        return replica, min(self._ranks_of(replica), key=lambda rank: (rank.running, rank.turn)).number

    def _choose_by_cost(
        self, lease: Lease, plan: Plan, pool: Pool, eligible: Replicas, now: float
    ) -> tuple[Replica, int] | None:
        assert plan.tip
        estimates, match = pool.estimates, Match(plan.tip)
        plan.shared = match.shared
        may_hold = estimates.first_token.slope and len(pool.waiting) <= pool.settings.max_waiting
        ranks = {rank: None for replica in sample_free(pool, eligible) for rank in self._ranks_of(replica)}
        holders = match.holders()
        if plan.home and not plan.home.retired:
            holders.append(plan.home)
        elif holders and match.steps[0].end * 2 > plan.size + match.shared:
            plan.home = holders[0]
        for rank in holders:
            if rank not in ranks and rank.replica in eligible:
                patience_s = holding.slot_patience_s(plan, match.cached(rank), estimates) if may_hold else 0
                if rank.replica.has_room or (patience_s and now < lease.arrived_at + patience_s):
                    ranks[rank] = None
        plan.options = [option(plan, rank, match.cached(rank), estimates, now) for rank in ranks]
        _, _, rank, cached, _, _ = min(plan.options)
        if may_hold and (hold := holding.hold(plan, rank, cached, estimates, lease.arrived_at, now)):
            plan.hold, plan.held_for = hold[0], rank
            self.wake_at = min(self.wake_at, hold[1])
            return None
        return rank.replica, rank.number

    def started(self, lease: Lease, now: float) -> None:
        """A lease holds a token: it was granted, or declared without having arrived."""
        assert lease.replica
        plan = lease.plan = lease.plan or self._plan(lease.acquire, lease.pool)
        rank = plan.rank = self._ranks_of(lease.replica)[lease.rank]
        rank.turn = self._turn = self._turn + 1
        rank.running += 1
        rank.context += plan.size + REQUEST_BYTES
        rank.pinned += plan.size - plan.shared
        self._set_home(lease.acquire, rank)
        if tip := plan.tip:
            estimates = lease.pool.estimates if lease.pool else self._without_pool
            plan.cached = Match(tip).cached(rank)
            if not lease.decoding:
                work, ahead = (
                    prefill_work(plan.cached, plan.size),
                    rank.ahead(estimates.first_token.slope, now),
                )
                plan.mark = rank.send(work, ahead, now)
                if plan.options:  # a declared lease was granted at a time that is not known
                    plan.work_to_first_token = ahead + work
            visit = plan.visit = Visit(tip)
            visit.running = True
            self._remember(visit, rank, estimates, now)

    def first_token(self, lease: Lease, after_s: float, now: float) -> None:
        """Its prefill is done."""
        plan = lease.plan
        assert plan and plan.rank
        plan.rank.reached(plan.mark, now)
        if lease.pool and plan.work_to_first_token and 0 <= after_s <= 2 * (now - lease.wait_ended_at):
            line = lease.pool.estimates.first_token
            prefill_s = line.slope * plan.work_to_first_token
            if prefill_s > line.intercept:
                plan.rank.timed(after_s / (prefill_s + line.intercept))
            line.add(plan.work_to_first_token, after_s)

    def ended(self, lease: Lease, release: Release, now: float) -> None:
        """It gave its token back."""
        plan = lease.plan
        assert plan and plan.rank
        rank, visit = plan.rank, plan.visit
        rank.running -= 1
        rank.context -= plan.size + REQUEST_BYTES
        rank.pinned -= plan.size - plan.shared
        if visit is None:
            return
        plan.tip = plan.visit = None
        visit.running = False
        if not rank.retired:
            rank.touch(visit, now)
        self.tree.release(visit.tip)
        if not lease.decoding:
            rank.reached(plan.mark, now)
        if lease.pool:
            estimates = lease.pool.estimates
            estimates.running_s.add(now - lease.wait_ended_at)
            if release.prompt_tokens and plan.size:
                estimates.bytes_per_token.add(plan.size, release.prompt_tokens)
                estimates.reports_cached |= release.cached_tokens > 0
                if estimates.reports_cached:
                    rank.checked(plan.cached / plan.size, release.cached_tokens / release.prompt_tokens)

    def recall(self, acquire: Acquire, replica: Replica, rank: int, now: float) -> None:
        """A prompt ran there before this broker started."""
        ranks, pool = self._ranks_of(replica), replica.pools[0]
        if rank < len(ranks):
            self._set_home(acquire, ranks[rank])
            if tip := self._plan(acquire, pool).tip:
                self._remember(Visit(tip), ranks[rank], pool.estimates, now)
                self.tree.release(tip)

    def described(self, replica: Replica) -> None:
        """Its `facts` changed."""
        if len(self._ranks.get(replica, ())) != replica.facts.ranks:
            self.forget(replica)
        for rank in self._ranks_of(replica):
            rank.describe()

    def forget(self, replica: Replica) -> None:
        """It restarted or was removed, so its caches are empty. Leases may still be open on it."""
        for rank in self._ranks.pop(replica, ()):
            rank.retired = True
            rank.clear()
            self._to_trim.remove(rank)

    def tick(self, now: float) -> None:
        """Called at least ten times a second, before every waiter is offered again."""
        self.wake_at = math.inf

    def _plan(self, acquire: Acquire, pool: Pool | None) -> Plan:
        plan = Plan()
        if acquire.block_hashes and pool and pool.settings.placement == "cache-aware":
            plan.tip = self.tree.acquire(acquire.block_hashes, acquire.block_ends)
            plan.size = plan.tip.end
        return plan

    def _ranks_of(self, replica: Replica) -> list[Rank]:
        if (ranks := self._ranks.get(replica)) is None:
            ranks = [Rank(self.tree, replica, number) for number in range(max(1, replica.facts.ranks))]
            self._ranks[replica] = ranks
            self._to_trim += ranks
            for rank in ranks:
                rank.describe()
                rank.turn = self._turn = self._turn + 1
        return ranks

    def _set_home(self, acquire: Acquire, rank: Rank) -> None:
        if conversation := acquire.conversation:
            self._homes[conversation] = rank
            self._homes.move_to_end(conversation)
            if len(self._homes) > self._most_homes:
                self._homes.popitem(last=False)

    def _remember(self, visit: Visit, rank: Rank, estimates: Estimates, now: float) -> None:
        rank.touch(visit, now)
        rank.trim(rank.cache_tokens * estimates.bytes_per_token.value, now)
        for _ in range(EVICTIONS_FOR_MEMORY):
            if self.tree.memory <= self._tree_memory:
                return
            # The older of two is close enough to one LRU over the fleet.
            self._to_trim.rotate()
            oldest = min(rank, self._to_trim[0], key=lambda each: each.oldest_at)
            if oldest.visits:
                oldest.evict_oldest(now)
