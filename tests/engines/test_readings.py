"""What capq reads of each engine, and shows."""

import re

import pytest

from testbed.engine_stacks import QUICK_PROBES, answers, ask, serve, until_told
from testbed.engines import MockLlamaCpp, MockOllama, MockVllm
from testbed.metrics import totals

pytestmark = pytest.mark.anyio

LONG = "word " * 500


async def status_line(lab, stack, engine):
    """Gives all that `capq status` prints about an engine, as one line."""
    lines = (await lab.run("status", "--broker", stack.broker.address)).splitlines()
    return re.sub(r"\s+", " ", " ".join(line for line in lines if engine.url in line))


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("reports_cache", [True, False])
async def test_vllms_cache_hits_are_those_of_its_counters_over_a_restart(lab, start, reports_cache, streams):
    (engine,) = await start(MockVllm(reports_cache=reports_cache))
    stack, counts = await serve(lab, [engine], settings=QUICK_PROBES), (0, 0)

    for _ in range(2):
        await answers(stack, 3, ask(LONG, stream=streams))
        rank = engine.ranks[0]
        counts = counts[0] + rank.prompt_tokens, counts[1] + rank.cached_tokens
        await until_told(stack, engine, lambda each: (each.prompt_tokens, each.cached_tokens), counts)
        assert f" {counts[1] / counts[0]:.0%} " in await status_line(lab, stack, engine)
        await engine.stop()
        await stack.broker.until_state(engine, "DOWN")
        await engine.start()
        await lab.until_ready(stack)


@pytest.mark.parametrize(("make", "source"), [(MockLlamaCpp, "usage"), (MockOllama, "")])
async def test_other_engines_hits_come_from_usage_or_are_not_shown(lab, start, make, source):
    (engine,) = await start(make())
    stack = await serve(lab, [engine])

    await answers(stack, 3, ask(LONG))
    await stack.broker.until(in_flight=0)

    status = await stack.broker.replica(engine)
    assert (status.cache_source, status.recent.HasField("cache_hits")) == (source, bool(source))


async def test_the_last_load_of_a_dead_engine_is_not_shown_as_its_load_now(lab, start):
    (engine,) = await start(MockVllm())
    stack = await serve(lab, [engine], settings=QUICK_PROBES)
    await until_told(stack, engine, lambda each: each.HasField("load"), True)

    await engine.stop()

    await until_told(stack, engine, lambda each: each.HasField("load"), False)


async def test_a_flooded_vllm_is_learned_and_every_view_says_so(lab, start):
    vllm, ollama = await start(MockVllm(slots=2), MockOllama(models=["other"]))
    ollama.loaded, vllm.kv_usage, vllm.preemptions = ["other:latest"], 0.25, 7
    stack = await serve(lab, [vllm, ollama])
    checked = re.sub(" +", " ", await lab.run("check", vllm.url, ollama.url))
    assert (
        f"{vllm.url} up vllm 261 (usual for vllm, learning) 2048 0 running, 0 waiting (/metrics)" in checked
    )
    assert f"{ollama.url} up ollama 2 (usual for ollama, learning) - 1 loaded (/api/ps)" in checked

    vllm.hold(after=1)
    held = await stack.client().send_many(5, ask(stream=True))
    await until_told(stack, vllm, lambda each: (each.capacity, each.load.waiting), (3, 3))

    counters = "the engine's counters"
    assert f"vllm learned from /metrics 2 3 25% 7 2,048 {counters}" in await status_line(lab, stack, vllm)
    assert "ollama usual for ollama, learning - - - - - -" in await status_line(lab, stack, ollama)
    admin = lab.client((await stack.broker.process.announced("Dashboard")).rstrip("/"))
    page = (await admin.get("/metrics")).text
    read = {
        "capq_replica_engine_waiting": 3,
        "capq_replica_kv_use": 0.25,
        "capq_replica_preemptions_total": 7,
    }
    assert read.items() <= totals(page, replica=vllm.url).items()
    assert read.keys().isdisjoint(totals(page, replica=ollama.url))
    vllm.release()
    for answer in held:
        await answer
