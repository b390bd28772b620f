"""A lease on a pool's fallback server: its tenant pays for it, and the fleet does not notice it."""

import pytest
from msgspec.structs import asdict

from capq.broker.core import Listing, Order, Probe, RequestQuery
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import FirstToken, Goodbye, Release, Running, UsageReport
from testbed.core.stage import POOL, A, B, T, acquire, pools
from testbed.core.tenant_stage import TenantStage

SPARE = "http://spare"


def stage_for(fallback=SPARE, limits=None, **settings):
    return TenantStage({"team": limits or {}}, fallback=fallback, **settings)


def usage(stage):
    (tenant,) = stage.core.views.fleet(stage.now).tenants
    return {model: (each.requests, each.output_tokens) for model, each in tenant.usage.items()}


def listed(stage, listing):
    return stage.core.requests.page(RequestQuery(listing, Order.ARRIVAL, 100, None), stage.now).entries


def test_it_is_granted_at_once_while_the_pool_is_full():
    stage = stage_for()
    stage.ask_many(2, "team")

    stage.peer.asks(10, 11, tenant="team", to_fallback=True)

    assert stage.peer.grants() == {10: SPARE, 11: SPARE}


def test_it_is_granted_in_the_recovery_window():
    stage = stage_for(recover=True)

    assert stage.ask("team", to_fallback=True) in stage.granted


def test_the_rate_holds_and_the_usage_is_counted():
    stage = stage_for(limits={"requests_per_minute": 2})
    stage.core.described(A, EngineFacts("vllm", models={"m": "{}"}), stage.now)
    stage.probe(A, Probe.FAILED, times=3)

    for _ in range(10):
        assert stage.ask("team", model="m") in stage.refused
        stage.end(stage.ask("team", model="m", to_fallback=True), prompt_tokens=5, output_tokens=7)

    assert len(stage.granted) == 2
    assert usage(stage) == {"m": (2, 14)}


def test_a_retry_and_a_request_that_needs_no_slot_pass_the_rate():
    stage = stage_for(limits={"requests_per_minute": 1})
    first, second = stage.ask_many(2, "team", to_fallback=True)

    retry = stage.ask("team", to_fallback=True, is_retry=True)
    free = stage.ask("team", to_fallback=True, tokenless=True)

    assert stage.granted == [first, retry, free]
    assert stage.refused[second].reason is RefusalReason.RATE_LIMITED
    assert stage.status("team").in_flight == 2


def test_a_tenant_needs_the_right_to_the_pool():
    stage = stage_for(limits={"pools": ["other"]})

    assert stage.refused[stage.ask("team", to_fallback=True)].reason is RefusalReason.FORBIDDEN


@pytest.mark.parametrize("settings", [{"fallback": None, "when_down": "wait"}, {"drained": True}])
def test_without_a_fallback_it_is_refused_and_refunded(settings):
    stage = stage_for(limits={"requests_per_minute": 1}, **settings)

    leases = stage.ask_many(2, "team", to_fallback=True)

    assert [stage.refused[each].reason for each in leases] == [RefusalReason.NO_REPLICA] * 2


def test_a_model_that_no_replica_lists_has_its_own_line_once_the_fallback_takes_a_request():
    stage = stage_for()

    stage.end(stage.ask("team", model="real", to_fallback=True), prompt_tokens=5, output_tokens=7)
    stage.end(stage.ask("team", model="made-up", to_fallback=True), status=404, is_untaken=True)
    stage.end(stage.ask("team", model="cut", to_fallback=True), Outcome.UNSPECIFIED)
    stage.peer.says(UsageReport(1, "team", POOL, "real", requests=1, output_tokens=3))

    assert usage(stage) == {"real": (2, 10), "cut": (1, 0)}


@pytest.mark.parametrize("fallback", [SPARE, B])
@pytest.mark.parametrize("outcome", Outcome)
def test_the_fleet_does_not_notice_it(fallback, outcome):
    def figures():
        fleet = stage.core.views.fleet(stage.now)
        own = [
            (each.in_flight, each.waiting, each.grants, each.releases, each.leaving) for each in fleet.pools
        ]
        return own, [asdict(each) for each in fleet.replicas]

    stage = stage_for(fallback)
    other = PoolConfig(replicas=[B], capacity=1)
    stage.core.configure(pools({A: 1}, fallback=fallback) | {"other": other}, stage.now)
    stage.probe(B, Probe.PASSED)
    before = figures()

    granted = stage.ask_many(10, "team", to_fallback=True, doubted=A)
    stage.peer.says(Running(acquire(99, tenant="team", to_fallback=True), fallback))
    stage.peer.says(*(FirstToken(each, 0.5) for each in granted))
    assert (stage.status("team").in_flight, figures()) == (11, before)

    for lease in [*granted, 99]:
        stage.end(lease, outcome, prompt_tokens=100)
    assert (stage.status("team").in_flight, figures()) == (0, before)


def test_it_is_listed_and_explained():
    stage = stage_for()
    lease = stage.ask("team", request_id="r", to_fallback=True)
    stage.peer.says(FirstToken(lease, 0.5))
    assert [(each["replica"], each["first_token_s"]) for each in listed(stage, Listing.RUNNING)] == [
        (SPARE, 0.5)
    ]

    stage.end(lease)

    explained = stage.core.requests.explain("r", stage.now)
    assert (explained["state"], explained["replica"]) == ("finished", SPARE)
    assert "fallback" in explained["why_there"]
    assert listed(stage, Listing.RUNNING) == []
    assert listed(stage, Listing.ENDED) == [explained["summary"]]


def test_a_new_stream_keeps_it_and_charges_it_once():
    stage = stage_for(limits={"requests_per_minute": 2})
    lease = stage.ask("team", to_fallback=True)
    stage.peer.breaks()

    declared = Running(acquire(lease, tenant="team", to_fallback=True), SPARE)
    stage.peer = stage.hello("worker", 2, running=(declared,))

    assert stage.admitted(3, "team", to_fallback=True) == 1


def test_a_release_on_a_stream_that_arrives_after_the_goodbye_is_not_counted_again():
    stage = stage_for()
    stage.hello("worker", 3).says(UsageReport(1, "team", POOL, requests=1, output_tokens=7), Goodbye())

    declared = Running(acquire(1, tenant="team", to_fallback=True), SPARE)
    stage.hello("worker", 2, running=(declared,)).says(Release(1, Outcome.SERVED, output_tokens=7, serial=1))

    assert (usage(stage), stage.status("team").in_flight) == ({"": (1, 7)}, 0)


def test_it_ends_with_its_session():
    stage = stage_for()
    stage.ask("team", to_fallback=True)
    stage.peer.breaks()

    stage.wait(2 * T)

    assert (stage.status("team").in_flight, listed(stage, Listing.RUNNING)) == (0, [])
