"""Copies of the tenants: what each does in one pool, and in the whole fleet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from capq.broker.core.fleet.members import Pool, TenantCounts
from capq.broker.core.fleet.registry import Fleet
from capq.broker.core.tenants.accounts import Tenants, UsageTotals
from capq.broker.core.tenants.usage import OTHER_MODELS
from capq.broker.core.views.batch_load import BatchLoad
from capq.broker.core.views.shapes import BudgetView, TenantView
from capq.broker.core.waiting import WaitingLeases
from capq.limits.budgets import Budget


class TenantViews:
    def __init__(self, fleet: Fleet, tenants: Tenants, waiting: WaitingLeases) -> None:
        self._fleet = fleet
        self._tenants = tenants
        self._waiting = waiting

    def in_pool(self, pool: Pool, held: dict[str, int], at: float) -> list[TenantView]:
        """Lists the tenants that have used a pool or wait in it. Their usage is not by model."""
        queue, accounts, views = self._waiting.queues.get(pool), self._tenants.accounts, []
        batch = BatchLoad(pool, self._waiting.batch_queues.get(pool))
        groups = queue.groups.values() if queue else ()
        waiting = {each.name: lane.standing.waiting for g in groups for each, lane in g.lanes.items() if each}
        for name in {**pool.tenants, **waiting, **batch.waiting}:
            if account := accounts.get(name):
                counts = pool.tenants.get(name) or TenantCounts()
                usage = {
                    OTHER_MODELS: UsageTotals(counts.requests, counts.prompt_tokens, counts.cached_tokens)
                }
                its_batch = batch.in_flight[name], batch.waiting[name]
                load = counts.in_flight - its_batch[0], waiting.get(name, 0)
                is_held = name in held and held[name] >= load[1]
                budget = _of_budget(account.budget, at) if is_held else None
                figures = account.settings.weight, *load, *its_batch, counts.rate_limited
                views.append(TenantView((pool, name), name, *figures, usage, budget))
        return views

    def _has_priced_model(self) -> bool:
        """Says whether any model that is served has a price. A pool may serve more than it lists."""
        prices = self._tenants.book.prices
        for pool in self._fleet.pools.values():
            names = list(pool.models.listed)
            if not names or pool.settings.provider or pool.settings.fallback:
                names += [each.model for each in prices.listed]
            if not all(prices.of(name).is_free for name in names):
                return True
        return False

    def in_fleet(self, now: float) -> list[TenantView]:
        """Lists the tenants. The account of callers that name no tenant is left out until it is used."""
        queues, views = [queue for queue in self._waiting.queues.values() if queue.waiting], []
        has_priced_model = cache(self._has_priced_model)
        batch_in_flight, batch_waiting = Counter[str](), Counter[str]()
        for pool in self._fleet.pools.values():
            batch = BatchLoad(pool, self._waiting.batch_queues.get(pool))
            batch_in_flight.update(batch.in_flight)
            batch_waiting.update(batch.waiting)
        for account in self._tenants.accounts.values():
            if account.name or account.open or account.usage:
                waiting = sum(queue.fairness.of(account).waiting for queue in queues) if account.open else 0
                usage = {model: replace(totals) for model, totals in account.usage.items()}
                its_batch = batch_in_flight[account.name], batch_waiting[account.name]
                # Waiters outlast a tenant that is removed, and count for the next of its name.
                load = max(0, len(account.open) - waiting - sum(its_batch)), waiting
                figures = account.settings.weight, *load, *its_batch, account.rate_limited
                budget = _of_budget(account.budget, now + self._tenants.book.unix_offset, has_priced_model)
                views.append(TenantView(account, account.name, *figures, usage, budget))
        return views


def _of_budget(
    budget: Budget, at: float, has_priced_model: Callable[[], bool] = lambda: True
) -> BudgetView | None:
    if not (budget.is_set and budget.is_known):
        return None
    spent, tally = budget.spent(at), budget.tally
    figures = budget.limit, spent, budget.reserved, budget.is_money, tally.period, int(tally.ends_at)
    return BudgetView(*figures, limits_nothing=budget.is_money and not has_priced_model())
