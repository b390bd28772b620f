"""What a session knows and holds, whether the broker decides or the session itself."""

from __future__ import annotations

from collections import defaultdict, deque
from random import Random

from capq.protocol.messages import Acquire, FrontendMessage, Rejection, Running
from capq.session.history import History
from capq.session.leases import OwnLease
from capq.session.limits import OwnLimits
from capq.session.routes import RouteTable
from capq.session.shares import OwnShares
from capq.session.unreachable import Unreachable
from capq.session.usage import UnstoredUsage


class SessionState:
    """Holds the leases, and what is to be said of them to the broker and to their owners."""

    def __init__(self, random: Random, max_rejections: int) -> None:
        self.routes = RouteTable()
        self.waiting: dict[int, OwnLease] = {}
        self.running: dict[int, OwnLease] = {}
        self.shares = OwnShares(random)
        self.usage = UnstoredUsage()
        self.limits = OwnLimits(self.routes)
        self.stream = 0  # the generation of the open stream; 0 if there is none
        self.in_touch = False
        self.outbox: list[FrontendMessage] = []
        self.changed: list[OwnLease] = []
        self.waiting_in: defaultdict[str, int] = defaultdict(int)  # by pool
        self.history = History()
        self.unreachable = Unreachable()
        self.rejections: deque[tuple[Rejection, float]] = deque(maxlen=max_rejections)

    def start(self, lease: OwnLease, replica: str, rank: int | None, now: float) -> None:
        acquire = lease.acquire
        lease.replica, lease.granted_at = replica, now
        del self.waiting[acquire.lease]
        self.waiting_in[acquire.pool] -= 1
        if not acquire.tokenless:
            self.running[acquire.lease] = lease
            if not acquire.to_fallback:
                lease.rank = rank
                self.shares.started(replica)
        self.changed.append(lease)

    def stop_waiting(self, number: int) -> OwnLease | None:
        if lease := self.waiting.pop(number, None):
            self.waiting_in[lease.acquire.pool] -= 1
        return lease

    def rejected(self, rejection: Rejection, now: float) -> None:
        """Has the next beat tell of a request that the broker knows nothing of."""
        self.rejections.append((rejection, now))


def needs_pin(acquire: Acquire) -> bool:
    """Says whether only the broker knows the replica. It knows once other workers have told it their pins."""
    return bool(acquire.pin and not (acquire.knows_pin or (acquire.replica and not acquire.tenant)))


def declaration(lease: OwnLease) -> Running:
    return Running(lease.acquire, lease.replica, lease.rank or 0, lease.decoding)
