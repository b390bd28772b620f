"""Budgets and prices in the broker's core, in virtual time."""

from datetime import UTC, datetime
from random import Random

import pytest

from capq.broker.core.tenants.usage import Spent, UsageBook
from capq.config.prices import PriceConfig
from capq.engines.engine import EngineFacts
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import RESUMING_PRIORITY, UsageReport
from testbed.core.stage import A, B
from testbed.core.tenant_stage import TenantStage

ASKED = {"prompt_tokens": 900, "generates": True, "max_tokens": 100}
USED = {"prompt_tokens": 900, "output_tokens": 100}
COST = 1000
SPENT = RefusalReason.INSUFFICIENT_QUOTA


def stage_with(budget, capacity=256, prices=None, others=None, **settings):
    stage = TenantStage({"team": {"budget": budget}, **(others or {})}, {A: capacity}, **settings)
    stage.core.configure_prices({name: PriceConfig(**each) for name, each in (prices or {}).items()})
    return stage


def set_date(stage, text):
    stage.core.set_clock(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp(), stage.now)


def fate(stage, **fields):
    """Asks once, and ends the request at once if it starts."""
    lease = stage.ask("team", **ASKED, **fields)
    if lease in stage.running:
        stage.end(lease, **USED)
        return "served"
    return stage.refused[lease].reason if lease in stage.refused else "waits"


def budget_of(stage):
    return stage.core._book.budgets["team"]


def spent(stage):
    return budget_of(stage).spent(stage.now + stage.core._book.unix_offset)


@pytest.mark.parametrize(("budget", "served"), [(10 * COST, 10), (10 * COST + 1, 11)])
@pytest.mark.parametrize("unit", ["tokens", "spend"])
@pytest.mark.parametrize("capacity", [1, 256])
def test_200_at_once_on_a_budget_for_ten_serve_ten_or_eleven(capacity, unit, budget, served):
    stage = stage_with({unit: budget}, capacity, {"*": {"input": 1e6, "output": 1e6}})

    stage.ask_many(200, "team", **ASKED)
    assert not stage.refused
    while stage.running:  # The clock stands still, so no timer has to wake a waiter.
        stage.serve(1, **USED)
    stage.wait(0.1)

    assert len(stage.granted) == served
    assert [each.reason for each in stage.refused.values()] == [SPENT] * (200 - served)
    assert budget_of(stage).reserved == 0


@pytest.mark.parametrize("budget", [20_000, 100_000])
def test_agents_with_a_huge_max_tokens_spend_all_of_a_small_budget(budget):
    stage, random = stage_with({"tokens": budget}), Random(0)
    turn = {"prompt_tokens": 500, "generates": True, "max_tokens": 32_000}

    stage.ask_many(8, "team", **turn)
    while stage.running:
        assert not stage.refused or spent(stage) >= budget
        stage.serve(1, prompt_tokens=500, output_tokens=random.randint(20, 400))
        stage.ask("team", **turn)

    assert budget <= spent(stage) < budget + 900


@pytest.mark.parametrize(
    ("per", "spent_at", "last_moment", "renewal"),
    [
        ("day", "2027-03-10T00:00", "2027-03-10T23:59:58", "2027-03-11"),
        ("week", "2027-03-29T00:00", "2027-04-04T23:59:58", "2027-04-05"),
        ("month", "2028-02-01T00:00", "2028-02-29T23:59:58", "2028-03-01"),
        ("month", "2027-12-31T23:00", "2027-12-31T23:59:58", "2028-01-01"),
    ],
)
def test_a_budget_renews_with_its_period(per, spent_at, last_moment, renewal):
    stage = stage_with({"tokens": COST, "per": per})
    set_date(stage, spent_at)
    assert fate(stage) == "served"

    set_date(stage, last_moment)
    assert f"renews on {renewal}" in stage.refused[stage.ask("team")].message
    stage.wait(2)

    assert [fate(stage), fate(stage)] == ["served", SPENT]


def test_a_waiter_starts_when_the_budget_renews():
    stage = stage_with({"tokens": 5 * COST, "per": "day"})
    set_date(stage, "2027-03-10T23:59:58")
    fate(stage)
    _, waiter = stage.ask_many(2, "team", **ASKED)
    assert waiter not in stage.granted

    stage.wait(3.1)

    assert waiter in stage.granted


@pytest.mark.parametrize(("unit", "unpriced"), [("spend", "served"), ("tokens", SPENT)])
def test_only_a_spent_budget_of_money_allows_what_has_no_price(unit, unpriced):
    stage = stage_with({unit: COST}, prices={"paid": {"input": 1e6, "output": 1e6}})

    assert [fate(stage, model=each) for each in ("paid", "paid", "own")] == ["served", SPENT, unpriced]


def test_what_has_no_price_passes_those_that_wait_for_reservations():
    stage = stage_with({"spend": COST}, prices={"paid": {"input": 1e6}})
    stage.ask_many(30, "team", model="paid", **ASKED)

    assert fate(stage, model="own") == "served"


