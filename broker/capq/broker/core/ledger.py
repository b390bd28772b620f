"""The records of who holds what: sessions, their leases, and the links that carry their messages."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Final, Literal

from msgspec.structs import replace

from capq.broker.core.fleet.members import Pool, Replica
from capq.broker.core.placement.plan import PlacementPlan
from capq.broker.core.tenants.accounts import Charge
from capq.protocol.messages import BATCH_PRIORITY, Acquire, BrokerMessage, Hello, Refusal, Release

LeaseState = Literal["waiting", "running", "finished", "cancelled", "refused"]

NO_RELEASE: Final = Release()  # It stands for the release of a lease that its owner never ended.


class LeaseRecord:
    """One request's right to be served: first a place in a queue, and then a slot."""

    def __init__(
        self, session: SessionRecord, acquire: Acquire, pool: Pool | None, arrived_at: float
    ) -> None:
        self.session = session
        self.acquire = acquire
        self.pool = pool  # None if it names a pool that does not exist here.
        self.arrived_at = arrived_at
        self.state: LeaseState = "waiting"
        self.replica: Replica | None = None
        self.wait_ended_at = 0.0
        self.first_token_s = 0.0  # From the grant. It is zero until one is reported.
        self.release: Release | None = None  # Set once it has ended, unless the broker refused it.
        self.ended_at = 0.0
        self.refusal: Refusal | None = None
        self.charge: Charge | None = None  # Set where there are tenants.
        # Set unless it was refused on arrival, or is for a fallback server.
        self.plan: PlacementPlan | None = None
        # The lease on the replica that computes its prompt, if that is another.
        self.prefill: LeaseRecord | None = None
        self.is_batch = acquire.priority == BATCH_PRIORITY
        self.is_preempted = False
        self.preempted_at = 0.0
        # These explain its wait afterwards.
        self.has_queued = False  # Else all of its wait came before it reached this broker.
        self.met_recovery = False
        self.lacked_replica = False
        self.lowered_limit = 0  # Its replica's limit when it left the queue, if that was under the capacity.

    def waited_s(self, now: float) -> float:
        return (now if self.state == "waiting" else self.wait_ended_at) - self.arrived_at

    def listed_model(self) -> str:
        """Gives its model as its pool lists it. Clients could make up other names without end."""
        return self.pool.models.find(self.acquire.model) if self.pool else ""


@dataclass(eq=False, slots=True)
class Link:
    """One stream to a frontend. To the shell it is only a name for that stream."""

    closed: bool = False
    session: SessionRecord | None = None
    hello_parts: list[Hello] = field(default_factory=list)
    peer: str = ""  # The name in its Hello.
    refusal: str = ""  # Why it was closed, if its peer speaks the wrong protocol.


@dataclass(eq=False, slots=True)
class SessionRecord:
    """A frontend's worker, a client, or the holder of one unary lease."""

    id: str
    expires_at: float
    name: str = ""
    zone: str = ""
    is_frontend: bool = False
    is_compiled: bool = False
    protocol: int = 0
    generation: int = 0  # That of its stream. It stays 0 for a unary lease.
    link: Link | None = None
    last_beat: int = 0
    checkpoint: int = 0  # The last that it has sent back.
    leases: dict[int, LeaseRecord] = field(default_factory=dict)


def without_hashes(acquire: Acquire) -> Acquire:
    return replace(acquire, block_hashes=b"", block_ends=b"")


class OutgoingMessages:
    """Collects what the shell is to send, and the links that it is to close."""

    def __init__(self) -> None:
        self._messages: dict[Link, list[BrokerMessage]] = {}
        self._closed: list[Link] = []

    def send(self, session: SessionRecord, *messages: BrokerMessage) -> None:
        if link := session.link:
            self._messages.setdefault(link, []).extend(messages)

    def close(self, link: Link) -> None:
        if link.session:
            link.session.link = None
        link.session, link.closed = None, True
        self._messages.pop(link, None)
        self._closed.append(link)

    def take(self) -> tuple[dict[Link, list[BrokerMessage]], list[Link]]:
        taken, self._messages, self._closed = (self._messages, self._closed), {}, []
        return taken
