"""A session's own record of its leases. This is the truth, and the broker's ledger is a copy."""

from __future__ import annotations

from collections.abc import Callable

from capq.protocol.messages import Acquire, Refusal


class OwnLease:
    """One lease as its owner sees it. `listener` hears when it is granted, refused, aborted or preempted."""

    def __init__(
        self,
        acquire: Acquire,
        listener: Callable[[OwnLease], None],
        asked_at: float,
        replica: str = "",
        rank: int | None = None,
        granted_at: float = 0.0,
    ) -> None:
        self.acquire = acquire
        self.listener = listener
        self.asked_at = asked_at
        self.replica = replica
        self.rank = rank  # None unless the broker has chosen one.
        self.prefill: OwnLease | None = None  # Granted with it, on the replica that is to compute its prompt.
        self.is_doubted = False
        self.granted_at = granted_at
        self.decoding = False
        self.refusal: Refusal | None = None
        self.aborted = False
        self.is_preempted = False
        self.released = False

    def waited_s(self, now: float) -> float:
        return self.acquire.waited_s + now - self.asked_at
