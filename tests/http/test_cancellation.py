"""A client that leaves frees its slot and its replica, whenever and however it leaves."""

import pytest

from testbed.client import statuses
from testbed.prompts import chat

pytestmark = pytest.mark.anyio

CAPACITY = 2
WAYS_TO_LEAVE = [("h1", "fin"), ("h1", "rst"), ("h2", "fin"), ("h2", "rst"), ("h2", "h2-reset")]
every_way_to_leave = pytest.mark.parametrize(("protocol", "how"), WAYS_TO_LEAVE)


@pytest.fixture(scope="module")
async def shared_stack(lab_for_link, link):
    return await lab_for_link.stack(
        capacity=CAPACITY, link=link, settings={"frontend.limits.buffered_body_size": "64KiB"}
    )


async def assert_no_slot_was_lost_or_made(stack, client):
    await stack.broker.until(in_flight=0, waiting=0)
    await stack.replica.until_open(0)
    stack.replica.hold()
    answers = await client.send_many(CAPACITY + 1)
    await stack.broker.until(in_flight=CAPACITY, waiting=1)
    await stack.replica.until_open(CAPACITY)
    stack.replica.release()
    assert await statuses(answers) == [200] * (CAPACITY + 1)
    assert stack.replica.peak == CAPACITY


@every_way_to_leave
async def test_leaving_during_the_upload(stack, client, how):
    for answer in await client.send_many(50, b'{"model": ', headers={"content-length": 500}, end=False):
        answer.leave(how)

    await assert_no_slot_was_lost_or_made(stack, client)
    assert all(call.uploaded for call in stack.replica.arrivals)


@every_way_to_leave
async def test_leaving_during_an_upload_that_streams_through(stack, client, how):
    for _ in range(5):
        answer = await client.send(b"x" * 100_000, path="/upload", end=False)
        await stack.replica.until_open(1)
        (call,) = stack.replica.open
        answer.leave(how)
        await call.until_abandoned()
        assert not call.uploaded

    await assert_no_slot_was_lost_or_made(stack, client)


@every_way_to_leave
async def test_a_request_that_leaves_the_queue_never_arrives(stack, client, how):
    stack.replica.hold()
    running = await client.send_many(CAPACITY)
    await stack.replica.until_open(CAPACITY)
    queued = await client.send_many(50)
    await stack.broker.until(waiting=50)

    for answer in queued:
        answer.leave(how)
    await stack.broker.until(in_flight=CAPACITY, waiting=0)
    stack.replica.release()

    assert await statuses(running) == [200] * CAPACITY
    await assert_no_slot_was_lost_or_made(stack, client)
    assert len(stack.replica.arrivals) == CAPACITY + CAPACITY + 1


@every_way_to_leave
async def test_a_large_upload_that_leaves_the_queue_is_noticed(stack, client, how):
    stack.replica.hold()
    running = await client.send_many(CAPACITY)
    await stack.replica.until_open(CAPACITY)
    upload = await client.send(b"x" * 70_000, end=False)
    await stack.broker.until(waiting=1)

    upload.leave(how)

    await stack.broker.until(waiting=0)
    stack.replica.release()
    assert await statuses(running) == [200] * CAPACITY


@every_way_to_leave
async def test_leaving_before_the_head_closes_the_replicas_connection(stack, client, how):
    stack.replica.hold()
    for _ in range(25):
        answer = await client.send()
        call = await stack.replica.next_call()
        answer.leave(how)
        await call.until_abandoned()

    await assert_no_slot_was_lost_or_made(stack, client)


@every_way_to_leave
async def test_leaving_a_silent_stream_closes_the_replicas_connection(stack, client, how):
    stack.replica.hold()
    for _ in range(25):
        answer, call = await stack.open_stream(client)
        answer.leave(how)
        await call.until_abandoned()

    await assert_no_slot_was_lost_or_made(stack, client)


@every_way_to_leave
async def test_leaving_right_after_sending(stack, client, how):
    stack.replica.hold()
    for _ in range(50):
        (await client.send()).leave(how)

    await client.get("/-/live")
    await assert_no_slot_was_lost_or_made(stack, client)


async def test_a_reset_in_the_same_packet_as_the_request_takes_no_slot(stack):
    client = stack.client("h2")
    connection = await client.connect()
    grants = (await stack.broker.counts())["grants"]

    for _ in range(50):
        connection.reset_stream(
            connection.request("POST", "/work", {}, b"{}", True, flush=False), flush=False
        )

    assert (await client.post(over=connection)).status == 200
    assert len(stack.replica.arrivals) == 1
    assert (await stack.broker.counts())["grants"] == grants + 1


async def test_resetting_one_stream_leaves_the_others_on_its_connection(stack):
    client = stack.client("h2")
    connection = await client.connect()
    stack.replica.hold()
    unwanted, unwanted_call = await stack.open_stream(client, over=connection)
    wanted, wanted_call = await stack.open_stream(client, over=connection)

    unwanted.leave("h2-reset")
    await unwanted_call.until_abandoned()
    wanted_call.answer()

    assert (await wanted).is_whole_chat_stream


async def test_closing_a_connection_ends_all_its_streams(stack):
    client = stack.client("h2")
    connection = await client.connect()
    stack.replica.hold()
    await client.send_many(20, chat(stream=True), over=connection)
    await stack.broker.until(in_flight=CAPACITY, waiting=20 - CAPACITY)

    connection.close()

    await assert_no_slot_was_lost_or_made(stack, client)
