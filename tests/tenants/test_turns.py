"""Who goes next, and who is shed: by priority, then by turn."""

import pytest

from capq.protocol.messages import RefusalReason
from tests.core.stage import A, B
from tests.tenants.desk import Desk

EQUALS = {"a": {}, "b": {}, "c": {}}


def test_requests_without_prompts_are_shared_by_count():
    desk = Desk({"a": {"weight": 1}, "b": {"weight": 3}})
    desk.ask_many(100, "a")
    desk.ask_many(100, "b")

    assert desk.turns(80).count("b") == pytest.approx(60, abs=1)


def test_time_away_earns_no_credit_and_time_alone_no_debt():
    desk = Desk(EQUALS)
    desk.ask_many(150, "a")
    desk.serve(100)

    desk.ask_many(50, "b")

    turns = desk.turns(20)
    assert turns[0] == "b"
    assert turns.count("b") == pytest.approx(10, abs=1)


def test_a_tenant_that_asks_for_one_at_a_time_gets_no_more_than_its_share():
    desk = Desk(EQUALS)
    desk.ask_many(20, "a", prompt_tokens=1000)

    for _ in range(110):
        if not desk.status("b").waiting:
            desk.ask("b", prompt_tokens=100)
        desk.serve(1)

    assert [desk.tenant_of[lease] for lease in desk.granted].count("b") == pytest.approx(100, abs=1)


def test_answers_that_are_longer_than_expected_are_paid_for():
    desk = Desk(EQUALS, {A: 4})
    for tenant in "ab":
        desk.ask_many(400, tenant, generates=True, max_tokens=10)

    for _ in range(330):
        lease = desk.running[0]
        desk.end(lease, output_tokens=100 if desk.tenant_of[lease] == "a" else 10)

    assert [desk.tenant_of[lease] for lease in desk.granted].count("a") == pytest.approx(30, abs=5)


def test_estimates_that_were_too_high_buy_a_flood_no_run_of_turns():
    desk = Desk(EQUALS, {A: 8})
    desk.ask_many(200, "a", generates=True)

    for _ in range(5):
        desk.serve(20, output_tokens=5)
        desk.ask("b", generates=True)
        assert desk.turns(1, output_tokens=5) == ["b"]


@pytest.mark.parametrize("replica", [A, B], ids=["the slow one", "the fast one"])
def test_a_newcomer_starts_level_with_those_that_want_the_same_replicas(replica):
    desk = Desk(EQUALS, {A: 1, B: 1})
    desk.ask_many(30, "a", replica=A)
    desk.ask_many(130, "b", replica=B)
    for _ in range(100):
        desk.end(desk.running[-1])

    desk.ask_many(30, "c", replica=replica)
    desk.end(desk.running[replica == B])
    for _ in range(19):
        desk.end(desk.running[-1])

    assert [desk.tenant_of[lease] for lease in desk.granted[-20:]].count("c") == pytest.approx(10, abs=1)


@pytest.mark.parametrize("tenants", [EQUALS, {}], ids=["with tenants", "without"])
def test_a_higher_class_goes_first(tenants):
    desk = Desk(tenants)
    desk.ask("a")
    low, normal, high = desk.ask("a", "low"), desk.ask("b"), desk.ask_many(3, "c", "high")

    assert desk.serve(5) == [*high, normal, low]


@pytest.mark.parametrize("tenants", [EQUALS, {}], ids=["with tenants", "without"])
def test_a_low_waiter_rises_a_class_for_each_ageing_time(tenants):
    desk = Desk(tenants, priority_ageing=1)
    desk.ask_many(2, "a", "high")
    low = desk.ask("b", "low")

    while low not in desk.granted and desk.now < 5:
        desk.wait(0.1)
        desk.ask("a", "high")
        desk.serve(1)

    assert desk.now == pytest.approx(2.1, abs=0.15)


def test_a_flood_that_has_aged_does_not_pass_a_light_tenant():
    desk = Desk(EQUALS, priority_ageing=1)
    desk.ask_many(50, "a")
    desk.wait(5)

    light = desk.ask("b")

    assert desk.serve(1) == [light]


@pytest.mark.parametrize("tenants", [EQUALS, {}], ids=["with tenants", "without"])
def test_a_high_request_waits_for_at_most_one_of_a_flood_that_has_aged(tenants):
    desk = Desk(tenants, priority_ageing=1)
    desk.ask_many(50, "a")
    desk.wait(5)

    high = desk.ask_many(2, "a", "high")

    assert desk.serve(4)[1::2] == high


def test_a_full_queue_sheds_the_lowest_class_newest_first():
    desk = Desk(EQUALS, max_waiting=3)
    desk.ask("a")
    older, newer = desk.ask_many(2, "a", "low")
    normal = desk.ask("b")

    desk.ask_many(3, "c", "high")
    late = desk.ask("a")

    assert list(desk.refused) == [newer, older, normal, late]
    assert {refusal.reason for refusal in desk.refused.values()} == {RefusalReason.QUEUE_FULL}


def test_a_full_queue_is_shared_by_weight():
    desk = Desk({"a": {"weight": 1}, "b": {"weight": 3}}, max_waiting=20)

    for tenant in "aba":
        desk.ask_many(50, tenant)

    assert (desk.status("a").waiting, desk.status("b").waiting) == (5, 15)
