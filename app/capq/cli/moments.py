"""Times as people type and read them. All are Unix seconds, and the calendar is UTC's, as the store's is."""

from __future__ import annotations

import re
from datetime import UTC, datetime

from capq.config.quantities import seconds
from capq.limits.periods import DAY_S, LAST_TIME, start_of

NEVER = 0
EARLIEST = 1  # The broker takes 0 for a time that is left out.

# Each word's period, and whether it means the one before this.
_WORDS = {
    "today": ("day", False),
    "yesterday": ("day", True),
    "this-week": ("week", False),
    "last-week": ("week", True),
    "this-month": ("month", False),
    "last-month": ("month", True),
}
_LIKE_A_DATE = re.compile(r"\d{4}-|20\d\d(\d{4})?($|T)")  # 3600 is not meant as a year.
_YEAR_OR_DATE = re.compile(r"(\d{4})(?:-(\d\d?)(?:-(\d\d?))?)?")
_WEEKS = re.compile(r"(\d{1,9})w")


def past(text: str, now: float) -> int:
    """Reads an end of a span. A name stands for its period's start, and a duration for that long ago."""
    word = text.strip().lower().replace(" ", "-")
    if word in _WORDS:
        period, is_earlier = _WORDS[word]
        start = start_of(period, now)
        return start_of(period, start - 1) if is_earlier else start
    return _moment(text, now, -1, f"2027-01, 2027-01-04, 2027-01-04T09:00, 7d, 24h, {', '.join(_WORDS)}")


def expiry(text: str, now: float) -> int:
    """Reads when something ends. A duration counts from now."""
    if text.strip().lower() == "never":
        return NEVER
    return _moment(text, now, 1, "90d, 12h, 2027-06-30, 2027-06-30T18:00+02:00, never")


def shown(moment: int, form: str = "%Y-%m-%d %H:%M") -> str:
    return datetime.fromtimestamp(moment, UTC).strftime(form)


def _moment(text: str, now: float, direction: int, examples: str) -> int:
    text = text.strip()
    try:
        if _LIKE_A_DATE.match(text):
            moment = _date(text).timestamp()
        else:
            moment = now + direction * _duration_s(text.lower())
    except ValueError:
        raise ValueError(f"expected a time such as {examples} or now, not {text[:40]!r}") from None
    if moment > LAST_TIME:
        raise ValueError("expected a time before the year 9999")
    return max(EARLIEST, int(moment))


def _date(text: str) -> datetime:
    if parts := _YEAR_OR_DATE.fullmatch(text):
        year, month, day = map(int, parts.groups("1"))
        return datetime(year, month, day, tzinfo=UTC)
    date = datetime.fromisoformat(text.upper().removesuffix("UTC").rstrip())
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def _duration_s(text: str) -> float:
    if text == "now":
        return 0
    if weeks := _WEEKS.fullmatch(text):
        return int(weeks[1]) * 7 * DAY_S
    if not text[-1:].isalpha():  # Nobody means seconds by `--expires 90`.
        raise ValueError("it has no unit")
    return seconds(text)
