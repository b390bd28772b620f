"""Limits and keys hold over several frontends, and while their broker is away."""

import asyncio
import time

import pytest

from testbed.client import statuses
from testbed.load import until_in_touch
from testbed.prompts import chat
from testbed.tenants import bearer, signed, start, with_keys

pytestmark = pytest.mark.anyio

PER_MINUTE = 600
TENANTS = with_keys(
    through_1={"requests_per_minute": PER_MINUTE},
    through_3={"requests_per_minute": PER_MINUTE},
    slow={"requests_per_minute": 1, "request_burst": 2},
    few={"max_concurrent": 4},
    narrow={"pools": ["elsewhere"]},
)


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    pools = {"main": {"replicas": [await shared_lab.replica()]}, "elsewhere": {"route_prefix": "/elsewhere"}}
    settings = {"frontend.tenant_header": "x-team", "frontend.gateways": "192.0.2.0/24"}
    return await start(shared_lab, frontends=3, pools=pools, tenants=TENANTS, settings=settings)


@pytest.mark.parametrize("frontends", [1, 3])
async def test_a_rate_admits_its_burst_and_refill_through_any_number_of_frontends(stack, frontends):
    """The bucket refills from the first request to the last refusal. Each is timed from both sides."""
    links = [(client, await client.connect()) for client in stack.clients("h2")[:frontends]]
    headers = signed(f"through_{frontends}")

    async def admitted(count):
        spread = (links[number % frontends] for number in range(count))
        answers = [await client.send(headers=headers, over=connection) for client, connection in spread]
        seen = await statuses(answers)
        assert set(seen) <= {200, 429}
        return seen.count(200)

    before_first, total, after_first = time.monotonic(), await admitted(21), time.monotonic()
    batch = 60
    while (count := await admitted(batch)) == batch:
        total += count
    total += count
    while True:
        before_last, count, after_last = time.monotonic(), await admitted(3), time.monotonic()
        total += count
        if not count:
            break

    least, most = (PER_MINUTE * (1 + s / 60) for s in (before_last - after_first, after_last - before_first))
    assert least - 1 <= total <= most
    assert len(stack.replica.arrivals) == total


async def test_the_cap_on_concurrent_requests_is_fleet_wide(stack):
    stack.replica.hold()
    running = [await client.send(headers=signed("few")) for client in (stack.clients() * 2)[:4]]
    await stack.replica.until_open(4)

    assert (
        await statuses([await client.send(headers=signed("few")) for client in stack.clients()]) == [429] * 3
    )
    stack.replica.release()
    assert await statuses(running) == [200] * 4


async def test_the_gateways_header_counts_for_nothing_from_another_address(stack):
    client = stack.clients()[0]

    assert (await client.post(headers={"x-team": "few"})).status == 401
    assert (await client.post(headers=signed("narrow", x_team="few"))).status == 403


async def test_without_the_broker_keys_are_checked_and_after_it_buckets_are_full(stack):
    async def answers(headers):
        return [(await client.post(headers=headers)).status for client in stack.clients()]

    assert await answers(signed("slow")) == [200, 200, 429]

    stack.broker.process.kill()
    assert await answers(bearer("wrong")) == await answers({}) == [401] * 3
    assert await answers(signed("narrow")) == [403] * 3
    assert await answers(signed("slow")) == [200] * 3

    await stack.lab.restart(stack.broker)
    await until_in_touch(stack)
    assert await answers(signed("slow")) == [200, 200, 429]


async def test_a_request_that_comes_before_the_keys_is_checked_when_they_do(stack):
    relay = await stack.lab.relay(stack.broker.address)
    relay.go_silent()
    client = stack.lab.client((await stack.lab.frontend(relay.address)).url)

    early = [await client.send(chat(), headers=headers) for headers in ({}, signed("few"))]
    await asyncio.sleep(0.1)
    assert stack.replica.arrivals == []
    relay.resume()

    assert await statuses(early) == [401, 200]
    assert "authorization" not in stack.replica.arrivals[0].headers
