"""An answer reaches the client byte for byte, as it is written, and a cut one never looks finished."""

import asyncio
import gzip
import json

import pytest

from testbed.canned import DONE, chat_event, event
from testbed.prompts import MESSAGES, chat
from testbed.replica import replying
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

STREAMED = chat(stream=True)
MIB = 1 << 20


@pytest.fixture(scope="module")
async def shared_stack(lab_for_link, link):
    return await lab_for_link.stack(capacity=4, link=link)


@pytest.fixture
async def exchange(stack, client):
    """Both ends of a streamed chat that has had no answer yet."""
    stack.replica.hold()
    return await client.send(STREAMED), await stack.replica.next_call()


async def relay_in_step(answer, call, pieces):
    """Writes each piece only once the client has the one before it."""
    sent = b""
    for piece in pieces:
        call.write(piece)
        sent += piece
        await answer.until_body_has(sent)


def single_bytes(data):
    return [bytes([byte]) for byte in data]


async def test_a_stream_says_where_it_came_from_and_that_it_must_not_be_buffered(stack, client):
    answer = await client.post(STREAMED)

    assert answer.is_whole_chat_stream
    assert answer.headers["content-type"] == "text/event-stream"
    assert answer.headers["x-accel-buffering"] == "no"
    assert answer.replica == stack.replica.url
    assert float(answer.headers["x-capq-queue-ms"]) >= 0
    assert answer.headers["x-request-id"]


async def test_utf8_split_at_every_byte_is_relayed_intact(exchange):
    answer, call = exchange
    stream = event(json.dumps({"choices": [{"delta": {"content": "안녕 🙂"}}]}, ensure_ascii=False)) + DONE

    call.begin()
    await relay_in_step(answer, call, single_bytes(stream))
    call.end()

    assert (await answer).body == stream


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"], ids=["LF", "CRLF", "CR"])
async def test_every_legal_framing_is_relayed_unchanged_and_its_usage_is_read(stack, exchange, newline):
    answer, call = exchange
    usage = (
        b'data:{"choices":[],"usage":{"prompt_tokens":70,"prompt_tokens_details":{"cached_tokens":64}}}\n\n'
    )
    stream = (b": ping\n\n" + chat_event("Hi", "stop") + usage + DONE).replace(b"\n", newline)
    before = await stack.broker.replica(stack.replica)

    call.begin()
    await relay_in_step(answer, call, single_bytes(stream))
    call.end()

    assert (await answer).body == stream
    await stack.broker.until(in_flight=0)
    after = await stack.broker.replica(stack.replica)
    assert (after.prompt_tokens - before.prompt_tokens, after.cached_tokens - before.cached_tokens) == (
        70,
        64,
    )


async def test_json_lines_are_relayed_without_waiting_for_a_newline(stack, client):
    stack.replica.hold()
    answer = await client.send(STREAMED, path="/api/chat")
    call = await stack.replica.next_call()
    pieces = [b'{"message":{"content":"H', b'i"},"done":false}\n{"do', b'ne":true}\n']

    call.begin(200, {"content-type": "application/x-ndjson"})
    await relay_in_step(answer, call, pieces)
    call.end()

    assert (await answer).body == b"".join(pieces)


async def test_one_huge_event_is_relayed_intact(exchange):
    answer, call = exchange
    stream = chat_event("x" * 8 * MIB, "stop") + DONE

    call.begin()
    call.write(stream)
    call.end()

    assert (await answer).body == stream


async def test_a_client_that_stops_reading_slows_the_replica_and_then_gets_everything(exchange):
    answer, call = exchange
    piece, sent = chat_event("x" * MIB), 0
    answer.connection.stop_reading()
    call.begin()

    with pytest.raises(TimeoutError):
        while sent < 200:
            call.write(piece)
            sent += 1
            await asyncio.wait_for(call.drain(), 0.3)
    answer.connection.resume_reading()
    call.write(DONE)
    call.end()

    assert (await answer).body == piece * sent + DONE


async def test_a_stalled_http2_stream_does_not_stall_its_neighbour(stack):
    client = stack.client("h2")
    connection = await client.connect()
    stack.replica.hold()
    stalled, stalled_call = await stack.open_stream(client, over=connection)
    neighbour, neighbour_call = await stack.open_stream(client, over=connection)

    connection.starve(stalled)
    stalled_call.write(chat_event("x" * 3 * MIB))
    stalled_call.answer()
    await eventually(lambda: connection.h2.remote_flow_control_window(stalled.stream_id), equals=0)
    neighbour_call.answer()

    assert (await neighbour).is_whole_chat_stream
    assert not stalled.finished
    connection.feed(stalled)
    assert (await stalled).is_whole_chat_stream


@pytest.mark.parametrize("status", [400, 404, 429, 500, 503])
async def test_a_replicas_error_is_not_dressed_as_a_stream(stack, client, status):
    body = b'{"error": {"message":"No.",   "code":7}}'
    stack.replica.script = replying(status, body, {"retry-after": "17", "x-engine": "mock"})

    answer = await client.post(STREAMED)

    assert (answer.status, answer.body) == (status, body)
    assert answer.headers.items() >= {"content-type": "application/json", "retry-after": "17"}.items()
    assert answer.headers["x-engine"] == "mock"
    assert len(stack.replica.arrivals) == 1


async def test_a_compressed_answer_stays_compressed(stack, client):
    body = gzip.compress(b'{"choices": []}')
    stack.replica.script = replying(200, body, {"content-encoding": "gzip"})

    answer = await client.post(headers={"accept-encoding": "gzip"})

    assert (answer.headers["content-encoding"], answer.body) == ("gzip", body)


async def test_an_answer_that_only_a_close_ends_is_whole(exchange):
    answer, call = exchange

    call.write_raw(b"HTTP/1.0 200 OK\r\ncontent-type: text/plain\r\n\r\nAll of it.")
    call.die()

    assert (await answer).text == "All of it."


@pytest.mark.parametrize("rst", [False, True], ids=["fin", "rst"])
async def test_a_stream_cut_between_events_gets_an_error_event_and_no_clean_end(exchange, rst):
    answer, call = exchange
    await answer.until_body_has(sent := call.stream(3))

    call.die(rst=rst)

    assert (await answer.until_over()).cut
    assert answer.body.startswith(sent + b"event: error\n")
    assert answer.events[-1]["error"]["message"]
    assert DONE not in answer.body


async def test_a_stream_that_ends_cleanly_before_its_answer_does_is_cut(exchange):
    answer, call = exchange

    call.stream(3)
    call.end()

    assert (await answer.until_over()).cut
    assert answer.events[-1]["error"]["message"]


async def test_a_stream_cut_inside_an_event_gets_nothing_added(exchange):
    answer, call = exchange
    sent = call.stream(3) + b'data: {"choi'
    call.write(b'data: {"choi')
    await answer.until_body_has(sent)

    call.die()

    assert (await answer.until_over()).cut
    assert answer.body == sent


async def test_a_cut_anthropic_stream_gets_an_anthropic_error_event(stack, client):
    stack.replica.hold()
    answer, call = await stack.open_stream(client, path=MESSAGES)

    call.die()

    assert (await answer.until_over()).cut
    assert answer.events[-1]["type"] == "error"
    assert answer.events[-1]["error"].keys() >= {"type", "message"}


async def test_an_answer_shorter_than_its_length_is_cut(exchange):
    answer, call = exchange
    call.begin(200, {"content-type": "application/json", "content-length": 100})
    await relay_in_step(answer, call, [b'{"choices":'])

    call.die()

    assert (await answer.until_over()).cut
    assert answer.body == b'{"choices":'
