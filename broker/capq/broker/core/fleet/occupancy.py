"""Infers how many requests run and wait inside an engine that has no metrics, from when their tokens come."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection

from capq.broker.core.fleet.work import Work

MARGIN_S = 0.25  # Events that are closer than this may be reported in either order.
SLOWER = 3  # A stream waits inside if it is this many times as old as the quickest first token.
MIN_ANSWERS = 4
# An answer was being made for at least this part of what its tokens take at the best pace seen. It is under a
# half since the best pace may still include a wait for one other request.
SURE_PART = 0.4
KEPT_ENDS = 64


class Occupancy:
    """Errs low on both counts, so that doubt changes no capacity."""

    def __init__(self) -> None:
        self._first_token_s = self._token_s = math.inf  # The best seen.
        self._ends: deque[float] = deque(maxlen=KEPT_ENDS)
        self._ended_together = 0

    def first_token(self, after_s: float) -> None:
        self._first_token_s = min(self._first_token_s, after_s)

    def served(self, work: Work, output_tokens: int, now: float) -> None:
        """Counts the answers that ended while this one was being made. Unstreamed ones show nothing else."""
        if not output_tokens or work.slots > 1:
            return
        self._token_s = min(self._token_s, (now - work.granted_at) / output_tokens)
        self._ends.append(now)
        making_s = SURE_PART * output_tokens * self._token_s
        if len(self._ends) >= MIN_ANSWERS and making_s > MARGIN_S / 2:
            self._ended_together = max(self._ended_together, sum(end > now - making_s for end in self._ends))

    def look(self, works: Collection[Work], now: float) -> tuple[int, int]:
        """Gives the slots that run and the requests that wait."""
        # Engines admit each model's requests in order, so one that a later stream has passed runs too.
        admitted_by = {work.model: work.granted_at - MARGIN_S for work in works if work.first_token_at < now}
        overdue_at = now - SLOWER * self._first_token_s - MARGIN_S
        running = unstreamed = overdue = 0
        for work in works:
            if work.first_token_at < now - MARGIN_S or work.granted_at < admitted_by.get(
                work.model, -math.inf
            ):
                running += work.slots
            elif not work.streams:
                unstreamed += work.slots
            elif work.first_token_at == math.inf and work.granted_at < overdue_at:
                overdue += 1
        waiting = max(0, overdue - 1)  # The first may be in its prefill.
        running, self._ended_together = max(running, self._ended_together), 0
        return running + unstreamed if waiting else running, waiting
