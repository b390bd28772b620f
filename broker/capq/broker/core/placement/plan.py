"""What placement keeps for one lease. A finished plan refers to no node, so it can be kept for Explain."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

from capq.broker.core.placement.cache import Visit
from capq.broker.core.placement.prefixes import Node
from capq.broker.core.placement.rank import Rank

# Cost, the rank's turn, the rank, its cached bytes, and the cost's terms for waiting and for prefill.
# The rest of the cost is for decoding. A plain tuple, since each grant makes several and compares them.
Option = tuple[float, int, Rank, int, float, float]


class Hold(Enum):
    """Why a waiter was passed over while a token was free."""

    PREFILL = auto()
    SLOT = auto()
    MEMORY = auto()
    WARM_CACHES = auto()


class Plan:
    # Defaults are on the class, so that a request pays only for what it sets.
    tip: Node | None = None
    size = 0  # of the prompt, in bytes
    shared = 0  # how much of it many conversations start with

    hold: Hold | None = None  # the last one
    held_for: Rank | None = None
    options: Sequence[Option] = ()
    home: Rank | None = None  # where its conversation was

    rank: Rank | None = None
    visit: Visit | None = None
    cached = 0
    mark = 0.0
    work_to_first_token = 0.0
