"""The frontend's record of its leases. This, and not the broker's ledger, is the truth."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from capq.protocol.messages import Acquire, Refusal
from capq.protocol.structs import often_assigned


@often_assigned
class Claim(Struct, eq=False):
    """One lease as its owner sees it. `listener` is called when it is granted, refused or aborted."""

    acquire: Acquire
    listener: Callable[[Claim], None]
    asked_at: float
    replica: str = ""
    rank: int = 0
    granted_at: float = 0.0
    decoding: bool = False
    refusal: Refusal | None = None
    aborted: bool = False
    released: bool = False

    def waited_s(self, now: float) -> float:
        return self.acquire.waited_s + now - self.asked_at
