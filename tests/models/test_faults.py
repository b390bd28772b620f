"""Sixteen ways in which a provider fails. Each is survived, or reaches the official SDK as an error.

The list is that of Failover Bench. The tests are our own.
"""

import asyncio
import itertools
import time

import httpx2
import openai
import pytest

from testbed.canned import DONE, TEXT, WORDS, chat_event
from testbed.lab import Stack
from testbed.replica import Call, Fleet, replying, stay_silent
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

QUESTION = [{"role": "user", "content": "Count."}]
TOO_LONG = "This model's maximum context length is 8192 tokens. However, you requested 9000 tokens."
FILTERED = {"error": {"message": "It was filtered.", "code": "content_filter"}}
TIMER_S = 2

_numbers = itertools.count()


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    """Each test asks for a model of its own, since a pause is for one model."""
    lab = shared_lab
    first, second = await lab.replicas(2)
    settings = {"provider": True, "timeouts": {"first_byte": TIMER_S, "gap": TIMER_S}}
    settings["health"] = {"eject_for": 0.2}
    lab.configure(
        pools={"first": settings | {"replicas": [first]}, "second": settings | {"replicas": [second]}},
        models={
            "both-*": {"targets": ["first", "second"]},
            "other-*": {"targets": ["first", {"pool": "second", "model": "spare"}]},
            "alone-*": {"targets": ["first"]},
        },
    )
    stack = await lab.stack_before(Fleet([first, second]), "--config", lab.config_file)
    return Stack(lab, stack.broker, stack.frontends, lab.fleet)


@pytest.fixture
async def ask(stack):
    """Gives the text of an answer, and the pool that served it."""
    number, first = next(_numbers), stack.fleet[0]
    options = {"api_key": "unused", "max_retries": 0, "http_client": httpx2.AsyncClient(trust_env=False)}
    async with openai.AsyncOpenAI(base_url=f"{stack.frontend.url}/v1", timeout=60, **options) as sdk:

        async def ask(kind="both", *, stream=True, **fields):
            create = sdk.chat.completions.with_raw_response.create
            raw = await create(model=f"{kind}-{number}", messages=QUESTION, stream=stream, **fields)
            if stream:
                text = "".join(
                    [each.delta.content or "" async for chunk in raw.parse() for each in chunk.choices]
                )
            else:
                text = raw.parse().choices[0].message.content
            return text, raw.headers["x-capq-pool"]

        yield ask
        stack.fleet.follow(Call.answer)
        await eventually(lambda: ask(f"both-after-{next(_numbers)}"), equals=(TEXT, "first"))
    assert not first.open


def times(count, script):
    """Follows a script for the first requests, and answers the rest."""
    left = iter(range(count))
    return lambda call: Call.answer(call) if next(left, None) is None else script(call)


def cut(call):
    call.stream(2)
    call.die()


def stall(call):
    call.stream(2)


async def break_a_chunk(call):
    call.stream(2)
    await asyncio.sleep(TIMER_S / 4)  # In one read with the opening, it would only move the request on.
    call.write(b'data: {"choices": [{"delta": {"content": " thr\n\n')
    call.answer()


def reset(call):
    call.die(rst=True)


streamed_or_not = pytest.mark.parametrize("stream", [True, False])


@streamed_or_not
async def test_a_429_with_retry_after_goes_on_and_is_obeyed(stack, ask, stream):
    stack.fleet[0].script = replying(429, {}, {"retry-after": "30"})

    assert [await ask(stream=stream) for _ in range(3)] == [(TEXT, "second")] * 3
    assert len(stack.fleet[0].arrivals) == 1


@pytest.mark.parametrize(("headers", "pause_s"), [({"retry-after": "2"}, 2), ({}, 1)])
async def test_a_429_with_nowhere_to_go_is_waited_out(stack, ask, headers, pause_s):
    stack.fleet[0].script, started_at = times(1, replying(429, {}, headers)), time.monotonic()

    assert await ask("alone") == (TEXT, "first")
    assert time.monotonic() - started_at >= pause_s


@streamed_or_not
@pytest.mark.parametrize("fault", [replying(429), replying(500), replying(529), reset, stay_silent])
async def test_a_failure_before_any_content_goes_on(stack, ask, fault, stream):
    stack.fleet[0].script = fault

    assert await ask(stream=stream) == (TEXT, "second")
    assert len(stack.fleet[0].arrivals) <= 2  # A connection that is reset at once may have been stale.


