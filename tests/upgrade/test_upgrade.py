"""`--take-over` from the last release, and reloads, under load: nothing is lost, and the cap holds."""

import signal

import pytest

from testbed.node import CAPACITY
from testbed.waiting import eventually
from tests.upgrade.wrk import Wrk

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("role", "workers", "new_workers", "most_open"),
    [
        ("frontend", 2, 2, CAPACITY),
        ("serve", 1, 2, CAPACITY),
        # Its broker restarts. Meanwhile one worker may hold every slot, and the other fills its share.
        ("serve", 2, 1, CAPACITY + CAPACITY // 2),
    ],
)
async def test_nothing_is_lost_under_load(start_node, released, role, workers, new_workers, most_open):
    node = await start_node(role, workers=workers, env=released)
    stack = node.stack
    stack.replica.hold()
    streams = [await stack.open_stream(stack.client(protocol)) for protocol in ("h1", "h2")]

    with Wrk(stack) as wrk:
        await wrk.until_served()
        predecessor = await node.upgrade({"frontend.workers": new_workers})
        for times in (1, 2):
            await wrk.until_served()
            node.process.signal(signal.SIGHUP)
            await node.process.until_logged("Reloaded", times)
        await wrk.until_served()
        for answer, call in streams:
            await answer.until_body_has(call.stream())
            call.answer()
        assert await predecessor.exit_code() == 0
        await wrk.until_served()

    assert wrk.failures == []
    assert [(await answer).is_whole_chat_stream for answer, _ in streams] == [True, True]
    assert CAPACITY <= stack.replica.peak <= most_open
    await stack.broker.until(in_flight=0, waiting=0, sessions=new_workers)


async def test_a_drain_waits_for_the_requests_of_a_released_frontend(start_node, released):
    node = await start_node("frontend", env=released)
    node.stack.replica.hold()
    answer, call = await node.stack.open_stream(node.stack.client())

    async def said():
        return await node.lab.run("node", "drain", "--run-dir", node.run_dir)

    await eventually(said, equals="Draining: 1 requests are open\n")
    call.answer()
    assert (await answer).is_whole_chat_stream
    await eventually(said, equals="Drained\n")
