"""A tenant's rates, as buckets that refill with time."""

from __future__ import annotations

import math

from capq.protocol.enums import RefusalReason
from capq.protocol.messages import Refusal, TenantInfo


class RateBucket:
    """Holds an allowance. It goes below zero when a request outgrows its estimate, which delays the next."""

    def __init__(self, per_minute: float, size: float, now: float) -> None:
        self.per_minute = per_minute
        self.size = size
        self._level = size
        self._at = now

    def resize(self, per_minute: float, size: float, now: float) -> None:
        self.take(0, now)
        self.per_minute, self.size = per_minute, size

    def level(self, now: float) -> float:
        return min(self.size, self._level + (now - self._at) * self.per_minute / 60)

    def take(self, amount: float, now: float) -> None:
        """Takes an amount out. A negative one is a refund."""
        self._level, self._at = min(self.size, self.level(now) - amount), now

    def wait_s(self, amount: float, now: float) -> float:
        """Gives the time until the amount can be taken. One larger than the bucket can when that is full."""
        return max(0.0, min(amount, self.size) - self.level(now)) * 60 / self.per_minute

    def remaining(self, now: float) -> int:
        return max(0, math.floor(self.level(now)))


class Rates:
    """One tenant's buckets of requests and of tokens."""

    def __init__(self) -> None:
        self.requests: RateBucket | None = None
        self.tokens: RateBucket | None = None
        self._tenant = ""

    def configure(self, tenant: TenantInfo, now: float, share: float = 1.0) -> None:
        """Applies a tenant's rates, or a share of them. Its buckets keep their levels."""
        self._tenant = tenant.name
        self.requests = _resized(self.requests, tenant.requests_per_minute, tenant.request_burst, share, now)
        self.tokens = _resized(self.tokens, tenant.tokens_per_minute, tenant.token_burst, share, now)

    def take(self, requests: int, tokens: float, now: float) -> None:
        if self.requests:
            self.requests.take(requests, now)
        if self.tokens:
            self.tokens.take(tokens, now)

    def refusal(self, lease: int, tokens: float, now: float, kept: float = 0.0) -> Refusal | None:
        """Refuses a request of so many tokens, unless both buckets have room for it beside a `kept` part."""
        for_request_s = self.requests.wait_s(1 + kept * self.requests.size, now) if self.requests else 0.0
        for_tokens_s = self.tokens.wait_s(tokens + kept * self.tokens.size, now) if self.tokens else 0.0
        bucket, unit = (
            (self.requests, "requests") if for_request_s > for_tokens_s else (self.tokens, "tokens")
        )
        if not (bucket and (wait_s := max(for_request_s, for_tokens_s))):
            return None
        return self.limited(
            lease, f"is over its rate of {bucket.per_minute:.0f} {unit} a minute", wait_s, now
        )

    def limited(self, lease: int, cause: str, wait_s: float, now: float) -> Refusal:
        """Words a refusal, with the state of the buckets."""
        rates = {}
        for unit, bucket in (("requests", self.requests), ("tokens", self.tokens)):
            if bucket:
                rates[f"limit-{unit}"] = f"{bucket.per_minute:.0f}"
                rates[f"remaining-{unit}"] = str(bucket.remaining(now))
                rates[f"reset-{unit}"] = f"{bucket.wait_s(bucket.size, now):.3f}s"
        return Refusal(lease, RefusalReason.RATE_LIMITED, f"tenant {self._tenant!r} {cause}", wait_s, rates)


def _resized(bucket: RateBucket | None, rate: int, burst: int, share: float, now: float) -> RateBucket | None:
    if not rate:
        return None
    bucket = bucket or RateBucket(rate * share, (burst or rate) * share, now)
    bucket.resize(rate * share, (burst or rate) * share, now)
    return bucket
