"""Finds how many requests an engine runs at once, where it does not tell.

capq sends an engine a little more than that number. The spare requests keep it full while a freed slot is
on its way, and they test the number: if they run too, it was too low. If instead requests go on waiting
inside the engine, the number is the most that it was seen to run.
"""

from __future__ import annotations

import math

SLOTS_PER_SPARE = 64  # There is one spare request, and one more for so many slots.
SLOTS_PER_EXTRA = 8  # If the spare ones prove too few, there are more, up to one for so many slots.
SETTLE_S = 1.0  # Requests wait for less than this in any burst, until their prefill starts.
FORGET_S = 30.0  # After requests have waited for so long, an older peak no longer counts.
UNSEEN = 1.25  # Unstreamed answers show only some of the requests that run, so their count is scaled up.
MAX_SLOTS = 1 << 16


class SlotLearner:
    """Learns the slots of one rank from how many requests run and wait there."""

    def __init__(self, usual_slots: int) -> None:
        self.slots = usual_slots
        self.has_learned = False
        self._peak = self._recent_peak = 0
        self._extra = 0
        self._waiting_since = self._held_back_since = math.inf

    @property
    def capacity(self) -> int:
        return (
            self.slots + 1 + self.slots // SLOTS_PER_SPARE + min(self._extra, self.slots // SLOTS_PER_EXTRA)
        )

    def learn(self, slots: int) -> None:
        self.slots, self.has_learned = max(1, min(slots, MAX_SLOTS)), True

    def restarted(self) -> None:
        """Forgets the peak, since the engine may have other settings now."""
        self._peak, self._waiting_since = 0, math.inf

    def ran(self, running: int) -> None:
        """Notes that at least so many ran at once. The slots rise little, as nothing may lower them again."""
        self._peak = max(self._peak, running)
        if (slots := int(running * UNSEEN)) > self.slots:
            self.learn(slots)

    def held_back(self, is_so: bool, now: float) -> None:
        """Notes whether it is at its limit while nothing waits inside. The spares are then in transit."""
        self._held_back_since = min(self._held_back_since, now) if is_so else math.inf
        if now - self._held_back_since >= SETTLE_S:
            self._extra, self._held_back_since = min(2 * self._extra + 1, self.slots), now

    def observe(self, running: int, waiting: int, now: float, *, is_short_of_memory: bool = False) -> None:
        if not waiting:
            self._waiting_since = math.inf
        elif running > self._peak or self._waiting_since == math.inf:
            self._waiting_since, self._recent_peak = now, running
        self._peak, self._recent_peak = max(self._peak, running), max(self._recent_peak, running)
        waited_s = now - self._waiting_since
        if running > self.slots:
            self.learn(running if waiting or is_short_of_memory else 2 * running)
        elif waited_s >= SETTLE_S and self._recent_peak:
            # How many fit in memory changes with the prompts, so there only the recent past counts.
            if is_short_of_memory or waited_s >= FORGET_S:
                self._peak, self._recent_peak, self._waiting_since = self._recent_peak, running, now
            self.learn(self._peak)
            self._extra //= 2
