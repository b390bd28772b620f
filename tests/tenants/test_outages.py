"""A tenant's limits and rights hold while its pool is down."""

import pytest

from testbed.lab import Stack
from testbed.prompts import chat
from testbed.replica import replying
from testbed.tenants import signed, start, until_usage, with_keys

pytestmark = pytest.mark.anyio

UNPROBED = {"health": {"interval": "1h"}}  # Only a request finds out that a replica has stopped.


async def test_the_rate_and_the_usage_hold_on_a_fallback(lab):
    fallback = await lab.replica()
    fallback.script = replying(200, {"choices": [], "usage": {"prompt_tokens": 30, "completion_tokens": 4}})
    pool = {"replicas": [f"http://{lab.port().address}"], "fallback": fallback}
    lab.configure(pools={"main": pool}, tenants=with_keys(team={"requests_per_minute": 2}))
    broker, frontend = await lab.serve("--config", lab.config_file)
    client = lab.client(frontend.url)
    await client.until_body_has("/health", "DOWN")

    answers = [await client.post(headers=signed("team")) for _ in range(10)]

    assert [answer.status for answer in answers] == [200] * 2 + [429] * 8
    assert len(fallback.arrivals) == 2
    await until_usage(Stack(lab, broker, [frontend], lab.fleet), "team", 2, 60, 8)


async def two_pools(lab, **settings):
    first, second = await lab.replicas(2)
    pools = {"first": {"replicas": [first], **settings}, "second": {"replicas": [second]}}
    return await start(lab, pools=pools, tenants=with_keys(narrow={"pools": ["first"]}, wide={}))


async def take_down(stack, replica):
    await replica.stop()
    await stack.client().until_body_has("/health", f"{replica.url} DOWN")


async def test_a_tenant_whose_only_pool_is_down_is_told_so_and_not_that_it_is_forbidden(lab):
    stack = await two_pools(lab, health={"interval": 0.1})
    first, second = stack.fleet
    await take_down(stack, first)

    answer = await stack.client().post(headers=signed("narrow"))

    assert answer.status == 503 and not second.arrivals


async def test_a_tenant_whose_only_pool_is_down_waits_for_it_if_the_pool_says_so(lab):
    stack = await two_pools(lab, health={"interval": 0.1}, when_down="wait")
    first, second = stack.fleet
    await take_down(stack, first)
    answer = await stack.client().send(headers=signed("narrow"))
    await stack.broker.until(waiting=1)

    await first.start()

    assert ((await answer).status, answer.replica) == (200, first.url) and not second.arrivals


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tenant_with_a_second_pool_sees_no_failure(lab, stream):
    stack = await two_pools(lab, **UNPROBED)
    first, second = stack.fleet
    assert (await stack.client().post(headers=signed("wide"))).replica == first.url
    await first.stop()

    answers = [await stack.client().post(chat(stream=stream), headers=signed("wide")) for _ in range(3)]

    assert [(each.status, each.headers.get("x-capq-replica")) for each in answers] == [(200, second.url)] * 3
    assert (await stack.client().post(headers=signed("narrow"))).status in (502, 503)
    assert len(second.arrivals) == 3
