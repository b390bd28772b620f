"""Keeps tenants to this worker's share of their rates and budgets, while it is out of touch with the broker.

A request that is over the share waits, as it does for a slot. It is refused only if this worker knows that
its tenant is over the whole limit.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final

from capq.limits.budgets import Budget, Reservation
from capq.limits.rates import Rates
from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.protocol.messages import RESUMING_PRIORITY, Acquire, Refusal, Spending, TenantInfo, UsageReport
from capq.protocol.usage import assumed_output
from capq.session.routes import RouteTable

_UNTOLD: Final = (0.0, 0.0)


class _TenantShare:
    def __init__(self, name: str) -> None:
        self.info = TenantInfo(name)
        self.whole_rates, self.rates = Rates(), Rates()
        self.whole_budget, self.budget = Budget(name), Budget(name)
        self.running: dict[int, Reservation | None] = {}  # By lease.
        self.is_current = False  # Its budgets are those of this absence of the broker.


class OwnLimits:
    """Counts each tenant's use between `start` and `stop`. It costs nothing while the broker decides."""

    def __init__(self, routes: RouteTable) -> None:
        self.is_started = False
        self.unix_offset = 0.0  # From the session's clock to Unix time.
        self._routes = routes
        self._workers = 1
        self._spent: dict[str, tuple[float, float]] = {}  # By tenant, with the time at which it was told.
        self._shares: dict[str, _TenantShare] = {}

    def told(self, spending: Spending, now: float) -> None:
        self._workers = max(1, spending.workers)
        for name, spent in spending.spent.items():
            self._spent[name] = spent, now + self.unix_offset

    def start(self, running: Iterable[Acquire], unstored: Iterable[UsageReport], now: float) -> None:
        """Begins with what runs, and with the usage that the broker's last figures may have lacked.

        Its share pays for all of that. Towards a refusal it counts only what those figures surely lacked.
        """
        self.is_started = True
        for acquire in running:
            if share := self._share_of(acquire.tenant, now):
                share.running[acquire.lease] = self._reserve(share, acquire)
        for report in unstored:
            if share := self._share_of(report.tenant, now):
                self._spend(share.budget, report)
                if report.ended_at > self._spent.get(report.tenant, _UNTOLD)[1] and not report.was_released:
                    self._spend(share.whole_budget, report)

    def stop(self) -> None:
        """Keeps the levels of the buckets, or a broker that comes and goes would refill them each time."""
        self.is_started = False
        self._shares = {name: each for name, each in self._shares.items() if name in self._routes.tenants}
        for share in self._shares.values():
            share.is_current, share.running = False, {}

    def admit(self, acquire: Acquire, now: float) -> Refusal | None:
        """Charges a request that has just arrived, or refuses it."""
        share = None if acquire.is_retry else self._share_of(acquire.tenant, now)
        if share is None:
            return None
        if not (refusal := share.whole_rates.refusal(acquire.lease, _estimate(acquire), now)):
            share.whole_rates.take(1, _estimate(acquire), now)
        return refusal

    def over_budget(self, acquire: Acquire, now: float) -> Refusal | None:
        share = self._share_of(acquire.tenant, now)
        if share and share.whole_budget.is_known and self._needs_budget(share, acquire):
            return share.whole_budget.refusal(acquire.lease, now + self.unix_offset)
        return None

    def has_room(self, acquire: Acquire, now: float) -> bool:
        if not (share := self._share_of(acquire.tenant, now)):
            return True
        if self._needs_budget(share, acquire) and not share.budget.has_room(now + self.unix_offset):
            return False
        most = share.info.max_concurrent
        is_full = most > 0 and len(share.running) >= max(1, most // self._workers)
        return acquire.is_retry or not (is_full or share.rates.refusal(0, _estimate(acquire), now))

    def started(self, acquire: Acquire, now: float) -> None:
        if share := self._share_of(acquire.tenant, now):
            share.running[acquire.lease] = self._reserve(share, acquire)
            share.rates.take(1, _estimate(acquire), now)

    def ended(self, acquire: Acquire, report: UsageReport | None, now: float) -> None:
        """Puts a request's usage in the place of its estimate. Without a report it was free."""
        if not (share := self._share_of(acquire.tenant, now)):
            return
        if reservation := share.running.pop(acquire.lease, None):
            share.budget.free(reservation, report.prompt_tokens if report else 0)
        tokens = report.prompt_tokens + report.output_tokens if report else 0
        share.rates.take(0 if report else -1, tokens - _estimate(acquire), now)
        if report:
            share.whole_rates.take(0, tokens - _estimate(acquire), now)
            self.paid(report, now)

    def paid(self, report: UsageReport, now: float) -> None:
        if share := self._share_of(report.tenant, now):
            self._spend(share.whole_budget, report)
            self._spend(share.budget, report)

    def _share_of(self, name: str, now: float) -> _TenantShare | None:
        info = self._routes.tenants.get(name)
        if not info or not (
            info.requests_per_minute or info.tokens_per_minute or info.max_concurrent or info.budget_per
        ):
            return None
        if (share := self._shares.get(name)) is None:
            share = self._shares[name] = _TenantShare(name)
        if not share.is_current:
            share.is_current, share.info = True, info
            share.whole_rates.configure(info, now)
            share.rates.configure(info, now, 1 / self._workers)
            share.whole_budget, share.budget = (
                self._part_of_budget(info, 1),
                self._part_of_budget(info, self._workers),
            )
        return share

    def _part_of_budget(self, info: TenantInfo, parts: int) -> Budget:
        budget = Budget(info.name)
        budget.configure(info)
        spent, told_at = self._spent.get(info.name, _UNTOLD)
        budget.limit, budget.is_known = budget.limit / parts, info.name in self._spent
        budget.add(spent / parts, spent / parts, told_at)
        return budget

    def _needs_budget(self, share: _TenantShare, acquire: Acquire) -> bool:
        price = self._routes.prices.of(self._routes.served_model(acquire))
        return share.budget.covers(price) and acquire.priority != RESUMING_PRIORITY

    def _reserve(self, share: _TenantShare, acquire: Acquire) -> Reservation | None:
        price = self._routes.prices.of(self._routes.served_model(acquire))
        return share.budget.reserve(acquire, price, 0) if share.budget.covers(price) else None

    def _spend(self, budget: Budget, report: UsageReport) -> None:
        spend = self._routes.prices.of(report.model).of(report)
        budget.add(report.prompt_tokens + report.output_tokens, spend, report.ended_at)


def _estimate(acquire: Acquire) -> float:
    return acquire.prompt_bytes / BYTES_PER_TOKEN + assumed_output(acquire)
