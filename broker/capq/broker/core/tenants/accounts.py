"""Each tenant's limits and usage, over all frontends.

A lease reserves its estimate when it arrives, so that a queue cannot be filled beyond the rate. When it
ends, that is given back. What is then counted in the tenant's usage is taken from its buckets too, so the two
agree. A lease is free if no engine took it, or if another lease follows it. So a request is paid for once.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from capq.broker.core.fleet.members import Pool
from capq.broker.core.tenants.rates import RateBucket
from capq.config.tenants import TenantConfig
from capq.protocol.acquires import BYTES_PER_TOKEN, is_free
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.keys import key_of
from capq.protocol.messages import PRIORITIES, Acquire, Refusal, Release, TenantInfo, UsageReport

FIRST_OUTPUT_TOKENS: Final = 256.0  # the estimate of an answer, until the tenant has had some
OUTPUT_LEARNING: Final = 0.1
MAX_MODELS: Final = 1000  # with their own line of usage, for each tenant
OTHER_MODELS: Final = ""
MAX_SESSIONS_REMEMBERED: Final = 20_000


@dataclass(slots=True)
class UsageTotals:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Charge:
    """What one lease costs its tenant. It is an estimate until the lease has ended."""

    def __init__(
        self,
        account: Account,
        prompt_tokens: float,
        output_tokens: float,
        sequences: int = 1,
        is_retry: bool = False,
    ) -> None:
        self.account = account
        self.prompt_tokens = prompt_tokens
        self.output_tokens = output_tokens
        self.sequences = sequences
        self.is_retry = is_retry
        self.cached_share = 0.0  # of its prompt, as placement expects
        self.work_counted = 0.0  # towards its tenant's turn
        self.had_rivals = False  # another tenant waited when it was granted


@dataclass(eq=False)
class Account:
    """One tenant's buckets, open charges and usage."""

    name: str
    settings: TenantConfig
    requests: RateBucket | None = None
    tokens: RateBucket | None = None
    open: set[Charge] = field(default_factory=set)
    usage: dict[str, UsageTotals] = field(default_factory=dict)  # by model
    rate_limited: int = 0
    usual_output_tokens: float = FIRST_OUTPUT_TOKENS

    def configure(self, settings: TenantConfig, now: float) -> None:
        self.settings = settings
        self.requests = _resized(self.requests, settings.requests_per_minute, settings.request_burst, now)
        self.tokens = _resized(self.tokens, settings.tokens_per_minute, settings.token_burst, now)

    def may_use(self, pool: Pool) -> bool:
        """Callers that name no tenant hold the broker's own secret, so they may use a provider too."""
        named = self.settings.pools
        return pool.name in named if named else not (pool.settings.provider and self.name)

    def estimate(self, acquire: Acquire) -> Charge:
        """Estimates a request's cost. `max_tokens` is only a cap, since clients set it far too high."""
        output = min(self.usual_output_tokens, acquire.max_tokens or math.inf) if acquire.generates else 0
        output *= acquire.sequences or 1
        return Charge(
            self,
            acquire.prompt_bytes / BYTES_PER_TOKEN,
            output,
            acquire.sequences or 1,
            is_retry=acquire.is_retry,
        )

    def refusal(self, lease: int, charge: Charge, now: float) -> Refusal | None:
        if charge.is_retry:
            return None  # it was admitted once, and the refund of its last try may still be on its way
        most = self.settings.max_concurrent
        if most and len(self.open) >= most:
            return self._rate_limited(lease, f"has {most} requests open, which is its limit", 0.0, now)
        for_request_s = self.requests.wait_s(1, now) if self.requests else 0.0
        for_tokens_s = (
            self.tokens.wait_s(charge.prompt_tokens + charge.output_tokens, now) if self.tokens else 0.0
        )
        bucket, unit = (
            (self.requests, "requests") if for_request_s > for_tokens_s else (self.tokens, "tokens")
        )
        if not (bucket and (wait_s := max(for_request_s, for_tokens_s))):
            return None
        return self._rate_limited(
            lease, f"is over its rate of {bucket.per_minute} {unit} a minute", wait_s, now
        )

    def reserve(self, charge: Charge, now: float) -> None:
        self.open.add(charge)
        self._take(1, charge.prompt_tokens + charge.output_tokens, now)

    def refund(self, charge: Charge, now: float) -> None:
        self.open.remove(charge)
        self._take(-1, -charge.prompt_tokens - charge.output_tokens, now)
        charge.prompt_tokens = charge.output_tokens = 0.0

    def pay(self, report: UsageReport, now: float) -> None:
        """Takes from its buckets for requests that no lease has paid for."""
        tokens, requests = report.prompt_tokens + report.output_tokens, max(1, report.requests)
        for bucket, amount in ((self.requests, report.requests), (self.tokens, tokens)):
            if bucket:
                # They may be those of an hour, so they leave no more debt than one request could.
                bucket.take(min(amount, max(0.0, bucket.level(now)) + amount / requests), now)

    def settle(self, charge: Charge, model: str, release: Release, now: float) -> None:
        """Corrects the charge from the engine's usage or what was streamed. Else the estimate stands."""
        if is_free(release):
            self.refund(charge, now)
            return
        self.open.remove(charge)
        reserved = charge.prompt_tokens + charge.output_tokens
        charge.prompt_tokens = release.prompt_tokens or charge.prompt_tokens
        if release.cached_tokens:
            charge.cached_share = min(1.0, release.cached_tokens / max(1.0, charge.prompt_tokens))
        if release.prompt_tokens or release.output_tokens or release.outcome is not Outcome.SERVED:
            charge.output_tokens = float(release.output_tokens)
        if release.output_tokens and release.outcome is Outcome.SERVED:
            each = release.output_tokens / charge.sequences
            self.usual_output_tokens += OUTPUT_LEARNING * (each - self.usual_output_tokens)
        self._take(0, charge.prompt_tokens + charge.output_tokens - reserved, now)
        self.count(model, 1, round(charge.prompt_tokens), release.cached_tokens, round(charge.output_tokens))

    def count(self, model: str, requests: int, prompt: int, cached: int, output: int) -> None:
        if (usage := self.usage.get(model)) is None:
            usage = self.usage.setdefault(
                model if len(self.usage) < MAX_MODELS else OTHER_MODELS, UsageTotals()
            )
        usage.requests += requests
        usage.prompt_tokens += prompt
        usage.cached_tokens += cached
        usage.output_tokens += output

    def _take(self, requests: int, tokens: float, now: float) -> None:
        if self.requests:
            self.requests.take(requests, now)
        if self.tokens:
            self.tokens.take(tokens, now)

    def _rate_limited(self, lease: int, cause: str, wait_s: float, now: float) -> Refusal:
        self.rate_limited += 1
        rates = {}
        for unit, bucket in (("requests", self.requests), ("tokens", self.tokens)):
            if bucket:
                rates[f"limit-{unit}"] = str(bucket.per_minute)
                rates[f"remaining-{unit}"] = str(bucket.remaining(now))
                rates[f"reset-{unit}"] = f"{bucket.wait_s(bucket.size, now):.3f}s"
        return Refusal(lease, RefusalReason.RATE_LIMITED, f"tenant {self.name!r} {cause}", wait_s, rates)


