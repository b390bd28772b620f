"""A PostgreSQL that is stopped, frozen or emptied."""

import asyncio
import signal

import grpc
import pytest

from capq.broker.store import tables
from testbed.election import until_one_leads
from testbed.lab import Stack
from testbed.outside.etcd import Etcd
from testbed.tenants import signed, with_keys
from testbed.waiting import eventually
from tests.store.support import (
    again,
    end,
    new_key,
    rows,
    send,
    serve,
    status_of,
    trouble,
    until_healed,
    until_stored,
)

pytestmark = pytest.mark.anyio

HEALS = {"stop": "start", "freeze": "thaw"}


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.mark.parametrize("fault", HEALS)
async def test_it_is_away_while_capq_runs_and_stops_and_starts(lab, postgres, url, fault):
    replica = await lab.replica()
    tenants = with_keys(free={}, capped={"budget": {"tokens": 10**9, "per": "month"}})
    lab.configure(pools={"main": {"replicas": [replica]}}, tenants=tenants)
    stack = await serve(
        lab, "--config", lab.config_file, "--store", url, env={"XDG_STATE_HOME": str(lab.directory)}
    )
    keys = [signed("free"), signed("capped"), await new_key(stack.broker, "added"), None]

    async def statuses():
        return [await status_of(stack.client(), each) for each in keys]

    getattr(postgres, fault)()
    assert await statuses() == [200, 200, 200, 401]
    await eventually(lambda: trouble(stack.broker))
    assert await statuses() == [200, 200, 200, 401]
    assert await rows(stack.broker) is None
    with pytest.raises(grpc.RpcError, match="the store cannot be used"):
        await stack.broker.call("ListKeys")
    assert await end(stack.broker.process, signal.SIGTERM) == 0

    stack = await again(stack)
    assert (await stack.broker.status()).store.is_unread
    assert await statuses() == [200, 503, 503, 503]
    getattr(postgres, HEALS[fault])()

    await until_healed(stack.broker)
    await eventually(lambda: status_of(stack.client()), equals=401)
    assert await statuses() == [200, 200, 200, 401]
    await until_stored(stack.broker, 10)


async def test_a_broker_that_is_elected_while_it_is_away_serves_and_catches_up(lab, postgres, url):
    replica = await lab.replica()
    lab.configure(pools={"main": {"replicas": [replica]}}, tenants=with_keys(free={}))
    with Etcd(lab.directory) as etcd:
        arguments = "--config", lab.config_file, "--elect", f"etcd://{etcd.address}/capq", "--store", url
        settings = {"broker.elect_lease": 3600}  # So only a resignation can end it.
        brokers = await asyncio.gather(*(lab.broker(*arguments, settings=settings) for _ in range(2)))
        leader = await until_one_leads(brokers)
        (standby,) = set(brokers) - {leader}
        stack = Stack(lab, leader, [await lab.frontend(f"{leader.address},{standby.address}")], lab.fleet)
        await lab.until_ready(stack)
        client, added = stack.client(), await new_key(leader, "added")

        postgres.stop()
        await send(client, 3, added)
        await eventually(lambda: trouble(standby))
        assert await end(leader.process, signal.SIGTERM) == 0
        await standby.until(recovering=False, sessions=1)
        await send(client, 3, signed("free"))
        assert [await status_of(client, each) for each in (added, None)] == [503, 401]
        postgres.start()

        await until_healed(standby)
        await send(client, 1, added)
        await until_stored(standby, 7)


async def test_a_broker_that_has_never_reached_it_starts_and_stops(lab, postgres, url):
    postgres.freeze()
    process = lab.spawn("broker", "--store", url, "--port", 0, "--admin-port", 0)
    await process.until_logged("cannot be used")

    assert await end(process, signal.SIGTERM) == 0


async def test_an_emptied_database_opens_no_door(lab, postgres, url, folder):
    replica = await lab.replica()
    stack = await serve(lab, replica.url, "--store", url, "--run-dir", folder)
    key = await new_key(stack.broker, "team")

    postgres.run(url, f"DROP TABLE {', '.join(tables.metadata.tables)}")
    await eventually(lambda: trouble(stack.broker))
    assert [await status_of(stack.client(), each) for each in (key, None)] == [200, 401]
    await lab.broker("--store", url)  # It makes the tables anew.

    async def is_lost():
        return "lost its tenants" in await trouble(stack.broker)

    await eventually(is_lost)
    assert await status_of(stack.client()) == 401
    assert await status_of((await again(stack)).client()) == 503
