"""Each tenant's limits, over all frontends.

A lease takes its estimate from the rates when it arrives, so that a queue cannot be filled beyond them. It
reserves its worst case of the budget when it starts. When it ends, both are given back, and its usage takes
their place. A lease is free if no engine took it, or if another lease follows it, so a request pays once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from msgspec.structs import replace

from capq.broker.core.fleet.members import Pool
from capq.broker.core.tenants.usage import UsageBook
from capq.config.tenants import TenantConfig
from capq.limits.budgets import Budget, Reservation
from capq.limits.prices import FREE, Price
from capq.limits.rates import Rates
from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.protocol.enums import Outcome
from capq.protocol.keys import key_of
from capq.protocol.messages import (
    BATCH_PRIORITY,
    PRIORITIES,
    Acquire,
    Refusal,
    Release,
    TenantInfo,
    UsageReport,
)
from capq.protocol.usage import ASSUMED_OUTPUT_TOKENS, assumed_output

OUTPUT_LEARNING: Final = 0.1
KEPT_FROM_BATCH: Final = 0.5


@dataclass(slots=True)
class UsageTotals:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Charge:
    """What one lease costs its tenant. It is an estimate until the lease has ended."""

    def __init__(self, account: Account, acquire: Acquire, price: Price) -> None:
        self.account = account
        self.prompt_tokens: float = acquire.prompt_bytes / BYTES_PER_TOKEN
        self.output_tokens = assumed_output(acquire, account.usual_output_tokens)
        self.price = price
        self.reservation: Reservation | None = None
        self.cached_share = 0.0  # of its prompt, as placement expects
        self.work_counted = 0.0  # towards its tenant's turn
        self.had_rivals = False  # another tenant waited when it was granted

    @property
    def needs_reservation(self) -> bool:
        return not self.reservation and self.account.budget.covers(self.price)

    def reserve(self, acquire: Acquire, context_length: int) -> None:
        if self.needs_reservation:
            self.reservation = self.account.budget.reserve(acquire, self.price, context_length)


class Account:
    """One tenant's rates, budget and open charges, and its usage since the broker started."""

    def __init__(self, name: str, settings: TenantConfig, budget: Budget) -> None:
        self.name = name
        self.settings = settings
        self.rates = Rates()
        self.budget = budget
        self.open: set[Charge] = set()
        self.usage: dict[str, UsageTotals] = {}  # by model
        self.rate_limited = 0
        self.usual_output_tokens = float(ASSUMED_OUTPUT_TOKENS)

    def may_use(self, pool: Pool) -> bool:
        """Says whether it may use a pool. A caller with no tenant has the secret, and may use any."""
        named = self.settings.pools
        return pool.name in named if named else not (pool.settings.provider and self.name)

    def refusal(self, acquire: Acquire, charge: Charge, now: float) -> Refusal | None:
        if acquire.is_retry:
            return None  # it was admitted once, and the refund of its last try may still be on its way
        # The class `batch` leaves half of each limit to the tenant's other requests.
        kept = KEPT_FROM_BATCH if acquire.priority == BATCH_PRIORITY else 0.0
        most = math.ceil((self.settings.max_concurrent or 0) * (1 - kept))
        if most and len(self.open) >= most:
            cause = f"has {most} requests open, which is its limit{' for the class batch' * (kept > 0)}"
            refusal: Refusal | None = self.rates.limited(acquire.lease, cause, 0.0, now)
        else:
            refusal = self.rates.refusal(
                acquire.lease, charge.prompt_tokens + charge.output_tokens, now, kept
            )
        if refusal and not kept:
            self.rate_limited += 1
        return refusal

    def take(self, charge: Charge, now: float) -> None:
        self.open.add(charge)
        self.rates.take(1, charge.prompt_tokens + charge.output_tokens, now)

    def refund(self, charge: Charge, now: float) -> None:
        self._close(charge, 0)
        self.rates.take(-1, -charge.prompt_tokens - charge.output_tokens, now)
        charge.prompt_tokens = charge.output_tokens = 0.0

    def settle(
        self, charge: Charge, acquire: Acquire, release: Release, report: UsageReport, now: float
    ) -> None:
        """Puts a lease's usage in the place of its estimate."""
        self._close(charge, release.prompt_tokens)
        estimate = charge.prompt_tokens + charge.output_tokens
        charge.prompt_tokens, charge.output_tokens = float(report.prompt_tokens), float(report.output_tokens)
        if report.cached_tokens:
            charge.cached_share = report.cached_tokens / charge.prompt_tokens
        if release.output_tokens and release.outcome is Outcome.SERVED:
            each = release.output_tokens / (acquire.sequences or 1)
            self.usual_output_tokens += OUTPUT_LEARNING * (each - self.usual_output_tokens)
        self.rates.take(0, charge.prompt_tokens + charge.output_tokens - estimate, now)
        self.count(report)

    def pay(self, report: UsageReport, now: float) -> None:
        """Takes from its buckets for requests that no lease has paid for."""
        tokens, requests = report.prompt_tokens + report.output_tokens, max(1, report.requests)
        for bucket, amount in ((self.rates.requests, report.requests), (self.rates.tokens, tokens)):
            if bucket:
                # They may be those of an hour, so they leave no more debt than one request could.
                bucket.take(min(amount, max(0.0, bucket.level(now)) + amount / requests), now)

    def count(self, report: UsageReport) -> None:
        if (usage := self.usage.get(report.model)) is None:
            usage = self.usage[report.model] = UsageTotals()
        usage.requests += report.requests
        usage.prompt_tokens += report.prompt_tokens
        usage.cached_tokens += report.cached_tokens
        usage.output_tokens += report.output_tokens

    def _close(self, charge: Charge, prompt_tokens: int) -> None:
        self.open.remove(charge)
        if charge.reservation:
            self.budget.free(charge.reservation, prompt_tokens)


