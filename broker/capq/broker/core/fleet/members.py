"""The records of a replica and of a pool. Every count in flight is the size of a set, so none can drift."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from capq.broker.core.fleet.health import ReplicaHealth
from capq.broker.core.fleet.limiter import Limiter
from capq.broker.core.histogram import Histogram
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts
from capq.protocol.messages import ReplicaInfo, ReplicaState

_DEFAULT_SETTINGS = PoolConfig()


@dataclass(eq=False, slots=True)
class Replica:
    """A server, and the leases that hold its capacity tokens."""

    url: str
    health: ReplicaHealth = field(default_factory=ReplicaHealth)
    limiter: Limiter = field(default_factory=Limiter)
    facts: EngineFacts = field(default_factory=EngineFacts)
    pools: list[Pool] = field(default_factory=list)
    settings: PoolConfig = _DEFAULT_SETTINGS  # Those of its first pool, for what cannot differ by pool.
    access: ReplicaInfo = field(default_factory=ReplicaInfo, repr=False)  # How to call it. It may hold keys.
    zone: str = ""
    drained: bool = True  # It is so until a pool lists it.
    leases: set[Hashable] = field(default_factory=set)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    failures: int = 0  # Requests that it failed, refused, or could not be reached for.
    first_tokens: Histogram = field(default_factory=Histogram)  # These are timed from the grant.
    # `Fleet.review` derives the rest.
    state: ReplicaState = ReplicaState.UNSPECIFIED
    capacity: int = 0
    limit: int = 0  # The tokens that may be out now. It is zero if the replica cannot be used.

    @property
    def has_room(self) -> bool:
        return len(self.leases) < self.limit

    @property
    def is_probed(self) -> bool:
        """Whether capq itself calls it. If not, callers that bypass the broker may fill it too."""
        return self.settings.protocol != "none"

    def update_free(self) -> None:
        """Tells its pools whether it has a token to give. It goes to the back, so that ties rotate."""
        has_room = self.has_room
        for pool in self.pools:
            pool.free.pop(self, None)
            if has_room:
                pool.free[self] = None


Replicas = dict[Replica, None]  # An ordered set.


class Needs(NamedTuple):
    """What narrows the replicas that may serve a request."""

    model: str
    only: Replica | None = None
    excluded: frozenset[Replica] = frozenset()


class Pool:
    """Replicas that can serve the same requests, and the counts of those requests."""

    def __init__(self, name: str, settings: PoolConfig) -> None:
        self.name = name
        self.settings = settings
        self.replicas: Replicas = {}
        self.free: Replicas = {}  # Those with a token to give, the least recently touched first.
        self.starting: set[Replica] = set()
        self.models: set[str] = set()
        self.leases: set[Hashable] = set()  # Those that hold a token.
        self.grants = self.releases = self.timeouts = self.refusals = 0
        self.queue_waits, self.first_tokens = Histogram(), Histogram()
        self._serving: dict[str, Replicas] = {}

    @property
    def is_starting(self) -> bool:
        """Whether a replica that it has not heard from yet may still turn up."""
        return self.settings.is_discovering or bool(self.starting)

    @property
    def refuses_when_down(self) -> bool:
        settings = self.settings
        return settings.when_down == "refuse" or settings.drained or settings.fallback is not None

    def serving(self, model: str) -> Replicas:
        """Finds the usable replicas for a model. One that lists no model is taken to serve any."""
        if model not in self.models:
            if model and self.models and self.is_starting:
                return {}  # The replica that lists it may be about to say so.
            model = ""
        if (replicas := self._serving.get(model)) is None:
            replicas = self._serving[model] = {
                replica: None
                for replica in self.replicas
                if replica.limit
                and not self.settings.drained
                and (not model or model in replica.facts.models or not replica.facts.models)
            }
        return replicas

    def eligible(self, needs: Needs) -> Replicas:
        model, only, excluded = needs
        if only:
            return {only: None} if only in self.serving("") and only not in excluded else {}
        replicas = self.serving(model)
        return {each: None for each in replicas if each not in excluded} if excluded else replicas

    def has_room_among(self, replicas: Replicas) -> bool:
        return not self.free.keys().isdisjoint(replicas.keys())

    def regroup(self) -> None:
        """Works out anew which replicas serve which model."""
        self.models = {model for replica in self.replicas for model in replica.facts.models}
        self._serving.clear()
