"""Reads what a provider's answer says of its rates, its credit and its key."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Final

from capq.apis.answer import Answer
from capq.protocol.messages import ProviderLimits

USUAL_PAUSE_S: Final = 1.0  # After a 429 that names none.

_NO_CREDIT_CODE: Final = re.compile(
    r"insufficient_quota|credit_balance|spend_limit|billing_(error|hard_limit)"
)
_NO_CREDIT_WORDS: Final = "Your credit balance is too low"  # Anthropic has no code for it.
_DURATION: Final = re.compile(r"(?:([\d.]+)h)?(?:([\d.]+)m(?!s))?(?:([\d.]+)s)?(?:([\d.]+)ms)?")
_EPOCH_FROM_S: Final = 1e9  # A larger number is a time, and not a span.


def limits_in(status: int, fields: dict[bytes, bytes], answer: Answer, now: float) -> ProviderLimits:
    """`fields` are the answer's headers, and `now` is in seconds since the epoch."""
    limits, meant = ProviderLimits(), answer.error_status if status < 300 else status
    limits.requests_left, limits.requests_reset_s = _quota(fields, [b"requests"], now)
    limits.tokens_left, limits.tokens_reset_s = _quota(fields, [b"tokens", b"input-tokens"], now)
    if meant < 400:
        return limits
    pause_s = _number(fields.get(b"retry-after-ms")) / 1000
    pause_s = pause_s if pause_s > 0 else _seconds_until(fields.get(b"retry-after"), now)
    # A message may quote the request, whose words must not shut a provider for everybody.
    says_so = _NO_CREDIT_CODE.search(answer.error_code) or answer.error_message.startswith(_NO_CREDIT_WORDS)
    limits.has_no_credit = bool(says_so) or (meant == 402 and not pause_s)
    limits.refuses_key = meant == 401
    if not limits.has_no_credit and meant in (402, 429, 503, 529):
        limits.retry_after_s = pause_s or (USUAL_PAUSE_S if meant == 429 else 0.0)
    return limits


def _quota(fields: dict[bytes, bytes], units: list[bytes], now: float) -> tuple[float, float]:
    """Gives what is left of the first unit that it tells of, and the seconds until that is reset."""
    for unit in units:
        for pattern in (b"x-ratelimit-%%b-%b" % unit, b"anthropic-ratelimit-%b-%%b" % unit):
            left, reset_s = _number(fields.get(pattern % b"remaining")), 0.0
            if left >= 0 and (reset_s := _seconds_until(fields.get(pattern % b"reset"), now)):
                return left, reset_s
    return 0.0, 0.0


def _number(value: bytes | None) -> float:
    """Gives -1, as Azure does, for what is not told."""
    with suppress(ValueError):
        if value and math.isfinite(number := float(value)):
            return number
    return -1.0


def _seconds_until(value: bytes | None, now: float) -> float:
    """Reads `12`, `6m0s`, or a time in any of the usual forms. It gives 0 for the past, and for nonsense."""
    if not value:
        return 0.0
    if (number := _number(value)) >= 0:
        at = number / 1000 if number > 1000 * _EPOCH_FROM_S else number
        return max(0.0, at - now) if at > _EPOCH_FROM_S else number
    text = value.decode("latin-1")
    with suppress(ValueError, OverflowError):
        if span := _DURATION.fullmatch(text):
            hours, minutes, seconds, milliseconds = [float(each or 0) for each in span.groups()]
            return 3600 * hours + 60 * minutes + seconds + milliseconds / 1000
        moment = datetime.fromisoformat(text) if text[0].isdigit() else parsedate_to_datetime(text)
        return max(0.0, moment.timestamp() - now)
    return 0.0
