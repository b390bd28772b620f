"""The recent figures, the history and the findings."""

import anyio
import pytest
from pytest import approx

from capq.broker.core import Histogram, Probe
from capq.broker.errors import RpcError
from capq.broker.observe import observer
from capq.broker.observe.activity import quantile
from capq.broker.observe.methods import MAX_WATCHERS
from capq.config.tenants import TenantConfig
from capq.protocol.enums import Outcome
from capq.v1 import broker_pb2 as pb
from testbed.core.observed import Observed
from testbed.core.stage import POOL, A, B
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


def findings(fleet):
    return [(each.suspect, each.subject, each.severe) for each in fleet.observer.status().findings]


async def test_recent_figures_fade_but_histograms_do_not():
    fleet = Observed()
    fleet.answer(4, first_token_s=0.2, cached_tokens=75)

    pool = fleet.pool()
    for recent in (pool.recent, pool.replicas[0].recent):
        assert (recent.first_tokens, recent.first_token_mean_s, recent.cache_hits) == (4, approx(0.2), 0.75)
    assert 0.1 < pool.recent.first_token_p95_s <= 0.25
    assert findings(fleet) == []

    fleet.pass_time(32)
    pool = fleet.pool()
    assert [field.name for field, _ in pool.recent.ListFields()] == ["span_s"]
    assert (sum(pool.queue_wait.counts), sum(pool.first_token.counts)) == (4, 4)
    assert len(pool.first_token.counts) == len(pool.first_token.bounds_s) + 1


@pytest.mark.parametrize(("seconds", "median"), [([0.6, 0.9], 0.75), ([0, 0], 0.0005), ([1e6], 300)])
def test_a_quantile_is_interpolated_in_its_bucket(seconds, median):
    timings = Histogram()
    for each in seconds:
        timings.add(each)

    assert quantile(timings.counts, 0.5) == approx(median)


async def test_a_replica_that_is_down_is_blamed_and_shows_no_cache_hits():
    fleet = Observed({A: 1, B: 1})
    fleet.answer(1, cached_tokens=90, replica=A)
    assert fleet.pool().replicas[0].recent.cache_hits == 0.9

    fleet.probe(A, Probe.FAILED, times=5)

    assert not fleet.pool().replicas[0].recent.HasField("cache_hits")
    assert findings(fleet) == [(pb.SUSPECT_REPLICA, A, True)]


async def test_a_removed_replica_is_shown_while_it_runs_and_takes_no_counts_away():
    fleet = Observed({A: 1, B: 1})
    fleet.answer(3, cached_tokens=100, replica=A)
    fleet.pass_time(32)
    last = fleet.ask("", replica=A)
    fleet.configure({B: 1})
    assert [(each.url, each.detail) for each in fleet.pool().replicas] == [(B, ""), (A, "removed")]

    fleet.end(last)
    fleet.answer(1, cached_tokens=50)

    assert [each.url for each in fleet.pool().replicas] == [B]
    assert fleet.pool().recent.cache_hits == 0.5


async def test_a_slow_replica_and_a_failing_one_are_blamed():
    failing = "http://c"
    fleet = Observed({A: 1, B: 1, failing: 1})
    fleet.answer(5, first_token_s=0.1, replica=A)
    fleet.answer(4, first_token_s=0.9, replica=B)
    assert findings(fleet) == [], "four first tokens are too few to tell"

    fleet.answer(1, first_token_s=0.9, replica=B)
    fleet.end(fleet.ask("", replica=failing), Outcome.FAILED)

    assert findings(fleet) == [(pb.SUSPECT_REPLICA, B, False), (pb.SUSPECT_REPLICA, failing, False)]


async def test_a_long_queue_is_blamed_and_so_is_the_tenant_that_fills_it():
    fleet = Observed(tenants={"batch": {}, "chat": {}})
    fleet.ask_many(9, "batch")
    fleet.ask("chat")
    assert findings(fleet) == []

    fleet.pass_time(2)

    assert [each.text for each in fleet.observer.status().findings] == [
        "Tenant batch sent 9 of the 10 requests open in pool main.",
        "Pool main has 9 waiting. The oldest has waited 2.0 s: "
        "every replica that can serve it is at its capacity.",
    ]
    for pool in (POOL, observer.WHOLE_FLEET):
        assert fleet.observer.history(pool).samples[-1].longest_wait_s == approx(2)

    fleet.wait(1)
    fleet.serve(10)
    assert fleet.pool().recent.queue_wait_p95_s > 3  # which none waited
    assert "had waits of over 2.5 s (p95)" in fleet.observer.status().findings[0].text


