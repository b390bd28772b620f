"""Keeps usage until the broker says that it is stored, so that none is lost while either is away."""

from __future__ import annotations

import math
from collections import deque
from typing import Final

from msgspec.structs import replace

from capq.protocol.messages import Release, UsageReport
from capq.protocol.usage import Lines, add_line

MAX_NUMBERED: Final = 20_000  # Past this, usage is added up by line, so that its memory stays bounded.


class UnstoredUsage:
    """Reports that have a serial and never change, and after them, lines that have yet to get one."""

    def __init__(self) -> None:
        self.max_numbered = MAX_NUMBERED
        self._serial = 0
        self._numbered: deque[UsageReport] = deque()
        self._lines: Lines = {}
        # A line has the time of its latest request. These tell of the earliest, in the lines that wait and in
        # each batch that has been numbered, with its last serial.
        self._lines_since = math.inf
        self._batches: deque[tuple[int, float]] = deque()

    @property
    def is_empty(self) -> bool:
        return not (self._numbered or self._lines)

    @property
    def oldest_at(self) -> float:
        """Gives the Unix time at which its oldest request ended. It must not be empty."""
        first_at = self._numbered[0].ended_at if self._numbered else self._lines_since
        return min(first_at, self._batches[0][1]) if self._batches else first_at

    def released(self, report: UsageReport, release: Release) -> None:
        """Keeps the usage of a release that is about to be sent, and tells in that how it is to be stored."""
        if self._lines or len(self._numbered) >= self.max_numbered:
            release.is_reported_later = report.was_released = True
            self.missed(report)
        else:
            self._serial = release.serial = report.serial = self._serial + 1
            self._numbered.append(report)

    def missed(self, report: UsageReport) -> None:
        """Keeps usage that no release carries."""
        self._lines_since = min(self._lines_since, report.ended_at)
        add_line(self._lines, report)

    def stored(self, serial: int) -> None:
        while self._numbered and self._numbered[0].serial <= serial:
            self._numbered.popleft()
        while self._batches and self._batches[0][0] <= serial:
            self._batches.popleft()

    def take_lines(self) -> list[UsageReport]:
        """Numbers the lines, which are about to be sent, unless too much waits for the store already."""
        if not self._lines or len(self._numbered) >= self.max_numbered:
            return []
        reports, self._lines = self._with_serials(), {}
        self._serial += len(reports)
        self._numbered += reports
        self._batches.append((self._serial, self._lines_since))
        self._lines_since = math.inf
        return reports

    def for_new_stream(self) -> list[UsageReport]:
        return list(self._numbered) + self.take_lines()

    def all(self) -> list[UsageReport]:
        """Gives everything, each line with the serial that it will get, so that a copy can stand for it."""
        return list(self._numbered) + self._with_serials()

    def take_over(self, reports: list[UsageReport]) -> None:
        """Starts with what `all` gave in a process that has ended."""
        self._numbered += reports

    def _with_serials(self) -> list[UsageReport]:
        return [
            replace(line, serial=self._serial + 1 + index) for index, line in enumerate(self._lines.values())
        ]
