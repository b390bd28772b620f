"""A known engine's control routes are shut, with or without keys, unless its pool opens them."""

import pytest

from testbed.posing import posing_as
from testbed.prompts import CHAT, RESPONSES, chat
from testbed.tenants import signed, start, with_keys

pytestmark = pytest.mark.anyio

SHUT = {
    "vllm": ["POST /pause", "POST /sleep?level=2", "POST /v1/load_lora_adapter", "GET /server_info"],
    "sglang": ["GET /flush_cache", "POST /update_weights_from_disk", "POST /abort_request"],
    "ollama": ["DELETE /api/delete", "POST /api/pull", "POST /api/create", "POST /api/tags"],
    "llama.cpp": ["POST /props", "POST /slots/0?action=erase", "POST /lora-adapters", "GET /slots"],
}
OPEN = {
    "vllm": ["POST /tokenize", "POST /invocations", "POST /v1/chat/completions/batch", "GET /load"],
    "sglang": ["POST /generate", "POST /encode", "GET /model_info"],
    "ollama": ["POST /api/chat", "POST /api/show", "POST /api/embed"],
    "llama.cpp": ["POST /completion", "POST /apply-template", "GET /lora-adapters"],
}


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    pools = {
        name.removesuffix(".cpp"): {
            "replicas": [await posing_as(shared_lab, name)],
            "route_prefix": f"/{name}",
        }
        for name in SHUT
    }
    pools |= {
        "root": {"replicas": [await posing_as(shared_lab, "vllm")], "allow_paths": ["/resume"]},
        "plain": {"replicas": [await shared_lab.replica()], "route_prefix": "/plain"},
        "trusting": {
            "replicas": [await posing_as(shared_lab, "vllm")],
            "route_prefix": "/trusting",
            "trust_clients": True,
        },
    }
    return await shared_lab.stack(pools=pools, link="remote")


async def status(client, line, prefix=""):
    method, path = line.split()
    return (await client.get(prefix + path, method)).status


@pytest.mark.parametrize("engine", SHUT)
async def test_each_engines_own_are_shut_and_its_inference_is_not(stack, client, engine):
    assert {await status(client, line, f"/{engine}") for line in SHUT[engine]} == {403}
    assert stack.fleet.arrivals == []
    assert {await status(client, line, f"/{engine}") for line in OPEN[engine]} == {200}


@pytest.mark.parametrize(
    "line",
    [
        *(f"{method} /pause" for method in ("GET", "HEAD", "PUT", "OPTIONS")),
        *(f"POST {path}" for path in ("/pause/", "//pause", "/%70ause", "/PAUSE", "/not-known-yet")),
        *(f"POST /pause{joint}{CHAT}" for joint in ("", "?", ";", "%3F")),
        f"POST {CHAT}/../../../pause",
        "POST /resume/../pause",
        "POST /resume/%2e%2e/pause",
        "POST /v1/responses/..%2f..%2fpause",
        "GET /v1/responses",
    ],
)
async def test_no_spelling_gets_through(stack, client, line):
    assert (await status(client, line), stack.fleet.arrivals) == (403, [])


async def test_the_refusal_names_the_way_out(client):
    assert "allow_paths of pool 'root'" in (await client.get("/pause", "POST")).error


@pytest.mark.parametrize("path", ["/resume", "/plain/pause", "/trusting/pause"])
async def test_a_listed_path_a_plain_service_and_a_trusting_pool_are_open(client, path):
    assert await status(client, f"POST {path}") == 200


async def test_the_affinity_proxys_mode_stays_open(lab):
    replica = await posing_as(lab, "vllm")
    _, frontend = await lab.serve("--host", "127.0.0.1", env={"UPSTREAMS": replica.url})

    assert await status(lab.client(frontend.url), "POST /pause") == 200


async def test_a_request_that_waited_for_the_engine_to_start_is_shut_out_too(lab):
    replica = await posing_as(lab, "vllm")
    await replica.stop()
    broker, frontend = await lab.serve(replica.url, settings={"defaults.when_down": "wait"})
    await broker.until_state(replica, "DOWN")
    answer = await lab.client(frontend.url).send(b"", path="/pause")
    await broker.until(waiting=1)

    await replica.start()

    assert ((await answer).status, replica.arrivals) == (403, [])


@pytest.mark.parametrize("opened", ["/", "/v1"])
async def test_an_open_prefix_is_no_way_round_the_checks_of_a_known_route(lab, opened):
    pools = {"main": {"replicas": [await posing_as(lab, "vllm")], "allow_paths": [opened]}}
    stack = await start(lab, pools=pools, tenants=with_keys(team={}))
    paths = ["/v1/%63hat/completions", "/v1/chat%2Fcompletions", "/v1//completions", "/invoc%61tions"]

    for path in (*paths, f"{RESPONSES}/resp%5f1"):
        assert (await stack.client().post(chat(), path=path, headers=signed("team"))).status == 403, path
    assert (await stack.client().get("/v1/my%20file", headers=signed("team"))).status == 200
