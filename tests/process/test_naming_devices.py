"""A replica that is added or registered at run time may name a device."""

import signal

import grpc
import pytest

from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


async def test_commands_name_a_device_and_it_outlives_the_broker(lab, folder):
    added, registered = await lab.replicas(2)
    lab.configure(pools={"main": {"discovery": {"registration": True}}})
    broker = await lab.broker("--config", lab.config_file, "--run-dir", folder)

    async def devices():
        return {url: each.turn.device for url, each in (await broker.replicas()).items()}

    lab.spawn("replica", "register", registered.url, "--device", "gpu1", "--broker", broker.address)
    await lab.run("replica", "add", added.url, "--device", "gpu0", "--broker", broker.address)
    await eventually(devices, equals={added.url: "gpu0", registered.url: "gpu1"})

    for method, fields in (("SetReplica", {}), ("RegisterReplica", {"device": "gpu0"})):
        with pytest.raises(grpc.RpcError, match="with no `role`"):
            await broker.call(method, url=added.url, role="decode", **fields)
    await lab.restart(broker, signal.SIGKILL)
    assert (await devices())[added.url] == "gpu0"

    await broker.call("SetReplica", url=added.url, device="")
    assert (await devices())[added.url] == ""
