"""A session's own record of its leases. This is the truth, and the broker's ledger is a copy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from capq.protocol.messages import Acquire, Refusal


@dataclass(eq=False, slots=True)
class OwnLease:
    """One lease as its owner sees it. `listener` is called when it is granted, refused or aborted."""

    acquire: Acquire
    listener: Callable[[OwnLease], None]
    asked_at: float
    replica: str = ""
    rank: int | None = None  # None unless the broker has chosen one.
    prefill: OwnLease | None = None  # Granted with it, on the replica that is to compute its prompt.
    is_doubted: bool = False
    granted_at: float = 0.0
    decoding: bool = False
    refusal: Refusal | None = None
    aborted: bool = False
    released: bool = False

    def waited_s(self, now: float) -> float:
        return self.acquire.waited_s + now - self.asked_at
