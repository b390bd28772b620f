"""The broker is killed, stopped or cut off, under real processes."""

import signal

import pytest

from testbed.client import statuses
from testbed.load import Load, until_in_touch, until_shares_known
from testbed.prompts import RESPONSES, Conversation, prose
from testbed.replica import MODEL

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("frontends", "replicas", "capacity"), [(2, 2, 3), (3, 1, 2)], ids=["shares", "more workers than slots"]
)
async def test_no_request_fails_when_the_broker_is_killed_and_restarted(lab, frontends, replicas, capacity):
    stack = await lab.stack(replicas, capacity=capacity, link="remote", frontends=frontends)
    await until_shares_known(stack)

    async with Load(stack, users=4) as load:
        await load.until_turned_over()

        stack.broker.process.kill()
        alone = max(capacity, frontends)  # the sum of the shares, or one request for each worker
        assert await load.peaks_from_now(at_least=alone) == [alone] * replicas

        await lab.restart(stack.broker)
        await until_in_touch(stack)
        assert await load.peaks_from_now(at_least=capacity) == [capacity] * replicas

    assert load.failures == []


async def test_no_request_fails_when_the_broker_is_stopped_and_continued(lab):
    stack = await lab.stack(capacity=4, link="remote", frontends=2)
    await until_shares_known(stack)

    async with Load(stack, users=4) as load:
        await load.until_turned_over()

        stack.broker.process.signal(signal.SIGSTOP)
        await load.until_turned_over()
        assert await load.peaks_from_now(at_least=4) == [4]

        stack.broker.process.signal(signal.SIGCONT)
        await until_in_touch(stack)
        assert await load.peaks_from_now(at_least=4) == [4]

    assert load.failures == []


async def test_conversations_and_stored_responses_keep_their_replicas_through_a_restart(lab):
    stack = await lab.stack(3, link="remote", frontends=2)
    (one, other), conversations = stack.clients(), [Conversation() for _ in range(6)]
    await until_shares_known(stack)
    homes = [(await one.post(each.next_turn())).replica for each in conversations]
    assert len(set(homes)) > 1

    stack.broker.process.kill()
    await stack.broker.process.exit_code()
    assert [(await one.post(each.next_turn())).replica for each in conversations] == homes
    stored = [await one.post({"model": MODEL, "input": prose(24)}, path=RESPONSES) for _ in range(6)]
    follow_ups = [
        await other.send(
            {"model": MODEL, "input": "And?", "previous_response_id": each.json["id"]}, path=RESPONSES
        )
        for each in stored
    ]
    await lab.restart(stack.broker)

    assert await statuses(follow_ups) == [200] * 6
    assert [each.replica for each in follow_ups] == [each.replica for each in stored]
    assert [(await other.post(each.next_turn())).replica for each in conversations[::-1]] == homes[::-1]


async def test_with_wait_a_stream_goes_on_and_new_requests_queue_until_the_link_is_back(lab):
    stack, relay = await lab.stack_with_relay(capacity=2, settings={"frontend.on_broker_loss": "wait"})
    client = stack.client()
    stack.replica.hold()
    stream, call = await stack.open_stream(client)

    relay.go_silent()
    queued = await client.send()
    await stack.broker.until(sessions=0, in_flight=0)
    await stream.until_body_has(call.stream())
    assert len(stack.replica.arrivals) == 1

    relay.resume()
    await stack.replica.until_open(2)
    await stack.broker.until(sessions=1, in_flight=2)
    stack.replica.release()
    assert ((await stream).is_whole_chat_stream, (await queued).status) == (True, 200)


async def test_with_abort_a_stream_is_cut_and_says_why(lab):
    stack, relay = await lab.stack_with_relay(capacity=1, settings={"frontend.on_broker_loss": "abort"})
    client = stack.client()
    stack.replica.hold()
    stream, call = await stack.open_stream(client)
    queued = await client.send()

    relay.go_silent()
    await call.until_abandoned()
    assert (await stream.until_over()).cut
    assert "on_broker_loss" in stream.events[-1]["error"]["message"]
    assert len(stack.replica.arrivals) == 1

    stack.replica.release()
    relay.resume()
    assert (await queued).status == 200


async def test_a_frontend_that_starts_before_its_broker_keeps_the_cap_and_the_order(lab):
    replica, port = await lab.replica(), lab.port()
    client = lab.client((await lab.frontend(port.address)).url)
    answers = []
    for number in range(1, 5):
        answers.append(await client.send(b"", path=f"/job/{number}"))
        await client.until_body_has("/metrics", f"requests_waiting {number}.0")
    assert replica.arrivals == []

    await lab.broker(replica.url, "--capacity", 1, port=port)

    assert await statuses(answers) == [200] * 4
    assert [call.path for call in replica.arrivals] == ["/job/1", "/job/2", "/job/3", "/job/4"]
    assert replica.peak == 1
