"""Finds how many requests an engine works on at once, where it does not tell.

There is one rule. capq allows a few more requests than the engine was seen to work on. These keep it full
while a freed slot is on its way, and they are a standing test: if it works on them too, the number rises, and
the next test is larger. The number falls only to the most that the engine took in a whole round during which
it was offered more. So a wrong number lasts no longer than it takes to show itself.

`gauges.py` and `timings.py` find what the engine works on, with and without its metrics.
"""

from __future__ import annotations

from typing import Final, NamedTuple

SLOTS_PER_SPARE: Final = 64  # There is one spare request, and one more for so many slots.
GROWTH: Final = 3  # Each test that passes makes the next one so many times as large,
LARGEST_TEST: Final = 2  # up to so many times the slots.
BY_CHANCE: Final = 2  # So small a rise may come of when the requests were counted.
MAX_SLOTS: Final = 1 << 16


class Uptake(NamedTuple):
    """How many requests one rank of an engine has worked on at once."""

    requests: int
    is_its_most: bool = False  # A round has ended, during all of which it had more.


class SlotLearner:
    """Learns the slots of one rank."""

    def __init__(self, usual_slots: int) -> None:
        self.slots = self._settled_slots = usual_slots
        self.has_learned = False

    @property
    def tested_slots(self) -> int:
        """Its slots, and those that are on trial since they have been rising."""
        gain = self.slots - self._settled_slots - max(BY_CHANCE, _spares(self._settled_slots))
        return self.slots + max(0, min(GROWTH * gain, LARGEST_TEST * self.slots))

    @property
    def capacity(self) -> int:
        return self.tested_slots + _spares(self.slots)

    def observe(self, uptake: Uptake) -> None:
        if uptake.is_its_most or uptake.requests > self.slots:
            self.slots, self.has_learned = max(1, min(uptake.requests, MAX_SLOTS)), True
        if uptake.is_its_most:
            self._settled_slots = self.slots


def _spares(slots: int) -> int:
    return 1 + slots // SLOTS_PER_SPARE
