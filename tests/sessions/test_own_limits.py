"""Rates, `max_concurrent` and budgets, which each worker keeps within its share while the broker is away."""

import pytest

from capq.config.tenants import TenantConfig
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import ModelPrice, PoolRoute, Routes, Spending, TenantInfo, Usage
from testbed.core.stage import POOL, A, B, BrokerStage, SessionStage, ack, acquire

USAGE = Usage(900, 0, 100)
COST = 1000
ASKED = {"tenant": "team", "prompt_bytes": 3600, "generates": True, "max_tokens": 100}


def worker_of(workers, spent=0.0, prices=(), **limits):
    worker = SessionStage(shares={A: 100})
    route = PoolRoute(POOL, "/", (A, B), max_waiting=1000, queue_timeout_s=60)
    tenants = TenantInfo("team", **limits), TenantInfo("other")
    worker.hears(
        Routes((route,), tenants, prices=prices), Spending(workers, {} if spent is None else {"team": spent})
    )
    return worker


def alone(*arguments, **options):
    worker = worker_of(*arguments, **options)
    worker.stream_breaks()
    return worker


def fate(lease):
    return lease.refusal.reason if lease.refusal else "runs" if lease.replica else "waits"


def serve_all(worker):
    served = 0
    while running := list(worker.session.running.values()):
        worker.session.release(running[0], Outcome.SERVED, USAGE, worker.now)
        worker.wait(0.001)
        served += 1
    return served


@pytest.mark.parametrize("workers", [1, 4])
@pytest.mark.parametrize("rate", [{"requests_per_minute": 12}, {"tokens_per_minute": 12 * COST}])
def test_past_its_share_of_a_rate_it_waits_and_past_the_whole_rate_it_refuses(workers, rate):
    worker, share = alone(workers, **rate), 12 // workers

    leases = [worker.asks(**ASKED) for _ in range(13)]

    assert list(map(fate, leases)) == ["runs"] * share + ["waits"] * (12 - share) + [
        RefusalReason.RATE_LIMITED
    ]
    assert fate(worker.asks(tenant="other")) == "runs"


def test_its_share_of_a_rate_refills():
    worker = alone(4, requests_per_minute=12)
    leases = [worker.asks(**ASKED) for _ in range(6)]

    worker.wait(41)

    assert list(map(fate, leases)) == ["runs"] * 5 + ["waits"]


def test_a_broker_that_comes_and_goes_refills_no_bucket():
    worker = alone(1, requests_per_minute=1)
    assert fate(worker.asks(**ASKED)) == "runs"

    worker.connect()
    worker.hears(ack())
    worker.stream_breaks()

    assert fate(worker.asks(**ASKED)) is RefusalReason.RATE_LIMITED


@pytest.mark.parametrize(("workers", "share"), [(1, 6), (3, 2), (8, 1)])
def test_max_concurrent_is_shared_and_counts_what_the_broker_granted(workers, share):
    worker = worker_of(workers, max_concurrent=6)
    granted = worker.runs(**ASKED)
    worker.stream_breaks()

    for _ in range(10):
        worker.asks(**ASKED)
    assert len(worker.session.running) == share
    worker.releases(granted)

    assert (len(worker.session.running), len(worker.session.waiting)) == (share, 10 - share)


@pytest.mark.parametrize(
    ("workers", "served", "rest"),
    [(1, 12, RefusalReason.INSUFFICIENT_QUOTA), (4, 3, "waits"), (5, 3, "waits")],
)
def test_it_passes_its_share_of_what_is_left_by_at_most_one_request(workers, served, rest):
    worker = alone(workers, 8 * COST, budget_per="month", budget=20 * COST)

    leases = [worker.asks(**ASKED) for _ in range(50)]

    assert serve_all(worker) == served
    assert {fate(each) for each in leases[served:]} == {rest}


def test_a_spent_budget_of_money_allows_what_has_no_price():
    prices = (ModelPrice("paid", 1, 1, 1),)
    worker = alone(4, 5, prices, budget_per="month", budget=5, budget_is_money=True)

    fates = [fate(worker.asks(model=model, **ASKED)) for model in ("paid", "own")]

    assert fates == [RefusalReason.INSUFFICIENT_QUOTA, "runs"]


def test_it_waits_if_it_was_never_told_what_is_spent():
    assert fate(alone(1, None, budget_per="day", budget=COST).asks(**ASKED)) == "waits"


@pytest.mark.parametrize(("told", "then"), [(None, RefusalReason.INSUFFICIENT_QUOTA), (2 * COST, "waits")])
def test_unstored_usage_counts_against_its_share_but_is_never_counted_twice_for_a_refusal(told, then):
    worker = worker_of(1, budget_per="month", budget=3 * COST if told else 2 * COST)
    worker.wait(0.1)
    for _ in range(2):
        worker.session.release(worker.runs(**ASKED), Outcome.SERVED, USAGE, worker.now)
    if told:
        worker.hears(Spending(1, {"team": told}))

    worker.stream_breaks()

    assert fate(worker.asks(**ASKED)) == then


def test_usage_that_no_lease_has_paid_for_counts():
    worker = alone(1, budget_per="month", budget=COST)
    worker.releases(worker.asks(**ASKED), Outcome.REFUSED)

    worker.session.report_usage(acquire(**ASKED), USAGE, worker.now)

    assert fate(worker.asks(**ASKED)) is RefusalReason.INSUFFICIENT_QUOTA


def test_the_broker_counts_each_frontend_as_a_worker_and_tells_only_of_changes():
    stage = BrokerStage({A: 1})
    stage.core.configure_tenants({"team": TenantConfig(budget={"tokens": 10**6})}, stage.now)
    first = stage.hello("with shares", frontend=True, wants_shares=True)
    stage.hello("a client")

    assert stage.hello("only fallbacks", frontend=True).hears(Spending) == [Spending(2, {"team": 0})]
    stage.wait(1)
    assert first.hears(Spending)[-1].workers == 2
    stage.wait(1)
    assert first.hears(Spending) == []
    first.asks(1, **ASKED)
    first.releases(1)
    stage.wait(1)
    assert first.hears(Spending) == [Spending(2, {"team": COST})]
