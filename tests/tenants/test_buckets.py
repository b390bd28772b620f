"""What a request costs its tenant: reserved on arrival, then settled or refunded."""

import pytest

from capq.broker.core.tenants.usage import MAX_MODELS
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import Running, UsageReport
from testbed.core.stage import POOL, A, B, acquire
from testbed.core.tenant_stage import TenantStage

TOKENS = {"tokens_per_minute": 6000}


def desk_for(capacity=1000, **limits):
    return TenantStage({"team": limits, "other": {}}, {A: capacity})


def tokens_left(stage):
    return stage.core._tenants.accounts["team"].rates.tokens.level(stage.now)


def test_a_burst_is_admitted_and_then_the_rate():
    stage = desk_for(requests_per_minute=600, request_burst=20)

    assert stage.admitted(50, "team") == 20
    stage.wait(0.5)
    assert stage.admitted(50, "team") == 5
    stage.wait(10)
    assert stage.admitted(50, "team") == 20
    assert stage.status("team").rate_limited == 105
    assert stage.admitted(50, "other") == 50


def test_a_refusal_says_when_to_come_back_and_that_is_enough():
    stage = desk_for(requests_per_minute=60, **TOKENS)
    stage.ask("team", prompt_tokens=5900)

    refusal = stage.refused[stage.ask("team", prompt_tokens=300)]

    assert (refusal.reason, refusal.retry_after_s) == (RefusalReason.RATE_LIMITED, 2)
    assert refusal.rates == {
        "limit-requests": "60",
        "remaining-requests": "59",
        "reset-requests": "1.000s",
        "limit-tokens": "6000",
        "remaining-tokens": "100",
        "reset-tokens": "59.000s",
    }
    stage.wait(2)
    assert stage.admitted(1, "team", prompt_tokens=300) == 1


def test_waiters_count_as_concurrent():
    stage = desk_for(capacity=1, max_concurrent=3)

    assert stage.admitted(5, "team") == 3
    assert (stage.status("team").in_flight, stage.status("team").waiting) == (1, 2)
    stage.serve(1)
    assert stage.admitted(5, "team") == 1


@pytest.mark.parametrize(("max_tokens", "estimate"), [(0, 256), (10, 10), (100_000, 256)])
def test_max_tokens_only_caps_the_estimate(max_tokens, estimate):
    stage = desk_for(**TOKENS)

    stage.ask("team", prompt_tokens=1000, generates=True, max_tokens=max_tokens)

    assert tokens_left(stage) == 5000 - estimate


@pytest.mark.parametrize(
    ("outcome", "usage", "cost"),
    [
        (Outcome.SERVED, {"prompt_tokens": 700, "output_tokens": 900}, 1600),
        (Outcome.SERVED, {"output_tokens": 40}, 1040),
        (Outcome.SERVED, {}, 1256),
        (Outcome.UNSPECIFIED, {"output_tokens": 3}, 1003),
        (Outcome.UNREACHABLE, {}, 0),
        (Outcome.REFUSED, {}, 0),
    ],
    ids=["usage", "only events", "no word", "the client left", "unreachable", "refused"],
)
def test_a_request_is_settled_by_what_is_known(outcome, usage, cost):
    stage = desk_for(**TOKENS)

    stage.end(stage.ask("team", prompt_tokens=1000, generates=True), outcome, **usage)

    assert tokens_left(stage) == 6000 - cost
    assert sum(each.prompt_tokens + each.output_tokens for each in stage.status("team").usage) == cost


def test_a_debt_delays_the_next_request():
    stage = desk_for(**TOKENS)

    stage.end(stage.ask("team", prompt_tokens=10), prompt_tokens=10, output_tokens=6990)

    assert stage.refused[stage.ask("team", prompt_tokens=100)].retry_after_s == 11


def test_a_request_larger_than_the_bucket_passes_when_that_is_full():
    assert desk_for(**TOKENS).admitted(2, "team", prompt_tokens=50_000) == 1


