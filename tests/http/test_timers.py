"""Each kind of wait has a timer of its own, and the error names the one that ran out."""

import asyncio

import pytest

from testbed.canned import chat_event
from testbed.prompts import chat

pytestmark = pytest.mark.anyio

# Each pool serves a model of its own name, and shortens some of the timers.
TIMERS = {
    "queue": {"queue": "300ms"},
    "first_byte": {"first_byte": "300ms"},
    "gap": {"gap": "300ms"},
    "total": {"total": "1s"},
    "brisk": {"queue": "1s", "connect": "1s", "first_byte": "1500ms", "gap": "1500ms"},
}
CLIENT_TIMERS = {f"frontend.timeouts.{name}": "1s" for name in ("head", "body", "write", "keep_alive")}


@pytest.fixture(scope="module")
async def pools(shared_lab):
    return {
        name: await shared_lab.replicas(3 if name == "first_byte" else 1, models=[name]) for name in TIMERS
    }


@pytest.fixture(scope="module")
async def shared_stack(shared_lab, pools):
    config = {name: {"replicas": pools[name], "capacity": 1, "timeouts": TIMERS[name]} for name in TIMERS}
    settings = CLIENT_TIMERS | {"defaults.health.eject_after": 1000}
    return await shared_lab.stack(pools=config, settings=settings)


@pytest.fixture(autouse=True)
def hold_every_replica(stack):
    stack.fleet.hold()


def streamed(model):
    return chat(model=model, stream=True)


async def keep_streaming(call, seconds):
    for _ in range(int(seconds / 0.05)):
        call.write(chat_event("and"))
        await asyncio.sleep(0.05)


async def test_the_queue_timer(stack, client):
    running, call = await stack.open_stream(client, streamed("queue"))

    late = await client.post(chat(model="queue"))

    assert late.status == 503
    assert "queue" in late.error and "retry-after" in late.headers
    call.answer()
    assert (await running).is_whole_chat_stream
    assert stack.fleet.arrivals == [call]


@pytest.mark.parametrize(
    "script", [lambda call: None, lambda call: call.begin()], ids=["silent", "only a head"]
)
async def test_the_first_byte_timer_ends_a_request_without_trying_it_elsewhere(stack, client, script):
    stack.fleet.follow(script)

    answer = await client.post(streamed("first_byte"))

    assert answer.status == 504
    assert "first_byte" in answer.error
    call = await stack.fleet.next_call()
    await call.until_abandoned()
    assert stack.fleet.arrivals == [call]


async def test_the_gap_timer_cuts_a_stream_that_stalls(stack, client):
    answer, call = await stack.open_stream(client, streamed("gap"))

    assert (await answer.until_over()).cut
    assert "gap" in answer.events[-1]["error"]["message"]
    await call.until_abandoned()


async def test_the_gap_timer_spares_an_answer_that_is_slow_to_begin(stack, client):
    answer = await client.send(chat(model="gap"))
    call = await stack.fleet.next_call()

    await asyncio.sleep(1.5)
    call.answer()

    assert (await answer).status == 200


async def test_the_total_timer_cuts_even_a_steady_stream(stack, client):
    async def stream_for_ever(call):
        call.stream()
        await keep_streaming(call, 600)

    stack.fleet.follow(stream_for_ever)

    answer = await (await client.send(streamed("total"))).until_over()

    assert answer.cut
    assert "total" in answer.events[-1]["error"]["message"]


async def test_a_steady_stream_outlasts_every_other_timer(stack, client):
    answer, call = await stack.open_stream(client, streamed("brisk"))

    await keep_streaming(call, 2)
    call.answer()

    assert (await answer).is_whole_chat_stream


async def test_a_client_that_never_reads_loses_its_slot(stack, client):
    answer, call = await stack.open_stream(client, streamed("queue"))

    answer.connection.stop_reading()
    for _ in range(200):
        call.write(chat_event("x" * (1 << 20)))
        await call.drain()
        if call.abandoned:
            break

    assert call.abandoned
    await stack.broker.until(in_flight=0)


async def test_an_http2_stream_whose_window_never_opens_loses_its_slot(stack):
    answer, call = await stack.open_stream(stack.client("h2"), streamed("queue"))

    answer.connection.starve(answer)
    call.write(chat_event("x" * (4 << 20)))

    await call.until_abandoned()
    assert (await answer.until_over()).cut


async def test_an_upload_that_stalls_is_ended(stack, client):
    answer = await client.send(b'{"model":', end=False)

    assert (await answer).status == 408
    assert stack.fleet.arrivals == []


async def test_a_head_that_trickles_for_ever_is_ended(stack):
    connection = await stack.client("h1").connect()
    connection.write(b"POST /work HTTP/1.1\r\nx-slow: ")

    for _ in range(300):
        connection.write(b"a")
        await asyncio.sleep(0.1)
        if connection.closed:
            break

    assert connection.closed


async def test_silent_and_idle_connections_are_closed(client):
    silent, idle = await client.connect(), await client.connect()
    await client.get("/-/live", over=idle)

    await asyncio.gather(silent.until_closed(), idle.until_closed())

    assert await client.status_of("/-/live") == 200
