"""What one lease asks of its replica."""

from __future__ import annotations

import math

from msgspec import Struct


class Work(Struct, gc=False):
    granted_at: float
    model: str = ""  # As its pool lists it.
    slots: int = 1  # Engines give each of a request's sequences its own.
    streams: bool = False
    is_handed_over: bool = False  # Another replica computes its prompt.
    prefill_step_s: float = 0.0  # The longest that its prefill may keep the engine silent.
    first_token_at: float = math.inf
