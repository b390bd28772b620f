"""What each engine would cost a request. Costs are in units of prefill work (see estimates.py)."""

from __future__ import annotations

from itertools import islice
from typing import cast

from capq.broker.core.placement.estimates import Estimates, prefill_work
from capq.broker.core.placement.plan import Option, Plan
from capq.broker.core.placement.prefixes import Node
from capq.broker.core.placement.rank import Rank

RECOMPUTE = 4.0  # prefill delays all that come after it, so it counts for more than a wait does
DECODE = 0.02  # for each byte of context that is being decoded
REQUEST_BYTES = 1024  # the context that any request counts for, on top of its prompt
HOME_REQUESTS = 3  # a conversation stays unless its engine runs this many more requests like it
EVICTION = 2.0
SHARED_FORKS = 3
MOST_HOLDERS = 8
MOST_VICTIMS = 16


class Match:
    """Who has how much of a prompt."""

    __slots__ = ("shared", "steps")

    def __init__(self, tip: Node) -> None:
        self.steps: list[Node] = []  # from the tip up, the nodes that have more holders than the last
        self.shared = 0
        holders = 0
        node: Node | None = tip
        while node:
            if len(node.holders) > holders:
                holders = len(node.holders)
                self.steps.append(node)
            if node.forks >= SHARED_FORKS and not self.shared:
                self.shared = node.end
            node = node.parent

    def cached(self, rank: Rank) -> int:
        for node in self.steps:
            if rank in node.holders:
                return node.end
        return 0

    def holders(self) -> list[Rank]:
        """A few ranks that have more than the shared prefix, the longest match first."""
        ranks = [
            rank
            for node in self.steps[:MOST_HOLDERS]
            if node.end > self.shared
            for rank in islice(node.holders, MOST_HOLDERS)
        ]
        return cast("list[Rank]", ranks[:MOST_HOLDERS])


def option(plan: Plan, rank: Rank, cached: int, estimates: Estimates, now: float) -> Option:
    work_s = estimates.first_token.slope
    wait = rank.ahead(work_s, now) * rank.slowness if rank.backlog else 0.0
    if work_s and not rank.replica.has_room:
        wait += estimates.running_s.value / len(rank.replica.leases) / work_s
    # A prefix that many conversations share is worth copying, so it counts as cached everywhere.
    free = max(cached, plan.shared)
    prefill = RECOMPUTE * prefill_work(free, plan.size) * rank.slowness
    if work_s:
        prefill += EVICTION * warm_victims(rank, plan.size - free, estimates, now)
    context = rank.context
    if rank is plan.home:
        context = max(-1, context - HOME_REQUESTS * (plan.size + REQUEST_BYTES))
    return wait + prefill + DECODE * context * rank.slowness, rank.turn, rank, cached, wait, prefill


def warm_victims(rank: Rank, needed: int, estimates: Estimates, now: float) -> float:
    """How many of the bytes that a prompt would evict are expected to be wanted again."""
    excess = min(needed, rank.used + needed - rank.cache_tokens * estimates.bytes_per_token.value)
    warm = 0.0
    for visit in islice(rank.visits, MOST_VICTIMS):
        if excess <= 0:
            break
        if not visit.running:
            warm += min(excess, visit.size) * estimates.chance_of_return(now - visit.used_at)
            excess -= visit.size
    return warm
