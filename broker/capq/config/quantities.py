"""Durations and sizes, as people type them. Flags use this too, so it does not import pydantic."""

from __future__ import annotations

import re
from collections.abc import Iterable

MAX_QUANTITY_LENGTH = 40

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_QUANTITY = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*")


def any_case(words: Iterable[str]) -> str:
    """For JSON Schema, whose patterns have no flag to ignore case."""
    return "|".join("".join(f"[{c}{c.upper()}]" for c in word) for word in words if word)


def _pattern(units: Iterable[str]) -> str:
    number = r"\s*(\d+(\.\d*)?|\.\d+)\s*"
    return rf"^({number}|({number}({any_case(units)}))+\s*)$"


DURATION_PATTERN, SIZE_PATTERN = _pattern(_SECONDS), _pattern(_BYTES)


def seconds(text: str) -> float:
    return _quantity(text, _SECONDS, "a duration such as 500ms, 30s or 5m")


def size(text: str) -> int:
    return int(_quantity(text, _BYTES, "a size such as 64KiB, 32MiB or 1GiB"))


def _quantity(text: str, units: dict[str, float] | dict[str, int], expected: str) -> float:
    """Sums the parts of a text such as `1m30s`."""
    parts = _QUANTITY.findall(text.lower())
    ambiguous = len(parts) > 1 and not all(unit for _, unit in parts)
    if (
        not parts
        or ambiguous
        or len(text) > MAX_QUANTITY_LENGTH
        or _QUANTITY.sub("", text.lower())
        or any(u not in units for _, u in parts)
    ):
        raise ValueError(f"expected {expected}, not {text[:MAX_QUANTITY_LENGTH]!r}")
    return sum(float(number) * units[unit] for number, unit in parts)
