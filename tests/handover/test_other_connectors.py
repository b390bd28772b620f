"""A vLLM whose connector does not answer with the fields by which a decode replica finds the prompt."""

import pytest

from testbed.engine_stacks import answers, outcomes, serve
from testbed.engines import MockVllm
from testbed.handover import body_for
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

EJECT_AFTER = 3


async def test_a_prefill_replica_that_hands_nothing_over_is_named_and_gets_no_more(lab):
    async with MockVllm() as prefiller, MockVllm() as decoder:
        replicas = [{"url": prefiller.url, "role": "prefill"}, {"url": decoder.url, "role": "decode"}]
        health = {"eject_after": EJECT_AFTER, "eject_for": "1h"}
        pools = {"main": {"replicas": replicas, "placement": "least-loaded", "health": health}}
        stack = await serve(lab, [prefiller, decoder], pools=pools)

        assert outcomes(await answers(stack, 10, body_for)) == {(200, decoder.url)}

        assert (len(prefiller.requests), await stack.broker.state_of(prefiller)) == (EJECT_AFTER, "EJECTED")
        await eventually(lambda: f"{prefiller.url} handed no prompt over" in stack.frontend.process.log)
