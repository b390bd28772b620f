"""What the tests of processes with a store share."""

import grpc

from capq.v1.usage_pb2 import UsageQuery
from testbed.lab import QUICK_SESSIONS, Frontend, Stack
from testbed.tenants import bearer
from testbed.waiting import eventually

EVER = 1  # As a query's start, so that no test depends on the month in which it runs.


async def serve(lab, *arguments, port=None, env=None):
    """Starts `capq serve` before the lab's replicas, and waits until it serves them."""
    ports = "--port", 0, "--broker-port", (port or lab.port()).number, "--admin-port", 0
    return await _ready(lab, lab.spawn("serve", *arguments, *ports, settings=QUICK_SESSIONS, env=env))


async def end(process, how=None):
    process.signal(how) if how else process.kill()
    return await process.exit_code()


async def again(stack):
    """Kills `capq serve` with its workers if it still runs, and starts it as before."""
    (process := stack.broker.process).kill()
    return await _ready(stack.lab, stack.lab.spawn(*process.arguments, env=process.env))


async def _ready(lab, process):
    broker = await lab.broker_in(process)
    stack = Stack(lab, broker, [Frontend(process, await process.announced("Frontend"))], lab.fleet)
    await broker.until(recovering=False)
    await stack.client().until_status("/-/healthz", 200)
    await stack.client().until_body_has("/health", " UP")
    return stack


async def new_key(broker, tenant):
    """Adds a tenant at run time, and gives the headers of its requests."""
    await broker.call("SetTenant", name=tenant)
    return bearer((await broker.call("CreateKey", tenant=tenant)).secret)


async def send(client, count, headers=None):
    __tracebackhide__ = True
    assert [(await client.post(headers=headers)).status for _ in range(count)] == [200] * count


async def status_of(client, headers=None):
    return (await client.post(headers=headers)).status


async def rows(broker, *group_by):
    """Gives None while the broker cannot make a report."""
    try:
        return (await broker.call("GetUsage", query=UsageQuery(start=EVER, group_by=group_by))).table.rows
    except grpc.RpcError as error:
        if error.code() is not grpc.StatusCode.UNAVAILABLE:
            raise
        return None


async def until_stored(broker, requests):
    __tracebackhide__ = True

    async def stored():
        return None if (found := await rows(broker)) is None else sum(row.requests for row in found)

    await eventually(stored, equals=requests)


async def trouble(broker):
    return (await broker.status()).store.trouble


async def until_healed(broker):
    __tracebackhide__ = True
    await eventually(lambda: trouble(broker), equals="")


def spooled(folder):
    return list(folder.glob("**/usage.json"))
