"""A PostgreSQL that is stopped, frozen or emptied."""

import signal

import grpc
import pytest

from capq.broker.store import tables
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


async def test_a_broker_outlasts_a_crash_of_the_database(lab, postgres, url):
    replica = await lab.replica()
    stack = await serve(lab, replica.url, "--store", url)
    await send(stack.client(), 3)

    postgres.stop()
    await eventually(lambda: trouble(stack.broker))
    await send(stack.client(), 3)
    postgres.start()

    await until_healed(stack.broker)
    await until_stored(stack.broker, 6)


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
    await eventually(lambda: status_of(stack.client()), equals=503)
    assert await status_of((await again(stack)).client()) == 503
