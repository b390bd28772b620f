"""Writes metrics in Prometheus's text format.

prometheus_client checks and escapes the names and labels of each line anew, which would be most of the time
that the scrape of a large fleet takes. Here a subject's labels are written once for all its families.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

from capq.broker.core import BOUNDS_S

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
SUBJECTS_AT_ONCE = 200

_BOUNDS = [*map(str, BOUNDS_S), "+Inf"]

Subjects = list[tuple[str, Any]]
"""The things that are measured, each after the text of its labels."""


class Family(NamedTuple):
    """One metric, which has a series for each subject."""

    name: str
    meaning: str
    subjects: Subjects
    value: Callable[[Any], Any]  # It gives a number, a `Histogram`, or a summary's count and sum.
    kind: Literal["histogram", "summary"] | None = None  # Else a counter or a gauge, by its name.


def labelled(names: Sequence[str], subjects: Iterable[tuple[Sequence[str], Any]]) -> Subjects:
    """Turns the values that each subject has for these names into the text of its labels."""
    template = ",".join(f'{name}="{{{names.index(name)}}}"' for name in sorted(names))
    return [(template.format(*map(_escaped, values)), subject) for values, subject in subjects]


def pieces_of(family: Family) -> Iterator[bytes]:
    """Yields a family's text, for a few subjects at a time."""
    name, meaning, subjects, value, kind = family
    write = _histogram if kind == "histogram" else _summary if kind == "summary" else _line
    shown_kind = kind or ("counter" if name.endswith("_total") else "gauge")
    heading = f"# HELP {name} {meaning}\n# TYPE {name} {shown_kind}\n"
    for start in range(0, len(subjects) or 1, SUBJECTS_AT_ONCE):
        some = subjects[start : start + SUBJECTS_AT_ONCE]
        lines = "".join([write(name, labels, value(subject)) for labels, subject in some])
        yield (lines if start else heading + lines).encode()


def _line(name: str, labels: str, number: Any) -> str:
    return f"{name}{{{labels}}} {float(number)}\n" if labels else f"{name} {float(number)}\n"


def _summary(name: str, labels: str, count_and_sum: Any) -> str:
    count, total = count_and_sum
    return _line(f"{name}_count", labels, count) + _line(f"{name}_sum", labels, total)


def _histogram(name: str, labels: str, histogram: Any) -> str:
    buckets = zip(_BOUNDS, accumulate(histogram.counts), strict=True)
    lines = [f'{name}_bucket{{le="{bound}",{labels}}} {float(count)}\n' for bound, count in buckets]
    return "".join(lines) + _summary(name, labels, (sum(histogram.counts), histogram.sum_s))


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
