"""Hours, days, weeks and months in UTC, as Unix seconds. A week starts on Monday."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Final

HOUR_S: Final = 3600
DAY_S: Final = 24 * HOUR_S
LAST_TIME: Final = 253_370_764_800  # The start of the year 9999.

_LONGEST_S: Final = {"hour": HOUR_S, "day": DAY_S, "week": 7 * DAY_S, "month": 31 * DAY_S}
_FIRST_MONDAY: Final = 4 * DAY_S


def start_of(period: str, at: float) -> int:
    """Gives the start of the hour, day, week or month in which a moment lies."""
    second = int(at)
    if period == "month":
        return start_of("day", at) - (datetime.fromtimestamp(second, UTC).day - 1) * DAY_S
    return second - (second - _FIRST_MONDAY) % _LONGEST_S[period]


def end_of(period: str, at: float) -> int:
    return start_of(period, start_of(period, at) + _LONGEST_S[period])


def date_of(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).date().isoformat()