@pytest.mark.parametrize("ending", ["cancelled", "shed", "timed out", "disconnected"])
def test_a_waiter_that_never_runs_is_refunded(ending):
    limits = {"requests_per_minute": 1, "tokens_per_minute": 1, "token_burst": 500, "max_concurrent": 1}
    stage = TenantStage({"team": limits, "other": {}}, max_waiting=1, timeouts={"queue": 0.2})
    stage.ask("other")
    lease = stage.ask("team", "low", prompt_tokens=500)

    if ending == "cancelled":
        stage.cancel(lease)
    elif ending == "shed":
        stage.cancel(stage.ask("other"))
    elif ending == "timed out":
        stage.wait(0.3)
    else:
        stage.peer.breaks()
        stage.peer = stage.hello("worker", 2, running=(Running(acquire(1, tenant="other"), A),))

    assert stage.admitted(2, "team", prompt_tokens=500) == 1


def test_a_retry_is_admitted_before_its_first_try_is_released_and_costs_nothing_twice():
    stage = TenantStage({"team": {"requests_per_minute": 2, "max_concurrent": 1}}, {A: 1, B: 1})
    first = stage.ask("team", replica=A)

    retry = stage.ask("team", exclude=(A,), is_retry=True)
    stage.end(first, Outcome.REFUSED)

    assert stage.running == [retry]
    stage.end(retry)
    stage.end(last := stage.ask("team"))
    assert last in stage.granted
    assert stage.admitted(1, "team") == 0


def test_a_reload_keeps_levels_and_open_requests():
    stage = desk_for(requests_per_minute=10)
    stage.ask_many(8, "team")

    stage.set_tenants({"team": {"requests_per_minute": 100, "keys": ["a-new-key"]}})

    assert stage.admitted(10, "team") == 2
    assert stage.status("team").in_flight == 10


def test_a_removed_tenant_finishes_what_it_has_and_gets_no_more():
    stage = desk_for(capacity=1)
    _, waiter = stage.ask_many(2, "team")

    stage.set_tenants({"other": {}})

    assert stage.refused[stage.ask("team")].reason is RefusalReason.FORBIDDEN
    assert stage.serve(2) == [waiter]


def test_the_broker_checks_a_tenants_pools_too():
    stage = TenantStage({"inside": {"pools": [POOL]}, "outside": {"pools": ["another"]}})

    assert stage.refused[stage.ask("outside")].reason is RefusalReason.FORBIDDEN
    assert stage.ask("inside") in stage.granted


def test_after_a_restart_buckets_are_full_but_for_what_still_runs():
    stage = desk_for(requests_per_minute=10)
    running = tuple(Running(acquire(lease, tenant="team"), A) for lease in range(101, 105))

    stage.hello("survivor", running=running)
    stage.hello("survivor", 2, running=running)

    assert stage.admitted(10, "team") == 6


def test_names_past_the_limit_share_one_line_of_usage():
    stage = desk_for()

    for number in range(MAX_MODELS + 20):
        stage.end(stage.ask("team", model=f"made-up-{number}"))

    lines = {each.model: each.requests for each in stage.status("team").usage}
    assert (len(lines), lines[""]) == (MAX_MODELS + 1, 20)


def test_avoiding_a_replica_is_no_way_around_a_rate():
    stage = TenantStage({"team": {"requests_per_minute": 2}}, {A: 10, B: 10})

    assert stage.admitted(5, "team", exclude=(A,)) == 2


def test_reported_usage_is_taken_from_the_rate_but_a_long_outage_leaves_no_long_debt():
    stage = desk_for(**TOKENS)

    stage.peer.says(UsageReport(1, "team", POOL, requests=1, prompt_tokens=900, output_tokens=100))
    assert tokens_left(stage) == 5000

    stage.peer.says(UsageReport(2, "team", POOL, requests=3600, prompt_tokens=360_000))
    assert tokens_left(stage) == -100


def test_a_request_that_ends_while_its_stream_is_broken_is_charged_once():
    stage = desk_for(**TOKENS)
    stage.ask("team", prompt_tokens=1000)
    stage.peer.breaks()

    stage.hello("worker", 2).says(UsageReport(1, "team", POOL, requests=1, prompt_tokens=700))

    assert tokens_left(stage) == 5300
