"""Which pool and which replicas a request may go to: by path, and then by model."""

import pytest

from testbed.client import statuses
from testbed.prompts import MESSAGES, chat
from testbed.replica import stay_silent
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

QUICK_PROBES = {"defaults.health.interval": "100ms", "defaults.health.models_interval": "100ms"}


@pytest.fixture(scope="module")
async def replicas(lab_for_link):
    models = {
        "short": [{"id": "llama", "max_model_len": 4096, "owned_by": "us"}],
        "long": [{"id": "llama", "max_model_len": 8192, "owned_by": "us"}, {"id": "qwen", "root": "/qwen"}],
        "ranker": [],
        "fine_ranker": [],
    }
    replicas = {name: await lab_for_link.replica(models=listed) for name, listed in models.items()}
    return replicas | {"keyed": await lab_for_link.replica(models=["embedder"], api_key="replica-key")}


@pytest.fixture(scope="module")
async def shared_stack(lab_for_link, link, replicas):
    pools = {
        "chat": {"replicas": [replicas["long"], replicas["short"]], "capacity": 2},
        "embed": {"replicas": [replicas["keyed"]], "api_key": "replica-key", "allow_paths": ["/custom"]},
        "rank": {"replicas": [replicas["ranker"]], "route_prefix": "/rank"},
        "fine": {"replicas": [replicas["fine_ranker"]], "route_prefix": "/rank/fine"},
    }
    return await lab_for_link.stack(pools=pools, link=link)


async def listed_models(client):
    return {model["id"]: model for model in (await client.get("/v1/models")).json["data"]}


async def until_listed(client, *names):
    async def listed():
        return set(await listed_models(client))

    await eventually(listed, equals=set(names))


async def test_the_model_list_is_the_union_with_extra_fields_and_the_smallest_length(client):
    answer = await client.get("/v1/models")

    assert answer.json["object"] == "list"
    assert sorted(model["id"] for model in answer.json["data"]) == ["embedder", "llama", "qwen"]
    models = await listed_models(client)
    assert models["llama"].items() >= {"max_model_len": 4096, "owned_by": "us"}.items()
    assert models["qwen"]["root"] == "/qwen"


async def test_a_request_goes_only_to_replicas_that_list_its_model(client, replicas):
    async def reached(model):
        return {(await client.post(chat(model=model))).replica for _ in range(8)}

    assert await reached("qwen") == {replicas["long"].url}
    assert await reached("embedder") == {replicas["keyed"].url}
    assert await reached("llama") == {replicas["long"].url, replicas["short"].url}


async def test_an_unknown_model_is_a_404_where_there_are_several_pools(stack, client):
    openai_style = await client.post(chat(model="unheard-of"))
    anthropic_style = await client.post(chat(model="unheard-of"), path=MESSAGES)

    assert openai_style.status == anthropic_style.status == 404
    assert "unheard-of" in openai_style.error
    assert anthropic_style.json["type"] == "error"
    assert stack.fleet.arrivals == []


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("/rank", "ranker"),
        ("/rank/?top=3", "ranker"),
        ("/rank/finest", "ranker"),
        ("/rank/fine", "fine_ranker"),
        ("/rank/fine/v2?top=3", "fine_ranker"),
    ],
)
async def test_the_longest_prefix_of_whole_segments_wins(stack, replicas, target, name):
    answer = await stack.client().post(chat(model="llama"), path=target)

    assert (answer.replica, answer.json["target"]) == (replicas[name].url, target)


async def test_the_route_table_is_served(client):
    routes = (await client.get("/-/routes")).json

    assert routes.items() >= {"/rank": "rank", "/rank/fine": "fine"}.items()


async def test_a_saturated_model_does_not_block_an_idle_one(stack, client, replicas):
    replicas["long"].hold()
    blocked = await client.send_many(10, chat(model="qwen"))
    await stack.broker.until(in_flight=2, waiting=8)

    assert (await client.post(chat(model="llama"))).replica == replicas["short"].url
    assert (await client.post(chat(model="embedder"))).status == 200

    replicas["long"].release()
    assert await statuses(blocked) == [200] * 10


async def test_a_replicas_key_replaces_the_clients(client, replicas):
    answer = await client.post(chat(model="embedder"), headers={"authorization": "Bearer mine"})

    assert answer.status == 200
    (call,) = replicas["keyed"].arrivals
    assert [value for name, value in call.header_list if name == "authorization"] == ["Bearer replica-key"]


async def test_a_replicas_key_opens_only_inference_routes_and_allowed_paths(stack, replicas):
    client, body = stack.client(), chat(model="embedder")

    for path in ("/v1/load_lora_adapter", "/custom/../sleep", "/custom/%2e%2e/sleep", "/customs"):
        assert (await client.post(body, path=path)).status in (400, 403, 404), path
    assert (await client.post(body, path="/custom/work")).status == 200

    assert [call.target for call in replicas["keyed"].arrivals] == ["/custom/work"]


async def test_a_hung_replica_does_not_hold_up_the_model_list(lab):
    working, hung = await lab.replica(models=["llama"]), await lab.replica(models=["qwen"])
    hung.routes["/v1/models"] = stay_silent
    _, frontend = await lab.serve(working.url, hung.url, settings={"defaults.health.timeout": "10m"})
    client = lab.client(frontend.url)
    await client.until_status("/-/healthz", 200)

    await until_listed(client, "llama")

    assert (await client.post(chat(model="llama"))).status == 200


async def test_a_model_whose_replicas_are_down_is_a_503(lab):
    up, down = await lab.replica(models=["llama"]), await lab.replica(models=["qwen"])
    stack = await lab.stack(pools={"a": {"replicas": [up]}, "b": {"replicas": [down]}}, settings=QUICK_PROBES)

    await down.stop()
    await stack.broker.until_state(down, "DOWN")
    answer = await stack.client().post(chat(model="qwen"))

    assert answer.status == 503
    assert "retry-after" in answer.headers


async def test_an_adapter_is_routed_while_it_is_listed_and_shares_its_replicas_cap(lab):
    stack = await lab.stack(await lab.replicas(2, models=["base"]), capacity=2, settings=QUICK_PROBES)
    (plain, adapted), client = stack.fleet, stack.client()

    adapted.models = ["base", {"id": "sql-lora", "parent": "base"}]
    await until_listed(client, "base", "sql-lora")
    stack.fleet.hold()
    answers = [await client.send(chat(model=model)) for model in ("sql-lora", "base") * 6]
    await stack.broker.until(in_flight=4, waiting=8)
    await stack.fleet.until_open(4)
    stack.fleet.release()

    assert await statuses(answers) == [200] * 12
    assert {call.json["model"] for call in plain.arrivals} == {"base"}
    assert adapted.peak == 2
    adapted.models = ["base"]
    await until_listed(client, "base")
