"""What placement knows about one engine: a replica, or one data-parallel rank of it."""

from __future__ import annotations

import math
from typing import Final

from capq.broker.core.fleet.members import Replica
from capq.broker.core.placement.cache.model import CacheModel
from capq.broker.core.placement.cache.tree import PrefixTree
from capq.broker.core.placement.ewma import Regression
from capq.engines import engine_named

# The cache model remembers 16 times as much, and learns how much of it hits.
UNTOLD_CACHE_TOKENS: Final = 128_000
SAME_SPEED: Final = 0.15


class Rank:
    """A prefix cache, and the load in front of it. Prefill is taken to be first come, first served."""

    def __init__(self, tree: PrefixTree, replica: Replica, number: int, last_chosen: int) -> None:
        self.cache = CacheModel(tree, self)
        self.replica = replica
        self.number = number
        self.last_chosen = last_chosen  # It is counted in grants, and makes ties rotate.
        self.running = 0
        self.context = 0  # the bytes of its running prompts
        self.others = 0  # its running requests that are not of the class `batch`
        self.others_at = -math.inf  # when one of those last ended, in any of its pools
        self.batch_context = 0
        self.batch_pauses_until = -math.inf
        self.awaited = 0  # the bytes of the waiters whose conversations it has
        self.kv_tokens = 0
        self.cache_tokens = UNTOLD_CACHE_TOKENS
        self.slowness = 1.0  # against the rest of its pool
        self.promised = 0.0  # The work of the waiters that are parked for it.
        self.backlog = 0.0  # prefill work not yet done at `backlog_at`
        self.backlog_at = 0.0
        self.sent = 0.0  # all the work ever sent
        self._answered = 0.0  # the furthest mark that a first token has come for
        self._doubted = 0.0  # the mark of the last prefill whose work was a guess
        self._first_token = Regression()
        self.describe()

    @property
    def has_room(self) -> bool:
        """Whether it may take a request. Engines give each rank an equal part of their slots."""
        replica = self.replica
        if not replica.has_room or replica.facts.ranks == 1:
            return replica.has_room
        if self.number in replica.stalled_ranks:
            return self.number not in replica.shut_ranks
        return self.running * (replica.facts.ranks - len(replica.stalled_ranks)) < replica.limit

    def describe(self) -> None:
        self.kv_tokens, self.cache_tokens = _kv_tokens_of(self.replica), cache_tokens_of(self.replica)

    def ahead(self, work_s: float, now: float) -> float:
        """Gives the prefill work that a request sent now would wait for."""
        return max(0.0, self.backlog - (now - self.backlog_at) / (work_s * self.slowness))

    @property
    def is_backlog_sure(self) -> bool:
        return self._doubted <= self._answered

    def send(self, work: float, work_s: float, now: float, *, is_sure: bool) -> float:
        """Adds a prefill to the backlog, and returns its mark for `reached`."""
        self.backlog, self.backlog_at = work + (self.ahead(work_s, now) if work_s else self.backlog), now
        self.sent += work
        if not is_sure:
            self._doubted = self.sent
        return self.sent

    def reached(self, mark: float, now: float) -> None:
        """Notes that the work up to a mark is done."""
        if mark >= self._doubted:
            self._doubted = 0.0
        left = self.sent - mark
        if left < self.backlog:
            self.backlog, self.backlog_at = left, now

    def answered(self, mark: float, now: float) -> None:
        """Corrects the backlog by a first token. The clock alone would drift, and so spoil the timings."""
        if mark > self._answered:
            self._answered, self.backlog, self.backlog_at = mark, self.sent - mark, now
        else:
            self.reached(mark, now)

    def timed(self, work: float, after_s: float, usual_work_s: float) -> None:
        """Learns from a first token. Only a clear difference from the pool counts, so that equals tie."""
        line = self._first_token
        line.add(work, after_s)
        differs = abs(line.slope - usual_work_s) > SAME_SPEED * usual_work_s + 2 * line.error
        self.slowness = line.slope / usual_work_s if differs and line.slope and usual_work_s else 1.0


def cache_tokens_of(replica: Replica) -> int:
    """Gives the size at which the cache of each of a replica's ranks is modelled."""
    return _kv_tokens_of(replica) or UNTOLD_CACHE_TOKENS


def _kv_tokens_of(replica: Replica) -> int:
    return 0 if engine_named(replica.facts.engine).caches_outside_kv else replica.facts.kv_tokens
