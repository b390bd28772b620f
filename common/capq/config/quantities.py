"""Counts, durations and sizes. The CLI's flags use this module too, so it avoids pydantic's slow import."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

MAX_COUNT = 10_000_000
MAX_QUANTITY_LENGTH = 40

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_PART = re.compile(r"([\d.]+)\s*([a-z]*)")


def any_case(words: Iterable[str]) -> str:
    """Builds a pattern that matches the words in any case. JSON Schema's patterns have no flag for that."""
    return "|".join("".join(f"[{c}{c.upper()}]" for c in word) for word in words if word)


def _pattern(units: Iterable[str]) -> str:
    number = r"\s*(\d+(\.\d*)?|\.\d+)\s*"
    return rf"^({number}|({number}({any_case(units)}))+\s*)$"


DURATION_PATTERN, SIZE_PATTERN = _pattern(_SECONDS), _pattern(_BYTES)


def seconds(text: str) -> float:
    return _quantity(text, DURATION_PATTERN, _SECONDS, "a duration such as 500ms, 30s or 5m")


def size(text: str) -> int:
    return int(_quantity(text, SIZE_PATTERN, _BYTES, "a size such as 64KiB, 32MiB or 1GiB"))


def _quantity(text: str, pattern: str, units: Mapping[str, float], expected: str) -> float:
    """Sums the parts of a text such as `1m30s`."""
    if len(text) > MAX_QUANTITY_LENGTH or not re.match(pattern, text):
        raise ValueError(f"expected {expected}, not {text[:MAX_QUANTITY_LENGTH]!r}")
    return sum(float(number) * units[unit] for number, unit in _PART.findall(text.lower()))
