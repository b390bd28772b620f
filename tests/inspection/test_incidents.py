"""Incidents with one planted cause each, which the first finding must name. Healthy fleets get no blame."""

import math

import pytest

from capq.broker.core import Probe
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts, EngineLoad
from capq.v1.broker_pb2 import SUSPECT_FRONTEND, SUSPECT_QUEUE, SUSPECT_REPLICA, SUSPECT_TENANT
from testbed.core.observed_traffic import TENANTS, Traffic, urls_of

pytestmark = pytest.mark.anyio

SIZES = [(2, 4), (5, 2), (20, 4)]  # Replicas, and the capacity of each.


def spoiled(slowdown, within_s, *, streaming, patience_s=math.inf):
    def incident(fleet, use):
        fleet.load(use, streaming=streaming)
        fleet.run(10)
        fleet.slowdown[fleet.urls[1]], fleet.patience_s = slowdown, patience_s
        fleet.run(within_s)
        return SUSPECT_REPLICA, fleet.urls[1]

    return incident


def a_replica_dies(fleet, use):
    fleet.load(use + 0.3)
    fleet.probe(fleet.urls[1], Probe.FAILED, times=5)
    fleet.run(10)
    return SUSPECT_REPLICA, fleet.urls[1]


def an_engine_stalls(fleet, use):
    url = fleet.urls[1]
    fleet.core.described(url, EngineFacts("vllm"), fleet.now)
    fleet.slowdown[url] = math.inf
    fleet.request("search", replica=url)
    fleet.load(use)
    for _ in range(14):
        fleet.core.load_read(url, EngineLoad("/metrics", (1,), (0,), progress=7), fleet.now)
        fleet.run(1)
    return SUSPECT_REPLICA, url


def every_replica_dies(fleet, use):
    fleet.load(use)
    for url in urls_of("chat", 5) + fleet.urls:
        fleet.probe(url, Probe.FAILED, times=5)
    fleet.run(3)
    return SUSPECT_REPLICA, "code"


def the_pool_is_drained(fleet, use):
    fleet.core.configure(fleet.pools | {"code": PoolConfig(replicas=fleet.urls, drained=True)}, fleet.now)
    fleet.run(1)
    return SUSPECT_REPLICA, "code"


def no_prefill_replica_is_up(fleet, use):
    replicas = [
        {"url": url, "role": "decode" if index else "prefill"} for index, url in enumerate(fleet.urls)
    ]
    fleet.core.configure(fleet.pools | {"code": PoolConfig(replicas=replicas)}, fleet.now)
    fleet.probe(fleet.urls[0], Probe.FAILED, times=5)
    fleet.load(use)
    fleet.run(3)
    return SUSPECT_REPLICA, "code"


def a_tenant_floods(fleet, use):
    fleet.load(use)
    fleet.load(3, ["batch"])
    fleet.run(6)
    return SUSPECT_TENANT, "batch"


def a_tenant_holds_every_slot(fleet, use):
    for _ in range(fleet.slots):
        fleet.request("batch", length=1000)
    fleet.load(use, ["search"])
    fleet.run(8)
    return SUSPECT_TENANT, "batch"


def a_tenant_is_over_its_rate(fleet, use):
    fleet.set_tenants({name: {} for name in TENANTS} | {"ads": {"requests_per_minute": 1}})
    fleet.load(use)
    fleet.run(10)
    return SUSPECT_TENANT, "ads"


def everyone_asks_for_too_much(fleet, use):
    fleet.load(use + 2)
    fleet.run(6)
    return SUSPECT_QUEUE, "code"


def the_frontend_is_killed(fleet, use):
    fleet.load(use)
    fleet.run(2)
    fleet.peer.breaks()
    return SUSPECT_FRONTEND, ""


INCIDENTS = {
    "streams_hang": spoiled(math.inf, 14, streaming=True),
    "answers_hang": spoiled(math.inf, 65, streaming=False),
    "streams_hang_and_clients_leave": spoiled(math.inf, 14, streaming=True, patience_s=8),
    "first_tokens_take_15_s": spoiled(100, 14, streaming=True),
    "answers_are_40_times_slower": spoiled(40, 60, streaming=False),
    "first_tokens_are_10_times_slower": spoiled(10, 40, streaming=True),
} | {
    each.__name__: each
    for each in (
        *(
            a_replica_dies,
            an_engine_stalls,
            every_replica_dies,
            the_pool_is_drained,
            no_prefill_replica_is_up,
        ),
        *(a_tenant_floods, a_tenant_holds_every_slot, a_tenant_is_over_its_rate),
        *(everyone_asks_for_too_much, the_frontend_is_killed),
    )
}


