"""How many requests one replica may run now."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Final

from capq.broker.core.fleet.gauges import Gauges
from capq.broker.core.fleet.learning import SlotLearner, Uptake
from capq.broker.core.fleet.timings import Timings
from capq.broker.core.fleet.work import Work
from capq.config.pools import DEFAULT_CAPACITY
from capq.engines import PROVIDER, engine_named
from capq.engines.engine import EngineFacts, EngineLoad

FULL_FOR_S: Final = 2.0


class Limiter:
    """Keeps a replica's capacity, and lowers its limit for a while after it joins or refuses."""

    def __init__(self) -> None:
        self.configured = 0  # Zero where the settings give no capacity.
        self.recalled_slots = 0  # What an earlier broker had learned.
        self._facts = EngineFacts()
        self._learner: SlotLearner | None = None  # A plain service has none, nor has a provider.
        self._gauges = Gauges()
        self._timings = Timings(self._facts)
        self._trial_slots = 0  # These are allowed until the next look.
        self._ramp_started_at = self._ramp_ends_at = -math.inf
        self._ceiling = 0
        self._ceiling_until = -math.inf

    @property
    def learner(self) -> SlotLearner | None:
        return None if self.configured or self._facts.capacity else self._learner

    @property
    def capacity(self) -> int:
        if learner := self.learner:
            return learner.capacity * self._facts.ranks + self._trial_slots
        return self.configured or self._facts.capacity or DEFAULT_CAPACITY

    @property
    def learned_slots(self) -> int:
        return learner.slots if (learner := self.learner) and learner.has_learned else 0

    @property
    def goes_by_timings(self) -> bool:
        return not self._gauges.source and self.learner is not None

    @property
    def source(self) -> str:
        """Where the capacity comes from, in words."""
        if not (learner := self.learner):
            return (
                "configured" if self.configured else "from the engine" if self._facts.capacity else "default"
            )
        if learner.has_learned:
            return f"learned from {self._gauges.source or 'its answers'}"
        return f"usual for {self._facts.engine}, learning" if self._facts.engine else "default, learning"

    def described(self, facts: EngineFacts) -> None:
        if facts.engine != self._facts.engine:
            self._learner = None
        self._facts = facts
        if not self._learner and (facts.engine or facts.models) and facts.engine != PROVIDER.name:
            self._learner = SlotLearner(engine_named(facts.engine).usual_slots)
            self.restarted()
            self.recall(self.recalled_slots)

    def recall(self, slots: int) -> None:
        """Starts from what an earlier broker had learned, unless this one knows better by now."""
        self.recalled_slots = 0 if self._learner else slots
        if slots and self._learner and not self._learner.has_learned:
            self._learner.observe(Uptake(slots, is_its_most=True))

    def restarted(self) -> None:
        """Forgets what the engine has shown, since it may have other settings now. The slots stay."""
        self._gauges, self._timings = Gauges(), Timings(self._facts)

    def first_token(self, work: Work, now: float) -> None:
        if self.goes_by_timings:
            self._timings.heard(work, 1, now)

    def served(self, work: Work, output_tokens: int, now: float) -> None:
        self._gauges.has_answered = True
        if self.goes_by_timings:
            self._timings.served(work, output_tokens, now)

    def look(self, works: Collection[Work], now: float) -> None:
        """Learns from the open requests of an engine whose metrics do not tell its load."""
        if learner := self.learner:
            requests, is_its_most = self._timings.look(works, now)
            learner.observe(Uptake(math.ceil(requests / self._facts.ranks), is_its_most))
            is_full = sum(work.slots for work in works) >= learner.capacity
            self._trial_slots = self._timings.trial_slots if is_full else 0

    def read(self, load: EngineLoad | None, slots_used: int, now: float) -> None:
        """Learns from what the engine says, which is None if it has not answered."""
        if (learner := self.learner) and (
            uptake := self._gauges.read(load, slots_used, learner.tested_slots, now)
        ):
            self._trial_slots = 0
            learner.observe(uptake)

    def limit(self, now: float) -> int:
        """Gives the number of slots that may be out now. It is at most the capacity, and at least 1."""
        limit = self.capacity
        if now < self._ramp_ends_at:
            progress = (now - self._ramp_started_at) / (self._ramp_ends_at - self._ramp_started_at)
            limit = max(1, math.ceil(limit * progress))
        return min(limit, self._ceiling) if now < self._ceiling_until else limit

    def is_steady(self, now: float) -> bool:
        """Says whether the limit will stay as it is until something happens."""
        return now >= max(self._ceiling_until, self._ramp_ends_at)

    def start_slowly(self, now: float, ramp_s: float) -> None:
        self._ramp_started_at, self._ramp_ends_at = now, now + ramp_s

    def refused(self, in_flight: int, now: float) -> None:
        """Takes the replica to be full with what it runs now."""
        self._ceiling, self._ceiling_until = max(1, in_flight), now + FULL_FOR_S
