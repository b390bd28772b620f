"""Who goes next, and who is shed: by priority, then by turn."""

import pytest

from capq.protocol.enums import RefusalReason
from testbed.core.stage import A, B
from testbed.core.tenant_stage import TenantStage

EQUALS = {"a": {}, "b": {}, "c": {}}


def test_requests_without_prompts_are_shared_by_count():
    stage = TenantStage({"a": {"weight": 1}, "b": {"weight": 3}})
    stage.ask_many(100, "a")
    stage.ask_many(100, "b")

    assert stage.turns(80).count("b") == pytest.approx(60, abs=1)


def test_time_away_earns_no_credit_and_time_alone_no_debt():
    stage = TenantStage(EQUALS)
    stage.ask_many(150, "a")
    stage.serve(100)

    stage.ask_many(50, "b")

    turns = stage.turns(20)
    assert turns[0] == "b"
    assert turns.count("b") == pytest.approx(10, abs=1)


def test_a_tenant_that_asks_for_one_at_a_time_gets_no_more_than_its_share():
    stage = TenantStage(EQUALS)
    stage.ask_many(20, "a", prompt_tokens=1000)

    for _ in range(110):
        if not stage.status("b").waiting:
            stage.ask("b", prompt_tokens=100)
        stage.serve(1)

    assert [stage.tenant_of[lease] for lease in stage.granted].count("b") == pytest.approx(100, abs=1)


def test_answers_that_are_longer_than_expected_are_paid_for():
    stage = TenantStage(EQUALS, {A: 4})
    for tenant in "ab":
        stage.ask_many(400, tenant, generates=True, max_tokens=10)

    for _ in range(330):
        lease = stage.running[0]
        stage.end(lease, output_tokens=100 if stage.tenant_of[lease] == "a" else 10)

    assert [stage.tenant_of[lease] for lease in stage.granted].count("a") == pytest.approx(30, abs=5)


def test_estimates_that_were_too_high_buy_a_flood_no_run_of_turns():
    stage = TenantStage(EQUALS, {A: 8})
    stage.ask_many(200, "a", generates=True)

    for _ in range(5):
        stage.serve(20, output_tokens=5)
        stage.ask("b", generates=True)
        assert stage.turns(1, output_tokens=5) == ["b"]


@pytest.mark.parametrize("replica", [A, B], ids=["the slow one", "the fast one"])
def test_a_newcomer_starts_level_with_those_that_want_the_same_replicas(replica):
    stage = TenantStage(EQUALS, {A: 1, B: 1})
    stage.ask_many(30, "a", replica=A)
    stage.ask_many(130, "b", replica=B)
    for _ in range(100):
        stage.end(stage.running[-1])

    stage.ask_many(30, "c", replica=replica)
    stage.end(stage.running[replica == B])
    for _ in range(19):
        stage.end(stage.running[-1])

    assert [stage.tenant_of[lease] for lease in stage.granted[-20:]].count("c") == pytest.approx(10, abs=1)


@pytest.mark.parametrize("tenants", [EQUALS, {}], ids=["with tenants", "without"])
def test_a_higher_class_goes_first(tenants):
    stage = TenantStage(tenants)
    stage.ask("a")
    low, normal, high = stage.ask("a", "low"), stage.ask("b"), stage.ask_many(3, "c", "high")

    assert stage.serve(5) == [*high, normal, low]


@pytest.mark.parametrize("tenants", [EQUALS, {}], ids=["with tenants", "without"])
def test_a_low_waiter_rises_a_class_for_each_ageing_time(tenants):
    stage = TenantStage(tenants, priority_ageing=1)
    stage.ask_many(2, "a", "high")
    low = stage.ask("b", "low")

    while low not in stage.granted and stage.now < 5:
        stage.wait(0.1)
        stage.ask("a", "high")
        stage.serve(1)

    assert stage.now == pytest.approx(2.1, abs=0.15)


def test_a_flood_that_has_aged_does_not_pass_a_light_tenant():
    stage = TenantStage(EQUALS, priority_ageing=1)
    stage.ask_many(50, "a")
    stage.wait(5)

    light = stage.ask("b")

    assert stage.serve(1) == [light]


@pytest.mark.parametrize("tenants", [EQUALS, {}], ids=["with tenants", "without"])
def test_a_high_request_waits_for_at_most_one_of_a_flood_that_has_aged(tenants):
    stage = TenantStage(tenants, priority_ageing=1)
    stage.ask_many(50, "a")
    stage.wait(5)

    high = stage.ask_many(2, "a", "high")

    assert stage.serve(4)[1::2] == high


def test_a_full_queue_sheds_the_lowest_class_newest_first():
    stage = TenantStage(EQUALS, max_waiting=3)
    stage.ask("a")
    older, newer = stage.ask_many(2, "a", "low")
    normal = stage.ask("b")

    stage.ask_many(3, "c", "high")
    late = stage.ask("a")

    assert list(stage.refused) == [newer, older, normal, late]
    assert {refusal.reason for refusal in stage.refused.values()} == {RefusalReason.QUEUE_FULL}


def test_a_full_queue_is_shared_by_weight():
    stage = TenantStage({"a": {"weight": 1}, "b": {"weight": 3}}, max_waiting=20)

    for tenant in "aba":
        stage.ask_many(50, tenant)

    assert (stage.status("a").waiting, stage.status("b").waiting) == (5, 15)
