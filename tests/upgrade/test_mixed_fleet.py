"""Half way through an upgrade: this broker serves a frontend of the last release and one of this version."""

import asyncio

import pytest

from testbed.client import statuses
from testbed.lab import Stack
from testbed.prompts import Conversation

pytestmark = pytest.mark.anyio

REPLICAS, CAPACITY = 4, 3


@pytest.fixture(scope="module")
async def shared_stack(shared_lab, released):
    """Upgrades as the manual says. The new broker reads the capacities that the released one stored."""
    lab, port, fleet = shared_lab, shared_lab.port(), await shared_lab.replicas(REPLICAS)
    broker, old = await asyncio.gather(
        lab.broker(*fleet.urls, "--run-dir", lab.directory / "run", port=port, env=released),
        lab.frontend(port.address, env=released),
    )
    for url in fleet.urls:
        await broker.call("SetReplica", url=url, capacity=CAPACITY)
    await lab.until_ready(Stack(lab, broker, [old], fleet))

    await lab.restart(broker)
    stack = Stack(lab, broker, [old, await lab.frontend(port.address)], fleet)
    await lab.until_ready(stack)
    await broker.until(sessions=2)
    return stack


async def answer_in_a_moment(call):
    await asyncio.sleep(0.01)
    call.answer()


async def test_both_share_one_exact_cap_under_load(stack, protocol):
    slots, count = REPLICAS * CAPACITY, 100
    stack.fleet.hold()
    answers = await asyncio.gather(*(client.send() for client in stack.clients(protocol) * count))
    await stack.broker.until(in_flight=slots, waiting=2 * count - slots)
    calls = [await stack.fleet.next_call() for _ in range(slots)]

    stack.fleet.follow(answer_in_a_moment)
    for call in calls:
        call.answer()

    assert await statuses(answers) == [200] * 2 * count
    assert len(stack.fleet.arrivals) == 2 * count
    assert stack.fleet.peaks == [CAPACITY] * REPLICAS


async def test_a_chat_stays_with_its_cache_as_it_goes_from_one_to_the_other(stack):
    clients, homes = stack.clients(), set()

    for number in range(12):
        conversation, order = Conversation(), clients if number % 2 else clients[::-1]
        answers = [await client.post(conversation.next_turn()) for client in order * 2]
        assert {(each.status, each.replica) for each in answers} == {(200, answers[0].replica)}
        homes.add(answers[0].replica)

    assert len(homes) > 1
