"""Real engines that do not tell their capacity, under a flood, behind a capq that is not told either."""

import asyncio
import itertools
from collections import Counter
from statistics import median

import anyio
import httpx2
import pytest

from testbed.engine_stacks import serve
from testbed.engines import MODEL
from testbed.users import PATIENCE_S, Users
from testbed.waiting import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(900)]

USERS = 20
MOST_INSIDE = 2  # Once it has settled. Trials then add some for a while, and more on a busy machine.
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

    async with Users(stack.frontend.url, USERS, tokens=(12, 24)) as users:
        await users.until_served_by(engine)
        await eventually(has_settled, timeout=PATIENCE_S)
        seen, loads = [], []
        for _ in range(LOOKS):
            seen.append(await slots_out())
            loads += [await engine.load()] if hasattr(engine, "load") else []
            await asyncio.sleep(0.2)
        print(f"Slots out: {Counter(seen)}. Running and waiting inside: {Counter(loads)}")
        assert slots <= min(seen) and median(seen) <= USERS / 2
        assert not loads or max(running for running, _ in loads) == slots

        flood = [chat for chat in users.chats if not chat.has_ended]
        urgent = await users.ask(streams=True, headers={"x-capq-priority": "high"})
        passed = sum(not chat.has_ended for chat in flood)
        print(f"The urgent request passed {passed} of {len(flood)}")
        assert not urgent.error and passed >= len(flood) // 4

    assert users.failed == []


async def test_vllm_stays_full_and_its_queue_stays_in_capq(lab, vllm):
    await check_flood(lab, vllm, slots=vllm.slots)


async def test_long_prompts_leave_no_low_capacity_behind_on_vllm(lab, real_engines):
    (vllm,) = real_engines.vllms(1, ["--max-num-seqs", 64, "--max-num-batched-tokens", 256])
    stack, users = await serve(lab, [vllm]), 30

    async def capacity():
        return (await stack.broker.replica(vllm)).capacity

    async def keep_asking(user):
        for number in itertools.count():
            body = {"model": MODEL, "prompt": f"{user} {number}" + " word" * 250, "max_tokens": 1}
            answer = await http.post(f"{stack.frontend.url}/v1/completions", json=body)
            answer.raise_for_status()

    async def is_low():
        return await capacity() < 8

    async def most_run():
        return (await vllm.load())[0] >= 0.8 * users

    async with httpx2.AsyncClient(trust_env=False, timeout=None) as http, anyio.create_task_group() as tasks:
        for user in range(6):
            tasks.start_soon(keep_asking, user)
        await eventually(is_low, timeout=PATIENCE_S)
        tasks.cancel_scope.cancel()
    async with Users(stack.frontend.url, users, tokens=(40, 60)) as short:
        await eventually(most_run, timeout=PATIENCE_S)

    assert short.failed == []


async def test_a_default_ollama_stays_full_and_its_queue_stays_in_capq(lab, ollama):
    await check_flood(lab, ollama, slots=1)
