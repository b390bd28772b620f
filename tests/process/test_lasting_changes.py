"""With a run dir, run-time changes outlive the broker."""

import base64
import json
import signal
from pathlib import Path

import grpc
import pytest

from capq.broker.changes import record
from capq.broker.overlay import Overlay
from capq.config.schema import Config
from capq.v1.session_pb2 import REPLICA_STATE_DRAINED
from testbed.node import Node
from testbed.outside.etcd import Etcd
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

# What capq 0.1.0 stored in etcd, over RELEASED_POOLS. Never edit either.
RELEASED = Path(__file__).with_name("changes-0.1.0.json").read_bytes()
RELEASED_POOLS = {
    "chat": {
        "protocol": "none",
        "capacity": 4,
        "replicas": ["mock://a", "mock://b"],
        "timeouts": {"queue": 10},
    },
    "old": {"protocol": "none", "replicas": ["mock://d"]},
}


async def summary(broker):
    pools = (await broker.status()).pools
    return {
        pool.name: {each.url: (each.capacity, each.state == REPLICA_STATE_DRAINED) for each in pool.replicas}
        for pool in pools
    }


async def test_changes_outlive_a_kill(lab, folder):
    listed, added = await lab.replicas(2)
    broker = await lab.broker(listed.url, "--capacity", 2, "--run-dir", folder)
    await broker.call("SetReplica", url=listed.url, drained=True)
    await broker.call("SetReplica", url=added.url, capacity=5)

    await lab.restart(broker, signal.SIGKILL)

    assert await summary(broker) == {"default": {listed.url: (2, True), added.url: (5, False)}}
    assert (folder / "changes.json").stat().st_mode & 0o077 == 0


async def test_a_drain_outlives_a_take_over(lab, folder):
    node = Node(lab, folder, "serve", 1, {})
    await node.start(2)
    drained, other = node.stack.fleet
    await node.stack.broker.call("SetReplica", url=drained.url, drained=True)

    await (await node.upgrade()).exit_code()

    assert await node.stack.broker.state_of(drained) == "DRAINED"
    assert {(await node.stack.client().post()).replica for _ in range(8)} == {other.url}


async def test_a_record_that_cannot_be_read_is_never_overwritten(lab, folder):
    replica = await lab.replica()
    (folder / "changes.json").write_text('{"version": 2}')
    broker = await lab.broker(replica.url, "--run-dir", folder)

    with pytest.raises(grpc.RpcError, match="format 2"):
        await broker.call("SetReplica", url=replica.url, drained=True)

    assert (folder / "changes.json").read_text() == '{"version": 2}'


@pytest.mark.parametrize("store", ["etcd", "run dir"])
async def test_what_the_first_release_stored_opens_whole(lab, folder, store):
    lab.configure(pools=RELEASED_POOLS)
    with Etcd(lab.directory) as etcd:
        key, value = (base64.b64encode(each).decode() for each in (b"capq/changes", RELEASED))
        etcd.call("kv/put", key=key, value=value)
        (folder / "changes.json").write_bytes(RELEASED)
        place = ("--elect", f"etcd://{etcd.address}/capq") if store == "etcd" else ("--run-dir", folder)
        broker = await lab.broker("--config", lab.config_file, *place)

        await eventually(
            lambda: summary(broker),
            equals={"chat": {"mock://a": (8, True), "mock://c": (2, False)}, "new": {"mock://d": (3, False)}},
        )


def test_no_setting_that_the_first_release_stored_is_lost():
    overlay = Overlay(Config.model_validate({"pools": RELEASED_POOLS}))

    assert record.restore(RELEASED, overlay) == []
    assert json.loads(record.encode(overlay)) == json.loads(RELEASED)
