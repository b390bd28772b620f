"""Two real vLLM servers under load, behind `capq serve URL URL`, while they stop, stall and sleep."""

import asyncio
import signal
import time

import pytest

from capq.frontend.legs.series import SILENT_ON_DOWN_S
from testbed.engine_stacks import serve
from testbed.users import PATIENCE_S, Users
from testbed.waiting import eventually
from tests.real.conftest import SLOTS

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(900)]

USERS = 2 * SLOTS + 2
DRAINS = ["--shutdown-timeout", 300]


async def until_busy(users, engine):
    async def is_running():
        return (await engine.load())[0]

    await users.until_served_by(engine)
    await eventually(is_running, timeout=PATIENCE_S)


async def until_state(stack, engine, state):
    await eventually(lambda: stack.broker.state_of(engine), equals=state, timeout=PATIENCE_S)


async def test_no_request_fails_while_each_drains_and_restarts(lab, real_engines):
    pair = real_engines.vllms(2, DRAINS)
    stack = await serve(lab, pair)

    async with Users(stack.frontend.url, USERS) as users:
        for engine in pair:
            await until_busy(users, engine)
            engine.signal(signal.SIGTERM)
            await eventually(lambda engine=engine: not engine.is_running, timeout=PATIENCE_S)
            await engine.restart()
            await until_state(stack, engine, "UP")
        await users.until_served_by(pair[-1])
        await users.until_open_ones_end()

    assert users.failed == []
    print(f"{len(users.chats)} chats; longest silence {max(c.longest_silence_s for c in users.chats):.1f} s")


async def test_the_only_replica_fails_nothing_though_one_step_outlasts_all_patience(lab, vllm):
    """Stopping EngineCore is a step on starved cores, of a length that the test can choose."""
    stack = await serve(lab, [vllm])

    async with Users(stack.frontend.url, USERS) as users:
        await until_busy(users, vllm)
        vllm.signal_engine_core(signal.SIGSTOP)
        await until_state(stack, vllm, "DOWN")
        late = asyncio.create_task(users.ask(streams=True))
        await asyncio.sleep(SILENT_ON_DOWN_S)
        assert (await stack.broker.pool()).waiting
        vllm.signal_engine_core(signal.SIGCONT)
        await late
        await users.until_open_ones_end()

    assert users.failed == []


async def signal_core(engine, number):
    engine.signal_engine_core(number)


async def signal_all(engine, number):
    engine.signal_all(number)


async def terminate(engine):
    engine.signal(signal.SIGTERM)


# How to stop an engine, and how to bring it back, if it can be.
MISHAPS = {
    "sleep": (lambda engine: engine.post("/sleep?level=1"), lambda engine: engine.post("/wake_up")),
    "pause": (lambda engine: engine.post("/pause?mode=keep"), lambda engine: engine.post("/resume")),
    "EngineCore stops": (lambda e: signal_core(e, signal.SIGSTOP), lambda e: signal_core(e, signal.SIGCONT)),
    "all of it stops": (lambda e: signal_all(e, signal.SIGSTOP), lambda e: signal_all(e, signal.SIGCONT)),
    "SIGTERM": (terminate, None),
}


async def test_nothing_hangs_and_only_answers_that_had_begun_can_fail(lab, vllm_pair):
    """One test for all mishaps, since each start of a real server is dear."""
    stack, engine = await serve(lab, vllm_pair), vllm_pair[0]

    async with Users(stack.frontend.url, USERS) as users:
        for name, (stop, bring_back) in MISHAPS.items():
            await until_busy(users, engine)
            earlier = [id(chat) for chat in users.chats if chat.has_ended]
            stopping, stopped_at = asyncio.create_task(stop(engine)), time.monotonic()
            await until_state(stack, engine, "DOWN")
            down_s = time.monotonic() - stopped_at
            await users.until_open_ones_end()
            await stopping

            assert [chat for chat in users.failed if not chat.text] == [], name
            silences = [chat.longest_silence_s for chat in users.chats if id(chat) not in earlier]
            print(f"{name}: down after {down_s:.1f} s; longest silence {max(silences):.1f} s")
            assert [await stack.broker.state_of(each) for each in vllm_pair] == ["DOWN", "UP"], name
            if bring_back:
                await bring_back(engine)
                await until_state(stack, engine, "UP")
