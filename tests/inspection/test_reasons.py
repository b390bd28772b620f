"""Why a request waited, and how it ended."""

import math

import pytest

from capq.broker.core import Probe
from capq.broker.core.views.endings import Ending
from capq.broker.errors import RpcError
from capq.config.pools import PoolConfig
from capq.engines.engine import EngineFacts
from capq.protocol.enums import Outcome
from capq.protocol.messages import ProviderLimits, Rejection
from capq.session.machine import REJECTIONS_PER_BEAT
from capq.v1 import broker_pb2 as pb
from testbed.core.observed import Observed
from testbed.core.stage import POOL, A, B, SessionStage
from testbed.prompts import chat
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


async def why(fleet):
    return (await fleet.call("Explain", request_id="it")).why_waited


@pytest.mark.parametrize(
    ("tenant", "priority", "reason"),
    [
        ("batch", "high", "1 request of a higher priority went first"),
        ("search", "normal", "tenants take turns, and 1 request of tenant search went first"),
    ],
)
async def test_a_request_that_is_passed_over_is_told_by_whom(tenant, priority, reason):
    fleet = Observed(tenants={"batch": {}, "search": {}})
    fleet.ask("batch")
    fleet.ask("batch", request_id="it")
    fleet.ask(tenant, priority)
    fleet.wait(0.5)
    assert await why(fleet) == "every replica that can serve it is at its capacity"

    fleet.serve(1)
    fleet.wait(0.5)
    assert (await why(fleet)).startswith(reason)

    fleet.serve(2)
    assert await why(fleet) == reason


async def test_a_retry_that_is_granted_at_once_is_not_said_to_have_lacked_a_slot():
    fleet = Observed(tenants={"batch": {}})
    fleet.ask("batch", request_id="it", waited_s=0.2)

    assert (await why(fleet)).startswith("it did not queue here")


async def test_a_request_that_mostly_stood_in_line_is_told_that_first():
    fleet = Observed(tenants={"batch": {}, "search": {}})
    fleet.ask_many(4, "batch")
    fleet.wait(0.1)
    fleet.ask("batch", request_id="it")
    fleet.ask("search")
    for _ in range(5):
        fleet.wait(0.1)
        fleet.serve(1)

    assert "had a free slot, with 3 requests ahead of it; tenants take turns" in await why(fleet)


@pytest.mark.parametrize("dies_first", [True, False])
async def test_a_wait_for_a_replica_to_come_up_is_not_called_a_lack_of_slots(dies_first):
    fleet = Observed(when_down="wait")
    holder = fleet.ask("")
    fleet.probe(A, Probe.FAILED, times=5 * dies_first)
    fleet.ask("", request_id="it")
    fleet.probe(A, Probe.FAILED, times=5)
    fleet.cancel(holder)
    fleet.wait(1)
    assert await why(fleet) == "no replica of its pool is up"

    fleet.probe(A, Probe.PASSED, times=5)

    assert await why(fleet) == "no replica that could serve it was up"


async def test_a_wait_for_the_brokers_recovery_is_remembered():
    fleet = Observed(recover=True)
    fleet.ask("", request_id="it")
    fleet.wait(10)

    assert (await why(fleet)).startswith("the broker had just started")


async def test_a_learned_capacity_is_named():
    fleet = Observed({A: None})
    fleet.core.described(A, EngineFacts("vllm"), fleet.now)
    fleet.hello("earlier", learned_slots={A: 2})
    fleet.ask_many(fleet.replica().capacity, "")
    fleet.ask("", request_id="it")
    fleet.wait(0.1)
    assert "learned from" in await why(fleet)

    fleet.serve(1)
    assert "learned from" in await why(fleet)


async def test_a_limit_that_a_refusal_has_lowered_is_named():
    fleet = Observed({A: 8})
    _, refused = fleet.ask_many(2, "")
    fleet.end(refused, Outcome.REFUSED)
    fleet.ask("", request_id="it")
    fleet.wait(0.5)
    assert f"{A} is held to 1 request at once" in await why(fleet)

    fleet.serve(1)
    assert "its replica was held to 1 request at once" in await why(fleet)


async def test_a_split_request_is_told_which_leg_it_waits_for():
    fleet = Observed({A: 1, B: 1})
    replicas = [{"url": A, "role": "prefill", "capacity": 1}, {"url": B, "role": "decode", "capacity": 2}]
    fleet.core.configure({POOL: PoolConfig(replicas=replicas)}, fleet.now)
    for url in (A, B):
        fleet.core.described(url, EngineFacts("vllm"), fleet.now)
    fleet.peer.asks(1, splits=True, request_id="first")
    fleet.peer.asks(3, splits=True, request_id="it")
    fleet.wait(0.5)
    assert await why(fleet) == "every prefill replica was full"
    (prefill,) = (each for each in (await fleet.call("ListLeases")).leases if each.is_prefill)
    first = await fleet.call("Explain", request_id="first", key=prefill.key)
    assert (first.replica, first.prefill_replica, first.prefill_s) == (B, A, pytest.approx(0.5))

    fleet.peer.asks(5)
    assert await why(fleet) == "every decode replica that can serve it is at its capacity"


