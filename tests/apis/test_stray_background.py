"""`background` means nothing in an API that has no background work."""

import pytest

from testbed.posing import posing_as
from testbed.prompts import CHAT, MESSAGES, chat

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await shared_lab.stack([await posing_as(shared_lab, "vllm")])


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_that_says_background_is_cancelled_when_its_client_leaves(stack, path, stream):
    stack.replica.hold()
    answer = await stack.client().send(chat(stream=stream, background=True), path=path)
    call = await stack.replica.next_call()
    if stream:
        await answer.until_body_has(call.stream_to_first_content())

    answer.leave()

    await call.until_abandoned()
    await stack.broker.until(in_flight=0)
    assert stack.replica.arrivals == [call]
