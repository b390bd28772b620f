"""A successor that never takes over leaves its predecessor serving."""

import signal

import pytest

from testbed.node import CAPACITY
from tests.upgrade.wrk import Wrk

pytestmark = pytest.mark.anyio

GOES_ON = "this frontend goes on"


async def test_successors_are_killed_or_stopped_under_load_and_a_later_one_takes_over(start_node):
    node = await start_node("frontend")
    stack = node.stack
    no_broker = {"frontend.broker": node.lab.port().address, "frontend.drain_delay": "100ms"}

    with Wrk(stack) as wrk:
        for times, how in enumerate([signal.SIGKILL, signal.SIGTERM], 1):
            successor = node.spawn("--take-over", settings=no_broker)
            await successor.announced("Frontend")
            await wrk.until_served()
            successor.signal(how)
            await node.process.until_logged(GOES_ON, times)
        await node.upgrade()
        await wrk.until_served()

    assert wrk.failures == []
    assert stack.replica.peak == CAPACITY


async def test_the_broker_of_serve_comes_back_with_its_counts_and_its_run_time_changes(start_node):
    node = await start_node()
    stack = node.stack
    stack.replica.hold()
    answer, _ = await stack.open_stream(stack.client())
    await stack.broker.call("SetReplica", url=stack.replica.url, capacity=1)
    successor = node.spawn("--take-over", settings={"broker.session.margin": "1h"})  # so it never grants
    await successor.announced("Broker")

    successor.kill()

    await node.process.until_logged("The recovery window is over")
    assert (await stack.broker.replica(stack.replica)).capacity == 1
    waiter = await stack.client().send()
    await stack.broker.until(in_flight=1, waiting=1)
    stack.replica.release()
    assert (await answer).is_whole_chat_stream
    assert (await waiter).status == 200


async def test_a_successor_that_cannot_start_says_why_and_changes_nothing(start_node):
    node = await start_node()
    taken_port = node.stack.replica.port

    unasked, clashing = node.spawn(), node.spawn("--take-over", "--grpc-port", taken_port)

    assert [await each.exit_code() for each in (unasked, clashing)] == [1, 1]
    assert "--take-over replaces it" in unasked.log
    assert "the port is in use" in clashing.log
    await node.process.until_logged(GOES_ON)
    assert (await node.stack.client().post()).status == 200
