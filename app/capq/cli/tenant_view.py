"""What tenants are doing and have used, for a terminal."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from rich.table import Table

from capq.cli.budget_view import budget_use
from capq.cli.views import Shortened, hits, rate, shared_length, table
from capq.v1 import broker_pb2 as pb


def tenant_table(tenants: Sequence[pb.TenantStatus]) -> Table:
    """Gives each tenant one line, with its recent rates."""
    columns = ("Weight", "In flight", "Waiting", "Requests/s", "Over rate/s", "Hits")
    has_budgets = any(each.HasField("budget") for each in tenants)
    rows = table("Tenant", *columns, *["Budget"] * has_budgets, numbers_from=1)
    for column in rows.columns[1:]:
        column.no_wrap = True
    names = sorted(each.name for each in tenants)
    differs_at = dict.fromkeys(names, 0)
    for pair in pairwise(names):
        differs_at |= {name: max(differs_at[name], shared_length(list(pair))) for name in pair}
    for tenant in tenants:
        recent = tenant.recent
        rows.add_row(
            Shortened(tenant.name or "(unnamed)", differs_at[tenant.name]),
            f"{tenant.weight:g}",
            f"{tenant.in_flight:,}",
            f"{tenant.waiting:,}",
            rate(recent.requests, recent),
            rate(recent.refusals, recent),
            hits(recent),
            *[budget_use(tenant)] * has_budgets,
        )
    return rows


def usage_table(tenants: Sequence[pb.TenantStatus]) -> Table:
    """Gives each tenant a line for each model, with its totals. It needs a wide terminal."""
    columns = ("Weight", "In flight", "Waiting", "Over rate", "Requests", "Prompt", "Cached", "Output")
    rows = table("Tenant", "Model", *columns, numbers_from=2)
    for tenant in tenants:
        now = [
            f"{tenant.weight:g}",
            *(f"{n:,}" for n in (tenant.in_flight, tenant.waiting, tenant.rate_limited)),
        ]
        name = tenant.name or "(unnamed)"
        for usage in tenant.usage or [pb.ModelUsage()]:
            totals = (usage.requests, usage.prompt_tokens, usage.cached_tokens, usage.output_tokens)
            rows.add_row(name, usage.model or "-", *now, *(f"{count:,}" for count in totals))
            name, now = "", [""] * len(now)
    return rows
