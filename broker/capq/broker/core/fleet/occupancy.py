"""Infers how many requests run and wait inside an engine that has no metrics, from when their tokens come."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection
from itertools import takewhile

from capq.broker.core.fleet.work import Work

MARGIN_S = 0.25  # Events that are closer than this may be reported in either order.
SLOWER = 3  # A stream waits inside if it is this many times as old as the quickest first token.
MIN_ANSWERS = 4
# An answer was being made for at least this part of what its tokens take at the best pace seen. It is under a
# half since the best pace may still include a wait for one other request.
SURE_PART = 0.4
KEPT_ANSWERS = 64


class Occupancy:
    """Estimates the requests that run and that wait. Both err low, so that doubt changes no capacity.

    Engines admit each model's requests in order. So a request runs if a later one has passed it, and waits
    if an earlier one does.
    """

    def __init__(self) -> None:
        self._first_token_s = self._token_s = math.inf  # The best seen.
        self._spans: deque[tuple[float, float]] = deque(maxlen=KEPT_ANSWERS)  # When answers were being made.

    def first_token(self, after_s: float) -> None:
        self._first_token_s = min(self._first_token_s, after_s)

    def served(self, work: Work, others: Collection[Work], output_tokens: int, now: float) -> int:
        """Gives the requests that ran together with this one, itself included. It need not have streamed."""
        if not output_tokens or work.slots > 1:
            return 0
        earlier = takewhile(lambda each: each.granted_at < work.granted_at - MARGIN_S, others)
        passed = sum(each.model == work.model for each in earlier)
        self._token_s = min(self._token_s, (now - work.granted_at) / output_tokens)
        began_by = now - SURE_PART * output_tokens * self._token_s
        overlapping = sum(start <= began_by < end - MARGIN_S / 2 for start, end in self._spans)
        self._spans.append((began_by, now))
        return 1 + max(passed, overlapping * (len(self._spans) >= MIN_ANSWERS))

    def look(self, works: Collection[Work], now: float) -> tuple[int, int]:
        """Gives the slots that run and the requests that wait. `works` has the oldest first."""
        admitted_by = {work.model: work.granted_at - MARGIN_S for work in works if work.first_token_at < now}
        overdue_at = now - SLOWER * self._first_token_s - MARGIN_S
        running = unsure = overdue = 0
        for work in works:
            was_passed = work.granted_at < admitted_by.get(work.model, -math.inf)
            if was_passed or work.first_token_at < now - MARGIN_S:
                running += work.slots
            elif work.streams and work.first_token_at == math.inf and work.granted_at < overdue_at:
                overdue += 1
            elif not overdue:
                unsure += work.slots
        waiting = max(0, overdue - 1)  # The first may be in its prefill.
        return running + unsure if waiting else running, waiting
