"""What the broker does to one engine for one action, and what it tells the core."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from capq.broker.core import ActionKind, SleepState
from capq.broker.probes.actions import Actions
from capq.protocol.messages import ReplicaInfo
from testbed.engines import MockLlamaCpp, MockSglang, MockVllm
from testbed.waiting import PATIENCE_S

pytestmark = pytest.mark.anyio


async def act(engine, kind, *, timeout_s=PATIENCE_S, may_act=True):
    """Runs an action on an engine that no probe has recognised yet. Gives the state and the cause."""
    result = asyncio.get_running_loop().create_future()
    core = SimpleNamespace(
        may_act=lambda *_: may_act, acted=lambda _, state, cause, *times: result.set_result((state, cause))
    )
    actions, access = Actions(core, lambda: None), ReplicaInfo(url=engine.url)
    actions.start(SimpleNamespace(kind=kind, url=engine.url, access=access, engine="", timeout_s=timeout_s))
    running = asyncio.create_task(actions.run())
    try:
        return await asyncio.wait_for(result, PATIENCE_S)
    finally:
        running.cancel()
        await asyncio.wait([running])


async def test_a_wake_that_hangs_ends_at_its_timeout_and_a_silent_sleeper_counts_as_asleep(engines):
    (engine,) = await engines(MockVllm)
    engine.may_wake.clear()
    engine.sleep()

    assert await act(engine, ActionKind.WAKE, timeout_s=1) == (SleepState.UNKNOWN, "it took over 1 s")
    assert await act(engine, ActionKind.CHECK) == (SleepState.ASLEEP, "")
    engine.may_wake.set()
    assert await act(engine, ActionKind.LOOK) == (SleepState.AWAKE, "")


async def test_a_check_puts_to_sleep_what_is_awake(engines):
    for engine in await engines(MockVllm, MockSglang):
        assert await act(engine, ActionKind.CHECK) == (SleepState.ASLEEP, "")
        assert not engine.holds_memory


@pytest.mark.parametrize("kind", [ActionKind.SLEEP, ActionKind.WAKE])
async def test_an_action_that_is_no_longer_wanted_changes_nothing(engines, kind):
    (engine,) = await engines(MockVllm)
    assert (await act(engine, kind, may_act=False))[0] is SleepState.UNKNOWN
    assert engine.orders == []


async def test_an_engine_that_refuses_connections_is_gone(engines):
    (engine,) = await engines(MockVllm)
    await engine.stop()
    assert (await act(engine, ActionKind.SLEEP))[0] is SleepState.GONE


async def test_what_cannot_sleep_without_harm_is_left_alone(engines):
    vllm, old, split, llama = await engines(MockVllm, MockSglang, MockSglang, MockLlamaCpp)
    vllm.sleep_mode = False
    info = old.routes["GET /server_info"](None)
    old.routes["GET /server_info"] = lambda _: info | {"version": "0.5.9"}
    split.routes["GET /server_info"] = lambda _: info | {"disaggregation_mode": "decode"}

    for engine, words in {
        vllm: "sleep-mode",
        old: "upgrade",
        split: "disaggregation",
        llama: "router",
    }.items():
        state, cause = await act(engine, ActionKind.SLEEP)
        assert (state, words in cause) == (SleepState.SLEEPLESS, True), cause
        assert {job.method for job in engine.probes} == {"GET"}


async def test_an_engine_that_wants_an_admins_key_cannot_sleep(engines):
    (engine,) = await engines(MockSglang)
    engine.routes["POST /release_memory_occupation"] = lambda _: web.Response(status=401)

    state, cause = await act(engine, ActionKind.SLEEP)

    assert (state, "`api_key`" in cause) == (SleepState.SLEEPLESS, True)
