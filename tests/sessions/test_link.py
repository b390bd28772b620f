"""The link between a frontend and its broker: slow, idle, broken and restarted."""

import asyncio
import signal

import pytest

from testbed.client import statuses
from testbed.lab import QUICK_SESSIONS
from testbed.prompts import Conversation
from testbed.replica import replying
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

EXPIRY_S = QUICK_SESSIONS["broker.session.timeout"] + QUICK_SESSIONS["broker.session.margin"]


async def test_a_grant_that_crosses_a_cancel_is_handed_back(lab):
    stack, relay = await lab.stack_with_relay(capacity=1, settings={"frontend.on_broker_loss": "wait"})

    for protocol, how in [("h1", "fin"), ("h1", "rst"), ("h2", "h2-reset")]:
        relay.replies.hold()
        answer = await stack.client(protocol).send()
        await stack.broker.until(in_flight=1)
        answer.leave(how)
        await stack.broker.until(in_flight=0)
        relay.replies.resume()
        assert (await stack.client(protocol).post()).status == 200
        await stack.broker.until(in_flight=0)

    assert len(stack.replica.arrivals) == 3


async def test_a_dead_frontends_slots_and_places_come_back(lab):
    stack = await lab.stack(capacity=2, link="remote", frontends=2)
    doomed, survivor = stack.clients()
    stack.replica.hold()
    await doomed.send_many(5)
    await stack.broker.until(in_flight=2, waiting=3)
    await stack.replica.until_open(2)
    answers = await survivor.send_many(2)

    stack.frontends[0].process.kill()
    await stack.broker.until(in_flight=2, waiting=0, sessions=1)
    stack.replica.release()

    assert await statuses(answers) == [200, 200]
    assert stack.replica.peak == 2


async def test_a_silent_request_keeps_its_slot_and_an_idle_link_stays_up(lab):
    stack, relay = await lab.stack_with_relay(capacity=1)
    stack.replica.hold()
    answers = await stack.client().send_many(2)
    await stack.broker.until(in_flight=1, waiting=1)
    connections = relay.connections_made

    # Also long enough for gRPC to drop a peer that pings too often.
    await asyncio.sleep(3 * EXPIRY_S)

    assert len(stack.replica.arrivals) == 1
    assert relay.connections_made == connections
    stack.replica.release()
    assert await statuses(answers) == [200, 200]


async def test_a_broken_link_frees_nothing_and_loses_no_waiter(lab):
    stack, relay = await lab.stack_with_relay(capacity=2)
    stack.replica.hold()
    answers = await stack.client().send_many(5)
    await stack.broker.until(in_flight=2, waiting=3)
    await stack.replica.until_open(2)
    connections = relay.connections_made

    relay.drop()
    await eventually(lambda: relay.connections_made > connections)
    await stack.broker.until(in_flight=2, waiting=3, sessions=1)
    stack.replica.release()

    assert await statuses(answers) == [200] * 5
    assert stack.replica.peak == 2


async def test_counts_survive_failed_probes_a_removal_and_a_broker_restart(lab):
    stack = await lab.stack(capacity=4, link="remote", settings={"defaults.health.interval": "50ms"})
    broker, replica, client = stack.broker, stack.replica, stack.client()
    replica.hold()
    streams = [(await stack.open_stream(client))[0] for _ in range(4)]

    async def assert_counted_when(state):
        await broker.until_state(replica, state)
        assert (await broker.replica(replica)).in_flight == 4

    replica.routes["/health"] = replying(503)
    await assert_counted_when("DOWN")
    replica.routes["/health"] = replying(200)
    await assert_counted_when("UP")

    await broker.call("RemoveReplica", url=replica.url)
    await broker.call("SetReplica", url=replica.url)
    await assert_counted_when("UP")

    await lab.restart(broker)
    await broker.until(sessions=1, recovering=False)
    await assert_counted_when("UP")

    fifth = await client.send()
    await broker.until(in_flight=4, waiting=1)
    replica.release()
    assert [(await stream).is_whole_chat_stream for stream in streams] == [True] * 4
    assert ((await fifth).status, replica.peak) == (200, 4)


async def test_conversations_stay_put_across_a_broker_restart(lab):
    stack = await lab.stack(3, link="remote")
    client, conversations = stack.client(), [Conversation() for _ in range(8)]
    homes = [(await client.post(each.next_turn())).replica for each in conversations]

    await lab.restart(stack.broker, signal.SIGKILL)
    await stack.broker.until(sessions=1, recovering=False)
    await lab.until_ready(stack)

    assert [(await client.post(each.next_turn())).replica for each in conversations[::-1]] == homes[::-1]


async def test_a_frontend_may_start_before_its_broker(lab):
    replica, port = await lab.replica(), lab.port()
    client = lab.client((await lab.frontend(port.address)).url)
    assert [await client.status_of(path) for path in ("/-/live", "/-/healthz")] == [200, 503]
    early = await client.send()

    await lab.broker(replica.url, port=port)

    assert (await early).status == 200


async def test_a_frontend_tries_each_broker_address_in_turn(lab):
    replica, nobody = await lab.replica(), lab.port()
    broker = await lab.broker(replica.url)

    frontend = await lab.frontend(f"{nobody.address},{broker.address}")

    assert (await lab.client(frontend.url).post()).status == 200


async def test_a_second_broker_cannot_take_the_same_port(lab):
    replica, port = await lab.replica(), lab.port()
    await lab.broker(replica.url, port=port)

    second = lab.spawn("broker", replica.url, "--port", port.number, "--admin-port", 0)

    assert await second.exit_code() != 0
    assert str(port.number) in second.log


async def test_a_frontend_that_joins_capq_serve_shares_its_cap(lab):
    replica = await lab.replica()
    arguments = (replica.url, "--capacity", 2, "--broker-host", "127.0.0.1")
    broker, own = await lab.serve(*arguments, settings=QUICK_SESSIONS)
    joined = await lab.frontend(broker.address)
    replica.hold()

    answers = [await lab.client(frontend.url).send() for frontend in (own, joined) * 3]
    await broker.until(in_flight=2, waiting=4)
    await replica.until_open(2)
    replica.release()

    assert await statuses(answers) == [200] * 6
    assert replica.peak == 2
