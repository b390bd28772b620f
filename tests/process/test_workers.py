"""`--workers N`: several processes on one port, under one broker."""

import signal

import psutil
import pytest

from testbed.client import statuses
from testbed.lab import QUICK_SESSIONS
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

TWO_WORKERS = QUICK_SESSIONS | {"frontend.workers": 2}


async def start(lab, link):
    stack = await lab.stack(capacity=3, link=link, settings=TWO_WORKERS)
    await stack.broker.until(sessions=2)
    return stack


def workers_with_clients(stack):
    """The processes that have accepted a connection on the frontend's port."""
    parent, port = psutil.Process(stack.frontend.process.pid), int(stack.frontend.url.rpartition(":")[2])
    return [
        process
        for process in (parent, *parent.children(recursive=True))
        if any(each.laddr.port == port and each.raddr for each in process.net_connections("tcp"))
    ]


async def test_workers_share_the_port_and_the_cap_and_drain_together(lab, link):
    stack = await start(lab, link)
    stack.replica.hold()

    answers = await stack.client().send_many(40)
    await stack.broker.until(in_flight=3, waiting=37)
    await stack.replica.until_open(3)
    workers = workers_with_clients(stack)
    stack.frontend.process.signal(signal.SIGTERM)
    stack.replica.release()

    assert len(workers) == 2
    assert await statuses(answers) == [200] * 40
    assert stack.replica.peak == 3
    assert await stack.frontend.process.exit_code() == 0
    assert not any(worker.is_running() for worker in workers)


async def test_a_dead_worker_is_replaced_and_its_slots_come_back(lab):
    stack = await start(lab, "embedded")
    client = stack.client()
    stack.replica.hold()
    answers = await client.send_many(40)
    await stack.broker.until(in_flight=3, waiting=37)
    doomed = next(
        worker for worker in workers_with_clients(stack) if worker.pid != stack.frontend.process.pid
    )

    doomed.kill()
    stack.replica.release()

    outcomes = {(await answer.until_over()).status for answer in answers}
    assert outcomes <= {200, None} and 200 in outcomes

    async def count_workers():
        await client.connect()
        return len(workers_with_clients(stack))

    await eventually(lambda: not doomed.is_running())
    await eventually(count_workers, equals=2)
    assert await statuses(await client.send_many(20)) == [200] * 20


async def test_workers_do_not_outlive_a_killed_parent(lab):
    stack = await start(lab, "remote")
    workers = psutil.Process(stack.frontend.process.pid).children()

    stack.frontend.process.signal(signal.SIGKILL)

    await stack.broker.until(sessions=0)
    await eventually(lambda: [worker for worker in workers if is_alive(worker)], equals=[])


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def test_a_second_capq_cannot_take_the_port_of_running_workers(lab):
    stack = await start(lab, "embedded")
    port = stack.frontend.url.rpartition(":")[2]

    second = lab.spawn("frontend", "--broker", stack.broker.address, "--port", port, "--workers", 2)

    assert await second.exit_code() != 0
    assert port in second.log
