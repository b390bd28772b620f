"""Requests are served while nobody reads what capq writes."""

import contextlib
import os
import signal

import pytest

from testbed.prompts import chat, prose
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


def fill(descriptor):
    os.set_blocking(descriptor, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(descriptor, b"\n")
    os.set_blocking(descriptor, True)


@pytest.mark.parametrize("workers", [1, 2])
async def test_full_pipes_stop_no_request_and_no_exit(lab, launch, folder, workers):
    replica, port, pipe = await lab.replica(), lab.port(), folder / "pipe"
    os.mkfifo(pipe)
    lab.configure(pools={"chat": {"replicas": [replica]}})
    arguments = ["--port", port.number, "--broker-port", 0, "--admin-port", 0, "--workers", workers]
    arguments += ["--access-log", "-", "--record-trace", pipe, "--config", lab.config_file]
    client = lab.client(f"http://{port.address}")

    async def status():
        with contextlib.suppress(ConnectionError):
            return (await client.post(chat(prose(4096)))).status

    with pipe.open("r+b", buffering=0) as full:
        fill(full.fileno())
        process = launch("serve", *arguments, stdout=full, stderr=full)
        await eventually(status, equals=200, timeout=60)
        process.send_signal(signal.SIGHUP)

        assert [await status() for _ in range(50)] == [200] * 50
        process.terminate()
        await eventually(process.poll, equals=0, timeout=60)


async def test_a_run_dir_that_hangs_stops_no_request(lab, folder):
    stack = await lab.stack(settings={"frontend.run_dir": folder})

    def hang():
        with contextlib.suppress(FileExistsError):
            os.mkfifo(folder / f"{stack.frontend.process.pid}.draft")
            return True

    await eventually(hang)
    scrape = await stack.client().send(b"", path="/metrics", method="GET")

    assert [(await stack.client().post()).status for _ in range(20)] == [200] * 20
    assert scrape.status is None