class Tenants:
    """Holds the accounts, and sees that no usage is counted twice."""

    def __init__(self) -> None:
        self._serials: OrderedDict[str, int] = OrderedDict()  # By session. They outlast a session's expiry.
        self.accounts: dict[str, Account] = {}  # It is empty if no key is needed.
        self.infos: dict[str, TenantInfo] = {}  # What frontends need to know.

    def note_serial(self, session_id: str, serial: int) -> bool:
        """Notes a session's `Release.serial`, and says whether that is the first time."""
        if serial <= self._serials.get(session_id, 0):
            return False
        self._serials[session_id] = serial
        self._serials.move_to_end(session_id)
        if len(self._serials) > MAX_SESSIONS_REMEMBERED:
            self._serials.popitem(last=False)
        return True

    def count_usage(
        self, session_id: str, report: UsageReport, pool: Pool | None, now: float, *, has_recovered: bool
    ) -> None:
        """Counts the usage that a frontend reports without a lease. A new broker's buckets start full."""
        if self.note_serial(session_id, report.serial) and (account := self.accounts.get(report.tenant)):
            was_answered = report.output_tokens > 0
            model = pool.usage_model(report.model, was_answered=was_answered) if pool else OTHER_MODELS
            account.count(
                model, report.requests, report.prompt_tokens, report.cached_tokens, report.output_tokens
            )
            if has_recovered:
                account.pay(report, now)

    def configure(self, settings: Mapping[str, TenantConfig], now: float) -> None:
        """Applies the settings. Tenants that stay keep their buckets."""
        # Callers that hold the broker's own secret may name no tenant. They take turns as one.
        everyone = {**settings, "": TenantConfig()} if settings else {}
        self.accounts = {
            name: self.accounts.get(name) or Account(name, each) for name, each in everyone.items()
        }
        for name, account in self.accounts.items():
            account.configure(everyone[name], now)
        self.infos = {name: _info(name, each) for name, each in settings.items()}


def _resized(
    bucket: RateBucket | None, per_minute: int | None, burst: int | None, now: float
) -> RateBucket | None:
    if per_minute is None:
        return None
    if bucket is None:
        return RateBucket(per_minute, burst or per_minute, now)
    bucket.resize(per_minute, burst or per_minute, now)
    return bucket


def _info(name: str, settings: TenantConfig) -> TenantInfo:
    return TenantInfo(
        name=name,
        key_hashes=settings.all_key_hashes,
        pools=settings.pools,
        models=settings.models,
        priority=PRIORITIES[settings.priority],
        max_priority=PRIORITIES[settings.max_priority or settings.priority],
        cache_salt=key_of(settings.cache_salt or f"\0{name}"),
        max_concurrent=settings.max_concurrent or 0,
    )
