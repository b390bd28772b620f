"""Tenants' budgets, for `capq status`."""

from __future__ import annotations

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from capq.cli import moments
from capq.cli.plain_text import money_form, printable
from capq.cli.views import table
from capq.v1 import broker_pb2 as pb

NEARLY_SPENT_PERCENT = 80


def budget_table(tenants: Sequence[pb.TenantStatus]) -> Table:
    """Shows the tenants that have a budget."""
    rows = table("Tenant", "Budget", "Renews (UTC)", "Spent", "Reserved", "Used", numbers_from=3)
    for tenant in (each for each in tenants if each.HasField("budget")):
        budget = tenant.budget
        amounts = budget.limit, budget.spent, budget.reserved
        limit, spent, reserved = (
            format(each, money_form([each]) if budget.is_money else ",.0f") for each in amounts
        )
        allowance = f"{limit}{'' if budget.is_money else ' tokens'} a {budget.per}"
        renews = moments.shown(budget.renews_at, "%Y-%m-%d")
        rows.add_row(Text(printable(tenant.name)), allowance, renews, spent, reserved, budget_use(tenant))
    return rows


def budget_use(tenant: pb.TenantStatus) -> Text:
    """Gives the share that is spent. It is rounded down, so that 100% means that nothing is left."""
    if not tenant.HasField("budget"):
        return Text("-")
    budget = tenant.budget
    percent = int(100 * budget.spent / budget.limit) if budget.spent < budget.limit else 100
    return Text(f"{percent}%", "red" if percent == 100 else "yellow" * (percent >= NEARLY_SPENT_PERCENT))
