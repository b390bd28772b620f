"""The corners of HTTP/2 with prior knowledge, on the same port as HTTP/1.1."""

import asyncio

import pytest
from hyperframe.frame import GoAwayFrame

from testbed.client import statuses
from testbed.prompts import chat

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await shared_lab.stack(capacity=4)


@pytest.fixture
def protocol():
    return "h2"


@pytest.fixture
async def connection(client):
    return await client.connect()


@pytest.mark.parametrize("first_piece", [1, 3, 16, 23, 24, 30])
async def test_the_preface_may_be_split(connection, first_piece):
    answer = connection.request("GET", "/work", {}, b"", True, flush=False)
    data = connection.h2.data_to_send()

    connection.stop_reading()  # or it would acknowledge capq's settings in the middle of a frame
    connection.write(data[:first_piece])
    await asyncio.sleep(0.05)
    connection.write(data[first_piece:])
    connection.resume_reading()

    assert (await answer).status == 200


async def test_hundreds_of_streams_may_open_before_the_settings_arrive(connection):
    answers = [connection.request("GET", "/work", {}, b"", True, flush=False) for _ in range(300)]
    connection.flush()

    assert await statuses(answers) == [200] * 300


async def test_uploads_far_larger_than_the_window_share_a_connection(stack, client, connection):
    bodies = [bytes([letter]) * 6_000_000 for letter in b"abc"]

    answers = [await client.send(body, path="/upload", over=connection) for body in bodies]

    assert await statuses(answers) == [200] * 3
    assert sorted(call.body for call in stack.replica.arrivals) == bodies


async def test_abandoned_uploads_do_not_use_up_the_connections_window(client, connection):
    await client.get("/-/live", over=connection)
    piece = b"x" * min(connection.h2.remote_settings.initial_window_size, 1 << 20)

    for _ in range(2 + connection.h2.outbound_flow_control_window // len(piece)):
        (await client.send(piece, path="/upload", end=False, over=connection)).leave("h2-reset")
        await client.get("/-/live", over=connection)

    assert (await client.post(piece, path="/upload", over=connection)).status == 200


async def test_a_clients_goaway_lets_its_open_streams_finish(stack, client, connection):
    stack.replica.hold()
    answer, call = await stack.open_stream(client, over=connection)

    connection.write(GoAwayFrame(last_stream_id=0, error_code=0).serialize())
    await client.get("/-/live")
    call.answer()

    assert (await answer).is_whole_chat_stream


async def test_a_cut_stream_leaves_its_connection_usable(stack, client, connection):
    stack.replica.hold()
    answer, call = await stack.open_stream(client, over=connection)

    call.die()

    assert (await answer.until_over()).reset_code
    stack.replica.release()
    assert (await client.post(chat(stream=True), over=connection)).is_whole_chat_stream


async def test_split_cookies_are_joined_for_the_replica(stack, client):
    await client.post(headers={"cookie": "a=1", "Cookie": "b=2"})

    (call,) = stack.replica.arrivals
    assert [value for name, value in call.header_list if name == "cookie"] == ["a=1; b=2"]


@pytest.mark.parametrize(
    "malformed",
    [
        {"headers": {"content-length": 2}},
        {"headers": {"content-length": 9}},
        {"headers": {"x-a": "1\r\nx-b: 2"}},
        {"headers": {"x-a: 1\r\nx-b": "2"}},
        {"path": "/work HTTP/1.1\r\nx-b: 2"},
        {"path": "/two words"},
        {"path": "work"},
        {"method": "POST /other"},
    ],
    ids=repr,
)
async def test_what_http1_could_misread_is_never_forwarded(stack, client, malformed):
    answer = await client.send(b"hello", **{"path": "/work", **malformed})

    await answer.until_over()

    assert answer.status == 400 or (answer.cut and answer.status is None)
    assert stack.replica.arrivals == []
