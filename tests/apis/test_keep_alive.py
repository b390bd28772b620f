"""With `stream_keep_alive`, a stream that waits is never silent for long."""

import pytest

from capq.frontend.filters.keep_alive import COMMENT
from testbed.canned import TEXT, WORDS
from testbed.posing import posing_as
from testbed.prompts import CHAT, MESSAGES, RESPONSES, chat
from testbed.replica import replying
from testbed.tenants import signed, start, with_keys

pytestmark = pytest.mark.anyio

TEAM = signed("team")


@pytest.fixture(scope="module")
async def shared_stack(lab_for_link, link):
    pool = {"replicas": [await posing_as(lab_for_link, "vllm")], "capacity": 1, "stream_keep_alive": "100ms"}
    return await start(
        lab_for_link, frontends=link == "remote", pools={"main": pool}, tenants=with_keys(team={})
    )


@pytest.fixture
async def full(stack):
    stack.replica.hold()
    await stack.client().send(headers=TEAM)
    await stack.replica.next_call()
    yield
    stack.replica.release()


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_a_queued_stream_gets_comments_and_then_its_answer(stack, client, full, path):
    answer = await client.send(chat(stream=True), path=path, headers=TEAM)
    await answer.until_body_has(2 * COMMENT)

    stack.replica.release()

    await answer
    assert (answer.status, answer.headers["content-type"]) == (200, "text/event-stream")
    assert answer.headers["x-request-id"] and all(word in answer.text for word in WORDS)
    assert COMMENT not in answer.body[answer.body.index(b"data:") :]


async def test_other_requests_get_none(stack, client, full):
    whole = await client.send(headers=TEAM)
    lines = await client.send(chat(), path="/api/chat", headers=TEAM)
    await (await client.send(chat(stream=True), headers=TEAM)).until_body_has(2 * COMMENT)
    assert (whole.status, lines.status) == (None, None)

    stack.replica.release()

    assert (await whole).json["choices"][0]["message"]["content"] == TEXT


async def test_the_wait_inside_an_engine_is_covered_and_its_refusal_becomes_an_event(stack, client):
    stack.replica.hold()
    answer = await client.send(chat(stream=True), headers=TEAM)
    call = await stack.replica.next_call()
    await answer.until_body_has(COMMENT)

    replying(400, {"error": {"message": "No such tool."}})(call)

    error = (await answer).events[-1]["error"]
    assert (error["type"], error["message"]) == ("invalid_request_error", "capq: No such tool.")


async def test_capqs_own_refusal_becomes_an_event(client, full):
    answer = await client.post(chat(stream=True), headers=TEAM | {"x-capq-deadline-ms": "1500"})

    assert b"the deadline timer ran out" in answer.body
    assert answer.status == 504 or answer.events[-1]["error"]["type"] == "timeout_error"


async def test_a_client_that_leaves_gives_up_its_place(stack, client, full):
    answer = await client.send(chat(stream=True), headers=TEAM)
    await answer.until_body_has(COMMENT)
    await stack.broker.until(waiting=1)

    answer.leave()

    await stack.broker.until(waiting=0)
