"""What `capq status` shows of budgets and the store."""

import io
import re

import pytest
from rich.console import Console

from capq.cli import status_view
from capq.v1 import broker_pb2 as pb


@pytest.fixture(params=["full", "glance"])
def shown(request):
    def render(status):
        console = Console(file=io.StringIO(), width=80, markup=False)
        is_full = request.param == "full"
        console.print(status_view.full(status, 80) if is_full else status_view.glance(status, "", 80, 24))
        return console.file.getvalue()

    return render


def test_the_store_is_named_only_when_it_is_in_trouble(shown):
    status = pb.GetStatusResponse(store={"place": "/data/store.db"})
    assert "Store" not in shown(status)

    status.findings.add(suspect=pb.SUSPECT_STORE, text="Its disk is full", advice="Make room", severe=True)
    assert all(each in shown(status) for each in ("Store TROUBLE", "Its disk is full", "Make room"))


@pytest.mark.parametrize(("limit", "spent", "used"), [(500, 499.9, "99%"), (5, 6, "100%"), (0, 0, "100%")])
def test_a_budget_is_at_100_percent_only_once_it_is_spent(shown, limit, spent, used):
    budget = {"limit": limit, "spent": spent, "is_money": True, "per": "month"}
    status = pb.GetStatusResponse(tenants=[{"name": "[red]search", "budget": budget}, {"name": "other"}])

    assert re.search(rf"\[red\]search .* {used}\n", shown(status))
