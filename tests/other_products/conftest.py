"""A module shares one `capq serve` that starts empty, and each test adds the pools that it needs."""

import json

import pytest

from testbed.lab import Stack
from testbed.waiting import eventually

QUICK_PROBES = {"defaults.health.interval": "100ms", "defaults.health.slow_start": 0}


@pytest.fixture(scope="module")
def settings():
    return {}


@pytest.fixture(scope="module")
def environment():
    return {}


@pytest.fixture(scope="module")
async def shared_stack(shared_lab, settings, environment):
    shared_lab.configure(pools={})
    broker, frontend = await shared_lab.serve(
        "--config", shared_lab.config_file, settings=QUICK_PROBES | settings, env=environment
    )
    return Stack(shared_lab, broker, [frontend], shared_lab.fleet)


@pytest.fixture
async def add_pool(stack):
    """Takes a pool's keys, where a server may stand for its URL. Returns once its replicas are up."""
    names = set()

    async def add_pool(name="main", **keys):
        settings_json = json.dumps(keys, default=lambda server: server.url)
        await stack.broker.call("SetPool", name=name, settings_json=settings_json)
        names.add(name)

        async def count_up():
            return len([each for each in (await stack.broker.pool(name)).replicas if each.limit])

        await eventually(count_up, equals=len(keys.get("replicas", ())))

    yield add_pool
    for name in names:
        await stack.broker.call("RemovePool", name=name)


@pytest.fixture
async def replica(stack):
    return await stack.lab.replica()
