"""A replica never has more requests open than its capacity, and nothing else holds it under that."""

import asyncio
import resource

import psutil
import pytest

from testbed.client import statuses
from testbed.prompts import Conversation, chat

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await shared_lab.stack(2, capacity=4, link="remote", frontends=3)


async def answer_in_a_moment(call):
    await asyncio.sleep(0.01)
    call.answer()


async def test_three_frontends_share_one_cap(stack, protocol):
    stack.fleet.hold()
    answers = await asyncio.gather(*(client.send() for client in stack.clients(protocol) * 40))
    await stack.broker.until(in_flight=8, waiting=112)
    calls = [await stack.fleet.next_call() for _ in range(8)]

    stack.fleet.follow(answer_in_a_moment)
    for call in calls:
        call.answer()

    assert await statuses(answers) == [200] * 120
    assert len(stack.fleet.arrivals) == 120
    assert stack.fleet.peaks == [4, 4]


async def test_a_chat_stays_put_as_its_turns_rotate_over_frontends(stack):
    for conversation in (Conversation() for _ in range(4)):
        answers = [await client.post(conversation.next_turn()) for client in stack.clients() * 2]
        assert len({answer.replica for answer in answers}) == 1


async def test_one_server_under_two_names_has_one_cap(lab):
    replica = await lab.replica()
    spellings = [replica.url, f"LOCALHOST:{replica.port}/v1/"]
    broker, frontend = await lab.serve(*spellings, "--capacity", 2)
    replica.hold()

    answers = await lab.client(frontend.url).send_many(6)
    await broker.until(in_flight=2, waiting=4)
    await replica.until_open(2)
    replica.release()

    assert await statuses(answers) == [200] * 6
    assert replica.peak == 2


async def test_a_replica_in_two_pools_has_one_cap(lab):
    replica = await lab.replica()
    pools = {name: {"route_prefix": f"/{name}", "replicas": [replica], "capacity": 3} for name in "ab"}
    stack = await lab.stack(pools=pools)
    replica.hold()

    answers = [await stack.client().send(path=f"/{name}/work") for name in "ab" * 4]
    await stack.broker.until(in_flight=3, waiting=5)
    await replica.until_open(3)
    replica.release()

    assert await statuses(answers) == [200] * 8
    assert replica.peak == 3


async def test_slots_are_the_only_limit_on_open_requests(lab):
    stack = await lab.stack(capacity=500)
    stack.replica.hold()

    answers = await stack.client("h1").send_many(300)
    http2 = stack.client("h2")
    answers += await http2.send_many(200, chat(), over=await http2.connect())
    await stack.replica.until_open(500)
    stack.replica.release()

    assert await statuses(answers) == [200] * 500


async def test_a_low_limit_on_descriptors_is_raised_at_start(lab):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        stack = await lab.stack()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))

    raised, _ = psutil.Process(stack.frontend.process.pid).rlimit(resource.RLIMIT_NOFILE)
    assert raised >= min(hard, 10_000)
