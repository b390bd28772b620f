"""More clients than there is room for: the surplus is refused, fairly, and no replica is blamed."""

import asyncio

import psutil
import pytest

from testbed.certificates import Authority
from testbed.connections import Http1Connection
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

QUICK_PROBES = {"defaults.health.interval": 0.1, "defaults.health.fall": 1}


def limit_files(process, count):
    process = psutil.Process(process.pid)
    process.rlimit(psutil.RLIMIT_NOFILE, (count, process.rlimit(psutil.RLIMIT_NOFILE)[1]))


async def connect(url, source, tls=None):
    port = int(url.rpartition(":")[2])
    _, connection = await asyncio.get_running_loop().create_connection(
        lambda: Http1Connection("capq"), "127.0.0.1", port, local_addr=(source, 0), ssl=tls
    )
    return connection


async def test_the_surplus_of_a_low_limit_is_refused_and_the_rest_are_served(lab):
    stack = await lab.stack(capacity=500, settings=QUICK_PROBES | {"defaults.health.slow_start": 0})
    client = stack.client()
    limit_files(stack.frontend.process, 256)
    await stack.replica.until_probed(10)  # The worker has seen the new limit by then.
    stack.replica.hold()

    answers = await client.send_many(400)
    await eventually(lambda: len(stack.replica.open) + sum(a.connection.closed for a in answers), equals=400)
    served = len(stack.replica.open)
    stack.replica.release()

    statuses = [(await answer.until_over()).status for answer in answers]
    assert statuses.count(200) == served > 50
    assert 503 in statuses and set(statuses) <= {200, 503, None}
    assert "down" not in stack.frontend.process.log.lower()


async def test_without_any_descriptor_it_blames_itself(lab):
    stack = await lab.stack(2, settings=QUICK_PROBES)
    client = stack.client()
    connection = await client.connect()
    await client.get("/-/live", over=connection)

    limit_files(stack.frontend.process, 3)
    for _ in range(20):
        answer = await client.post(over=connection)
        assert (answer.status, "open files" in answer.error) == (503, True)
        await asyncio.sleep(0.05)  # Probes fail meanwhile.
    health = await client.get("/health", over=connection)
    limit_files(stack.frontend.process, 1024)

    assert health.text.count(" UP") == 2
    assert (await client.post(over=connection)).status == 200


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "busy"])
async def test_one_address_cannot_keep_the_others_out(lab, is_busy):
    stack = await lab.stack(settings={"frontend.limits.connections": 6})
    client, url = stack.client(), stack.frontend.url
    stack.replica.hold()
    flood = [await connect(url, "127.0.0.2") for _ in range(20)]
    for connection in flood if is_busy else ():
        await client.send(over=connection)

    others = [await client.connect() for _ in range(3)]

    assert [(await client.get("/v1/models", over=each)).status for each in others] == [200] * 3
    flood.append(await connect(url, "127.0.0.2"))
    assert (await client.get("/v1/models", over=flood[-1])).status == 503
    for connection in flood:
        connection.close()


async def test_handshakes_that_never_end_count_too(lab):
    authority, replica = Authority(lab.directory), await lab.replica()
    settings = {f"frontend.tls.{key}": file for key, file in authority.issue("capq.test").items()}
    broker, frontend = await lab.serve(replica.url, settings=settings | {"frontend.timeouts.head": 600})
    limit_files(frontend.process, 256)
    await broker.until_state(replica, "UP")
    await replica.until_probed(3)
    flood = [await connect(frontend.url, "127.0.0.2") for _ in range(400)]
    await eventually(lambda: sum(not each.closed for each in flood) <= 64)

    other = await connect(frontend.url, "127.0.0.1", authority.client_context())

    assert (await lab.client(frontend.url).post(over=other)).status == 200
    for connection in (*flood, other):
        connection.close()
