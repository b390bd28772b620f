"""Usage outlives the frontend that has it, and is counted once."""

import shutil
import signal
import time

import msgspec
import pytest

from testbed.lab import Stack
from testbed.load import until_shares_known
from testbed.node import Node
from testbed.waiting import eventually
from tests.store.support import end, new_key, send, spooled, status_of, until_stored

pytestmark = pytest.mark.anyio


def requests_kept_in(folder, since):
    saved = [msgspec.json.decode(each.read_bytes()) for each in spooled(folder)]
    return sum(line["requests"] for each in saved for line in each["reports"] if line["ended_at"] > since)


@pytest.mark.parametrize("workers", [1, 2])
async def test_keys_and_usage_outlive_a_take_over_with_requests_under_way(lab, folder, workers):
    node = Node(lab, folder, "serve", workers, {})
    await node.start(1)
    stack, key = node.stack, await new_key(node.stack.broker, "team")
    await send(stack.client(), 10, key)
    stack.fleet.hold()
    running, _ = await stack.open_stream(stack.client(), headers=key)

    predecessor = await node.upgrade()
    stack.fleet.release()

    assert ((await running).status, await predecessor.exit_code()) == (200, 0)
    await send(stack.client(), 10, key)
    assert await status_of(stack.client()) == 401
    await until_stored(stack.broker, 21)
    await send(stack.client(), 5, key)
    assert await end(node.process, signal.SIGTERM) == 0
    assert spooled(folder) == []
    await until_stored(await lab.broker("--run-dir", folder), 26)


@pytest.mark.parametrize("how", [signal.SIGTERM, None], ids=["drained", "killed"])
async def test_what_a_frontend_left_while_the_broker_was_away_is_sent_once(lab, how):
    home, copy = lab.directory / "frontend", lab.directory / "copy"
    replica, port = await lab.replica(), lab.port()
    broker = await lab.broker(replica.url, port=port, env={"XDG_STATE_HOME": str(lab.directory)})
    frontend = await lab.frontend(port.address, env={"XDG_STATE_HOME": str(home)})
    stack = Stack(lab, broker, [frontend], lab.fleet)
    await lab.until_ready(stack)
    await until_shares_known(stack)
    await send(stack.client(), 4)
    await end(broker.process)
    killed_at = time.time()
    await send(stack.client(), 7)
    if not how:
        await eventually(lambda: requests_kept_in(home, killed_at) >= 7)
    await end(frontend.process, how)
    shutil.copytree(home, copy)

    await lab.restart(broker)
    for each in (home, copy):  # The copy stands for a successor that was killed before it could delete.
        assert spooled(each)
        successor = await lab.frontend(port.address, env={"XDG_STATE_HOME": str(each)})
        await successor.process.until_logged("Sent the usage")
        assert spooled(each) == []
        await until_stored(broker, 12)


async def test_a_file_that_cannot_be_read_is_named_and_left_alone(lab, folder):
    for name, text in {"damaged": '{"version":', "newer": '{"version":2,"reports":[]}'}.items():
        (folder / "usage" / name).mkdir(parents=True)
        (folder / "usage" / name / "usage.json").write_text(text)
    node = Node(lab, folder, "serve", 1, {})
    await node.start(1)

    await node.process.until_logged("is left alone", times=2)

    await send(node.stack.client(), 1)
    assert len(spooled(folder)) == 2
