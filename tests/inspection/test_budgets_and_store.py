"""The findings about budgets and the store."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

from capq.broker.core import Broker
from capq.broker.observe.findings import MAX_FOR_A_SUSPECT, findings
from capq.broker.observe.observer import Observer
from capq.broker.store import sqlite_file
from capq.config.broker import BrokerConfig
from capq.config.prices import PriceConfig
from capq.v1 import broker_pb2 as pb
from testbed.core.observed import Observed
from testbed.core.stage import POOL, A
from tests.inspection.stores import store_of

pytestmark = pytest.mark.anyio


def fleet_with(capacity=8, **budgets):
    fleet = Observed({A: capacity}, {name: {"budget": budget} for name, budget in budgets.items()})
    fleet.core.set_clock(datetime(2031, 3, 10, tzinfo=UTC).timestamp(), fleet.now)
    return fleet


def spend(fleet, tenant, tokens, **fields):
    fleet.end(fleet.ask(tenant, **fields), prompt_tokens=tokens - 1, output_tokens=1)


@pytest.mark.parametrize(
    ("tokens", "part"), [(799, None), (800, "80% of "), (999, "99% of "), (1000, ""), (1500, "")]
)
def test_a_budget_is_named_from_four_fifths_on(tokens, part):
    fleet = fleet_with(search={"tokens": 1000})
    spend(fleet, "search", tokens)

    found = [
        (each.suspect, each.subject, each.severe, each.text) for each in fleet.observer.status().findings
    ]

    text = (
        f"Tenant search has spent {part}its budget of 1,000 tokens a month, which renews on 2031-04-01 (UTC)."
    )
    assert found == ([] if part is None else [(pb.SUSPECT_TENANT, "search", False, text)])


def test_a_budget_of_money_is_named_while_nothing_has_a_price():
    fleet = fleet_with(search={"spend": 5}, trial={"tokens": 5})
    text = "Tenant search has a budget of money, but no model that is served has a price."
    assert [each.text for each in fleet.observer.status().findings] == [text]

    fleet.core.configure_prices({"*": PriceConfig(output=1)})

    assert not fleet.observer.status().findings


def test_a_spent_budget_of_money_is_said_to_stop_only_what_has_a_price():
    fleet = fleet_with(search={"spend": 2.5, "per": "day"})
    fleet.core.configure_prices({"*": PriceConfig(input=1000, output=1000)})
    spend(fleet, "search", 3000)

    (finding,) = fleet.observer.status().findings

    assert "its budget of 2.5 a day, which renews on 2031-03-11" in finding.text
    assert "models that have a price" in finding.advice


def test_of_many_budgets_the_most_spent_are_named_and_none_that_is_zero():
    fleet = fleet_with(shut={"tokens": 0}, **{f"t{n}": {"tokens": 100} for n in range(80, 100)})
    for tokens in range(80, 100):
        spend(fleet, f"t{tokens}", tokens)

    found = fleet.observer.status().findings

    assert [each.subject for each in found] == ["t99", "t98", "t97", "t96", ""]
    assert found[-1].text == f"{21 - MAX_FOR_A_SUSPECT} more tenant findings."


@pytest.mark.parametrize("capacity", [1, 8])
def test_waiters_for_a_budget_call_for_no_replicas(capacity):
    fleet = fleet_with(capacity, search={"tokens": 1000}, batch={"tokens": 10**9})
    fleet.ask("search")
    wanted = fleet.pool().wanted_replicas
    fleet.ask_many(30, "search")
    fleet.pass_time(2)

    for pool in ("", POOL):
        status = fleet.observer.status(pool)
        assert (status.pools[0].waiting, status.pools[0].wanted_replicas) == (30, wanted)
        (finding,) = status.findings
        assert finding.advice.startswith("Replicas would not help. Raise the budget of tenant search")

    fleet.ask_many(30, "batch", max_tokens=1)
    assert fleet.pool().wanted_replicas > wanted
    assert not any("would not help" in each.advice for each in fleet.observer.status().findings)


def test_waiters_that_have_no_price_call_for_replicas_though_the_money_is_spent():
    fleet = fleet_with(1, search={"spend": 0})
    fleet.ask_many(9, "search")

    assert fleet.pool().wanted_replicas > 9


@pytest.fixture
def unread(tmp_path):
    """An observer whose broker has yet to read its store."""
    observer = Observer(Broker("broker", BrokerConfig(), {}, 0.0, recover=False, has_store=True))
    with store_of(observer, tmp_path):
        yield observer


async def found_after_a_look(observer):
    await observer.keeper.catch_up()
    return list(observer.status().findings)


async def test_a_damaged_store_is_named_with_what_is_refused(unread, tmp_path):
    (tmp_path / "store.db").write_text("This is no database. " * 100)

    (finding,) = await found_after_a_look(unread)

    assert (finding.suspect, finding.severe) == (pb.SUSPECT_STORE, True)
    assert finding.text == f"The store {tmp_path}/store.db is damaged: file is not a database."
    assert "restore a backup" in finding.advice
    assert "get 503" in finding.advice


@pytest.mark.plain
async def test_a_locked_store_is_named_until_it_is_free(unread, tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite_file, "LOCK_WAIT_S", 0)
    unread.keeper.database.read(lambda _: None)
    with closing(sqlite3.connect(tmp_path / "store.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        (finding,) = await found_after_a_look(unread)

    assert "is locked" in finding.text
    assert "keys and budgets hold" in finding.advice
    assert await found_after_a_look(unread) == []


async def test_a_new_store_is_lost_only_beside_the_file_that_says_keys_are_needed(unread, tmp_path):
    (tmp_path / "store.db-needs-keys").touch()
    assert list(unread.status().findings) == []

    (finding,) = await found_after_a_look(unread)

    assert (finding.suspect, finding.severe, "was emptied" in finding.text) == (
        pb.SUSPECT_STORE,
        True,
        True,
    )
    assert f"{tmp_path}/store.db-needs-keys" in finding.text


async def test_a_new_store_is_no_finding(unread):
    assert await found_after_a_look(unread) == []


@pytest.mark.parametrize(
    ("trouble", "condition"),
    [
        ("database or disk is full", "is full"),
        ('could not extend file "base/5/16384": No space left on device', "is full"),
        ("canceling statement due to lock timeout", "is locked"),
        ("database disk image is malformed", "is damaged"),
        ("connection failed: Connection refused", "is away"),
        ("it has not answered in 10 s", "is away"),
        ("attempt to write a readonly database", "cannot be used"),
    ],
)
def test_a_failing_store_is_named_with_its_cause_and_what_waits(trouble, condition):
    store = pb.StoreStatus(place="here", trouble=trouble, unstored_requests=1200)

    (finding,) = findings(pb.GetStatusResponse(store=store), has_rivals=False)

    waiting = "The usage of 1,200 requests waits to be stored."
    assert finding.text == f"The store here {condition}: {trouble}. {waiting}"
