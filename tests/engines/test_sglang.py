"""What is particular to SGLang, on its mock. tests/real/test_sglang.py has the real server."""

import asyncio

import pytest

from testbed.engine_stacks import QUICK_PROBES, answers, ask, outcomes, serve
from testbed.engines import MockSglang, text_of
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

IN_TURN = QUICK_PROBES | {"defaults.placement": "round-robin"}
SHAPES = [(path, streams) for path in (CHAT, COMPLETIONS, RESPONSES, MESSAGES) for streams in (True, False)]


def body_for(path, streams, text="Hi"):
    prompt = {COMPLETIONS: {"prompt": text}, RESPONSES: {"input": text}}.get(path)
    return {"model": ask()["model"], "stream": streams, **prompt} if prompt else ask(text, stream=streams)


async def with_a_request_inside(lab, start, settings=QUICK_PROBES):
    """Gives a stack, an SGLang that is slowly writing an answer that is not streamed, a spare, and that."""
    first, spare = await start(MockSglang(token_s=0.05, health_s=0), MockSglang(health_s=0))
    stack = await serve(lab, [first, spare], settings=settings)
    await stack.broker.call("SetReplica", url=spare.url, drained=True)
    answer = await stack.client().send(ask(max_tokens=1500, ignore_eos=True))
    await first.until(running=1)
    await stack.broker.call("SetReplica", url=spare.url, drained=False)
    return stack, first, spare, answer


async def test_a_draining_one_gets_nothing_new_and_finishes_what_it_has(lab, start):
    stack, first, spare, answer = await with_a_request_inside(lab, start, IN_TURN)
    (job,) = first.requests

    first.drain()
    await eventually(lambda: stack.broker.state_of(first), equals="EJECTED")
    await stack.client().until_body_has("/health", f"{first.url} DOWN")
    so_far = job.generated[0]
    assert outcomes(await answers(stack, 4)) == {(200, spare.url)}
    await eventually(lambda: job.abandoned or job.generated[0] > so_far + 100)  # That takes over 5 s.
    first.token_s = 0

    assert outcomes([await answer]) == {(200, first.url)}
    assert (len(first.requests), len(spare.requests)) == (1, 4)
    await stack.broker.until_state(first, "DOWN")


async def test_a_drain_is_noticed_without_a_wait_between_the_probes_that_confirm_it(lab, start):
    settings = QUICK_PROBES | {"defaults.health.interval_changing": 3600}
    (engine,) = await start(MockSglang(health_s=0))
    stack = await serve(lab, [engine], settings=settings)

    engine.drain()

    await stack.broker.until_state(engine, "DOWN")


async def test_a_paused_one_loses_its_requests_and_is_not_harmed(lab, start):
    stack, first, spare, answer = await with_a_request_inside(lab, start)

    first.pause()

    assert outcomes([await answer]) == {(200, spare.url)}
    assert [probe.path for probe in first.probes if probe.path.startswith("/health")] == []
    first.resume()
    await stack.broker.until_state(first, "UP")


async def test_one_that_anybody_has_marked_unhealthy_comes_back_once_it_works(lab, start):
    (engine,) = await start(MockSglang(health_s=0))
    stack = await serve(lab, [engine], settings=QUICK_PROBES)

    engine.stall()
    assert (await lab.client(engine.url).get("/health")).status == 503
    await stack.broker.until_state(engine, "DOWN")
    await eventually(lambda: engine.requests)
    assert [probe.path for probe in engine.probes].count("/health") == 1
    engine.resume()

    await stack.broker.until_state(engine, "UP")


async def test_a_limit_that_it_finds_too_large_moves_to_a_longer_context(lab, start):
    small, large = fleet = await start(MockSglang(), MockSglang(context_tokens=4096))
    stack = await serve(lab, fleet, settings=IN_TURN | {"defaults.health.models_interval": 3600})
    small.context_tokens = 100

    assert outcomes(await answers(stack, 4, ask(max_tokens=200))) == {(200, large.url)}
    assert small.requests


async def test_prompts_that_are_too_long_count_against_no_replica(lab, start):
    fleet = await start(MockSglang(), MockSglang())
    stack = await serve(lab, fleet, settings=IN_TURN)

    for path, streams in SHAPES:
        for answer in await answers(stack, 2, body_for(path, streams, "word " * 9000), path=path):
            assert "exceeds the maximum allowed length" in answer.text

    await stack.broker.until(in_flight=0)
    assert [each.failures for each in (await stack.broker.replicas()).values()] == [0, 0]


@pytest.mark.parametrize(("path", "streams"), SHAPES)
async def test_a_request_that_finds_its_queue_full_moves(lab, start, path, streams):
    full, spare = fleet = await start(MockSglang(slots=1, max_queued=0), MockSglang())
    stack = await serve(lab, fleet, settings=IN_TURN)
    full.hold()
    bypassing = asyncio.create_task(lab.client(full.url).post(ask()))
    await full.until(running=1)

    assert outcomes(await answers(stack, 2, body_for(path, streams), path=path)) == {(200, spare.url)}
    assert len(full.requests) > 1
    full.release()
    await bypassing


@pytest.mark.parametrize("is_aborted", [True, False])
async def test_a_message_that_it_aborts_does_not_pass_for_whole(lab, start, is_aborted):
    (engine,) = await start(MockSglang())
    stack = await serve(lab, [engine])
    engine.hold(after=2)
    answer = await stack.client().send(ask(stream=True, max_tokens=99), path=MESSAGES)
    await answer.until_body_has(text_of(2).split()[-1].encode())

    engine.abort() if is_aborted else engine.release()

    assert (await answer.until_over()).events[-1]["type"] == ("error" if is_aborted else "message_stop")
