"""One real vLLM computes prompts, and hands them over NIXL to another. The tests that kill one come last."""

import asyncio
import contextlib
import signal

import pytest

from capq.engines.vllm import ENGINE
from testbed.handover import body_for, streamed_text
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, prose
from testbed.sockets import ReservedPort
from testbed.tenants import start
from testbed.waiting import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(900)]

PATIENCE_S = 180
SHORT = {"temperature": 0, "max_tokens": 6}
ENDLESS = {"stream": True, "ignore_eos": True, "max_tokens": 1500}
# Without a model of the caches no prefill is skipped. A busy machine must not look like a dead replica.
POOL = {"placement": "least-loaded", "capacity": 2, "health": {"timeout": 60}}


@pytest.fixture(scope="module")
def servers(real_engines):
    with contextlib.closing(ReservedPort()) as one, contextlib.closing(ReservedPort()) as other:
        settings = [with_nixl(one, "kv_producer"), with_nixl(other, "kv_consumer")]
        pair = [real_engines.vllm(core, **each) for core, each in enumerate(settings)]
        for server in pair:
            server.wait_until_loaded()
        yield list(zip(pair, settings, strict=True))


def with_nixl(port, role):
    connector = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    return {"flags": ("--kv-transfer-config", connector), "env": {"VLLM_NIXL_SIDE_CHANNEL_PORT": port.number}}


@pytest.fixture
async def pair(servers):
    """The prefill replica and the decode replica."""
    for server, settings in servers:
        if not server.is_running:
            await server.restart(**settings)
    return [server for server, _ in servers]


@pytest.fixture
async def stack(lab, pair):
    replicas = [
        {"url": each.url, "role": role} for each, role in zip(pair, ("prefill", "decode"), strict=True)
    ]
    stack = await start(lab, pools={"main": {"replicas": replicas, **POOL}})
    await stack.until_serving(*pair)
    return stack


async def until(probe, **options):
    __tracebackhide__ = True
    return await eventually(probe, timeout=PATIENCE_S, **options)


async def ask(stack, body, path=CHAT):
    answer = await stack.client().send(body, path=path)
    await until(lambda: answer.finished or answer.cut)
    assert answer.status == 200, answer
    return answer


async def until_empty(*servers):
    """Waits until they run nothing, and hold no blocks."""

    async def held(server):
        metrics = await server.metrics()
        return [metrics[f"vllm:{name}"] for name in ("num_requests_running", "kv_cache_usage_perc")]

    for server in servers:
        await until(lambda server=server: held(server), equals=[0, 0])


async def lapsed(prefiller):
    return (await prefiller.metrics()).get("vllm:nixl_num_kv_expired_reqs_total", 0)


async def prompt_tokens(server, source):
    return (await server.metrics(source=source)).get("vllm:prompt_tokens_by_source_total", 0)


async def decoding(stack):
    answer = await stack.client().send(body_for(text=prose(200), **ENDLESS))
    await until(lambda: answer.status)
    return answer


async def prefilling(stack, prefiller):
    """Starts a request that stays in its prefill until that engine gets SIGCONT."""
    prefiller.signal_engine_core(signal.SIGSTOP)
    answer = await stack.client().send(body_for(text=prose(200), stream=True, **SHORT))

    async def has_it():
        return (await stack.broker.replica(prefiller)).in_flight

    await until(has_it)
    return answer


async def test_answers_equal_a_lone_servers_and_the_decoder_computes_no_prompt(stack, pair):
    prefiller, decoder = pair
    texts = {
        CHAT: lambda whole: whole["choices"][0]["message"]["content"],
        COMPLETIONS: lambda whole: whole["choices"][0]["text"],
        MESSAGES: lambda whole: whole["content"][0]["text"],
        RESPONSES: lambda whole: whole["output"][0]["content"][0]["text"],
    }
    computed = await prompt_tokens(decoder, "local_compute")

    for path, text_in in texts.items():
        limits = {"temperature": 0, "max_output_tokens": 6} if path == RESPONSES else SHORT
        body = body_for(path, f"{path}. " + "One, two, three, four, five. " * 12 + "One, two,", **limits)
        answer = await ask(stack, body, path)

        alone = text_in((await prefiller.post(path, body)).json())
        assert (text_in(answer.json), answer.replica) == (alone, decoder.url)
        assert not answer.json.get("kv_transfer_params")
        if path == CHAT:
            assert streamed_text(await ask(stack, body | {"stream": True})) == alone

    await until_empty(*pair)
    assert await prompt_tokens(decoder, "external_kv_transfer") > 4 * 128
    # The broker sends a slow engine test requests, whose prompts are one token each.
    assert await prompt_tokens(decoder, "local_compute") - computed < 20
    assert (await stack.broker.replica(decoder)).cached_tokens == 0


async def test_a_client_leaves_in_each_phase(stack, pair):
    prefiller, _ = pair
    answers = [await decoding(stack), await prefilling(stack, prefiller)]

    for answer in answers:
        answer.leave()
    await stack.broker.until(in_flight=0)
    prefiller.signal_engine_core(signal.SIGCONT)

    await ask(stack, body_for(text=prose(20), **SHORT))  # The gauges are stale until the engine takes a step.
    await until_empty(*pair)


async def test_a_prompt_that_nobody_will_fetch_can_be_discarded(pair):
    prefiller, decoder = pair
    handover, before = ENGINE.handover, await lapsed(prefiller)
    fields = handover.prefill_fields(CHAT, None)
    body = body_for(text=prose(200)) | {name: value for name, value in fields.items() if value is not None}
    kept = handover.decode_fields(fields, (await prefiller.post(CHAT, body)).content)
    assert kept

    await decoder.post(handover.discard_request.path, handover.discard_request.body | kept)

    await until_empty(*pair)
    assert await lapsed(prefiller) == before


async def test_the_decode_replica_is_killed_in_each_phase(stack, pair):
    prefiller, decoder = pair
    answers = [await decoding(stack), await prefilling(stack, prefiller)]

    await asyncio.to_thread(decoder.kill)
    prefiller.signal_engine_core(signal.SIGCONT)

    await until(lambda: all(answer.finished or answer.cut for answer in answers))
    assert not any(answer.is_whole_chat_stream for answer in answers)
    await until_empty(prefiller)  # With no decode replica left, that takes until the blocks' lease ends.


async def test_the_prefill_replica_is_killed_in_each_phase(stack, pair):
    prefiller, decoder = pair
    earlier, later = await decoding(stack), await prefilling(stack, prefiller)

    await asyncio.to_thread(prefiller.kill)

    await until(lambda: later.is_whole_chat_stream)
    heard = len(earlier.body)
    await until(lambda: len(earlier.body) > heard)
    earlier.leave()
    await until_empty(decoder)
