"""Elected brokers on real etcd and PostgreSQL, of which one is killed again and again under load."""

import asyncio
import itertools
import json
import signal
from collections import Counter

import pytest

from testbed.election import until_one_leads
from testbed.lab import Stack
from testbed.outside.etcd import Etcd
from testbed.prompts import chat
from testbed.tenants import signed, with_keys
from testbed.waiting import eventually
from tests.store.support import new_key, rows

pytestmark = pytest.mark.anyio

REQUESTS, KILLS, USERS = 20_000, 10, 8
SUMS = ("requests", "prompt_tokens", "output_tokens")


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as etcd:
        yield etcd


@pytest.mark.timeout(400)
async def test_the_report_equals_the_replicas_counts_through_a_failover_and_ten_kills(lab, etcd, postgres):
    fleet, counted, numbers = await lab.replicas(2), Counter(), itertools.count()

    def answer(call):
        number, tenant = next(numbers), call.json["messages"][0]["content"]
        used = {"prompt_tokens": 1 + number % 97, "completion_tokens": 1 + number % 13}
        counted.update({(tenant, name): n for name, n in zip(SUMS, (1, *used.values()), strict=True)})
        call.reply(200, json.dumps({"choices": [], "usage": used}).encode())

    fleet.follow(answer)
    tenants = with_keys(configured={"budget": {"tokens": 10**12, "per": "month"}})
    lab.configure(pools={"chat": {"capacity": 2 * USERS, "replicas": fleet}}, tenants=tenants)
    election = "--elect", f"etcd://{etcd.address}/capq", "--store", postgres.new_database()
    settings = {"broker.elect_lease": 2}
    brokers = await asyncio.gather(
        *(lab.broker("--config", lab.config_file, *election, settings=settings) for _ in range(2))
    )
    addresses = ",".join(each.address for each in brokers)
    frontends = await asyncio.gather(*(lab.frontend(addresses) for _ in range(2)))
    stack = Stack(lab, await until_one_leads(brokers), frontends, fleet)
    await lab.until_ready(stack)
    keys = {"configured": signed("configured"), "added": await new_key(stack.broker, "added")}
    statuses, sent, allowed = Counter(), 0, 0

    async def keep_asking(client, tenant):
        nonlocal sent
        connection = await client.connect()
        body = json.dumps(chat() | {"messages": [{"role": "user", "content": tenant}]}).encode()
        while sent < REQUESTS:
            if sent >= allowed:  # The rest is for later rounds, so that each kill comes under load.
                await asyncio.sleep(0.01)
                continue
            sent += 1
            statuses[(await client.post(body, headers=keys[tenant], over=connection)).status] += 1

    async with asyncio.TaskGroup() as users:
        for client, tenant, _ in itertools.product(stack.clients(), keys, range(USERS // 2)):
            users.create_task(keep_asking(client, tenant))
        share = REQUESTS // (KILLS + 2)
        for how in [signal.SIGTERM] + [signal.SIGKILL] * KILLS:
            leader = await until_one_leads(brokers)
            await leader.until(sessions=2)
            allowed += share
            await eventually(lambda: allowed - sent < share // 3, timeout=90)  # noqa: B023
            await lab.restart(leader, how)
        allowed = REQUESTS

    async def reported():
        found = await rows(await until_one_leads(brokers), "tenant") or ()
        return {(row.tenant, name): getattr(row, name) for row in found for name in SUMS}

    assert statuses == {200: REQUESTS}
    assert len(fleet.arrivals) == REQUESTS
    await eventually(reported, equals=dict(counted))
