"""Past each limit comes a quick, clear refusal, and the requests within it carry on."""

import json
import re

import pytest
from h2.errors import ErrorCodes

from testbed.client import statuses
from testbed.prompts import MESSAGES, Conversation, chat, prose
from testbed.replica import replying
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

KIB, MIB = 1 << 10, 1 << 20
LIMITS = {
    "head_size": 8 * KIB,
    "body_size": 4 * MIB,
    "buffered_body_size": MIB,
    "waiting_bodies_size": 3 * MIB,
    "streams": 10,
    "reset_burst": 50,
    "resets_per_second": 1,
}


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    settings = {f"frontend.limits.{name}": value for name, value in LIMITS.items()}
    return await shared_lab.stack(capacity=1, settings=settings)


@pytest.mark.parametrize(
    "oversized",
    [{"headers": {"x-big": "a" * 9 * KIB}}, {"headers": {f"x-{n}": "a" * 90 for n in range(100)}}],
    ids=["one header", "many headers"],
)
async def test_a_head_past_the_limit_is_a_431(stack, client, oversized):
    answer = await client.post(**oversized)

    assert answer.status == 431
    assert answer.error
    assert stack.replica.arrivals == []
    assert (await client.post(headers={"x-big": "a" * 7 * KIB})).status == 200


async def test_a_head_that_never_ends_is_refused_at_the_limit(stack):
    connection = await stack.client("h1").connect()

    connection.write(b"GET /" + b"a" * 9 * KIB)

    assert (await connection.expect()).status in (414, 431)


async def test_a_body_declared_past_the_limit_is_a_413_before_it_is_sent(stack, client):
    headers = {"content-length": 4 * MIB + 1, "expect": "100-continue"}

    answer = await client.post(b"", path=MESSAGES, headers=headers, end=False)

    assert (answer.interim, answer.status, answer.json["type"]) == ([], 413, "error")
    assert stack.replica.arrivals == []


async def test_a_client_that_sends_a_large_body_regardless_can_read_its_413(stack, client):
    answer = await client.post(b"x" * 16 * MIB)

    assert answer.status == 413
    assert answer.error


async def test_a_body_of_unknown_length_is_stopped_at_the_limit(stack, client):
    answer = await client.send(b"x" * (4 * MIB + 1), end=False)

    assert (await answer).status == 413
    assert not any(call.uploaded for call in stack.replica.arrivals)


@pytest.mark.parametrize("headers", [{"content-length": 4 * MIB}, {}], ids=["declared", "undeclared"])
async def test_a_large_upload_streams_through(stack, client, headers):
    first_half, second_half = prose(2 * MIB).encode(), prose(2 * MIB).encode()

    answer = await client.send(first_half, path="/upload", headers=headers, end=False)
    await stack.replica.until_open(1)
    (call,) = stack.replica.open
    await eventually(lambda: len(call.body), equals=len(first_half))
    answer.upload(second_half)

    assert (await answer).status == 200
    assert call.body == first_half + second_half


async def test_a_replica_may_refuse_an_upload_before_it_ends(stack, client):
    answer = await client.send(b"x" * 2 * MIB, path="/upload", end=False)
    await stack.replica.until_open(1)
    (call,) = stack.replica.open
    await eventually(lambda: len(call.body), equals=2 * MIB)

    call.reply(413, {"error": {"message": "Too long for me."}})

    assert ((await answer).status, answer.error) == (413, "Too long for me.")


async def test_waiting_bodies_share_one_budget_that_comes_back(stack, client):
    body = chat(prose(900 * KIB))
    for _ in range(2):
        stack.replica.hold()
        live, _ = await stack.open_stream(client)
        queued = await client.send_many(3, body)
        await stack.broker.until(waiting=3)

        refusal = await client.post(body)

        assert (refusal.status, "retry-after" in refusal.headers) == (503, True)
        queued.pop().leave()
        await stack.broker.until(waiting=2)
        stack.replica.release()
        assert await statuses([live, *queued]) == [200] * 3


@pytest.mark.parametrize("field", [b"messages", b"tools", b"unknown"])
async def test_json_nested_thousands_deep_is_a_400(stack, client, field):
    answer = await client.post(b'{"model":"tiny","%s":%s%s}' % (field, b"[" * 50_000, b"]" * 50_000))

    assert answer.status == 400
    assert answer.error
    assert stack.replica.arrivals == []


