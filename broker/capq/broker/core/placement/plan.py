"""What placement keeps for each request and each pool, and the decisions that it gives."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Final

from capq.broker.core.fleet.members import Pool, Replica, Replicas
from capq.broker.core.placement.cache.hits import NOTHING, Found
from capq.broker.core.placement.cache.nodes import NOT_RESIDENT, CacheEntry, Node
from capq.broker.core.placement.estimates import Estimates
from capq.broker.core.placement.ewma import Ratio
from capq.broker.core.placement.outsiders import Outsiders
from capq.broker.core.placement.rank import Rank, cache_tokens_of
from capq.broker.core.placement.seen_patience import SeenPatience
from capq.protocol.enums import ReplicaState
from capq.protocol.messages import BATCH_PRIORITY, DECODE, Acquire

LOOK_AGAIN_S: Final = 1.0  # For a hold that the end of another request will most likely end first.
GOLDEN_RATIO: Final = 0.618034  # Its multiples spread evenly between 0 and 1.


class Place:
    """The choice to send a request now to this replica, which has room."""

    def __init__(self, replica: Replica, rank: int = 0, prefill: Place | None = None) -> None:
        self.replica = replica
        self.rank = rank
        self.prefill = prefill  # Where its prompt is computed, if not there. That replica has room too.


class HoldReason(Enum):
    PREFILL = auto()  # Its best engine is busy with other prompts.
    SLOT = auto()  # The engine that has its prompt is full.
    MEMORY = auto()  # Its best engine has no room in its KV memory.
    PLACE = auto()  # Conversations have outgrown the caches, and it waits in line for a place.
    MODEL = auto()  # Each replica with a free slot would have to load its model, and it is not its turn.
    ROOM = auto()  # Its model's own slots are taken, or there is too little shared context.
    PROVIDER = auto()  # Its provider has asked for a pause.
    BUDGET = auto()  # Its tenant's running requests have reserved what is left of its budget.
    BATCH = auto()  # It is of the class `batch`, and others leave nothing for it now.
    PREFILL_SLOT = auto()  # Every prefill replica is full.
    DECODE_MEMORY = auto()  # No decode replica has room in its KV memory.
    ALL_BUSY = auto()  # No engine could start its prefill now, nor that of any waiter behind it.


class Hold:
    """The choice to keep a request waiting though a slot is free. It is offered one again by `until`."""

    def __init__(self, reason: HoldReason, until: float, rank: Rank | None = None) -> None:
        self.reason = reason
        self.until = until
        self.rank = rank  # Its best engine.
        # Other events cannot help it, so the queue need not offer it again before `until`.
        self.parks = False
        self.awaits_rank = False  # If it is parked, it is woken too when its best engine has less to do.
        self.room: tuple[Replica, str] | None = None  # The waiters behind it must leave this room to empty.


class Option:
    """What one engine would cost a request, in units of prefill work. The rest of `cost` is decoding."""

    def __init__(
        self, rank: Rank, cost: float, tie_break: int, found: Found, wait: float, prefill: float
    ) -> None:
        self.rank = rank
        self.cost = cost
        self.tie_break = tie_break
        self.found = found
        self.wait = wait
        self.prefill = prefill

    def __lt__(self, other: Option) -> bool:
        return self.cost < other.cost or (self.cost == other.cost and self.tie_break < other.tie_break)


@dataclass(eq=False, slots=True)
class PoolState:
    """What placement knows of one pool."""

    pool: Pool
    estimates: Estimates = field(default_factory=Estimates)
    decoding: PoolState | None = None  # The same for requests whose prompts are handed over.
    handover_s: Ratio = field(default_factory=Ratio)  # From the end of such a prefill to the first token.
    waiting: int = 0
    others_at: float = -math.inf  # When a request that is not of the class `batch` last came or ended.
    others_first_token_s: Ratio = field(default_factory=Ratio)
    zones: dict[str, Replicas] = field(default_factory=dict)
    rotation: deque[Replica] = field(default_factory=deque)  # For round robin.
    eased: Replicas = field(default_factory=dict)  # In a large pool, those that lately got less to do.
    line: Outsiders = field(default_factory=Outsiders)
    seen_patience: dict[str, SeenPatience] = field(default_factory=dict)  # By tenant, once a client has left.
    ranks: int = 0  # This and `rank_tokens` are counted when they are needed, after each change of the pool.
    rank_tokens: float = 0.0

    def rank_count(self) -> int:
        """Counts the engines that are up and keep conversations' prompts."""
        if not self.ranks:
            self._count_ranks()
        return self.ranks

    def kv_size(self) -> float:
        """Gives the bytes of text that the KV memory of one of those holds, on average."""
        if not self.ranks:
            self._count_ranks()
        return max(1.0, self.rank_tokens * self.estimates.bytes_per_token.value)

    def _count_ranks(self) -> None:
        up = [each for each in self.pool.replicas if each.state is ReplicaState.UP and each.role != DECODE]
        self.ranks = max(1, sum([each.facts.ranks for each in up]))
        self.rank_tokens = sum([each.facts.ranks * cache_tokens_of(each) for each in up]) / self.ranks

    def shortfall(self, joining_size: int = 0) -> float:
        """Says by what share of the caches the conversations have outgrown them."""
        size = self.line.size + joining_size
        return size / (self.rank_count() * self.kv_size() * self.estimates.hits.reach()) if size else 0.0


