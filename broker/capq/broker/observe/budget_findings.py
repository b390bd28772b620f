"""Says which tenants are running out of their budgets, and when a queue is only theirs."""

from __future__ import annotations

from collections.abc import Iterator

from capq.limits.budgets import amount_in_words
from capq.limits.periods import date_of
from capq.v1 import broker_pb2 as pb

NEARLY_SPENT = 0.8


def budget_findings(status: pb.GetStatusResponse) -> Iterator[pb.Finding]:
    """Yields the most spent first. None is severe, since a budget that stops a tenant works as it should.

    A budget of 0 is left out: it is there to shut its tenant out.
    """
    if idle := next((each for each in status.tenants if each.budget.limits_nothing), None):
        text = f"Tenant {idle.name} has a budget of money, but no model that is served has a price."
        advice = "Set `prices` by the names in /v1/models. Until then, requests cost nothing."
        yield pb.Finding(suspect=pb.SUSPECT_TENANT, subject=idle.name, text=text, advice=advice)
    budgeted = [each for each in status.tenants if each.HasField("budget") and each.budget.limit]
    for tenant in sorted(budgeted, key=_share, reverse=True):
        budget, share = tenant.budget, _share(tenant)
        if share < NEARLY_SPENT:
            return
        amount = amount_in_words(budget.limit, budget.per, is_money=budget.is_money)
        renewal = date_of(budget.renews_at)
        refused = "its requests for models that have a price" if budget.is_money else "its requests"
        if share < 1:
            part = f"{int(round(share * 100, 9))}% of "
            advice = f"Raise its budget, or have it slow down. Once that is spent, {refused} get 429."
        else:
            part, advice = "", f"Raise its budget, or until then {refused} get 429."
        text = f"Tenant {tenant.name} has spent {part}its budget of {amount}"
        text += f", which renews on {renewal} (UTC)."
        yield pb.Finding(suspect=pb.SUSPECT_TENANT, subject=tenant.name, text=text, advice=advice)


def advice_for_reservations(pool: pb.PoolStatus) -> str:
    """Says what to do if all of a pool's waiters wait for their tenants' budgets. Else it is empty."""
    held = [each for each in pool.tenants if each.HasField("budget")]
    if not held or sum(each.waiting for each in held) < pool.waiting:
        return ""
    name = max(held, key=lambda each: each.waiting).name
    return f"Replicas would not help. Raise the budget of tenant {name}, or have it lower `max_tokens`."


def _share(tenant: pb.TenantStatus) -> float:
    return tenant.budget.spent / tenant.budget.limit
