"""A worker that stops, or whose folder has gone, is replaced by one that works."""

import shutil

import psutil
import pytest

from capq.process import listening
from testbed.client import statuses
from testbed.lab import QUICK_SESSIONS
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


async def start(lab, folder):
    stack = await lab.stack(settings=QUICK_SESSIONS | {"frontend.workers": 2}, env={"TMPDIR": str(folder)})
    await stack.broker.until(sessions=2)
    return stack, psutil.Process(stack.frontend.process.pid).children()


async def test_a_stopped_worker_is_replaced_and_its_backlog_is_served(lab, folder):
    stack, (stopped, other) = await start(lab, folder)

    stopped.suspend()

    assert await statuses(await stack.client().send_many(30)) == [200] * 30
    await eventually(lambda: not stopped.is_running())
    assert other.is_running()


async def test_a_replacement_works_after_the_temporary_folder_is_deleted(lab, folder):
    stack, workers = await start(lab, folder)

    for each in folder.iterdir():
        shutil.rmtree(each.rename(lab.directory / "deleted"))
    workers[0].kill()

    assert await statuses(await stack.client().send_many(30)) == [200] * 30
    await stack.client().until_body_has("/metrics", "capq_frontend_workers_in_touch 2")


async def test_a_run_dir_that_was_deleted_works_again(lab, folder):
    run_dir = folder / "run"
    await lab.stack(settings={"frontend.run_dir": run_dir})

    run_dir.rename(folder / "deleted")

    await eventually(lambda: all((run_dir / name).exists() for name in ("control", "changes.json")))
    await lab.run("node", "drain", "--run-dir", run_dir)


def test_workers_share_one_socket_where_the_kernel_would_not_spread_connections(monkeypatch):
    monkeypatch.setattr(listening, "KERNEL_SPREADS", False)

    sockets = listening.listen("127.0.0.1", 0, "--port", copies=4)

    for each in sockets:
        each.close()
    assert len(sockets) == 1
