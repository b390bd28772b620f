"""Replicas and pools are added, resized, drained and removed from the command line, under traffic."""

import grpc
import pytest

from testbed.client import statuses
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


def capq(stack, *arguments):
    return stack.lab.run(*arguments, "--broker", stack.broker.address)


async def test_a_replica_is_added_and_takes_those_that_wait(lab):
    stack = await lab.stack(capacity=1, link="remote")
    stack.replica.hold()
    stream, call = await stack.open_stream(stack.client())
    queued, added = await stack.client().send(), await lab.replica()

    await capq(stack, "replica", "add", f"{added.url}/v1", "--capacity", 3)

    assert (await queued).replica == added.url
    assert (await stack.broker.replica(added)).capacity == 3
    call.answer()
    assert (await stream).is_whole_chat_stream


async def test_a_replica_that_shrinks_finishes_its_requests_and_then_keeps_to_its_new_size(lab):
    stack = await lab.stack(capacity=3)
    stack.replica.hold()
    answers = await stack.client().send_many(5)
    calls = [await stack.replica.next_call() for _ in range(3)]

    await capq(stack, "replica", "resize", stack.replica.url, 1)

    for call, in_flight, waiting in zip(calls, (2, 1, 1), (2, 2, 1), strict=True):
        call.answer()
        await stack.broker.until(in_flight=in_flight, waiting=waiting)
    stack.replica.release()
    assert await statuses(answers) == [200] * 5


async def test_a_drain_is_done_only_when_the_last_request_is(lab):
    stack = await lab.stack(2)
    broker, client = stack.broker, stack.client()
    stack.fleet.hold()
    stream, call = await stack.open_stream(client)
    drained, other = sorted(stack.fleet, key=lambda replica: replica is not call.replica)
    other.release()

    drain = lab.spawn("replica", "drain", drained.url, "--wait", "--broker", broker.address)
    await broker.until_state(drained, "DRAINING")
    assert {(await client.post()).replica for _ in range(10)} == {other.url}
    assert drain.running

    drained.release()
    assert (await stream).is_whole_chat_stream
    assert await drain.exit_code() == 0
    assert await broker.state_of(drained) == "DRAINED"

    await capq(stack, "replica", "undrain", drained.url)
    assert {(await client.post()).replica for _ in range(10)} == {drained.url, other.url}


async def test_an_undrain_is_done_only_when_the_replica_is_up_so_a_rolling_restart_fails_nothing(lab):
    stack = await lab.stack(2)
    broker, (restarted, other) = stack.broker, stack.fleet
    await restarted.stop()
    await broker.until_state(restarted, "DOWN")
    await capq(stack, "replica", "drain", restarted.url, "--wait")

    undrain = lab.spawn("replica", "undrain", restarted.url, "--wait", "--broker", broker.address)
    await broker.until_state(restarted, "DOWN")
    assert undrain.running
    await restarted.start()
    assert await undrain.exit_code() == 0
    await capq(stack, "replica", "drain", other.url, "--wait")

    assert (await stack.client().post()).replica == restarted.url


async def test_the_commands_say_when_nothing_can_take_requests(lab):
    stack = await lab.stack()
    await stack.replica.stop()
    await stack.broker.until_state(stack.replica, "DOWN")

    drain = lab.spawn("replica", "drain", stack.replica.url, "--broker", stack.broker.address)
    assert await drain.exit_code() == 0
    undrained = await capq(stack, "replica", "undrain", stack.replica.url)

    assert "now has no replica that is up" in drain.log
    assert "takes no requests yet: it refuses connections" in undrained
    assert "was set (drained=False)" in stack.broker.process.log


async def test_a_removed_replica_finishes_its_stream_and_is_then_left_alone(lab, link):
    stack = await lab.stack(2, link=link)
    client = stack.client()
    stack.fleet.hold()
    stream, call = await stack.open_stream(client)

    await capq(stack, "replica", "remove", call.replica.url)
    stack.fleet.release()

    assert (await stream).is_whole_chat_stream
    assert call.replica.url not in {(await client.post()).replica for _ in range(6)}
    await stack.broker.until_state(call.replica, None)
    await eventually(lambda: call.replica.connections, equals=set())
    assert call.replica.url not in (await client.get("/health")).text


async def test_a_pool_is_added_resized_drained_and_removed(lab):
    stack = await lab.stack()
    broker, client, ranker = stack.broker, stack.client(), await lab.replica(models=[])

    await capq(stack, "pool", "add", "rank", "--route-prefix", "/rank", "--capacity", 2)
    await capq(stack, "replica", "add", ranker.url, "--pool", "rank")
    assert (await client.post(path="/rank")).replica == ranker.url
    assert (await broker.pool("rank")).capacity == 2

    await capq(stack, "pool", "resize", "rank", 5)
    assert (await broker.pool("rank")).capacity == 5

    await capq(stack, "pool", "drain", "rank", "--wait")
    assert (await client.post(path="/rank")).status == 503
    await capq(stack, "pool", "undrain", "rank")
    assert (await client.post(path="/rank")).status == 200

    await capq(stack, "pool", "remove", "rank")
    assert (await client.post(path="/rank")).replica == stack.replica.url


async def test_removing_a_pool_refuses_its_waiters_and_lets_its_streams_finish(lab):
    stack = await lab.stack(capacity=1)
    stack.replica.hold()
    stream, call = await stack.open_stream(stack.client())
    queued = await stack.client().send()
    await stack.broker.until(waiting=1)

    await stack.broker.call("RemovePool", name="default")

    assert (await queued).status == 503
    call.answer()
    assert (await stream).is_whole_chat_stream


async def test_a_mistaken_change_is_refused_and_changes_nothing(lab):
    replica, stranger = await lab.replicas(2)
    broker = await lab.broker(replica.url, "--capacity", 2)
    not_found, invalid = grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT

    for method, fields, code in [
        ("SetReplica", {"url": stranger.url, "must_exist": True}, not_found),
        ("SetReplica", {"url": stranger.url, "pool": "nowhere"}, not_found),
        ("SetReplica", {"url": "ftp://127.0.0.1"}, invalid),
        ("SetReplica", {"url": replica.url, "capacity": 0}, invalid),
        ("RemoveReplica", {"url": stranger.url}, not_found),
        ("SetPool", {"name": "nowhere", "must_exist": True}, not_found),
        ("SetPool", {"name": ""}, invalid),
        ("RemovePool", {"name": "nowhere"}, not_found),
    ]:
        with pytest.raises(grpc.RpcError) as refusal:
            await broker.call(method, **fields)
        assert refusal.value.code() == code, (method, fields)

    assert [(each.url, each.capacity) for each in (await broker.pool()).replicas] == [(replica.url, 2)]
