"""Keeps tenants' usage until the broker is known to have it, so that none is lost while it is away."""

from __future__ import annotations

import itertools
from collections import deque
from typing import Final

from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.protocol.messages import Acquire, Release, UsageReport

MAX_LINES: Final = 100_000  # Of tenant, pool and model. Past this, further models of a tenant share one line.


class UnconfirmedUsage:
    """The usage that the broker may not have yet. An answer to a later beat confirms a message."""

    def __init__(self) -> None:
        self._serials = itertools.count(1)
        self._sent: deque[tuple[int, UsageReport]] = deque()  # Each with the last beat before it.
        self._unsent: dict[tuple[str, str, str], UsageReport] = {}

    def sent(self, acquire: Acquire, release: Release, last_beat: int) -> None:
        """Numbers a release that is about to be sent."""
        report = UsageReport(next(self._serials), acquire.tenant, acquire.pool, acquire.model)
        release.serial = report.serial
        self._sent.append((last_beat, _add(report, acquire, release)))

    def missed(self, acquire: Acquire, release: Release) -> None:
        """Keeps usage that no release can carry."""
        key = acquire.tenant, acquire.pool, acquire.model if len(self._unsent) < MAX_LINES else ""
        _add(self._unsent.setdefault(key, UsageReport(0, *key)), acquire, release)

    def confirmed(self, beat: int) -> None:
        while self._sent and self._sent[0][0] < beat:
            self._sent.popleft()

    def for_new_stream(self) -> list[UsageReport]:
        """Gives all that the broker may lack, to be sent before the stream's first beat."""
        self._sent = deque((0, report) for _, report in self._sent)
        return [report for _, report in self._sent] + self.take_unsent(0)

    def take_unsent(self, last_beat: int) -> list[UsageReport]:
        """Numbers what was missed, which is about to be sent."""
        reports, self._unsent = list(self._unsent.values()), {}
        for report in reports:
            report.serial = next(self._serials)
            self._sent.append((last_beat, report))
        return reports


def _add(report: UsageReport, acquire: Acquire, release: Release) -> UsageReport:
    report.requests += 1
    report.prompt_tokens += release.prompt_tokens or round(acquire.prompt_bytes / BYTES_PER_TOKEN)
    report.cached_tokens += release.cached_tokens
    report.output_tokens += release.output_tokens
    return report
