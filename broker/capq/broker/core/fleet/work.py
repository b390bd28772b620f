"""What one lease asks of its replica."""

from __future__ import annotations

import math
from typing import Final

from capq.protocol.messages import Acquire

TEMPLATE_BYTES: Final = 128  # About what a chat template adds to a prompt.
# Engines that are slow enough to matter take about 4,000 tokens at a time.
LARGEST_STEP_BYTES: Final = 16_000


class Work:
    """A running lease as its replica sees it: its slots, its model and its times."""

    def __init__(self, granted_at: float, model: str, rank: int, acquire: Acquire) -> None:
        self.granted_at = granted_at
        self.model = model  # As its pool lists it.
        self.slots = 1  # Engines give each of a request's sequences its own.
        self.place = 0  # The slots that were in use in its room once it had its own.
        self.streams = acquire.streaming
        self.is_handed_over = False  # Another replica computes its prompt.
        self.is_explained = False  # Its provider has said why it refuses, and that has been acted on.
        self.rank = rank
        self.acquire = acquire
        self.byte_s = 0.0  # The longest that a byte of its prompt may take to prefill.
        self.first_token_at = math.inf
        self.load_s = 0.0  # The sum of its replica's load over time, when its tokens began to be timed.
        self.prefilling_s = 0.0  # How long its replica had been prefilling by then.
        self.is_prefilling = False
        self.silent_at = -math.inf  # When its frontend last said that its stream brings nothing.
        self.silent_since = math.inf  # When it began to say so without a break.

    @property
    def prefill_s(self) -> float:
        """The longest that all of its prefill may take."""
        return (self.acquire.prompt_bytes + self.slots * TEMPLATE_BYTES) * self.byte_s

    @property
    def prefill_step_s(self) -> float:
        """The longest that its prefill may keep the engine's counters still."""
        return min(self.prefill_s, LARGEST_STEP_BYTES * self.byte_s)
