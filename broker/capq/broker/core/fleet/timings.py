"""Finds how many requests an engine without metrics works on, from when their tokens and answers come.

It counts only what is proven, in four ways:

- A stream that has had its first token runs.
- Engines admit requests in order, so a request runs if a later one has been answered.
- An answer takes at least a certain time for its length. Those whose times overlap ran together.
- A request did not wait if it was answered at once, or as quickly as one that had far fewer before it.

Proofs miss some requests, so the estimate is a good deal higher. Where they may have missed many, it asks for
a trial: requests that are sent together and that all run also end together, which proves it.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Final

from capq.broker.core.fleet.learning import MAX_SLOTS, Uptake
from capq.broker.core.fleet.work import Work
from capq.engines import engine_named
from capq.engines.engine import EngineFacts

# A shorter wait harms nobody. Events that are this close may be reported in either order.
AT_ONCE_S: Final = 0.25
AS_QUICKLY: Final = 1.2  # At most so many times the best time.
# An answer was being made for at least this part of what its tokens take at the best pace seen. It is no more
# than a half, since the best pace may still include a wait for one other request.
SURE_PART: Final = 0.5
# The estimate, over what is proven.
WITH_STREAMS: Final = 1.25
WITHOUT_STREAMS: Final = 2.0
# A round lasts for so many answers for each proven slot. That is long enough for a trial's to end.
ANSWERS_PER_SLOT: Final = 4
MIN_ANSWERS: Final = 8
STREAMS_TO_SEE_BY: Final = 2  # In a round.
FADING: Final = 0.9  # A proof that a round has not repeated keeps this part of its worth,
MOST_OVER_PEAK: Final = 4  # up to so many times what that round has proven.
FIRST_ANSWER_S: Final = 2.0  # What counts as usual until there have been answers.
# Silence raises the limit up to so many times the estimate, or to the engine's usual slots.
UNHEARD: Final = 4
MAX_SPANS: Final = 4096


@dataclass(slots=True)
class _Round:
    """What has been seen since the last round ended."""

    answers: int = 0  # Since the proven number last rose.
    least_used: int = MAX_SLOTS  # The fewest slots in use, since then too.
    streams: int = 0
    peak: int = 0  # The most that ran at once.
    at_once: int = 0  # The highest place of a request that did not wait.
    longest_s: float = AT_ONCE_S
    admitted_by: dict[str, float] = field(default_factory=dict)  # By model, the last grant that was answered.


class Timings:
    """Follows the requests of one engine, in rounds."""

    def __init__(self, facts: EngineFacts) -> None:
        self.trial_slots = 0  # What it would try beyond the estimate, until the next look.
        self._usual_slots = engine_named(facts.engine).usual_slots
        self._runs_models_apart = facts.runs_models_apart
        self._proven = 0.0
        self._has_streams = False  # The last round had enough of them.
        # For first tokens and for longer answers: the best time for a token, and that request's place.
        self._best = {False: (math.inf, 0), True: (math.inf, 0)}
        self._spans: dict[str, list[tuple[float, float]]] = {}  # By room, when answers were being made.
        self._heard_at, self._usual_s = -math.inf, FIRST_ANSWER_S
        self._round = _Round()

    def heard(self, work: Work, tokens: int, now: float) -> None:
        """Notes the first that is heard of a request, which is a stream's first token or a whole answer."""
        self._heard_at, took_s, seen = now, now - work.granted_at, self._round
        token_s, place = self._best[tokens > 1] = min(self._best[tokens > 1], (took_s / tokens, work.place))
        if took_s <= AT_ONCE_S or (work.place >= 2 * place and took_s <= AS_QUICKLY * tokens * token_s):
            seen.at_once = max(seen.at_once, work.place)
        latest = seen.admitted_by.get(work.model, -math.inf)
        seen.admitted_by[work.model] = max(latest, work.granted_at - AT_ONCE_S)

    def served(self, work: Work, output_tokens: int, now: float) -> None:
        tokens, seen = max(1, output_tokens // work.slots), self._round
        seen.answers += work.slots
        seen.longest_s = max(seen.longest_s, now - work.granted_at)
        if work.first_token_at == math.inf:
            self.heard(work, tokens, now)
        sure_s = now - work.first_token_at
        if sure_s < 0 or tokens == 1:
            sure_s = SURE_PART * tokens * min(self._best[tokens > 1][0], now - work.granted_at)
        else:
            seen.streams += 1
            if sure_s > AT_ONCE_S / 2:  # A stream shows the pace without any wait.
                self._best[True] = min(self._best[True], (sure_s / (tokens - 1), work.place))
        spans = self._spans.setdefault(work.model if self._runs_models_apart else "", [])
        # Its end may be reported after the start of the request that has taken its slot.
        spans += [(now - sure_s, now - min(sure_s, AT_ONCE_S) / 4)] * min(work.slots, MAX_SPANS - len(spans))

    def look(self, works: Collection[Work], now: float) -> Uptake:
        """Takes the requests that are open, and gives the estimate."""
        seen, slots_used, running = self._round, 0, 0
        for work in works:
            slots_used += work.slots
            if work.first_token_at <= now or work.granted_at < seen.admitted_by.get(work.model, -math.inf):
                running += work.slots
        seen.peak = max(seen.peak, running, self._most_overlapping(now))
        seen.least_used = min(seen.least_used, slots_used)
        if seen.peak > self._proven:
            self._proven, seen.answers, seen.least_used = float(seen.peak), 0, slots_used
        self._has_streams |= seen.streams >= STREAMS_TO_SEE_BY
        factor = WITH_STREAMS if self._has_streams else WITHOUT_STREAMS
        estimate = max(seen.at_once, 1 + int(max(0, self._proven - 1) * factor))
        is_its_most = seen.answers >= max(MIN_ANSWERS, self._proven) and seen.least_used > estimate
        self.trial_slots = self._after_silence(estimate, works, now)
        if seen.answers >= max(MIN_ANSWERS, ANSWERS_PER_SLOT * self._proven):
            self._end_round(estimate)
        return Uptake(min(estimate, slots_used), is_its_most)

    def _end_round(self, estimate: int) -> None:
        seen, self._round = self._round, _Round()
        self._has_streams = seen.streams >= STREAMS_TO_SEE_BY
        if not self._has_streams or seen.peak < FADING * self._proven:
            self.trial_slots = estimate // 2
        if seen.least_used > seen.peak:
            self._proven = max(seen.peak, min(FADING * self._proven, MOST_OVER_PEAK * seen.peak))
        self._usual_s = max(seen.longest_s, self._usual_s / 2)

    def _most_overlapping(self, now: float) -> int:
        """Counts the most answers that were being made at once, and forgets those that are long over."""
        most = 0
        for room, spans in list(self._spans.items()):
            starts, ends = map(sorted, zip(*spans, strict=True))
            most = max(most, *(bisect_right(starts, end) - ended for ended, end in enumerate(ends)))
            over_by = now - max(end - start for start, end in spans)
            spans[:] = [span for span in spans[-MAX_SPANS // 2 :] if span[1] > over_by]
            if not spans:
                del self._spans[room]
        return most

    def _after_silence(self, estimate: int, works: Collection[Work], now: float) -> int:
        """Gives more slots to try while answers take longer than those that taught the estimate.

        The rise is bounded, as the engine may hang. There is none while a stream shows that requests wait.
        """
        silent_s = now - max(self._heard_at, next((work.granted_at for work in works), now))
        stretch = silent_s / max(self._usual_s, self._round.longest_s)
        if stretch <= 1 or any(work.streams and work.first_token_at == math.inf for work in works):
            return 0
        return min(int(estimate * stretch**2), max(self._usual_slots, UNHEARD * estimate)) - estimate
