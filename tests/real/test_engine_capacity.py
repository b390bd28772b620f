"""Real engines that do not tell their capacity, under a flood, behind a capq that is not told either."""

import asyncio
from collections import Counter

import pytest

from testbed.engine_stacks import serve
from testbed.waiting import eventually
from tests.real.users import PATIENCE_S, Users

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(900)]

USERS_PER_SLOT = 10
MOST_INSIDE = 2
LOOKS = 40


async def check_flood(lab, engine, slots):
    # On a busy machine the flood would wait so long that it rose to the urgent request's class.
    stack = await serve(lab, [engine])

    async def slots_out():
        return (await stack.broker.replica(engine)).in_flight

    async def has_settled():
        """What the first burst has left inside the engine has to pass."""
        status = await stack.broker.replica(engine)
        return slots < status.in_flight == status.capacity <= slots + MOST_INSIDE

    async with Users(stack.frontend.url, USERS_PER_SLOT * slots, tokens=(8, 20)) as users:
        await users.until_served_by(engine)
        await eventually(has_settled, timeout=PATIENCE_S)
        seen, loads = [], []
        for _ in range(LOOKS):
            seen.append(await slots_out())
            loads += [await engine.load()] if hasattr(engine, "load") else []
            await asyncio.sleep(0.2)
        print(f"Slots out: {Counter(seen)}. Running and waiting inside: {Counter(loads)}")
        assert slots <= min(seen) and max(seen) <= slots + MOST_INSIDE
        assert not loads or max(running for running, _ in loads) == slots

        flood = [chat for chat in users.chats if not chat.has_ended]
        urgent = await users.ask(streams=True, headers={"x-capq-priority": "high"})
        passed = sum(not chat.has_ended for chat in flood)
        print(f"The urgent request passed {passed} of {len(flood)}")
        assert not urgent.error and passed >= len(flood) // 2

    assert users.failed == []


async def test_vllm_stays_full_and_its_queue_stays_in_capq(lab, real_engines):
    (vllm,) = real_engines.vllms(1, ["--max-num-seqs", 4])

    await check_flood(lab, vllm, slots=4)


async def test_a_default_ollama_stays_full_and_its_queue_stays_in_capq(lab, ollama):
    await check_flood(lab, ollama, slots=1)
