"""How many requests one replica may run now."""

from __future__ import annotations

import math
from collections.abc import Collection

from capq.broker.core.fleet.learning import SlotLearner
from capq.broker.core.fleet.occupancy import Occupancy
from capq.broker.core.fleet.work import Work
from capq.config.pools import DEFAULT_CAPACITY
from capq.engines import engine_named
from capq.engines.engine import EngineFacts, EngineLoad

FULL_FOR_S = 2.0
SHORT_OF_MEMORY = 0.8  # From this use of KV memory on, it is memory that bounds an engine, and not its slots.


class Limiter:
    """Keeps a replica's capacity, and lowers its limit for a while after it joins or refuses."""

    def __init__(self) -> None:
        self.configured = 0  # Zero where the settings give no capacity.
        self.recalled_slots = 0  # What an earlier broker had learned.
        self.occupancy = Occupancy()
        self._facts = EngineFacts()
        self._learner: SlotLearner | None = None  # A plain service has none.
        self._load_source = ""  # It is empty if the engine does not tell how many requests wait.
        self._ramp_started_at = self._ramp_ends_at = -math.inf
        self._ceiling = 0
        self._ceiling_until = -math.inf

    @property
    def learner(self) -> SlotLearner | None:
        return None if self.configured or self._facts.capacity else self._learner

    @property
    def capacity(self) -> int:
        if learner := self.learner:
            return learner.capacity * self._facts.ranks
        return self.configured or self._facts.capacity or DEFAULT_CAPACITY

    @property
    def learned_slots(self) -> int:
        return learner.slots if (learner := self.learner) and learner.has_learned else 0

    @property
    def needs_occupancy(self) -> bool:
        return not self._load_source and self.learner is not None

    @property
    def source(self) -> str:
        """Where the capacity comes from, in words."""
        if not (learner := self.learner):
            return (
                "configured" if self.configured else "from the engine" if self._facts.capacity else "default"
            )
        if learner.has_learned:
            return f"learned from {self._load_source or 'first tokens'}"
        return f"usual for {self._facts.engine}, learning" if self._facts.engine else "default, learning"

    def described(self, facts: EngineFacts) -> None:
        if facts.engine != self._facts.engine:
            self._learner, self._load_source = None, ""
        self._facts = facts
        if not self._learner and (facts.engine or facts.models):
            self._learner = SlotLearner(engine_named(facts.engine).usual_slots)
            self.recall(self.recalled_slots)

    def recall(self, slots: int) -> None:
        """Starts from what an earlier broker had learned, unless this one knows better by now."""
        self.recalled_slots = 0 if self._learner else slots
        if slots and self._learner and not self._learner.has_learned:
            self._learner.learn(slots)

    def restarted(self) -> None:
        self.occupancy = Occupancy()
        if learner := self._learner:
            learner.restarted()
            usual_slots = engine_named(self._facts.engine).usual_slots
            if not self._load_source and learner.slots > usual_slots:
                learner.learn(usual_slots)  # Unstreamed answers can show more slots, but never fewer.

    def served(self, work: Work, others: Collection[Work], output_tokens: int, now: float) -> None:
        if not self._load_source and (learner := self.learner):
            learner.ran(self.occupancy.served(work, others, output_tokens, now))

    def look(self, works: Collection[Work], now: float) -> None:
        """Learns from the first tokens of an engine that has no metrics."""
        if learner := self.learner:
            running, waiting = self.occupancy.look(works, now)
            if not all(work.streams for work in works):
                learner.ran(running)
            learner.observe(running, waiting, now)

    def read(self, old: EngineLoad | None, load: EngineLoad, slots_used: int, now: float) -> None:
        """Learns from the engine's fullest rank."""
        if not (load.running and load.waiting):
            return
        self._load_source = load.source
        if learner := self.learner:
            waiting, running = max(zip(load.waiting, load.running, strict=False))
            has_preempted = bool(old and (load.preemptions or 0) > (old.preemptions or 0))
            is_short = has_preempted or (load.kv_use or 0) >= SHORT_OF_MEMORY
            if has_preempted and 0 < running < learner.slots:
                learner.learn(running)
            is_working = bool(old and old.progress != load.progress)
            learner.held_back(is_working and slots_used >= self.capacity and not (waiting or is_short), now)
            learner.observe(running, waiting, now, is_short_of_memory=is_short)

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