@pytest.mark.parametrize("use", [0.3, 0.8])
@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("incident", INCIDENTS)
async def test_the_first_finding_names_the_cause_and_says_what_to_do(incident, size, use):
    fleet = Traffic(*size)

    cause = INCIDENTS[incident](fleet, use)

    for first, *_ in (fleet.findings(), fleet.findings("code")):
        assert (first.suspect, first.subject) == cause, first.text
        assert first.advice
    assert incident in ("every_replica_dies", "the_frontend_is_killed") or not fleet.findings("chat")


@pytest.mark.parametrize("streaming", [True, False])
@pytest.mark.parametrize("use", [0.02, 0.5, 1.1])
@pytest.mark.parametrize("size", [(1, 4), (2, 1), *SIZES], ids=str)
async def test_a_healthy_fleet_gets_no_finding_about_a_replica_or_a_tenant(size, use, streaming):
    fleet = Traffic(*size, spread=1.0)
    fleet.load(use, streaming=streaming)

    for _ in range(20):
        fleet.run(2)
        assert [each.text for each in fleet.findings() if each.suspect != SUSPECT_QUEUE] == []


@pytest.mark.parametrize("streaming", [True, False])
async def test_one_very_long_answer_is_no_fault_of_its_replica(streaming):
    fleet = Traffic(2, 4)
    fleet.load(0.1, streaming=streaming, replica=fleet.urls[0])
    fleet.request("batch", length=1000, streaming=streaming, replica=fleet.urls[1])

    fleet.run(120 if streaming else 50)  # In the end, silence cannot be told from a hang.

    assert not fleet.findings()


async def test_a_full_replica_whose_answers_always_take_minutes_is_not_silent():
    fleet = Traffic(1, 1, spread=0.01)
    for _ in range(2):
        fleet.request("batch", length=100)
    fleet.run(90)

    fleet.run(75)

    assert SUSPECT_REPLICA not in [each.suspect for each in fleet.findings()]


async def test_one_stream_that_has_begun_may_be_held_up_by_its_client():
    fleet = Traffic(1, 4)
    fleet.request("batch", length=1000, streaming=True)
    fleet.run(1)
    fleet.slowdown[fleet.urls[0]] = math.inf

    fleet.run(30)

    assert not fleet.findings()


async def test_the_slower_a_replica_is_the_sooner_it_is_named_and_it_is_cleared_when_it_recovers():
    def named_after_s(slowdown):
        fleet = Traffic(2, 4)
        fleet.load(0.6, streaming=True)
        fleet.run(10)
        fleet.slowdown[fleet.urls[1]] = slowdown
        while not any(each.subject == fleet.urls[1] for each in fleet.findings()):
            assert fleet.now < 100
            fleet.run(0.5)
        return fleet.now, fleet

    (hung_s, _), (slow_s, fleet) = named_after_s(math.inf), named_after_s(5)
    assert hung_s < slow_s

    fleet.slowdown.clear()
    fleet.run(20)
    assert SUSPECT_REPLICA not in [each.suspect for each in fleet.findings()]


@pytest.mark.parametrize(("streaming", "within_s"), [(True, 15), (False, 65)])
async def test_a_lone_replica_that_hangs_is_named_though_it_has_no_peer(streaming, within_s):
    fleet = Traffic(1, 4)
    fleet.load(0.5, streaming=streaming)
    fleet.run(5)
    fleet.slowdown[fleet.urls[0]] = math.inf

    fleet.run(within_s)

    assert fleet.findings()[0].text.startswith(f"{fleet.urls[0]} has sent nothing for")


async def test_each_pool_blames_its_own_tenant_and_has_its_own_figures():
    fleet = Traffic(2, 4)
    fleet.load(9, ["batch"], "chat")
    fleet.load(3, ["search"], "code")
    fleet.run(4)

    for pool, tenant in (("chat", "batch"), ("code", "search")):
        status = fleet.observer.status(pool)
        (only,), (its_tenant,) = status.pools, status.tenants
        assert [each.subject for each in status.findings] == [tenant, pool]
        assert (its_tenant.name, its_tenant.in_flight, its_tenant.waiting) == (
            tenant,
            only.in_flight,
            only.waiting,
        )
        assert status.recent == only.recent


async def test_refusals_for_a_rate_in_one_pool_do_not_excuse_a_full_queue_in_another():
    fleet = Traffic(2, 4, max_waiting=0)
    fleet.set_tenants({name: {} for name in TENANTS} | {"ads": {"requests_per_minute": 1}})
    fleet.load(9, ["ads"], "chat")
    fleet.load(2, ["search", "batch"], "code")
    fleet.run(4)

    found = [(each.suspect, each.pool, each.severe) for each in fleet.findings()]

    assert found == [(SUSPECT_QUEUE, "code", True), (SUSPECT_TENANT, "chat", False)]


async def test_a_pool_that_is_scaled_to_zero_is_in_trouble_only_once_a_request_waits():
    fleet = Traffic(0, 4, when_down="wait")
    assert not fleet.findings()

    fleet.request("search")
    fleet.run(2)

    assert fleet.findings()[0].text == "Pool code has no replica."
