"""What placement keeps for one lease. A finished plan refers to no node, so it can be kept for Explain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto

from msgspec import Struct

from capq.broker.core.placement.cache import Visit
from capq.broker.core.placement.prefixes import Node
from capq.broker.core.placement.rank import Rank
from capq.protocol.structs import often_assigned

# Cost, the rank's turn, the rank, its cached bytes, and the cost's terms for waiting and for prefill.
# The rest of the cost is for decoding. A plain tuple, since each grant makes several and compares them.
Option = tuple[float, int, Rank, int, float, float]


class Hold(Enum):
    """Why a waiter was passed over while a token was free."""

    PREFILL = auto()
    SLOT = auto()
    MEMORY = auto()
    WARM_CACHES = auto()


@often_assigned
class Plan(Struct, eq=False):
    tip: Node | None = None
    size: int = 0  # of the prompt, in bytes
    shared: int = 0  # how much of it many conversations start with
    cached: int = 0  # on its best rank
    home: Rank | None = None  # where its conversation is
    awaits: Visit | None = None  # its conversation's last turn
    options: Sequence[Option] = ()  # the cheapest few, when it was last offered a token
    offered_at: float = math.inf  # when it first could have had one
    hold: Hold | None = None  # the last one
    held_for: Rank | None = None
    held_until: float = -math.inf  # if it is held for prefill in a large pool, and not parked
    zone_decided: bool = False  # its replica is not the best, but close to it and in the frontend's zone

    rank: Rank | None = None
    visit: Visit | None = None
    mark: float = 0.0  # its place in the rank's prefill
    work_to_first_token: float = 0.0

    def stop_awaiting(self) -> None:
        if self.awaits:
            self.awaits.awaited, self.awaits = False, None
