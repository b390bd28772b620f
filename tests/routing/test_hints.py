"""What a request says besides its prompt, and what an engine is told: sessions, priority and ranks."""

import pytest

from testbed.client import statuses
from testbed.prompts import Conversation, chat
from testbed.replica import replying

pytestmark = pytest.mark.anyio

TWO_RANKS = b"""\
vllm:num_requests_running{engine="0"} 0
vllm:num_requests_running{engine="1"} 0
"""


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await shared_lab.stack(3, capacity=8)


CARRIERS = {
    "claude code": lambda name: ({"x-claude-code-session-id": "one", "x-claude-code-agent-id": name}, {}),
    "codex": lambda name: ({"session-id": "one", "thread-id": name}, {}),
    "open webui": lambda name: ({"x-openwebui-chat-id": name}, {}),
    "prompt_cache_key": lambda name: ({}, {"prompt_cache_key": name}),
    "metadata": lambda name: ({}, {"metadata": {"user_id": f'{{"session_id": "{name}"}}'}}),
}


@pytest.mark.parametrize("carrier", CARRIERS)
async def test_a_session_id_brings_back_a_conversation_whose_text_changes(stack, carrier):
    client = stack.client()

    async def replica_of(name):
        headers, fields = CARRIERS[carrier](f"{carrier} {name}")
        return (await client.post(chat(**fields), headers=headers)).replica

    homes = {name: await replica_of(name) for name in "abc"}

    assert len(set(homes.values())) == 3
    assert {name: await replica_of(name) for name in "bac"} == homes


async def test_a_higher_priority_goes_first_and_the_lowest_is_shed(lab):
    stack = await lab.stack(
        capacity=1, settings={"defaults.max_waiting": 2, "defaults.priority_ageing": "1h"}
    )
    client = stack.client()
    stack.replica.hold()
    answers = [await client.send()]
    await stack.replica.next_call()
    for waiting, priority in enumerate(["low", "normal"], start=1):
        answers.append(await client.send(headers={"x-capq-priority": priority}))
        await stack.broker.until(waiting=waiting)

    answers.append(await client.send(headers={"x-capq-priority": "high"}))
    assert (await answers[1]).status == 503
    stack.replica.release()

    assert await statuses(answers) == [200, 503, 200, 200]
    assert [call.headers["x-capq-priority"] for call in stack.replica.arrivals[1:]] == ["high", "normal"]
    assert (await client.post(headers={"x-capq-priority": "urgent"})).status == 400


async def test_conversations_spread_over_an_engines_ranks_and_keep_them(lab):
    replica = await lab.replica()
    replica.routes["/metrics"] = replying(200, TWO_RANKS)
    client = (await lab.stack([replica])).client()
    one, other = Conversation(), Conversation()

    for conversation in (one, other, other, one):
        assert (await client.post(conversation.next_turn())).status == 200

    first, second, *later = [call.headers["x-data-parallel-rank"] for call in replica.arrivals]
    assert {first, second} == {"0", "1"}
    assert later == [second, first]
