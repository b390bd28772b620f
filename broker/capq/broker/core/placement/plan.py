"""What placement keeps for each request and each pool, and the decisions that it gives."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from msgspec import Struct

from capq.broker.core.fleet.members import Pool, Replica, Replicas
from capq.broker.core.placement.cache.hits import NOTHING, Found
from capq.broker.core.placement.cache.tree import CacheEntry, Node
from capq.broker.core.placement.estimates import Estimates
from capq.broker.core.placement.ewma import Ratio
from capq.broker.core.placement.rank import Rank
from capq.protocol.messages import Acquire

LOOK_AGAIN_S = 1.0  # For a hold that the end of another request will most likely end first.


class Place(Struct, gc=False):
    """The choice to send a request now to this replica, which has room."""

    replica: Replica
    rank: int = 0
    prefill: Place | None = None  # Where its prompt is computed, if not there. That replica has room too.


class HoldReason(Enum):
    PREFILL = auto()  # Its best engine is busy with other prompts.
    SLOT = auto()  # The engine that has its prompt is full.
    MEMORY = auto()  # Its best engine has no room in its KV memory.
    WARM_CACHES = auto()  # It would evict conversations that are about to return.
    MODEL = auto()  # The replicas that have its model loaded are full.
    ROOM = auto()  # Each replica with a free slot has none for its model, or too little shared context.
    PREFILL_SLOT = auto()  # Every prefill replica is full.
    DECODE_MEMORY = auto()  # No decode replica has room in its KV memory.
    ALL_BUSY = auto()  # No engine could start its prefill now, nor that of any waiter behind it.


class Hold(Struct, gc=False):
    """The choice to keep a request waiting though a slot is free. It is offered one again by `until`."""

    reason: HoldReason
    until: float
    rank: Rank | None = None  # Its best engine.
    parks: bool = False  # Other events cannot help it, so the queue need not offer it again before `until`.
    awaits_rank: bool = False  # If it is parked, it is woken too when its best engine has less to do.
    room: tuple[Replica, str] | None = None  # The waiters behind it must leave this room to empty.


class Option(Struct, gc=False):
    """What one engine would cost a request, in units of prefill work. The rest of `cost` is decoding."""

    rank: Rank
    cost: float
    tie_break: int
    found: Found
    wait: float
    prefill: float


@dataclass(eq=False, slots=True)
class PoolState:
    """What placement knows of one pool."""

    pool: Pool
    estimates: Estimates = field(default_factory=Estimates)
    decoding: PoolState | None = None  # The same for requests whose prompts are handed over.
    handover_s: Ratio = field(default_factory=Ratio)  # From the end of such a prefill to the first token.
    waiting: int = 0
    zones: dict[str, Replicas] = field(default_factory=dict)
    rotation: deque[Replica] = field(default_factory=deque)  # For round robin.
    eased: Replicas = field(default_factory=dict)  # In a large pool, those that lately got less to do.


@dataclass(eq=False, slots=True)
class PlacementPlan:
    """Placement's record of one request. Once that has ended it refers to no node, so Explain can keep it."""

    state: PoolState
    acquire: Acquire
    arrived_at: float
    zone: str = ""  # Its frontend's.
    shares_queue: bool = False  # Tenants take turns in its queue.
    is_waiting: bool = False
    tip: Node | None = None
    size: int = 0  # Of the prompt, in bytes.
    shared: int = 0  # How much of it many conversations start with.
    found: Found = NOTHING  # What the model of its best rank's cache has of it.
    cached: int = 0  # How much of it that rank is expected to have.
    work: float = 0.0  # What its prefill is expected to take there.
    home: Rank | None = None  # Where its conversation is.
    awaits: CacheEntry | None = None  # Its conversation's last turn.
    options: Sequence[Option] = ()  # The cheapest few, when it was last offered a slot.
    crowded: Collection[Replica] = ()  # Those that then had a free slot, but no room for it.
    offered_at: float = math.inf  # When it first could have had one.
    hold: Hold | None = None  # The last one.
    zone_decided: bool = False  # Its replica is not the best, but close to it and in the frontend's zone.
    rank: Rank | None = None
    slots: int = 1
    started_at: float = 0.0
    entry: CacheEntry | None = None
    is_handed_over: bool = False  # Another replica computes its prompt.
    decoding: bool = False
    mark: float = 0.0  # Its place in the rank's prefill.
    work_to_first_token: float = 0.0  # Its own and all before it.
    is_timed: bool = False  # The work before its own is known well enough to learn from its times.

    def expect(self, found: Found) -> None:
        estimates = self.state.estimates
        self.found, self.cached = found, estimates.hits.expected(found)
        self.work = estimates.work_of(found, self.size)

    def stop_waiting(self) -> None:
        self.state.waiting -= self.is_waiting
        self.is_waiting = False
        if self.awaits:
            self.awaits.owner.awaited -= self.size
            self.awaits.awaited, self.awaits = False, None
