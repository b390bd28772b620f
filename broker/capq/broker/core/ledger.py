"""Who holds what. Every count is the size of a set of leases, so none can drift or go negative."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from msgspec import Struct

from capq.broker.core.health import ReplicaHealth
from capq.broker.core.tenants import Charge
from capq.broker.core.timings import Timings
from capq.protocol.messages import Acquire, BrokerMessage, Hello, Release, ReplicaInfo, ReplicaState
from capq.protocol.structs import often_assigned

if TYPE_CHECKING:
    from capq.broker.core.placement import Plan
    from capq.broker.core.pool import Lane, Pool

LeaseState = Literal["waiting", "running", "finished", "cancelled", "refused"]


@dataclass(frozen=True, slots=True)
class EngineFacts:
    """What a replica tells about itself. Zero or empty where it does not."""

    engine: str = ""
    capacity: int = 0
    ranks: int = 1
    kv_tokens: int = 0  # for each rank
    models: dict[str, str] = field(default_factory=dict)  # id: its entry in /v1/models, as JSON
    started: str = ""  # opaque; changes when the engine restarts


@dataclass(eq=False, slots=True)
class Replica:
    """A server and its bucket of capacity tokens."""

    url: str
    health: ReplicaHealth = field(default_factory=ReplicaHealth)
    facts: EngineFacts = field(default_factory=EngineFacts)
    pools: list[Pool] = field(default_factory=list)
    access: ReplicaInfo = field(default_factory=ReplicaInfo, repr=False)  # how to call it; may hold keys
    configured_capacity: int = 0
    zone: str = ""
    drained: bool = True  # until a pool lists it
    leases: set[Lease] = field(default_factory=set)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    failures: int = 0  # requests that it failed, refused, or could not be reached for
    first_tokens: Timings = field(default_factory=Timings)  # from the grant

    # Derived by Fleet.review.
    state: ReplicaState = ReplicaState.UNSPECIFIED
    usable: bool = False
    capacity: int = 0
    limit: int = 0  # the tokens that may be out now; at most `capacity`

    @property
    def has_room(self) -> bool:
        return len(self.leases) < self.limit

    @property
    def capacity_source(self) -> str:
        if self.configured_capacity:
            return "configured"
        return "from the engine" if self.facts.capacity else "default"

    def restock(self) -> None:
        """Tells its pools whether it has a token to give. It goes to the back, so that ties rotate."""
        has_room = len(self.leases) < self.limit
        for pool in self.pools:
            pool.free.pop(self, None)
            if has_room:
                pool.free[self] = None


@often_assigned
class Lease(Struct, eq=False):
    """A request's claim: first a place in a queue, then a token."""

    session: Session
    acquire: Acquire
    pool: Pool | None  # None if it was declared for a pool that does not exist here
    arrived_at: float
    state: LeaseState = "waiting"
    lane: Lane | None = None
    order: tuple[float, int] = (0.0, 0)
    replica: Replica | None = None
    rank: int = 0
    wait_ended_at: float = 0.0
    decoding: bool = False
    first_token_s: float = 0.0  # from the grant; 0 until one is reported
    release: Release | None = None  # once it has held a token and ended
    ended_at: float = 0.0
    refusal: str = ""
    charge: Charge | None = None  # where there are tenants
    plan: Plan | None = None  # belongs to placement


@dataclass(eq=False, slots=True)
class Link:
    """One stream to a frontend. The shell sends its outbox, and ends the stream once it is closed."""

    outbox: list[BrokerMessage] = field(default_factory=list)
    closed: bool = False
    session: Session | None = None
    hello_parts: list[Hello] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Session:
    """A frontend worker, a client, or the holder of one unary lease."""

    id: str
    expires_at: float
    name: str = ""
    zone: str = ""
    is_frontend: bool = False
    generation: int = 0
    link: Link | None = None
    last_beat: int = 0
    same_hashing: bool = True
    leases: dict[int, Lease] = field(default_factory=dict)


def capacity_up(replicas: Iterable[Replica]) -> int:
    return sum(replica.capacity for replica in replicas if replica.state is ReplicaState.UP)


class Outgoing:
    """Collects the links that have something for the shell to do."""

    def __init__(self) -> None:
        self._links: dict[Link, None] = {}

    def send(self, session: Session, message: BrokerMessage) -> None:
        if link := session.link:
            link.outbox.append(message)
            self._links[link] = None

    def close(self, link: Link) -> None:
        if link.session:
            link.session.link = None
        link.session, link.closed = None, True
        self._links[link] = None

    def take(self) -> dict[Link, None]:
        links, self._links = self._links, {}
        return links