class PlacementPlan:
    """Placement's record of one request. Once that has ended it refers to no node, so Explain can keep it."""

    def __init__(self, state: PoolState, acquire: Acquire, arrived_at: float) -> None:
        self.state = state
        self.acquire = acquire
        self.arrived_at = arrived_at
        self.is_batch = acquire.priority == BATCH_PRIORITY
        self.zone = ""  # Its frontend's.
        self.shares_queue = False  # Tenants take turns in its queue.
        self.tenant = ""  # This and its weight are set only if they do.
        self.weight = 1.0
        self.is_waiting = False
        self.tip: Node | None = None
        self.size = 0  # Of the prompt, in bytes.
        self.shared = 0  # How much of it many conversations start with.
        self.found: Found = NOTHING  # What the model of its best rank's cache has of it.
        self.cached = 0  # How much of it that rank is expected to have.
        self.work = 0.0  # What its prefill is expected to take there.
        self.least_work = 0.0  # The same on the rank that had the most of it, when it arrived.
        self.home: Rank | None = None  # Where its conversation is.
        self.awaits: CacheEntry | None = None  # Its conversation's last turn.
        self.repeated = 0  # How much of that turn it repeats, if it is a return.
        self.resident_since = NOT_RESIDENT
        self.pause_s = 0.0  # How long its conversation has lately paused between turns.
        self.is_outside = False  # Its conversation has lost its place in the caches, or has given it up.
        self.line_size = 0  # What it counts for in the line, once it has joined.
        self.is_first_in_line = False
        self.haste = 0.0  # From 0 to 1. It differs among those in line, so that they do not all go at once.
        self.shortfall = 0.0  # The pool's, when it last waited in line.
        self.options: Sequence[Option] = ()  # The cheapest few, when it was last offered a slot.
        self.crowded: Collection[Replica] = ()  # Those that then had a free slot, but no room for it.
        self.offered_at = math.inf  # When it first could have had one.
        self.hold: Hold | None = None  # The last one.
        self.zone_decided = False  # Its replica is not the best, but close to it and in the frontend's zone.
        self.rank: Rank | None = None
        self.slots = 1
        self.started_at = 0.0
        self.entry: CacheEntry | None = None
        self.is_handed_over = False  # Another replica computes its prompt.
        self.decoding = False
        self.mark = 0.0  # Its place in the rank's prefill.
        self.work_to_first_token = 0.0  # Its own and all before it.
        self.is_timed = False  # The work before its own is known well enough to learn from its times.

    def expect(self, found: Found) -> None:
        estimates = self.state.estimates
        self.found, self.cached = found, estimates.hits.expected(found)
        self.work = estimates.work_of(found, self.size)

    def join_line(self) -> None:
        assert self.awaits
        self.awaits.owner.awaited -= self.size
        self.awaits.resident_since = NOT_RESIDENT  # What is left of it in a cache is there for the taking.
        self.line_size = max(1, self.size - self.shared)
        self.haste = self.state.line.joins * GOLDEN_RATIO % 1
        self.state.line.add(self, self.arrived_at, self.line_size, self.tenant, self.weight)

    def stop_waiting(self) -> None:
        self.state.waiting -= self.is_waiting
        self.is_waiting = False
        if not self.awaits:
            return
        if self.line_size:
            self.state.line.remove(self, self.line_size, self.tenant)
        else:
            self.awaits.owner.awaited -= self.size
        self.awaits.awaited, self.awaits = False, None
