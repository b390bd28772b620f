"""Says which waiters should go on to their next target: those whose wait will be too long, or has been."""

from __future__ import annotations

import math
from bisect import bisect_left
from itertools import islice
from operator import attrgetter
from typing import Final

from capq.broker.core.ledger import LeaseRecord
from capq.broker.core.placement.plan import HoldReason
from capq.broker.core.queue.lanes import LaneGroup, Waiter
from capq.protocol.messages import HASH_BYTES, Acquire

LEARNING: Final = 0.1
SAMPLED_REPLICAS: Final = 16
AWAY_S: Final = 300.0  # Providers keep a prompt cached for about so long.
MAX_AWAY: Final = 20_000
CALM_PREFILLS: Final = 5.0  # A long prompt comes home once none has had to leave for so many of its prefills.
OVERDUE_AT_ONCE: Final = 2000  # A whole queue may be overdue. It goes in steps, so that beats are answered.

_order: Final = attrgetter("order")


class Overflow:
    """Estimates the waits in one queue, and remembers the conversations that have left it."""

    def __init__(self) -> None:
        # By model and priority, those that left while it slept: the first and last time, and how many.
        self.missed: dict[tuple[str, int], tuple[float, float, int]] = {}
        self._deadlines: dict[LeaseRecord, float] = {}
        self._none_before = math.inf
        self._wanted_since = math.inf  # The first request that has had to wait since the last grant.
        self._granted_at = -math.inf
        self._gap_s = 0.0  # From one grant to the next, while requests wait.
        self._pushed_out_at = -math.inf  # When a request last went on whose conversation was not away.
        self._away: dict[bytes, float] = {}  # When each conversation last left, the earliest first.

    def queued(self, lease: LeaseRecord, now: float) -> None:
        self._wanted_since = min(self._wanted_since, now)
        if lease.acquire.max_wait_s > 0:
            deadline = self._deadlines[lease] = lease.arrived_at + lease.acquire.max_wait_s
            self._none_before = min(self._none_before, deadline)

    def put_off(self, lease: LeaseRecord, until: float) -> None:
        if lease in self._deadlines:
            self._deadlines[lease] = max(self._deadlines[lease], until)

    def removed(self, lease: LeaseRecord) -> None:
        self._deadlines.pop(lease, None)

    def granted(self, lease: LeaseRecord, now: float) -> None:
        if lease.has_queued and lease.arrived_at < self._granted_at:
            self._gap_s += LEARNING * (now - self._granted_at - self._gap_s)
        self._granted_at, self._wanted_since = now, math.inf
        if self._away and lease.acquire.max_wait_s > 0:
            self._away.pop(self._mark_of(lease.acquire), None)

    def left(self, acquire: Acquire, now: float) -> None:
        """Notes that a request goes on, so that its conversation's cache will be elsewhere."""
        away = self._away
        if now - away.pop(self._mark_of(acquire), -math.inf) >= AWAY_S:
            self._pushed_out_at = now
        if mark := _name(acquire) or acquire.block_hashes[-HASH_BYTES:]:
            away[mark] = now
        if len(away) > MAX_AWAY:
            del away[next(iter(away))]

    def missed_turn(self, lease: LeaseRecord, now: float) -> None:
        key = lease.listed_model(), lease.acquire.priority
        first_at, _, count = self.missed.get(key, (lease.arrived_at, now, 0))
        self.missed[key] = first_at, now, count + 1

    def overdue(self, now: float) -> list[LeaseRecord]:
        if now < self._none_before:
            return []
        overdue = [lease for lease, at in self._deadlines.items() if at <= now]
        if len(overdue) <= OVERDUE_AT_ONCE:
            self._none_before = min([at for at in self._deadlines.values() if at > now], default=math.inf)
        return overdue[:OVERDUE_AT_ONCE]

    def keeps_away(self, lease: LeaseRecord, now: float) -> bool:
        """Says whether a conversation that has left should stay away, even if a slot is free.

        A prefill that is longer than the limit would send on those who wait behind it. They would come home
        without a cache in turn, and do the same to others.
        """
        acquire, plan = lease.acquire, lease.plan
        assert plan
        prefill_s = plan.least_work * plan.state.estimates.work_s
        if acquire.stays or prefill_s <= acquire.max_wait_s:
            return False
        return now - self._pushed_out_at < CALM_PREFILLS * prefill_s and self._is_away(acquire, now)

    def is_hopeless(self, waiter: Waiter, groups: list[LaneGroup], now: float) -> bool:
        """Says whether a new waiter should go on at once. One whose conversation is away does not wait."""
        lease = waiter.lease
        if self._is_away(lease.acquire, now):
            return True
        return now + self.expected_wait_s(waiter, groups, now) >= self._deadlines[lease]

    def expected_wait_s(self, waiter: Waiter, groups: list[LaneGroup], now: float) -> float:
        """Estimates a wait from those who are ahead, how often a slot is granted, and its engine's prefill.

        Where only placement holds requests back, the first in a queue always gets to wait. So a rate that is
        wrong is measured again.
        """
        group, plan, pool = waiter.lane.group, waiter.lease.plan, waiter.lease.pool
        assert plan and pool
        if plan.hold and plan.hold.reason is HoldReason.PLACE and not plan.is_first_in_line:
            return plan.hold.until - now
        if (turn_at := group.turn_at()) < math.inf:
            return turn_at - now
        held_s = plan.hold.until - now if plan.hold and plan.hold.reason is HoldReason.PREFILL else 0.0
        ahead = sum([_ahead_in(each, waiter) for each in groups if each.overlaps(group)])
        if pool.has_room_among(group.replicas):
            gap_s, wait_s = self._gap_s, ahead * self._gap_s
        else:
            gap_s = _release_gap_s(group)
            wait_s = (ahead + 1) * gap_s - min(gap_s, now - self._granted_at)
        # A queue that has stood still for longer than it should will probably go on doing so.
        return max(wait_s, held_s, now - self._wanted_since - gap_s)

    def _is_away(self, acquire: Acquire, now: float) -> bool:
        return now - self._away.get(self._mark_of(acquire), -math.inf) < AWAY_S

    def _mark_of(self, acquire: Acquire) -> bytes:
        """Finds what a conversation has left under: its name, or the last hash of an earlier turn."""
        if (name := _name(acquire)) or not self._away:
            return name
        hashes = acquire.block_hashes
        for start in range(len(hashes) - 2 * HASH_BYTES, -1, -HASH_BYTES):
            if (mark := hashes[start : start + HASH_BYTES]) in self._away:
                return mark
        return b""


