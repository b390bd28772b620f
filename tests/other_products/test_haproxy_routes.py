"""The routes, readiness and metrics that Ray Serve's HAProxy has."""

import json

import aiohttp
import pytest
from prometheus_client.parser import text_string_to_metric_families

from testbed.client import statuses
from testbed.lab import Stack
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def settings():
    return {"frontend.root_path": "/serve", "frontend.limits.stream_window": "256KiB"}


async def readiness(client):
    """What `/-/healthz` and `/-/routes` say."""
    return [
        (answer.status, answer.text)
        for answer in [await client.get(f"/-/{p}") for p in ("healthz", "routes")]
    ]


async def samples(url):
    async with aiohttp.ClientSession() as http:
        families = text_string_to_metric_families(await (await http.get(url)).text())
    return {(each.name, *each.labels.values()): each.value for one in families for each in one.samples}


async def start_empty(lab):
    lab.configure(pools={})
    broker, frontend = await lab.serve("--config", lab.config_file)
    return Stack(lab, broker, [frontend], lab.fleet)


async def test_readiness_says_what_is_missing_and_stays_once_a_replica_was_seen(lab):
    stack, replica = await start_empty(lab), await lab.replica()
    client = stack.client()
    assert await readiness(client) == [(503, "Route table is not populated yet.")] * 2

    await stack.broker.call("SetPool", name="app", route_prefix="/app")
    assert await readiness(client) == [(503, "No replicas are available yet.")] * 2

    await stack.broker.call("SetReplica", url=replica.url)
    await eventually(lambda: readiness(client), equals=[(200, "success"), (200, '{"/app":"app"}')])

    await stack.broker.call("RemoveReplica", url=replica.url)
    assert await readiness(client) == [(200, "success"), (200, '{"/app":"app"}')]


async def test_a_fallback_is_enough_to_be_ready(lab):
    stack, fallback = await start_empty(lab), await lab.replica()

    await stack.broker.call("SetPool", name="app", settings_json=json.dumps({"fallback": fallback.url}))

    assert await readiness(stack.client()) == [(200, "success"), (200, '{"/":"app"}')]


async def test_the_root_path_comes_before_every_route(client, add_pool, replica):
    await add_pool(replicas=[replica], route_prefix="/app")

    answer = await client.get("/serve/app/items?page=2")

    assert answer.status == 200
    assert [call.target for call in replica.arrivals] == ["/serve/app/items?page=2"]
    assert await client.status_of("/serve/-/healthz") == await client.status_of("/-/healthz") == 200
    assert await client.status_of("/served/app") == await client.status_of("/serve/apple") == 404


async def test_an_unknown_path_points_to_the_route_table(client, add_pool, replica):
    await add_pool(replicas=[replica], route_prefix="/app")

    answer = await client.get("/elsewhere")

    assert answer.status == 404
    assert "/-/routes" in answer.error


async def test_a_burst_of_updates_ends_at_the_last_and_disturbs_no_stream(stack, add_pool, replica):
    await add_pool(replicas=[replica])
    replica.hold()
    client = stack.client()
    answer, call = await stack.open_stream(client)

    for number in range(1, 31):
        await stack.broker.call("SetPool", name="main", route_prefix=f"/{number}")
    call.answer()

    assert (await answer).is_whole_chat_stream
    assert (await client.get("/-/routes")).json == {"/30": "main"}


@pytest.mark.parametrize("name", ['a "b" \\ {c} #d', "line\nbreak", "模型/$HOME ${X} %s"])
async def test_any_text_is_safe_as_a_name(stack, add_pool, replica, name):
    await add_pool(name, replicas=[{"url": replica, "name": name.replace("$", "")}])
    client = stack.client()

    assert (await client.post()).status == 200
    assert (await client.get("/-/routes")).json == {"/": name}
    assert (await samples(f"{stack.frontend.url}/metrics"))["capq_requests_total", name, "200"] == 1


async def test_metrics_have_each_replicas_load_and_each_routes_queue_errors_and_latency(
    stack, add_pool, replica
):
    await add_pool("counted", replicas=[replica], capacity=1, max_waiting=2)
    replica.hold()
    client = stack.client()
    answers = await client.send_many(3)
    await stack.broker.until(in_flight=1, waiting=2)
    assert (await client.post()).status == 503

    busy = await samples(await stack.broker.process.announced("Metrics"))
    replica.release()
    assert await statuses(answers) == [200] * 3
    done = await samples(f"{stack.frontend.url}/metrics")

    assert (busy["capq_replica_in_flight", replica.url], busy["capq_pool_waiting", "counted"]) == (1, 2)
    assert done["capq_requests_total", "counted", "200"] == 3
    assert done["capq_errors_total", "queue_full", "counted"] == 1
    assert done["capq_request_duration_seconds_count", "counted"] == 4


async def test_the_http2_window_is_the_configured_one(stack):
    client = stack.client("h2")
    connection = await client.connect()

    await client.get("/-/live", over=connection)

    assert connection.h2.remote_settings.initial_window_size == 256 << 10
