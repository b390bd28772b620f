"""A client's deadline is for the start of the work, which is the prefill."""

import asyncio

import pytest

from testbed.handover import TEXT, body_for, streamed_text

pytestmark = pytest.mark.anyio

DEADLINE_S = 1.5


async def test_a_deadline_that_runs_out_during_the_prefill_does_not_waste_it(split):
    pool = await split("vllm")
    pool.prefiller.hold()
    headers = {"x-capq-deadline-ms": str(int(DEADLINE_S * 1000))}
    answer = await pool.client.send(body_for(stream=True), headers=headers)
    await pool.busy(pool.prefillers)

    await asyncio.sleep(DEADLINE_S + 0.3)
    pool.prefiller.release()

    assert ((await answer).status, streamed_text(answer)) == (200, TEXT)
