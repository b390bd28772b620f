"""A batch from the official SDK on llama.cpp, while each part of the fleet is killed in turn."""

import contextlib
import signal

import pytest

from testbed.batches import Batches, line
from testbed.outside.llama import MODEL, LlamaServer
from testbed.prompts import chat

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]

LINES = 48
SLOTS = 2


async def test_a_batch_outlives_a_replica_the_broker_and_its_frontend(lab):
    with contextlib.ExitStack() as running:
        engines = [
            running.enter_context(LlamaServer(lab.port(), SLOTS, lab.directory / f"llama-{n}.log"))
            for n in range(2)
        ]
        for engine in engines:
            await engine.until_loaded()
        settings = {"frontend.batches.store": lab.directory / "kept"}
        stack = await lab.stack(engines, link="remote", frontends=2, settings=settings)
        lines = [line(n, chat(f"Count from {n}.", model=MODEL, max_tokens=6)) for n in range(LINES)]
        async with Batches(stack.frontends[0]) as sdk:
            batch = await sdk.submit(lines)
            await sdk.until_completed(batch, 1)
        holder, other = sorted(stack.frontends, key=lambda each: "Starting batch" not in each.process.log)

        # The engines stand still meanwhile, so that the batch cannot end first on a fast machine.
        engines[1].signal(signal.SIGSTOP)
        engines[0].kill()
        await lab.restart(stack.broker, signal.SIGKILL)
        holder.process.signal(signal.SIGKILL)
        engines[1].signal(signal.SIGCONT)

        async with Batches(other) as sdk:
            results = await sdk.assert_all_served(batch, LINES)
        assert f"Taking over batch {batch.id}" in other.process.log
        assert all(each["response"]["body"]["choices"][0]["message"]["content"] for each in results.values())