@pytest.mark.parametrize("waiters_each", [1, 20])
def test_many_tenants_that_wait_for_reservations_starve_no_other(waiters_each):
    capped = {f"capped-{number}": {"budget": {"tokens": 2 * COST}} for number in range(20)}
    stage = stage_with(None, len(capped) + 1, others=capped)
    stage.ask("team")
    for name in capped:
        stage.ask(name, **ASKED)
    for name in capped:
        stage.ask_many(waiters_each, name, **ASKED)
    own = [stage.running[0], *stage.ask_many(30, "team")]

    for lease in own:
        stage.wait(0.1)
        assert lease in stage.running
        stage.end(lease, prompt_tokens=5000)

    assert (len(stage.running), stage.refused) == (len(capped), {})


def test_a_raised_budget_serves_again_and_starts_those_that_wait():
    stage = stage_with({"tokens": COST})
    assert [fate(stage), fate(stage)] == ["served", SPENT]

    stage.set_tenants({"team": {"budget": {"tokens": 2 * COST}}})
    leases = stage.ask_many(5, "team", **ASKED)
    assert stage.running == leases[:1]
    stage.set_tenants({"team": {"budget": {"tokens": 100 * COST}}})
    stage.wait(1.1)

    assert stage.running == leases


def test_a_new_budget_counts_what_was_used_before_it():
    stage = stage_with(None)
    fate(stage)

    stage.set_tenants({"team": {"budget": {"tokens": COST}}})

    assert fate(stage) == SPENT


def test_a_cancelled_waiter_passes_its_turn_on_and_a_free_request_costs_nothing():
    stage = stage_with({"tokens": COST})
    first, second, third = stage.ask_many(3, "team", **ASKED)

    stage.cancel(second)
    stage.end(first, Outcome.REFUSED)

    assert (stage.running, spent(stage)) == ([third], 0)


def test_a_resumed_stream_passes_a_spent_budget_and_is_paid_once():
    stage = stage_with({"tokens": 10 * COST})
    cut, other = stage.ask_many(2, "team", **ASKED)
    stage.end(other, prompt_tokens=10 * COST)

    stage.end(cut, Outcome.FAILED, continues=True, prompt_tokens=900, output_tokens=40)
    stage.peer.asks(100, tenant="team", priority=RESUMING_PRIORITY, is_retry=True)
    stage.listen()
    assert stage.running == [100]
    stage.end(100, **USED)

    assert (spent(stage), budget_of(stage).reserved) == (11 * COST, 0)


def test_a_resumed_stream_keeps_a_reservation_while_it_waits_for_a_slot():
    stage = TenantStage({"team": {"budget": {"tokens": COST}}, "other": {}}, {A: 1, B: 1})
    stage.ask("other", replica=A)

    stage.peer.asks(100, tenant="team", priority=RESUMING_PRIORITY, is_retry=True, replica=A)

    assert fate(stage) == "waits"


def test_a_fallback_is_refused_for_now_where_a_pool_would_wait():
    stage = stage_with({"tokens": COST}, fallback=B)
    first = stage.ask("team", to_fallback=True, **ASKED)

    assert fate(stage, to_fallback=True) is RefusalReason.RATE_LIMITED
    stage.end(first, **USED)
    assert fate(stage, to_fallback=True) is SPENT


PRICES = {
    "*": {"input": 1, "output": 1},
    "coder-*": {"input": 2, "output": 4},
    "coder-v1*": {"input": 3, "cached": 0, "output": 6},
    "coder-v1": {"input": 5, "cached": 0.5, "output": 10},
}


@pytest.mark.parametrize(
    ("model", "spend"), [("other", 5), ("coder-v2", 12), ("coder-v1-fast", 9), ("coder-v1", 16.5)]
)
def test_the_closest_price_counts_and_cached_tokens_have_their_own(model, spend):
    stage = stage_with({"spend": 100}, prices=PRICES)

    lease = stage.ask("team", model=model)
    stage.end(lease, prompt_tokens=4_000_000, cached_tokens=3_000_000, output_tokens=1_000_000)

    assert spent(stage) == pytest.approx(spend)


@pytest.mark.parametrize("name", ["made-up", "", "PAID"])
def test_a_made_up_name_has_the_price_of_the_model_that_answers(name):
    stage = stage_with({"spend": COST}, prices={"paid": {"input": 1e6, "output": 1e6}})
    stage.bring_up(A, EngineFacts("llama.cpp", models={"paid": "{}"}, lists_models=True))

    assert [fate(stage, model=name), fate(stage, model=name)] == ["served", SPENT]
    assert [each.model for each in stage.status("team").usage] == ["paid"]


def test_a_prompt_with_more_tokens_than_bytes_raises_later_reservations():
    stage = stage_with({"tokens": 30_000})
    stage.end(stage.ask("team", prompt_tokens=10), prompt_tokens=10_000)

    stage.ask_many(10, "team", prompt_tokens=10)

    assert len(stage.running) == 2


def test_a_broker_that_is_elected_again_forgets_what_was_to_be_reported_later():
    """The broker that led in between has stored it."""
    book = UsageBook("broker", has_store=True)
    book.add("worker", UsageReport(tenant="team", requests=1, prompt_tokens=COST), is_reported_later=True)

    book.await_store()
    book.read([Spent("team", "month", 0, COST, 0)], {"worker": 1}, {})

    assert book.budgets["team"].spent(0) == COST
