"""Real engines on which a free slot is not enough: it is one model's, or it shares a context."""

import asyncio
import contextlib

import pytest

from testbed.engine_stacks import QUICK_PROBES, ask, outcomes, serve, until_told
from testbed.engines import MODEL
from testbed.outside.llama import LlamaRouter, LlamaServer
from testbed.prompts import MESSAGES
from testbed.users import PATIENCE_S
from testbed.waiting import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(600)]

ENDLESS = {"stream": True, "max_tokens": 1900, "ignore_eos": True}


@pytest.fixture
async def running(lab):
    """Waits for a server to load, and ends it with the test."""
    with contextlib.ExitStack() as cleanup:

        async def start(make):
            port = lab.port()
            server = cleanup.enter_context(make(port, lab.directory / f"llama-{port.number}.log"))
            await server.until_loaded()
            return server

        yield start


async def at_once(stack, bodies, **options):
    sent = [await stack.client().send(body, **options) for body in bodies]
    await eventually(lambda: all(each.finished for each in sent), timeout=PATIENCE_S)
    return sent


def overflows(server):
    return server.log.read_text(errors="replace").count("Context size has been exceeded")


async def test_requests_that_share_a_context_wait_for_one_another(lab, running):
    server = await running(lambda port, log: LlamaServer(port, None, log, ["--ctx-size", 256]))
    stack = await serve(lab, [server])

    async def round_of(text, **fields):
        bodies = [ask(f"{number} {text}", max_tokens=8, ignore_eos=True, **fields) for number in range(4)]
        assert outcomes(await at_once(stack, bodies)) == {(200, server.url)}

    await round_of("word " * 80)
    assert (first := overflows(server)) > 0, "only this shows that the slots share their context"
    await round_of("other " * 80, stream=True)
    assert overflows(server) == first
    await round_of("7" * 80)  # Each digit is a token, so these are far longer than they look.

    # These outgrow the context in mid-answer, where their limit is not one that capq reads.
    first, fields = overflows(server), {"stream": True, "ignore_eos": True, "temperature": 0}
    bodies = [ask(f"Story {n}:", max_tokens=None, n_predict=70, **fields) for n in range(3)]
    assert [each.is_whole_chat_stream for each in await at_once(stack, bodies)] == [True] * 3
    assert overflows(server) > first
    bodies = [ask(f"{number}" * 100, max_tokens=8, stream=True) for number in range(4)]
    assert all("message_stop" in each.text for each in await at_once(stack, bodies, path=MESSAGES))
    assert await stack.broker.state_of(server) == "UP"


async def test_ollamas_slots_count_for_each_model(lab, ollama):
    other = "other:135m"
    for model in (MODEL, other):
        await ollama.post("/api/generate", {"model": model})
    stack = await serve(lab, [ollama])
    client = stack.client()

    long_list = {"type": "array", "items": {"type": "boolean"}, "minItems": 900}  # It has no `ignore_eos`.
    chats = [await client.send(ask(format=long_list), path="/api/chat") for _ in range(8)]
    await eventually(lambda: any(each.text for each in chats), timeout=PATIENCE_S)

    assert outcomes(await at_once(stack, [ask(model=other, max_tokens=1)])) == {(200, ollama.url)}
    assert not any(each.finished for each in chats) and (await stack.broker.pool()).waiting
    await client.close()


async def test_routers_load_nothing_needlessly_and_evict_no_model_in_mid_answer(lab, running):
    pair = [await running(lambda port, log: LlamaRouter(port, log, "ab", ["--models-max", 1])) for _ in "ab"]
    for router, model in zip(pair, "ab", strict=True):
        await router.post("/v1/completions", {"model": model, "prompt": "Hi", "max_tokens": 1})
    stack = await serve(lab, pair)

    for models in ("a", "b", "b", "a", "aabb", "baab", "abab"):
        assert {each.status for each in await at_once(stack, [ask(model=m) for m in models])} == {200}
    assert [router.loads for router in pair] == [1, 1]

    await stack.broker.call("SetReplica", url=pair[1].url, drained=True)
    client = stack.client()
    stream = await client.send(ask(model="a", **ENDLESS))
    await eventually(lambda: stream.text, timeout=PATIENCE_S)
    waiter = await stack.client().send(ask(model="b"))
    await stack.broker.until(waiting=1)
    assert pair[0].loads == 1
    await client.close()
    await eventually(lambda: waiter.finished, timeout=PATIENCE_S)
    assert (waiter.status, pair[0].loads) == (200, 2)


async def test_a_router_without_autoload_serves_what_it_has_loaded_with_slots_for_each(lab, running):
    flags = ["--no-models-autoload", "--parallel", 2]
    pair = [await running(lambda port, log: LlamaRouter(port, log, "abc", flags)) for _ in range(2)]
    for router, models in zip(pair, (["a", "b"], ["c"]), strict=True):
        for model in models:
            await router.post("/models/load", {"model": model})
        await eventually(router.loaded_models, equals=models, timeout=PATIENCE_S)
    stack = await serve(lab, pair, settings=QUICK_PROBES)

    assert outcomes(await at_once(stack, [ask(model="c")] * 8)) == {(200, pair[1].url)}
    client = stack.client()
    await asyncio.gather(*(client.send(ask(model="a", **ENDLESS)) for _ in range(4)))
    await until_told(stack, pair[0], lambda each: (each.in_flight, each.capacity), (2, 4))
    assert outcomes(await at_once(stack, [ask(model="b")])) == {(200, pair[0].url)}
    await client.close()