@pytest.mark.parametrize("fault", [replying(500), reset])
async def test_one_failure_with_nowhere_to_go_is_tried_again(stack, ask, fault):
    stack.fleet[0].script = times(1, fault)

    assert await ask("alone") == (TEXT, "first")


async def test_an_error_after_the_opening_event_goes_on(stack, ask):
    def open_and_fail(call):
        call.begin()
        call.write(chat_event("") + b'data: {"error": {"message": "Upstream died", "code": 502}}\n\n')
        call.end()

    stack.fleet[0].script = open_and_fail

    assert await ask() == (TEXT, "second")


async def test_a_lasting_503_is_soon_left_alone_and_outlasts_the_retry_budget(stack, ask):
    stack.fleet[0].script = replying(503)

    assert {await ask() for _ in range(150)} == {(TEXT, "second")}
    assert len(stack.fleet[0].arrivals) < 20


async def test_silence_with_nowhere_to_go_costs_one_timer(stack, ask):
    stack.fleet[0].hold()

    with pytest.raises(openai.InternalServerError, match="first_byte timer"):
        await ask("alone")
    assert len(stack.fleet[0].arrivals) == 1


async def test_a_slow_first_token_is_waited_for(stack, ask):
    async def answer_late(call):
        await asyncio.sleep(TIMER_S / 4)
        call.answer()

    stack.fleet[0].script = answer_late

    assert await ask() == (TEXT, "first")


@pytest.mark.parametrize("fault", [cut, stall, break_a_chunk])
async def test_a_deterministic_stream_that_breaks_is_finished_by_the_same_model_elsewhere(stack, ask, fault):
    stack.fleet[0].script = fault

    assert (await ask(temperature=0))[0] == TEXT
    assert len(stack.fleet[1].arrivals) == 1


@pytest.mark.parametrize("fault", [cut, stall, break_a_chunk])
async def test_a_sampled_stream_that_breaks_ends_in_an_error(stack, ask, fault):
    stack.fleet[0].script = fault

    with pytest.raises(openai.APIError, match="capq: "):
        await ask()
    assert stack.fleet[1].arrivals == []


async def test_no_provider_is_ever_asked_to_continue_half_an_answer(stack, ask):
    stack.fleet[0].script = times(1, cut)

    assert (await ask("other", temperature=0))[0] == TEXT
    assert [call.json["messages"] for call in stack.fleet.arrivals] == [QUESTION] * 2
    assert stack.fleet[1].arrivals == []  # It has another model.


async def test_a_stream_that_has_its_finish_needs_no_done(stack, ask):
    def leave_out_done(call):
        call.begin()
        call.write(b"".join(map(chat_event, WORDS)) + chat_event("", "stop"))
        call.end()

    stack.fleet[0].script = leave_out_done

    assert await ask() == (TEXT, "first")


@streamed_or_not
async def test_a_prompt_that_is_too_long_goes_on_and_else_keeps_its_words(stack, ask, stream):
    stack.fleet[0].script = replying(400, {"error": {"message": TOO_LONG}})
    assert await ask("other", stream=stream) == (TEXT, "second")

    stack.fleet[1].script = replying(400, {"error": {"message": "prompt is too long: 9000 tokens > 8000"}})
    with pytest.raises(openai.BadRequestError, match="prompt is too long: 9000 tokens > 8000"):
        await ask("other", stream=stream)


async def test_a_content_filter_is_not_routed_round(stack, ask):
    def stop_for_filter(call):
        call.begin()
        call.write(chat_event("", "content_filter") + DONE)
        call.end()

    stack.fleet[0].script = replying(400, FILTERED)
    with pytest.raises(openai.BadRequestError, match="It was filtered"):
        await ask()
    stack.fleet[0].script = stop_for_filter
    assert await ask() == ("", "first")
    assert stack.fleet[1].arrivals == []


async def test_requests_return_to_a_provider_that_flaps(stack, ask):
    for _ in range(2):
        stack.fleet[0].script = replying(503)
        assert {await ask() for _ in range(8)} == {(TEXT, "second")}
        stack.fleet[0].script = Call.answer
        await eventually(ask, equals=(TEXT, "first"))


async def test_an_answer_names_the_model_that_served(stack):
    stack.fleet[0].script = replying(500)
    stack.fleet[1].script = lambda call: call.reply(200, {"model": f"{call.json['model']}-2027"})

    answer = await stack.client().post({"model": "other-name", "messages": QUESTION})

    assert (answer.headers["x-capq-pool"], answer.headers["x-capq-model"]) == ("second", "spare")
    assert answer.json["model"] == "spare-2027"