async def test_a_refusal_is_the_tenants_if_it_is_over_its_rate_and_else_the_queues():
    fleet = Observed(tenants={"small": {"requests_per_minute": 1}, "large": {}}, max_waiting=0)
    fleet.ask_many(2, "small")
    assert findings(fleet) == [(pb.SUSPECT_TENANT, "small", False)]

    fleet.ask("large")
    assert findings(fleet) == [(pb.SUSPECT_QUEUE, POOL, True), (pb.SUSPECT_TENANT, "small", False)]


async def test_the_cache_is_blamed_when_its_hits_fall():
    fleet = Observed()
    fleet.answer(20, cached_tokens=90)
    fleet.pass_time(32)

    fleet.answer(10, cached_tokens=0)

    (finding,) = fleet.observer.status().findings
    assert finding.text == "Cache hits in pool main fell to 0%, from a usual 60%."


async def test_many_findings_are_counted_and_a_standby_has_them_too():
    urls = [f"http://gpu-{number}" for number in range(20)]
    fleet = Observed(dict.fromkeys(urls, 1))
    for url in urls:
        fleet.probe(url, Probe.FAILED, times=5)
    fleet.observer.discovery_troubles[POOL] = "no such name"

    first, _, _, _, last = (each.text for each in fleet.observer.status().findings)
    assert (first, last) == ("Discovery for pool main: no such name", "18 more replica findings.")

    as_leader = findings(fleet)
    fleet.core.stand_by(fleet.now)
    assert findings(fleet) == as_leader


async def test_the_history_is_bounded_and_has_gaps_where_nothing_was_measured():
    fleet = Observed({A: 2})
    fleet.pass_time(310)
    fleet.answer(1, cached_tokens=40)
    fleet.ask_many(3, "")
    fleet.pass_time(2)

    history = await fleet.call("GetHistory", pool=POOL)

    assert history == await fleet.call("GetHistory"), "the fleet is that one pool"
    *earlier, last = history.samples
    assert len(earlier) + 1 == observer.KEPT_SAMPLES
    assert not any(each.recent.HasField("cache_hits") for each in earlier)
    assert (last.age_s, last.in_flight, last.waiting, last.capacity, last.recent.cache_hits) == (
        0,
        2,
        1,
        2,
        0.4,
    )
    with pytest.raises(RpcError, match="there is no pool 'other'"):
        await fleet.call("GetHistory", pool="other")


async def test_watchers_share_one_status_are_limited_and_end_with_the_broker():
    fleet, written = Observed(), []

    class Context:
        async def write(self, answer):
            written.append(answer)

    async with anyio.create_task_group() as tasks:
        for _ in range(MAX_WATCHERS):
            tasks.start_soon(fleet.methods.WatchStatus, pb.WatchStatusRequest(), Context())
        await eventually(lambda: len(written), equals=MAX_WATCHERS)
        with pytest.raises(RpcError, match="watch already"):
            await fleet.methods.WatchStatus(pb.WatchStatusRequest(), Context())
        fleet.observer.close()

    assert len(set(map(id, written))) == 1
    await fleet.methods.WatchStatus(pb.WatchStatusRequest(), Context())  # their places are free again


async def test_a_tenant_that_is_removed_and_added_again_while_it_has_waiters_is_shown():
    fleet = Observed(tenants={"team": {}})
    fleet.ask_many(4, "team")
    fleet.core.configure_tenants({"other": TenantConfig()}, fleet.now)
    fleet.core.configure_tenants({"team": TenantConfig()}, fleet.now)

    fleet.ask("team")

    (tenant,) = fleet.observer.status().tenants
    assert (tenant.in_flight, tenant.waiting) == (0, 4)
