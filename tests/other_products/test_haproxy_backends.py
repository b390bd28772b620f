"""What a backend of Ray Serve's HAProxy can set: checks, timers, retries and a fallback server."""

import asyncio

import pytest

from testbed.client import statuses
from testbed.replica import Call, replying
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

NEVER = "1h"


def health_probes(replica):
    return sum(probe.path == "/ready" for probe in replica.probes)


async def test_the_interval_while_changing_hurries_a_verdict_and_the_one_while_down_follows(
    stack, add_pool, replica
):
    replica.routes["/ready"] = Call.reply
    intervals = {"interval": "100ms", "interval_changing": "10ms", "interval_down": NEVER}
    await add_pool(replicas=[replica], health={"path": "/ready", "fall": 4, **intervals})

    replica.probes.clear()
    replica.routes["/ready"] = replying(404)
    await stack.broker.until_state(replica, "DOWN")
    await asyncio.sleep(0.4)

    assert health_probes(replica) == 4


async def test_a_replica_that_is_down_is_watched_more_closely_than_a_steady_one(stack, add_pool, replica):
    replica.routes["/ready"] = Call.reply
    intervals = {"interval": NEVER, "interval_changing": "10ms", "interval_down": "10ms"}
    await add_pool(replicas=[replica], health={"path": "/ready", "rise": 3, **intervals})
    await replica.stop()
    await stack.client().post()
    await stack.broker.until_state(replica, "DOWN")

    replica.probes.clear()
    await replica.start()
    await stack.broker.until_state(replica, "UP")
    await asyncio.sleep(0.4)

    assert health_probes(replica) == 3


async def test_a_pools_timer_is_its_own_and_its_504_is_not_a_502(stack, add_pool, replica):
    await add_pool("hasty", replicas=[replica], route_prefix="/hasty", timeouts={"first_byte": "100ms"})
    await add_pool("patient", replicas=[replica])
    replica.hold()
    client = stack.client()
    patient = await client.send()
    call = await replica.next_call()

    assert await client.status_of("/hasty") == 504
    assert call.is_open
    call.die()
    replica.script = Call.die
    assert (await patient).status == 502


@pytest.mark.parametrize(
    ("keys", "tries"),
    [({}, 3), ({"retries": 1}, 2), ({"retries": 0}, 1), ({"retry_on": ["unreachable", "died"]}, 1)],
)
async def test_a_pool_says_how_often_a_refusal_is_retried(stack, add_pool, keys, tries):
    fleet = await stack.lab.replicas(3)
    await add_pool(replicas=fleet, **keys)
    fleet.follow(replying(503, b"full"))

    answer = await stack.client().post()

    assert (answer.status, answer.body, len(fleet.arrivals)) == (503, b"full", tries)


async def test_a_pool_may_keep_a_request_that_died_from_being_retried(stack, add_pool):
    fleet = await stack.lab.replicas(2)
    await add_pool(replicas=fleet, retry_on="unreachable")
    fleet.follow(Call.die)

    answer = await stack.client().post()

    assert (answer.status, len(fleet.arrivals)) == (502, 1)


async def test_the_fallback_serves_only_while_no_replica_is_up(stack, client, add_pool, replica):
    fallback = await stack.lab.replica()
    await add_pool(fallback=fallback)
    assert (await client.post()).replica == fallback.url

    await add_pool(replicas=[replica])
    assert (await client.post()).replica == replica.url

    await replica.stop()
    assert (await client.post()).replica == fallback.url
    await stack.broker.until_state(replica, "DOWN")
    assert (await client.post()).replica == fallback.url


async def test_a_full_replica_is_no_reason_to_fall_back_but_one_that_leaves_is(stack, add_pool, replica):
    fallback = await stack.lab.replica()
    await add_pool(replicas=[replica], capacity=1, fallback=fallback)
    replica.hold()
    answers = await stack.client().send_many(3)
    await stack.broker.until(in_flight=1, waiting=2)
    assert fallback.arrivals == []

    await stack.broker.call("RemoveReplica", url=replica.url)
    await eventually(lambda: len(fallback.arrivals), equals=2)
    replica.release()

    assert await statuses(answers) == [200] * 3


async def test_a_fallback_that_cannot_be_reached_is_a_502(stack, add_pool):
    await add_pool(fallback=f"http://{stack.lab.port().address}")

    assert (await stack.client().post()).status == 502
