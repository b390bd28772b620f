"""What `capq check` says of replicas that name a device."""

import pytest

from testbed.check_command import check
from testbed.engines import MockSglang, MockVllm
from tests.devices.conftest import sharing

pytestmark = pytest.mark.anyio


async def test_a_sleeper_is_no_fault_and_is_left_as_it_is(lab, engines):
    pair = await engines(MockVllm, MockSglang)
    pair[0].sleep()
    lab.configure(pools={"main": sharing(*pair)})

    result = await check("--config", lab.config_file, "--strict")

    assert result.exit_code == 0, result.output
    assert {job.method for engine in pair for job in (*engine.probes, *engine.requests)} == {"GET"}


async def test_it_names_what_each_lacks(lab, engines):
    no_flag, no_dev_mode, no_backup = every = await engines(MockVllm, MockVllm, MockSglang)
    no_flag.sleep_mode = no_backup.cpu_backup = False
    del no_dev_mode.routes["GET /is_sleeping"]
    plain = await lab.replica()
    lab.configure(pools={"main": sharing(*every, plain)})

    result = await check("--config", lab.config_file)

    assert result.exit_code == 1
    for engine, advice in {
        no_flag: "start it with --enable-sleep-mode",
        no_dev_mode: "start it with VLLM_SERVER_DEV_MODE=1",
        no_backup: "start it with --enable-weights-cpu-backup",
        plain: "capq cannot put this kind of server to sleep",
    }.items():
        assert f"error: {engine.url}: it cannot share its device: {advice}" in result.output


async def test_it_warns_of_a_device_that_only_one_replica_names(lab):
    devices = {"http://a:8000": "gpu-0", "http://b:8000": "gpu-0", "http://c:8000": "gpu0"}
    lab.configure(
        pools={"main": {"replicas": [{"url": url, "device": each} for url, each in devices.items()]}}
    )

    result = await check("--config", lab.config_file, "--offline")

    assert "warning: device gpu0: only" in result.output
    assert "1 warning" in result.output
