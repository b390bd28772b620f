"""What one lease asks of its replica."""

from __future__ import annotations

import math

from msgspec import Struct, field

from capq.protocol.messages import Acquire

TEMPLATE_BYTES = 128  # About what a chat template adds to a prompt.
LARGEST_STEP_BYTES = 16_000  # Engines that are slow enough to matter take about 4,000 tokens at a time.


class Work(Struct, gc=False):
    granted_at: float
    model: str = ""  # As its pool lists it.
    slots: int = 1  # Engines give each of a request's sequences its own.
    place: int = 0  # The slots that were in use in its room once it had its own.
    streams: bool = False
    is_handed_over: bool = False  # Another replica computes its prompt.
    rank: int = 0
    acquire: Acquire = field(default_factory=Acquire)
    byte_s: float = 0.0  # The longest that a byte of its prompt may take to prefill.
    first_token_at: float = math.inf
    silent_at: float = -math.inf  # When its frontend last said that its stream brings nothing.

    @property
    def prefill_s(self) -> float:
        """The longest that all of its prefill may take."""
        return (self.acquire.prompt_bytes + self.slots * TEMPLATE_BYTES) * self.byte_s

    @property
    def prefill_step_s(self) -> float:
        """The longest that its prefill may keep the engine's counters still."""
        return min(self.prefill_s, LARGEST_STEP_BYTES * self.byte_s)
