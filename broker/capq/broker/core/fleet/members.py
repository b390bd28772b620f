"""The records of a replica and of a pool."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Final

from capq.broker.core.fleet.allowance import AccountFault, Allowance
from capq.broker.core.fleet.cache_hits import CacheHits
from capq.broker.core.fleet.health import ReplicaHealth
from capq.broker.core.fleet.limiter import Limiter
from capq.broker.core.fleet.model_health import ModelHealth
from capq.broker.core.fleet.pace import Pace
from capq.broker.core.fleet.stall import Stalls
from capq.broker.core.fleet.work import Work
from capq.broker.core.histogram import Histogram
from capq.config.pools import PoolConfig
from capq.engines import engine_named
from capq.engines.engine import EngineFacts, EngineLoad
from capq.engines.models import ModelNames
from capq.protocol.acquires import is_free
from capq.protocol.enums import RefusalReason, ReplicaState
from capq.protocol.messages import DECODE, PREFILL, Acquire, Release, ReplicaInfo

ENDED_LEASES: Final = 16

_DEFAULT_SETTINGS: Final = PoolConfig()


@dataclass(eq=False, slots=True)
class Replica:
    """A server, and the leases that hold its slots."""

    url: str
    health: ReplicaHealth = field(default_factory=ReplicaHealth)
    model_health: ModelHealth = field(default_factory=ModelHealth)
    stalls: Stalls = field(default_factory=Stalls)
    limiter: Limiter = field(default_factory=Limiter)
    pace: Pace = field(default_factory=Pace)
    allowance: Allowance | None = None  # Only a provider has one.
    account_fault: AccountFault | None = None  # It is a provider, and is ejected for this.
    facts: EngineFacts = field(default_factory=EngineFacts)
    load: EngineLoad | None = None  # The last that its engine told.
    load_read_at: float = -math.inf
    loaded_models: tuple[str, ...] | None = None  # With those that its leases are loading. The stalest first.
    next_room: str = ""  # It is to be loaded next, so the room that it will evict gets no more requests.
    seen_most_loaded: int = 0  # How many models it had when it was last seen to evict one, or more since.
    shared_contexts: frozenset[str] = frozenset()  # The rooms whose requests have crowded one another out.
    pools: list[Pool] = field(default_factory=list)
    settings: PoolConfig = _DEFAULT_SETTINGS  # Those of its first pool, for what cannot differ by pool.
    access: ReplicaInfo = field(default_factory=ReplicaInfo, repr=False)  # How to call it. It may hold keys.
    zone: str = ""
    device: str = ""
    is_resting: bool = False  # It is not its turn on its device. It is still eligible, but has no room.
    may_be_asleep: bool = False  # It has a device, and is not known to be awake.
    turn_at: float = math.inf  # When it is expected to serve those who wait for it, if it is to.
    drained: bool = True  # It is so until a pool lists it.
    is_evacuated: bool = False
    configured_role: str = ""
    leases: dict[Hashable, Work] = field(default_factory=dict)  # The oldest first.
    preemptible: dict[Hashable, None] = field(default_factory=dict)  # Those of them that can be asked back.
    ended: deque[Hashable] = field(default_factory=lambda: deque(maxlen=ENDED_LEASES))  # Its last leases.
    slots_used: int = 0  # The sum over its leases.
    used_at: float = -math.inf  # When a lease last ended.
    run_s: float = 0.0  # How long a lease has lately held its slot.
    cache_hits: CacheHits = field(default_factory=CacheHits)
    failures: int = 0  # Requests that it failed, refused, or could not be reached for.
    first_tokens: Histogram = field(default_factory=Histogram)  # These are timed from the grant.
    # `States.review` derives the rest.
    state: ReplicaState = ReplicaState.UNSPECIFIED
    capacity: int = 0
    limit: int = 0  # The slots that may be out now. It is zero if the replica cannot be used.
    room_limit: int = 0  # The same for each of its rooms.
    takes_other_models: bool = False  # Each model that it loads adds to its limit.
    stalled_ranks: tuple[int, ...] = ()
    shut_ranks: tuple[int, ...] = ()  # Those of them that may not have a trial request now.
    stalled_models: tuple[str, ...] = ()

    @property
    def has_room(self) -> bool:
        """Whether it may take any request. If it `has_rooms`, rooms.py says which."""
        return (self.slots_used < self.limit or self.takes_other_models) and not self.is_resting

    @property
    def has_rooms(self) -> bool:
        return self.facts.runs_models_apart or bool(self.shared_contexts)

    @property
    def takes_turns(self) -> bool:
        """Whether it shares a device with other replicas, or its models share it."""
        return bool(self.device) or self.facts.runs_models_apart

    @property
    def role(self) -> str:
        """PREFILL or DECODE. It is empty for a replica that does both."""
        return self.configured_role or self.facts.role

    @property
    def needs_prefiller(self) -> bool:
        return self.role == DECODE and not engine_named(self.facts.engine).decodes_alone

    @property
    def is_probed(self) -> bool:
        """Whether the broker itself calls it. If not, callers that bypass the broker may fill it too."""
        return self.settings.protocol != "none" and self.allowance is None

    @property
    def is_unheard(self) -> bool:
        """Whether it has told no model because it has never been up."""
        return not (self.health.was_ever_up or self.facts.models)

    def update_free(self) -> None:
        """Tells its pools whether it has a slot to give. It goes to the back, so that ties rotate."""
        has_room = self.has_room
        for pool in self.pools:
            pool.free.pop(self, None)
            if has_room:
                pool.free[self] = None


Replicas = dict[Replica, None]  # An ordered set.


class SlowDecoding:
    """The evidence that a replica decodes slowly: its time for a token, and that of its peers."""

    def __init__(self, requests: int, token_s: float, usual_s: float) -> None:
        self.requests = requests
        self.token_s = token_s
        self.usual_s = usual_s


class Needs:
    """What narrows the replicas that may serve a request."""

    def __init__(
        self,
        model: str,
        only: Replica | None = None,
        excluded: frozenset[Replica] = frozenset(),
        context_length: int = 0,
    ) -> None:
        self.model = model
        self.only = only
        self.excluded = excluded
        self.context_length = context_length  # The least that fits it, of those in its pool.

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Needs) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self.model, self.only, self.excluded, self.context_length


@dataclass(eq=False, slots=True)
class TenantCounts:
    """What one tenant has done in one pool."""

    in_flight: int = 0
    rate_limited: int = 0
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0

    def ended(self, acquire: Acquire, release: Release) -> None:
        self.in_flight -= 1
        self.requests += not is_free(acquire, release)
        self.prompt_tokens += release.prompt_tokens
        self.cached_tokens += release.cached_tokens


class Pool:
    """Replicas that can serve the same requests, and the counts of those requests."""

    def __init__(self, name: str, settings: PoolConfig) -> None:
        self.name = name
        self.settings = settings
        self.replicas: Replicas = {}
        self.free: Replicas = {}  # Those with a slot to give, the least recently touched first.
        self.starting: set[Replica] = set()
        self.slow: dict[Replica, SlowDecoding] = {}  # slowness.py finds them.
        self.declared_models: tuple[str, ...] = ()  # What it serves, whether or not a replica lists it now.
        self.models = ModelNames()
        self.context_lengths: list[int] = []  # Those of its replicas, in order.
        self.has_rooms = False  # In some of its replicas, a free slot does not suit every request.
        self.has_devices = False
        # While its queue is served, the rooms that are kept for a waiter who is ahead and does not fit yet.
        self.awaited_rooms: set[tuple[Replica, str]] = set()
        self.leases: set[Hashable] = set()  # Those that hold a slot.
        self.batch_leases: set[Hashable] = set()  # Those of them that are of the class `batch`.
        self.grants = self.releases = self.timeouts = self.preemptions = 0
        self.overflowed_s = 0.0  # The time for which the requests that went on would have held a slot.
        self.refusals: Counter[RefusalReason] = Counter()
        self.tenants: defaultdict[str, TenantCounts] = defaultdict(TenantCounts)
        self.queue_waits, self.first_tokens = Histogram(), Histogram()
        self._serving: dict[tuple[str | None, bool], Replicas] = {}

    @property
    def is_starting(self) -> bool:
        """Whether a replica that it has not heard from yet may still turn up."""
        return self.settings.is_discovering or bool(self.starting)

    @property
    def fallback(self) -> str:
        """The URL of its fallback server. It is empty if it has none, or is drained."""
        return "" if self.settings.drained else self.settings.fallback or ""

    @property
    def refuses_unserved(self) -> bool:
        """Whether a request that no replica can serve is refused now, and does not wait for one."""
        settings = self.settings
        refuses = settings.when_down == "refuse" or settings.drained or settings.fallback is not None
        return refuses and not self.is_starting

    def serving(self, model: str, *, prefilling: bool = False) -> Replicas:
        """Finds the usable replicas that answer for a model, however it is spelled, or prefill for it."""
        listed = self.models.find(model)
        if model and not listed and self.models.listed and self.is_starting:
            return {}  # The replica that lists it may be about to say so.
        key = listed or (None if model else ""), prefilling
        if (replicas := self._serving.get(key)) is None:
            usable = [] if self.settings.drained else [each for each in self.replicas if each.limit]
            usable = [each for each in usable if (each.role == PREFILL) == prefilling]
            if prefilling:
                usable = [each for each in usable if engine_named(each.facts.engine).handover]
            elif any(each.needs_prefiller for each in usable) and not self.serving(model, prefilling=True):
                usable = [each for each in usable if not each.needs_prefiller]
            usable = self.models.who_may_serve(model, {each: each.facts for each in usable})
            if listed:
                usable = [each for each in usable if listed not in each.model_health.ejected_until]
            replicas = self._serving[key] = dict.fromkeys(usable)
        return replicas

    def context_length_for(self, tokens: float) -> int:
        """Rounds a request's size up to a replica's context length, so that requests fall into few groups."""
        lengths = self.context_lengths
        index = min(bisect_left(lengths, tokens), len(lengths) - 1)
        return lengths[index] if index > 0 else 0

    def eligible(self, needs: Needs, *, prefilling: bool = False) -> Replicas:
        only, excluded, context_length = needs.only, needs.excluded, needs.context_length
        if only and not prefilling:
            return {only: None} if only in self.serving("") and only not in excluded else {}
        replicas = self.serving(needs.model, prefilling=prefilling)
        if excluded:
            replicas = {each: None for each in replicas if each not in excluded}
        if context_length and replicas:  # The size is an estimate, so if it fits nowhere the largest try.
            lengths = {each: each.facts.context_length or math.inf for each in replicas}
            needed = min(context_length, max(lengths.values()))
            replicas = {each: None for each in replicas if lengths[each] >= needed}
        return replicas

    def has_stalled_replica(self, needs: Needs) -> bool:
        """Says whether a replica could serve a request but for a stall, which may be a wrong guess."""
        stalled = {
            each: each.facts
            for each in ([needs.only] if needs.only else self.replicas)
            if each.stalled_ranks and not (each.drained or each in needs.excluded)
        }
        return not self.settings.drained and bool(self.models.who_may_serve(needs.model, stalled))

    def has_room_among(self, replicas: Replicas) -> bool:
        few, many = (self.free, replicas) if len(self.free) < len(replicas) else (replicas, self.free)
        return any(each in many for each in few)

    def regroup(self) -> None:
        """Works out anew which replicas serve which requests."""
        unheard = next((replica.url for replica in self.replicas if replica.is_unheard), "")
        self.models = ModelNames((replica.facts for replica in self.replicas), unheard, self.declared_models)
        self.context_lengths = sorted({replica.facts.context_length for replica in self.replicas} - {0})
        self.has_rooms = any(replica.has_rooms for replica in self.replicas)
        self.has_devices = any(replica.device for replica in self.replicas)
        self._serving.clear()
        if not self.replicas:  # `States.tick` finds a pool only through its replicas.
            self.slow = {}
