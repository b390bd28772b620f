"""Reads a few series from an engine's page of metrics."""

from __future__ import annotations

from functools import lru_cache

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

KEPT_LINES = 8192  # Most lines are as they were at the last read, and an idle engine's all are.
MAX_KEPT_LINE_LENGTH = 2048


class Metrics:
    """Parses only the series that it is asked for, since a whole page takes milliseconds."""

    def __init__(self, page: bytes) -> None:
        self._text = f"\n{page.decode()}\n"

    def samples(self, name: str, **labels: str) -> list[Sample]:
        text, lines, end = self._text, [], 0
        while (start := text.find(f"\n{name}", end)) >= 0:
            end = text.index("\n", start + 1)
            lines.append(text[start:end])
        parsed = (each for line in lines for each in _samples_in(line))
        return [each for each in parsed if each.name == name and labels.items() <= each.labels.items()]

    def values(self, name: str, **labels: str) -> list[float]:
        return [sample.value for sample in self.samples(name, **labels)]

    def counts(self, name: str, **labels: str) -> tuple[int, ...]:
        return tuple(map(int, self.values(name, **labels)))

    def total(self, name: str, **labels: str) -> int | None:
        """Sums a series over its labels. Gives None if the page lacks it."""
        counts = self.counts(name, **labels)
        return sum(counts) if counts else None


def _samples_in(line: str) -> list[Sample]:
    return _parse(line) if len(line) > MAX_KEPT_LINE_LENGTH else _parse_once(line)


def _parse(line: str) -> list[Sample]:
    return [each for family in text_string_to_metric_families(line) for each in family.samples]


_parse_once = lru_cache(KEPT_LINES)(_parse)