class Tenants:
    """Holds the accounts, and the book of usage."""

    def __init__(self, book: UsageBook) -> None:
        self.book = book
        self.accounts: dict[str, Account] = {}  # It is empty if no key is needed.
        self.infos: dict[str, TenantInfo] = {}  # What frontends need to know.
        self.lacks_some = False  # The store may have further tenants.

    def estimate(self, account: Account, acquire: Acquire, pool: Pool | None) -> Charge:
        prices = self.book.prices
        return Charge(account, acquire, prices.of(served_model(acquire, pool)) if prices.listed else FREE)

    def count_report(self, session_id: str, told: UsageReport, now: float, *, has_recovered: bool) -> None:
        """Counts the usage that a frontend reports without a lease. A new broker's buckets start full."""
        if not self.book.is_new(session_id, told.serial):
            return
        latest = now + self.book.unix_offset
        report = replace(told, ended_at=told.ended_at if 0 < told.ended_at < latest else latest)
        self.book.add(session_id, report)
        if not report.was_released and (account := self.accounts.get(report.tenant)):
            account.count(report)
            if has_recovered:
                account.pay(report, now)

    def configure(self, settings: Mapping[str, TenantConfig], now: float) -> None:
        """Applies the settings. Tenants that stay keep their buckets."""
        # Callers that hold the broker's own secret may name no tenant. They take turns as one.
        everyone = {**settings, "": TenantConfig()} if settings else {}
        accounts, infos = self.accounts, self.infos
        self.accounts, self.infos = {}, {}
        for name, own in everyone.items():
            account = self.accounts[name] = accounts.get(name) or Account(
                name, own, self.book.budget_of(name)
            )
            info = infos.get(name)
            if not info or account.settings is not own:
                account.settings, info = own, _info(name, own)
                account.rates.configure(info, now)
                account.budget.configure(info)
                self.book.changed_budgets[account.budget] = None
            if name:
                self.infos[name] = info


def served_model(acquire: Acquire, pool: Pool | None) -> str:
    if not pool:
        return acquire.model
    return pool.models.served_as(acquire.model, is_elsewhere=acquire.to_fallback or pool.settings.provider)


def _info(name: str, settings: TenantConfig) -> TenantInfo:
    info = TenantInfo(
        name=name,
        key_hashes=settings.all_key_hashes,
        pools=settings.pools,
        models=settings.models,
        priority=PRIORITIES[settings.priority],
        max_priority=PRIORITIES[settings.max_priority or settings.priority],
        cache_salt=key_of(settings.cache_salt or f"\0{name}"),
        max_concurrent=settings.max_concurrent or 0,
        requests_per_minute=settings.requests_per_minute or 0,
        request_burst=settings.request_burst or 0,
        tokens_per_minute=settings.tokens_per_minute or 0,
        token_burst=settings.token_burst or 0,
    )
    if budget := settings.budget:
        info.budget_per, info.budget_is_money = budget.per, budget.tokens is None
        info.budget = float(budget.tokens or budget.spend or 0)
    return info