@pytest.mark.parametrize(
    ("is_granted", "outcome", "remarks", "ending"),
    [
        (True, Outcome.SERVED, {}, Ending.SERVED),
        (True, Outcome.UNSPECIFIED, {}, Ending.UNSPECIFIED),
        (True, Outcome.UNSPECIFIED, {"status": 499}, Ending.CANCELLED),
        (True, Outcome.UNSPECIFIED, {"continues": True}, Ending.MOVED),
        (True, Outcome.FAILED, {"status": 504, "error": "first_byte_timeout"}, Ending.TIMED_OUT),
        (True, Outcome.FAILED, {"status": 500}, Ending.FAILED),
        (True, Outcome.REFUSED, {"status": 429}, Ending.REFUSED),
        (False, Outcome.UNSPECIFIED, {}, Ending.CANCELLED),
        (False, Outcome.UNSPECIFIED, {"status": 503, "error": "body_memory"}, Ending.REFUSED),
    ],
)
async def test_a_release_tells_the_end(is_granted, outcome, remarks, ending):
    fleet = Observed()
    fleet.ask_many(not is_granted, "")

    fleet.end(fleet.ask("", request_id="it"), outcome, **remarks)

    summary = (await fleet.call("Explain", request_id="it")).summary
    assert pb.Ending.Name(summary.ending) == f"ENDING_{ending.name}"


async def test_a_request_whose_frontend_is_gone_is_lost_and_one_past_the_queue_timer_has_both_reasons():
    fleet = Observed(timeouts={"queue": 1})
    fleet.ask("", request_id="lost")
    fleet.ask("", request_id="it")
    fleet.wait(2)
    fleet.peer.breaks()
    fleet.wait(10)

    lost, late = (await fleet.call("ListRecentRequests")).requests

    assert (lost.ending, late.ending) == (pb.ENDING_LOST, pb.ENDING_TIMED_OUT)
    assert "queue timer" in late.why_ended
    assert "free slot" in await why(fleet)


async def test_a_flood_of_rejections_is_thinned_and_pushes_no_other_request_out():
    worker, fleet = SessionStage(), Observed()
    for _ in range(1000):
        worker.session.rejected(Rejection("stranger", status=401, error="no_key"), worker.now)
    worker.wait(0.5)
    told = worker.said(Rejection)
    assert len(told) == REJECTIONS_PER_BEAT

    fleet.end(fleet.ask("", request_id="it"))
    fleet.peer.says(*told * 250, Rejection("bad", took_s=math.nan), Rejection("bad", ago_s=-1))

    assert (await fleet.call("Explain", request_id="it")).state == "finished"
    with pytest.raises(RpcError):
        await fleet.call("Explain", request_id="bad")


async def test_a_real_frontend_reports_how_each_request_ended(lab):
    stack = await lab.stack()
    client = stack.client()

    async def ends():
        listed = (await stack.broker.call("ListRecentRequests")).requests
        return {each.request_id: (each.ending, each.status) for each in listed}

    await client.post(headers={"x-request-id": "served"})
    await client.post(chat(), headers={"x-request-id": "refused", "x-capq-priority": "utmost"})
    stack.replica.script = lambda call: call.reply(400)
    await client.post(headers={"x-request-id": "bad"})
    await stack.broker.call("SetPool", name="default", settings_json='{"when_down": "wait"}')
    await stack.replica.stop()
    await stack.broker.until_state(stack.replica, "DOWN")
    await client.post(headers={"x-request-id": "late", "x-capq-deadline-ms": "100"})

    await eventually(
        ends,
        equals={
            "served": (pb.ENDING_SERVED, 0),
            "refused": (pb.ENDING_REFUSED, 400),
            "bad": (pb.ENDING_BAD_REQUEST, 400),
            "late": (pb.ENDING_TIMED_OUT, 504),
        },
    )


async def test_an_unknown_model_may_be_that_of_a_pool_without_replicas(lab):
    first, second = await lab.replicas(2)
    stack = await lab.stack(
        pools={"a": {"replicas": [first]}, "b": {"replicas": [second]}, "c": {"replicas": []}}
    )

    answer = await stack.client().post(chat(model="of-pool-c"))

    assert (answer.status, "pool 'c' has no replica" in answer.text) == (503, True)


async def test_a_providers_pause_is_shown_and_nobody_is_told_to_add_replicas():
    fleet = Observed(provider=True)
    lease = fleet.ask("", model="m", request_id="it")
    fleet.peer.says(ProviderLimits(lease, retry_after_s=10))
    fleet.end(lease, Outcome.REFUSED)
    fleet.ask("", model="m")
    fleet.wait(2.5)

    assert (
        "its provider asked for a pause" in (await fleet.call("Explain", request_id="it")).summary.why_ended
    )
    assert fleet.pool().replicas[0].detail == "paused for 8 s by its rate limits, for model 'm'"
    (queue,) = [each for each in fleet.observer.status().findings if each.suspect == pb.SUSPECT_QUEUE]
    assert queue.advice.startswith("See to the account with that provider")
    fleet.wait(8)
    assert fleet.pool().replicas[0].detail == ""
