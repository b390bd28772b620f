"""Replicas have gone, and no probe has noticed yet. A request fares as it would once they are down."""

import pytest

from testbed.client import statuses
from testbed.tenants import signed, start, with_keys

pytestmark = pytest.mark.anyio

UNPROBED = {"health": {"interval": "1h", "interval_changing": 0.1, "interval_down": 0.1}}


async def test_it_waits_for_its_last_replica_to_return_and_counts_once(lab):
    replica = await lab.replica()
    pools = {"main": {"replicas": [replica], "when_down": "wait", **UNPROBED}}
    stack = await start(lab, pools=pools, tenants=with_keys(team={"requests_per_minute": 1}))
    await replica.stop()

    answer = await stack.client().send(headers=signed("team"))
    await stack.broker.until_state(replica, "DOWN")
    await stack.broker.until(waiting=1)
    await replica.start()

    assert (await statuses([answer]), len(replica.arrivals)) == ([200], 1)


async def test_the_queue_timer_ends_the_wait_for_a_replica_that_only_its_frontend_cannot_reach(lab):
    replica, closed = await lab.replica(), lab.port()
    pool = {"replicas": [replica], "when_down": "wait", "timeouts": {"queue": 1.5}, "proxy": "environment"}
    lab.configure(pools={"main": pool})
    broker = await lab.broker("--config", lab.config_file, env={"no_proxy": "*", "NO_PROXY": "*"})
    proxy = dict.fromkeys(["http_proxy", "HTTP_PROXY"], f"http://{closed.address}")
    frontend = await lab.frontend(broker.address, env=proxy | {"no_proxy": "", "NO_PROXY": ""})
    await broker.until(recovering=False)
    client = lab.client(frontend.url)
    await client.until_body_has("/health", f"{replica.url} UP")

    answer = await client.post()

    assert (answer.status, replica.arrivals) == (502, [])
    assert b'capq_retries_total{pool="main"}' in (await client.get("/metrics")).body


async def test_it_reaches_the_fallback_past_more_unreachable_replicas_than_retries(lab):
    replicas, fallback = await lab.replicas(3), await lab.replica()
    lab.configure(pools={"main": {"replicas": replicas, "retries": 1, "fallback": fallback, **UNPROBED}})
    stack = await lab.stack_before(replicas, "--config", lab.config_file)
    for replica in replicas:
        await replica.stop()

    answer = await stack.client().post()

    assert (answer.status, answer.replica) == (200, fallback.url)
