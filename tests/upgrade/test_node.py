"""`capq node drain` and `undrain`, and what a node keeps over reloads and upgrades."""

import signal

import pytest

from testbed.replica import replying
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

DRAINED = (503, "This node is being drained.")


async def readiness(client):
    return {
        (answer.status, answer.text)
        for answer in [await client.get(f"/-/{p}") for p in ("healthz", "routes")]
    }


async def report_of_a_second_drain(node, *arguments):
    """It does not wait, and answers only once a drain that waits has had its first chance to end."""
    second = node.command("drain", *arguments)
    assert await second.exit_code() == 0
    return second.output


async def test_a_drain_waits_for_a_predecessors_requests_too(start_node):
    node = await start_node()
    stack, client = node.stack, node.stack.client()
    stack.replica.hold()
    answer, call = await stack.open_stream(client)
    await node.upgrade()

    drain = node.command("drain", "--wait")
    await eventually(lambda: readiness(client), equals={DRAINED})
    assert await report_of_a_second_drain(node) == "Draining: 1 requests are open\n"
    assert drain.running
    call.answer()

    assert (await answer).is_whole_chat_stream
    assert (await drain.exit_code(), drain.output) == (0, "Drained\n")


async def test_a_drain_serves_for_its_shortest_period_until_it_is_undone(start_node):
    node = await start_node()
    client = node.stack.client()

    drain = node.command("drain", "--wait", "--at-least", 3600)
    await eventually(lambda: readiness(client), equals={DRAINED})
    assert (await client.post()).status == 200
    assert (await report_of_a_second_drain(node, "--at-least", 3600)).startswith("Draining: ")
    assert await node.command("undrain").exit_code() == 0

    await client.until_status("/-/healthz", 200)
    assert await drain.exit_code() == 1
    assert "undrained" in drain.log


async def test_the_hard_stop_bounds_a_drain(start_node):
    node = await start_node(settings={"frontend.drain_timeout": "300ms"})
    stack, client = node.stack, node.stack.client()
    stack.replica.hold()
    answer, _ = await stack.open_stream(client)

    assert await node.command("drain", "--wait").exit_code() == 0

    assert (await answer.until_over()).cut
    assert (await client.post()).status == 503
    assert node.process.running


async def test_a_drain_needs_a_running_frontend(lab, run_dir):
    drain = lab.spawn("node", "drain", "--run-dir", run_dir)

    assert await drain.exit_code() == 1
    assert "no frontend runs" in drain.log


async def test_a_replica_that_fails_its_work_stays_out_over_a_reload_and_an_upgrade(start_node):
    node = await start_node(
        replicas=2, settings={"defaults.health.eject_after": 1, "defaults.health.eject_for": "1h"}
    )
    stack, client, (broken, sound) = node.stack, node.stack.client(), node.stack.fleet
    broken.script = replying(500)

    async def state_after_a_request():
        await client.post()
        return await stack.broker.state_of(broken)

    await eventually(state_after_a_request, equals="EJECTED")

    node.process.signal(signal.SIGHUP)
    await node.process.until_logged("Reloaded")
    await node.upgrade()

    await stack.broker.until_state(broken, "EJECTED")
    assert {(await client.post()).replica for _ in range(6)} == {sound.url}
