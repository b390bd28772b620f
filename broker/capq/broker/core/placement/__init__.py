"""Who goes next, and where. The rest of the core knows placement only through `Placement`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from capq.protocol.messages import Acquire, Release

if TYPE_CHECKING:
    from capq.broker.core.ledger import Lease, Replica
    from capq.broker.core.pool import Pool, Replicas


class Plan:
    """What placement keeps for one lease."""


class Placement:
    def __init__(self, memory_bytes: int) -> None:
        self.wake_at = math.inf
        """When a held waiter should be offered again. `tick` is called then, and moves it on."""

    def arrived(self, lease: Lease, pool: Pool, now: float) -> float:
        """Returns when the waiter is due. The queue is in that order."""
        return lease.arrived_at

    def left(self, lease: Lease, now: float) -> None:
        """A waiter left without a token."""

    def choose(self, lease: Lease, pool: Pool, eligible: Replicas, now: float) -> tuple[Replica, int] | None:
        """An eligible replica with room and its rank, or None to hold the waiter. At least one has room."""
        return min((r for r in pool.free if r in eligible), key=lambda r: len(r.leases) / r.capacity), 0

    def started(self, lease: Lease, now: float) -> None:
        """A lease holds a token: it was granted, or declared without having arrived."""

    def first_token(self, lease: Lease, after_s: float, now: float) -> None:
        """Its prefill is done."""

    def ended(self, lease: Lease, release: Release, now: float) -> None:
        """It gave its token back."""

    def recall(self, acquire: Acquire, replica: Replica, rank: int, now: float) -> None:
        """A prompt ran there before this broker started."""

    def described(self, replica: Replica) -> None:
        """Its `facts` changed."""

    def forget(self, replica: Replica) -> None:
        """It restarted or was removed, so its caches are empty. Leases may still be open on it."""

    def tick(self, now: float) -> None:
        """Called at least ten times a second, before every waiter is offered again."""
