"""Tells an engine that has stopped working from one that is busy. Its probe passes either way.

A part of a replica has stalled when it has had requests for longer than they could take to show life, and has
shown none. The parts are its ranks, where the engine counts its tokens, and its models, where each runs in a
process of its own. A stall is only a guess: frontends move the requests that can move, and leave the rest.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Final

from capq.broker.core.fleet.health import ejection_s
from capq.broker.core.fleet.work import LARGEST_STEP_BYTES, Work
from capq.config.pools import Health
from capq.engines.engine import EngineLoad, RankLoad

TEST_AFTER_S: Final = 4.0
STALL_S: Final = 10.0
# For an engine whose last sign of life was to take in work that made no token.
PREFILLING_STALL_S: Final = 60.0
MODEL_STALL_S: Final = 30.0  # It is longer since no counter and no test request can speak for a model.
SLOWEST_TOKEN_S: Final = 1.0
SILENCE_HOLDS_S: Final = 5.0  # Frontends repeat with each beat which streams are silent.
# A stream that has brought something is not called silent again for 3 s, so a longer gap shows that it did.
SILENCE_BREAKS_S: Final = 2.5


class Silence:
    """Measures how long one part has had requests without any sign of life."""

    def __init__(self) -> None:
        self.is_stalled = False
        self.seconds = 0.0  # Only time with requests open counts, since their clients may come and go.
        self._looked_at = -math.inf
        self._was_busy = False

    def reset(self) -> None:
        self.is_stalled, self.seconds = False, 0.0

    def _add_time(self, works: Collection[Work], alive_at: float, now: float) -> None:
        looked_at, self._looked_at = self._looked_at, now
        busy_since = next((looked_at if self._was_busy else work.granted_at for work in works), math.inf)
        self._was_busy = bool(works)
        if looked_at < alive_at < now:
            self.reset()
        self.seconds += max(0.0, now - max(looked_at, alive_at, busy_since))


class RankSilence(Silence):
    """Watches a rank's counters. Its requests may all be idle or finished, so it is sent a test request too.

    If it refuses that, as an engine does whose key only the clients have, a real request is its trial.
    """

    def __init__(self) -> None:
        super().__init__()
        self.refuses_test = False
        self.trial_at = math.inf
        self._trials = 0
        self._is_prefilling = self._has_moved = False
        self._step_s = 0.0  # The longest that its present step may take.
        self._admitted_by = -math.inf  # It has been seen to begin the requests that were granted by then.

    def reset(self) -> None:
        super().reset()
        self.refuses_test = self._is_prefilling = False
        self.trial_at, self._trials, self._step_s = math.inf, 0, 0.0

    def compare(self, old: RankLoad, new: RankLoad, works: Sequence[Work], now: float) -> bool:
        """Says whether two readings show life. Even a paused engine queues requests, and drops them."""
        has_moved = old.progress != new.progress
        has_moved_before, self._has_moved = self._has_moved, has_moved
        if self.is_stalled and not (has_moved_before and has_moved):
            return False  # A paused vLLM shows one more step as its requests are taken away.
        if not (has_moved or new.running > old.running or new.kv_use > old.kv_use):
            return False
        self.reset()
        self._is_prefilling = not has_moved and new.running > 0
        if has_moved and (begun := works[: new.running]):  # Engines admit requests in order.
            self._admitted_by = min(begun[-1].granted_at, self._looked_at)
        self._looked_at = now
        return True

    def look(
        self, works: Sequence[Work], load: RankLoad, alive_at: float, now: float, *, is_frozen: bool
    ) -> None:
        """Adds the time since the last look to the silence, and decides whether the rank has stalled.

        `is_frozen` says that its HTTP server is silent too, which no long prefill would explain.
        """
        is_test_ahead = self.seconds >= TEST_AFTER_S and not self.refuses_test
        self._add_time(works, alive_at, now)
        if not self.seconds:
            return
        unanswered = [work for work in works if work.first_token_at > now]
        is_awaited = unanswered or load.running or load.waiting or is_frozen
        if self.refuses_test and works and not (is_awaited or self.is_stalled):
            self.reset()  # The engine has finished these, and their clients are slow to read them.
            return
        if not is_test_ahead:  # The most counts, since the work of a client that has left goes on.
            self._step_s = max(self._step_s, self._longest_step_s(unanswered))
        patience_s = max(PREFILLING_STALL_S * self._is_prefilling, STALL_S + self._step_s)
        self.is_stalled |= self.seconds >= (STALL_S if is_frozen else patience_s)

    def put_off_trial(self, settings: Health, now: float) -> None:
        self.trial_at = now + ejection_s(settings, self._trials)
        self._trials += 1

    def _longest_step_s(self, works: Sequence[Work]) -> float:
        """Bounds a step, which may take each prompt that is new to the engine, and one that it has begun."""
        new_s = sum(work.prefill_s for work in works if work.granted_at > self._admitted_by)
        old_s = max((work.prefill_s for work in works if work.granted_at <= self._admitted_by), default=0.0)
        return min(new_s + old_s, LARGEST_STEP_BYTES * max((work.byte_s for work in works), default=0.0))


class ModelSilence(Silence):
    """Watches a model by its answers alone."""

    def look(self, works: Collection[Work], now: float) -> None:
        self._add_time(works, -math.inf, now)
        if self.is_stalled and not works:
            self.reset()
        if self.seconds >= MODEL_STALL_S + sum(_unseen_s(work, now) for work in works) and works:
            self.is_stalled = True


class Stalls:
    """The silences of one replica's parts."""

    def __init__(self) -> None:
        self.ranks = [RankSilence()]  # One stands for all, unless the engine counts for each.
        self.models: dict[str, ModelSilence] = {}

    @property
    def is_whole(self) -> bool:
        """Whether all of the replica has stalled."""
        return all(each.is_stalled for each in self.ranks)

    def of_rank(self, number: int) -> RankSilence:
        return self.ranks[number % len(self.ranks)]

    def compare(self, old: EngineLoad, new: EngineLoad, works: Collection[Work], now: float) -> bool:
        """Says whether two readings show life in any rank."""
        if len(new.by_rank) != len(self.ranks):
            self.ranks = [RankSilence() for _ in new.by_rank]
        if len(old.by_rank) != len(new.by_rank):
            return False
        ranks = zip(self.ranks, old.by_rank, new.by_rank, self._by_rank(works), strict=True)
        return sum(rank.compare(before, after, own, now) for rank, before, after, own in ranks) > 0

    def look_at_ranks(
        self, works: Collection[Work], load: EngineLoad, alive_at: float, now: float, *, is_frozen: bool
    ) -> None:
        """Decides for each rank whether it has stalled.

        `alive_at` is when the replica last answered, which says nothing of one rank among several.
        """
        alive_at = alive_at if len(self.ranks) == 1 or is_frozen else -math.inf
        for rank, own, its_load in zip(self.ranks, self._by_rank(works), load.by_rank, strict=False):
            rank.look(own, its_load, alive_at, now, is_frozen=is_frozen)

    def look_at_models(self, works: Collection[Work], loaded: Collection[str], now: float) -> None:
        """Decides for each model whether it has stalled, unless one is loading, which may hold up all."""
        by_model: defaultdict[str, list[Work]] = defaultdict(list)
        for work in works:
            by_model[work.model].append(work)
        if any(model and model not in loaded for model in by_model):
            self.models = {}
            return
        self.models = {model: self.models.get(model) or ModelSilence() for model in loaded}
        for model, silence in self.models.items():
            silence.look(by_model[model], now)

    def plan_trials(self, settings: Health, now: float) -> None:
        """Sets a time for the first trial of each stalled rank that no test request can bring back."""
        for rank in self.ranks:
            if rank.is_stalled and rank.refuses_test and rank.trial_at == math.inf:
                rank.put_off_trial(settings, now)

    def answered(self, work: Work) -> None:
        """Notes that a request has had its first token or its end, which shows that its parts work."""
        if (rank := self.of_rank(work.rank)).seconds:
            rank.reset()
        if self.models and (model := self.models.get(work.model)):
            model.reset()

    def _by_rank(self, works: Collection[Work]) -> list[list[Work]]:
        by_rank: list[list[Work]] = [[] for _ in self.ranks]
        for work in works:
            by_rank[work.rank % len(by_rank)].append(work)
        return by_rank


def _unseen_s(work: Work, now: float) -> float:
    """Gives the longest that a model may work on a request while the broker sees nothing of it."""
    acquire = work.acquire
    prefill_s = work.prefill_s if work.first_token_at > now else 0.0
    if now - work.silent_at < SILENCE_HOLDS_S or (acquire.prompt_bytes and not acquire.generates):
        return prefill_s
    return prefill_s + work.slots * (acquire.max_tokens or math.inf) * SLOWEST_TOKEN_S
