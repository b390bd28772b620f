"""What the views of pools, replicas, tenants and targets hold."""

from __future__ import annotations

from collections.abc import Hashable

from msgspec import Struct

from capq.broker.core.histogram import Histogram
from capq.broker.core.tenants.accounts import UsageTotals
from capq.broker.core.views.devices import TurnView
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts, EngineLoad
from capq.protocol.enums import ReplicaState
from capq.protocol.messages import ReplicaInfo, TargetRoute

STALE_LOAD_S = 5.0  # An older reading of a replica that is down tells of a server that has gone.


class View(Struct, frozen=True, eq=False, gc=False):
    """A copy of something whose counters are compared over time."""

    identity: Hashable  # It differs if the thing was removed and added again, so that its counters restarted.


class ReplicaView(View, frozen=True, eq=False, gc=False):
    url: str
    pools: tuple[str, ...]  # It is empty once the replica is removed.
    settings: PoolConfig
    access: ReplicaInfo  # It may hold keys.
    facts: EngineFacts
    load: EngineLoad | None
    load_age_s: float
    silent_s: float
    is_stalled: bool  # All of it, or a part.
    ranks_to_test: tuple[int, ...]  # Only a test request can tell whether these work.
    ejected_models: tuple[str, ...]
    role: str
    zone: str
    drained: bool
    state: ReplicaState
    detail: str
    is_passing: bool | None  # None until its first probe has ended.
    is_loading: bool
    is_ejected: bool
    is_answering: bool
    was_ever_up: bool
    probe_interval_s: float
    capacity: int
    capacity_source: str
    configured_capacity: int
    learned_slots: int
    limit: int
    in_flight: int  # Of every class.
    batch_in_flight: int
    pending_prefill_tokens: int
    pending_prefill_s: float
    is_prefilling: bool  # For a request that is not of the class `batch`.
    prompt_tokens: int
    cached_tokens: int
    cache_source: str
    failures: int
    first_tokens: int
    first_token_sum_s: float
    turn: TurnView | None  # It has one if it names a device.

    @property
    def ordinary_in_flight(self) -> int:
        return self.in_flight - self.batch_in_flight

    @property
    def is_serving(self) -> bool:
        """Whether its slots count as capacity: it is up, and is not away from its device."""
        return self.state is ReplicaState.UP and (not self.turn or self.turn.phase in ("awake", "making way"))

    @property
    def shown_load(self) -> EngineLoad | None:
        return None if self.state is ReplicaState.DOWN and self.load_age_s > STALE_LOAD_S else self.load


class PoolView(View, frozen=True, eq=False, gc=False):
    name: str
    settings: PoolConfig
    replicas: list[ReplicaView]
    leaving: list[ReplicaView]  # Removed replicas that still run its requests.
    capacity: int  # Of the replicas that are serving.
    in_flight: int  # The figures of its load and of its queue leave out the class `batch`.
    waiting: int
    batch_in_flight: int
    batch_waiting: int
    preemptions: int
    most_waiting: int
    longest_wait_s: float
    grants: int
    releases: int
    timeouts: int
    overflows: int  # They went on to another target, so they are not among the refusals.
    overflowed_s: float  # The time for which they would have held a slot.
    refusals: int
    queue_refusals: int
    no_replica_refusals: int
    tenants: list[TenantView]  # What each does in this pool alone.
    queue_waits: Histogram
    first_tokens: Histogram
    cache_accuracy: float | None
    in_line: int  # The waiters whose conversations wait for a place in the caches.
    cache_shortfall: float  # The share of the caches that those need.
    awaiting_budget: int  # The waiters that a free slot would not help, since their budgets have no room.
    awaiting_turn: int  # The waiters whose replicas all sleep, or are making way.


class BudgetView(Struct, frozen=True, gc=False):
    limit: float
    spent: float
    reserved: float
    is_money: bool
    per: str
    renews_at: int
    limits_nothing: bool


class TenantView(View, frozen=True, eq=False, gc=False):
    name: str
    weight: float
    in_flight: int  # These two leave out the class `batch`.
    waiting: int
    batch_in_flight: int
    batch_waiting: int
    rate_limited: int
    usage: dict[str, UsageTotals]  # By model.
    budget: BudgetView | None = None  # A pool's view has it only if all its waiters there wait for it.


class TargetView(Struct, frozen=True, gc=False):
    name: str  # The one under `models`.
    route: TargetRoute
    served: int
    failed: int
    overflowed: int
    prompt_tokens: int
    output_tokens: int
    answer_s: float
    first_tokens: Histogram


class FleetView(Struct, frozen=True, gc=False):
    """Everything at one moment."""

    at: float
    pools: list[PoolView]
    replicas: list[ReplicaView]
    tenants: list[TenantView]
    sessions: int
    frontends: int | None  # Those that are connected. It is None until one has been.
    plain_frontends: int  # Those of them that are not compiled.
    targets: list[TargetView]
