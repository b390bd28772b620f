"""Engines that load, drain, die, stall and sleep."""

import asyncio

import pytest
from aiohttp import web

from testbed.engine_stacks import QUICK_PROBES, answers, ask, outcomes, serve
from testbed.engines import MockLlamaCpp, MockOllama, MockSglang, MockVllm, text_of
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

IN_TURN = QUICK_PROBES | {"defaults.placement": "round-robin"}
SHAPES = [(path, streams) for path in (CHAT, COMPLETIONS, RESPONSES, MESSAGES) for streams in (True, False)]


def body_for(path, streams):
    return ask(stream=streams) | {COMPLETIONS: {"prompt": "Hi"}, RESPONSES: {"input": "Hi"}}.get(path, {})


async def with_every_shape_inside(lab, start):
    """Gives a stack, a vLLM that holds a request of each shape with no content yet, a spare, and those."""
    first, spare = await start(MockVllm(slots=8), MockVllm(slots=8))
    stack = await serve(lab, [first, spare], "--capacity", 9, settings=QUICK_PROBES)
    first.hold()
    await stack.broker.call("SetReplica", url=spare.url, drained=True)
    client = stack.client()
    held = [await client.send(body_for(path, streams), path=path) for path, streams in SHAPES]
    await first.until(running=len(SHAPES))
    await stack.broker.call("SetReplica", url=spare.url, drained=False)
    await client.until_body_has("/health", f"{spare.url} UP")
    return stack, first, spare, held


@pytest.mark.parametrize("mishap", ["close_port", "stop", "crash", "sleep", "pause", "abort"])
async def test_requests_without_content_move_on_and_the_engine_returns(lab, start, mishap):
    stack, first, spare, held = await with_every_shape_inside(lab, start)

    if stopping := getattr(first, mishap)():
        await stopping
    for shape, answer in zip(SHAPES, held, strict=True):
        assert outcomes([await answer]) == {(200, spare.url)}, shape
        assert text_of(1).strip() in answer.text, shape

    if mishap in ("sleep", "pause"):
        await stack.broker.until_state(first, "DOWN")
        first.release()
        first.wake_up()
    else:
        await first.restart()
    await stack.broker.until_state(first, "UP")


async def test_a_draining_vllm_fails_nothing_and_finishes_what_it_has(lab, start):
    stack, first, spare, held = await with_every_shape_inside(lab, start)
    first.release(first.requests[0])
    await held[0]
    await stack.broker.call("SetPool", name="default", settings_json='{"placement": "round-robin"}')

    first.drain()
    for path, streams in SHAPES:
        assert outcomes(await answers(stack, 2, body_for(path, streams), path=path)) == {(200, spare.url)}
    assert (await stack.broker.replica(first)).detail == "it is shutting down"
    first.release()
    assert outcomes([await answer for answer in held]) == {(200, first.url)}


async def test_a_prompt_that_kills_engines_kills_at_most_two(lab, start):
    fleet = await start(*(MockVllm() for _ in range(4)))
    stack = await serve(lab, fleet)
    for engine in fleet:
        engine.hold()

    poison = await stack.client().send(ask())
    for _ in range(2):
        (await eventually(lambda: next((each for each in fleet if each.running), None))).crash()
        await asyncio.sleep(0)

    assert (await poison).status == 500
    assert sum(len(engine.requests) for engine in fleet) == 2


async def test_what_still_works_on_a_replica_that_is_down_is_left_to_finish(lab, start):
    (engine,), plain = await start(MockSglang(token_s=0.1, health_s=0)), await lab.replica()
    pools = {"llm": {"replicas": [engine.url]}, "shop": {"replicas": [plain], "route_prefix": "/orders"}}
    stack = await serve(lab, [engine, plain], pools=pools, settings=QUICK_PROBES)
    plain.hold()
    order = await stack.client().send(chat(), path="/orders")
    whole, stream = [
        await stack.client().send(ask(stream=streams, max_tokens=60, ignore_eos=True))
        for streams in (False, True)
    ]
    call = await plain.next_call()
    await engine.until(running=2)

    engine.drain()
    plain.routes["/health"] = lambda probe: probe.reply(503)
    await stack.broker.until_state(plain, "DOWN")
    await stack.client().until_body_has("/health", f"{engine.url} DOWN")

    assert (await stream).is_whole_chat_stream and (await whole).status == 200
    call.reply()
    assert (await order).status == 200


@pytest.mark.parametrize("make", [MockVllm, MockOllama, MockLlamaCpp, MockSglang])
async def test_a_restart_readmits_an_ejected_engine_without_a_trial(lab, start, make):
    broken, sound = await start(make(), make())
    stack = await serve(lab, [broken, sound], settings=IN_TURN | {"defaults.health.eject_for": 3600})
    apis, broken.apis = broken.apis, {}
    broken.routes[f"POST {CHAT}"] = lambda _: web.json_response({"error": "out of memory"}, status=500)

    async def is_ejected():
        await asyncio.gather(answers(stack, 1), answers(stack, 1))
        return await stack.broker.state_of(broken) == "EJECTED"

    await eventually(is_ejected)
    await broken.stop()
    await stack.broker.until_state(broken, "DOWN")
    broken.apis = apis
    await broken.start()
    await stack.broker.until_state(broken, "UP")
    assert broken.requests == []


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("telling", ["/v1/health/ready", "/v2/health/ready", "/ready", "/v1/models"])
async def test_a_404_on_the_probe_is_no_proof_of_health(lab, start, telling, is_known):
    (engine,) = await start(MockVllm())
    for route in ["GET /health", *["GET /metrics", "GET /v1/models"] * (not is_known)]:
        del engine.routes[route]
    ready = engine.routes.get(f"GET {telling}", lambda _: {})
    engine.routes[f"GET {telling}"] = lambda _: web.Response(status=503)
    broker, _ = await lab.serve(engine.url, settings=QUICK_PROBES)

    await broker.until_state(engine, "DOWN")
    engine.routes[f"GET {telling}"] = ready
    await broker.until_state(engine, "UP")


async def test_an_engine_whose_routes_are_all_gone_is_down(lab, start):
    """An ingress answers so once it has lost its backend."""
    (engine,) = await start(MockVllm())
    stack = await serve(lab, [engine], settings=QUICK_PROBES)

    routes, engine.routes = engine.routes, {}
    await stack.broker.until_state(engine, "DOWN")
    engine.routes = routes
    await stack.broker.until_state(engine, "UP")
