"""A tenant pays for the work that engines did for it, however a request ends, and for no other."""

import asyncio

import pytest

from capq.frontend.legs.bill import PoolPace, unseen_tokens
from capq.protocol.messages import Acquire
from testbed.canned import chat_event, event
from testbed.posing import posing_as
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat
from testbed.replica import MODEL, Call, replying
from testbed.tenants import signed, start, status_of, until_usage, usage_of, with_keys
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

TEAM = signed("team")
SLOWLY = {"requests_per_minute": 1, "tokens_per_minute": 1}
BODIES = {
    CHAT: chat("a" * 395, max_tokens=50),
    MESSAGES: chat("a" * 395, max_tokens=50),
    COMPLETIONS: {"model": MODEL, "prompt": "a" * 400, "max_tokens": 50},
    RESPONSES: {"model": MODEL, "input": "a" * 395, "max_output_tokens": 50},
    "/api/chat": chat("a" * 395, stream=False, options={"num_predict": 50}),
}


async def stack_with(lab, replicas=1, pool=None, **limits):
    pools = {"main": {"replicas": [await posing_as(lab, "vllm") for _ in range(replicas)], **(pool or {})}}
    return await start(lab, pools=pools, tenants=with_keys(team=SLOWLY | limits))


async def until_idle(stack):
    async def open_requests():
        status = await status_of(stack, "team")
        return status.in_flight + status.waiting

    await eventually(open_requests, equals=0)


@pytest.mark.parametrize("path", BODIES)
async def test_clients_that_give_up_on_whole_answers_pay_for_the_output(lab, path):
    stack = await stack_with(lab, request_burst=100, token_burst=380)
    stack.replica.hold()

    for _ in range(2):
        answer = await stack.client().send(BODIES[path], path=path, headers=TEAM)
        await stack.replica.next_call()
        await asyncio.sleep(0.05)  # The engine works.
        answer.leave()
        await until_idle(stack)

    assert await usage_of(stack, "team") == (2, 200, 100)
    assert (await stack.client().post(BODIES[path], path=path, headers=TEAM)).status == 429


async def test_a_whole_answer_that_passes_its_timer_is_paid_for(lab):
    stack = await stack_with(lab, pool={"timeouts": {"total": 0.2}}, token_burst=1000)
    stack.replica.hold()

    assert (await stack.client().post(BODIES[CHAT], headers=TEAM)).status == 504

    await until_usage(stack, "team", 1, 100, 50)


def test_unseen_output_follows_the_pace_of_the_pool_and_the_limits_of_the_request():
    pace = PoolPace()
    assert unseen_tokens(pace, 60, Acquire(), 0) == 256

    pace.learn(500, 10)
    for _ in range(100):
        pace.learn(1, 30)  # Long prompts with an answer of one token say nothing of it.

    assert [unseen_tokens(pace, seconds, Acquire(), 0) for seconds in (0.01, 2, 60)] == [0, 100, 3000]
    assert unseen_tokens(pace, 60, Acquire(max_tokens=700, sequences=3), 2048) == 2100
    assert unseen_tokens(pace, 60, Acquire(), 2048) == 2048


def fails_in_stream(call):
    call.begin()
    call.write(event({"error": {"message": "Bad value", "code": 400}}))
    call.end()


@pytest.mark.parametrize(
    "script",
    [
        *(replying(code, {"error": {"message": "No"}}) for code in (307, 400, 404, 422, 429, 501, 503)),
        fails_in_stream,
    ],
)
async def test_a_request_that_the_engine_turns_away_costs_nothing(lab, script):
    stack = await stack_with(lab, token_burst=1000)
    stack.replica.script = script

    await stack.client().post(chat("a" * 400_000, model="tinny", stream=True), headers=TEAM)
    await until_idle(stack)

    assert len(stack.replica.arrivals) == 1
    assert await usage_of(stack, "team") == (0, 0, 0)
    stack.replica.script = Call.answer
    assert (await stack.client().post(headers=TEAM)).status == 200


async def test_a_body_that_never_came_whole_costs_nothing(lab):
    pools = {"main": {"replicas": [await lab.replica()], "allow_paths": ["/upload"]}}
    stack = await start(lab, pools=pools, tenants=with_keys(team=SLOWLY))
    headers = TEAM | {"content-type": "application/octet-stream"}
    answer = await stack.client().send(b"start", path="/upload", headers=headers, end=False)
    await stack.replica.until_open(1)

    answer.leave()
    await until_idle(stack)

    assert await usage_of(stack, "team") == (0, 0, 0)


async def test_work_is_paid_for_though_the_next_replica_refuses_the_rest(lab):
    stack = await stack_with(lab, 2, token_burst=1000)
    first, second = stack.fleet[0], stack.fleet[1]
    first.hold()
    second.hold()
    answer = await stack.client().send(chat("a" * 395, stream=True, temperature=0), headers=TEAM)
    await eventually(lambda: first.open or second.open)
    busy, other = (first, second) if first.open else (second, first)
    other.script = replying(503)
    call = await busy.next_call()
    call.begin()
    call.write(chat_event("x") * 30)
    await answer.until_body_has(chat_event("x") * 30)

    call.die()
    await answer.until_over()

    await until_usage(stack, "team", 1, 100, 30)
    assert other.arrivals
    assert (await stack.client().post(headers=TEAM)).status == 429


async def test_a_stream_without_events_costs_no_output(lab):
    stack = await start(lab, pools={"main": {"replicas": [await lab.replica()]}}, tenants=with_keys(team={}))
    stack.replica.script = replying(200, b"", {"content-type": "text/event-stream"})

    await stack.client().post(chat("a" * 395, stream=True), headers=TEAM)

    await until_usage(stack, "team", 1, 100, 0)