def _name(acquire: Acquire) -> bytes:
    return acquire.conversation.to_bytes(HASH_BYTES, "little") if acquire.conversation else b""


def _ahead_in(group: LaneGroup, waiter: Waiter) -> float:
    """Counts a group's waiters that will be served first. Another tenant gets only its turns."""
    lane = waiter.lane
    if group.priority < lane.group.priority:
        return 0.0
    own_place, sample, ahead = bisect_left(lane.waiters, waiter.order, key=_order), set(group.sample()), 0.0
    for other in sample:
        if group.priority > lane.group.priority:
            ahead += len(other.waiters)
        elif other.account and lane.account and other.account is not lane.account:
            turns = (own_place + 1) * other.account.settings.weight / lane.account.settings.weight
            ahead += min(len(other.waiters), turns)
        else:
            ahead += bisect_left(other.waiters, waiter.order, key=_order)
    return ahead * len(group.lanes) / len(sample)


def _release_gap_s(group: LaneGroup) -> float:
    """Gives the usual time until one of a group's replicas frees a slot. It is zero until one has."""
    timed = [each for each in islice(group.replicas, SAMPLED_REPLICAS) if each.run_s]
    if not timed:
        return 0.0
    return len(timed) / len(group.replicas) / sum([max(1, len(each.leases)) / each.run_s for each in timed])