@pytest.mark.parametrize("depth", [300, 900, 5000, 20_000, 80_000])
async def test_no_depth_of_content_overflows_the_stack(client, depth):
    content = b'[{"content":' * (depth // 2) + b'"a"' + b"}]" * (depth // 2)
    answer = await client.post(b'{"model":"tiny","messages":[{"role":"user","content":%b}]}' % content)

    assert answer.status == 400


async def test_a_chat_with_more_messages_than_an_acquire_has_hashes_is_served(client):
    messages = [{"role": "user", "content": str(number)} for number in range(5000)]

    assert (await client.post(chat(messages=messages))).status == 200


async def test_streams_past_the_limit_are_refused_and_the_rest_are_served(stack):
    connection = await stack.client("h2").connect()
    stack.replica.hold()

    answers = [connection.request("GET", "/work", {}, b"", True, flush=False) for _ in range(13)]
    connection.flush()

    assert [(await each.until_over()).reset_code for each in answers[10:]] == [ErrorCodes.REFUSED_STREAM] * 3
    stack.replica.release()
    assert await statuses(answers[:10]) == [200] * 10


async def test_a_connection_that_resets_too_many_streams_is_sent_away(stack):
    client = stack.client("h2")
    connection = await client.connect()

    def reset_streams(count):
        for _ in range(count):
            answer = connection.request("POST", "/work", {}, b"", False, flush=False)
            connection.reset_stream(answer, flush=False)
        connection.flush()

    reset_streams(45)
    assert (await client.post(over=connection)).status == 200
    reset_streams(100)

    await connection.until_closed()
    assert connection.goaway == ErrorCodes.ENHANCE_YOUR_CALM
    assert (await client.post()).status == 200


async def test_connections_past_the_limit_get_a_503_until_one_closes(lab, protocol):
    stack = await lab.stack(settings={"frontend.limits.connections": 5})
    client = stack.client(protocol)
    kept = [await client.connect() for _ in range(5)]
    assert [(await client.post(over=connection)).status for connection in kept] == [200] * 5

    refusal = await client.post()

    assert (refusal.status, "retry-after" in refusal.headers) == (503, True)
    assert "connection" in refusal.error
    kept[0].close()
    await client.until_status("/work", 200)


async def test_the_broker_hears_only_hashes_of_a_large_prompt_while_a_stream_goes_on(lab):
    stack, relay = await lab.stack_with_relay(capacity=1)
    client = stack.client()
    stack.replica.hold()
    live, call = await stack.open_stream(client)
    body = json.dumps(chat(prose(20 * MIB))).encode()

    queued = await client.send_many(3, body)
    await live.until_body_has(call.stream())
    await stack.broker.until(in_flight=1, waiting=3)
    stack.replica.script = replying(200)
    call.answer()

    assert await statuses([live, *queued]) == [200] * 4
    assert relay.requests.bytes_read < 100 * KIB


async def test_new_prompts_push_old_ones_out_of_an_index_that_is_full(lab):
    stack = await lab.stack(2, settings={"broker.index_memory": "64KiB"})
    client, conversations = stack.client(), [Conversation() for _ in range(12)]
    homes = [(await client.post(each.next_turn())).replica for each in conversations]
    neighbours = [each for each, home in zip(conversations, homes, strict=True) if home == homes[0]]

    for _ in range(100):
        await client.post(chat(messages=[{"content": prose(12)}] + [{"content": "a"}] * 500))

    assert {(await client.post(each.next_turn())).replica for each in neighbours} == set(stack.fleet.urls)


async def test_new_models_sessions_and_paths_add_no_metric_series(lab):
    stack = await lab.stack()
    client = stack.client()
    admin = lab.client((await stack.broker.process.announced("Metrics")).removesuffix("/metrics"))

    async def series_after_novelties():
        for name in (prose(11) for _ in range(20)):
            await client.post(chat(model=name), headers={"x-session-id": name})
            await client.get(f"/{name}")
        pages = [(await each.get("/metrics")).text for each in (client, admin)]
        return [len(re.findall(r"^capq_", page, re.MULTILINE)) for page in pages]

    first = await series_after_novelties()

    assert all(first)
    assert await series_after_novelties() == first
