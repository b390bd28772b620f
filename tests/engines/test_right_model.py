"""No request gets its answer from another model than it means, or fails for a route that some replica has."""

import asyncio
import gzip
import json

import pytest

from capq.admission.bodies import LARGE_BODY_BYTES
from capq.apis.parsing import LONG_BODY_BYTES
from testbed.engine_stacks import AS_TEAM, KEY, QUICK_PROBES, TENANTS, answers, ask, outcomes, serve
from testbed.engines import MODEL, MockLlamaCpp, MockOllama, MockSglang, MockVllm
from testbed.engines.hugging_face import MockTei, MockTgi
from testbed.prompts import CHAT, RESPONSES
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

EMBEDDINGS, COUNT_TOKENS = "/v1/embeddings", "/v1/messages/count_tokens"
IN_TURN = {"defaults.placement": "round-robin"}

in_one_pool_and_in_many = pytest.mark.parametrize(
    "is_one_pool", [True, False], ids=["one pool", "many pools"]
)


def pools_of(fleet, *, is_one_pool=False, **settings):
    groups = [fleet] if is_one_pool else [[each] for each in fleet]
    return {f"pool-{n}": {"replicas": [e.url for e in each], **settings} for n, each in enumerate(groups)}


async def reached(stack, path, body, **options):
    return outcomes(await answers(stack, 4, body, path=path, **options))


async def listed(stack, **options):
    return sorted(card["id"] for card in (await stack.client().get("/v1/models", **options)).json["data"])


@in_one_pool_and_in_many
async def test_each_tei_serves_the_model_in_its_info_and_the_routes_of_its_kind(lab, start, is_one_pool):
    small, large, ranker = fleet = await start(
        MockTei("small"), MockTei("/data", served_model_name="large"), MockTei("ranker", "reranker")
    )
    stack = await serve(lab, fleet, pools=pools_of(fleet, is_one_pool=is_one_pool), settings=IN_TURN)

    assert await listed(stack) == ["large", "ranker", "small"]
    for path in (EMBEDDINGS, "/embed", "/tokenize"):
        assert await reached(stack, path, {"model": "small"}) == {(200, small.url)}
        assert await reached(stack, path, {"model": "large"}) == {(200, large.url)}
        assert await reached(stack, path, {"model": "medium"}) == {(404, None)}
        assert await reached(stack, path, {"inputs": "Which?"}) == {(400, None)}
    for path in ("/rerank", "/predict"):
        assert await reached(stack, path, {"texts": ["a"]}) == {(200, ranker.url)}
    assert await reached(stack, EMBEDDINGS, {"model": "ranker"}) == {(424, ranker.url)}
    named = await stack.client().post({"inputs": "Which?"}, path="/embed")
    assert "large, small" in named.error


@in_one_pool_and_in_many
async def test_a_tei_that_has_yet_to_load_has_no_other_answer_for_it(lab, start, is_one_pool):
    small, large = await start(MockTei("small"), MockTei("large"))
    await large.stop()
    pools = pools_of([small, large], is_one_pool=is_one_pool)
    stack = await serve(lab, [small], pools=pools, settings=QUICK_PROBES)

    assert await reached(stack, EMBEDDINGS, {"model": "large"}) == {(503, None)}
    assert await reached(stack, EMBEDDINGS, {"model": "small"}) == {(200, small.url)}

    await large.start()
    await stack.until_serving(large)
    assert await reached(stack, EMBEDDINGS, {"model": "large"}) == {(200, large.url)}


async def test_a_request_that_names_its_replica_needs_no_model_and_excuses_no_other(lab, start):
    _, large = fleet = await start(MockTei("small"), MockTei("large"))
    stack = await serve(lab, fleet, pools=pools_of(fleet, is_one_pool=True, named_replicas=True))

    assert await reached(stack, "/embed", {"inputs": "a"}, headers={"x-capq-replica": large.url}) == {
        (200, large.url)
    }
    assert await reached(stack, "/embed", {"inputs": "a"}) == {(400, None)}


async def test_a_tei_does_not_answer_for_a_pool_that_is_empty(lab, start):
    fleet = await start(MockTei("small"))
    stack = await serve(lab, fleet, pools=pools_of(fleet) | {"large": {"replicas": []}})

    assert await reached(stack, EMBEDDINGS, {"model": "large"}) == {(503, None)}


async def test_a_tei_that_comes_back_with_another_model_is_listed_anew(lab, start):
    (tei,) = await start(MockTei("old"))
    stack = await serve(lab, [tei], settings=QUICK_PROBES)

    tei.info["model_id"] = "new"

    await eventually(lambda: listed(stack), equals=["new"])


def llama_cpp(model):
    return MockLlamaCpp(models=[model])


@in_one_pool_and_in_many
@pytest.mark.parametrize("make", [MockTgi, llama_cpp])
async def test_engines_that_take_any_name_get_only_their_own_where_they_differ(lab, start, make, is_one_pool):
    fleet = await start(make("a"), make("b"))
    stack = await serve(lab, fleet, pools=pools_of(fleet, is_one_pool=is_one_pool), settings=IN_TURN)

    assert await reached(stack, CHAT, ask(model="b")) == {(200, fleet[1].url)}
    assert await reached(stack, CHAT, ask(model="c")) == {(404, None)}
    assert await reached(stack, CHAT, ask(model=None)) == {(400, None)}


@pytest.mark.parametrize("make", [MockTgi, llama_cpp, lambda model: MockSglang(models=[model])])
async def test_engines_that_take_any_name_do_not_answer_for_a_pool_that_is_empty(lab, start, make):
    (a,) = fleet = await start(make("a"))
    stack = await serve(lab, fleet, pools=pools_of(fleet) | {"other": {"replicas": []}})

    assert await reached(stack, CHAT, ask(model="b")) == {(503, None)}
    assert await reached(stack, CHAT, ask(model="a")) == {(200, a.url)}


@pytest.mark.parametrize("has_other_pool", [False, True])
@pytest.mark.parametrize("make", [MockTgi, llama_cpp, lambda model: MockSglang(models=[model])])
async def test_no_other_model_answers_for_a_replica_that_has_never_been_up(lab, start, make, has_other_pool):
    smol, big, other = await start(make("smol"), make("big"), make("other"))
    await smol.stop()
    pools = pools_of([smol, big], is_one_pool=True, aliases={"fast": "smol", "best": "big"})
    pools |= {"other": {"replicas": [other.url]}} if has_other_pool else {}
    stack = await serve(lab, [big], pools=pools, settings=QUICK_PROBES)

    for name in ("smol", "fast"):
        (refused,) = await answers(stack, 1, ask(model=name))
        assert refused.status == 503
        assert smol.url in refused.error and "`aliases`" in refused.error
    for name in ("big", "best") if has_other_pool else ("big", "best", None):
        assert await reached(stack, CHAT, ask(model=name)) == {(200, big.url)}

    await smol.start()
    await stack.until_serving(smol)
    assert await reached(stack, CHAT, ask(model="fast")) == {(200, smol.url)}


async def test_a_name_waits_or_falls_back_while_a_replica_has_never_been_up(lab, start):
    smol, big, spare = await start(*map(llama_cpp, ("smol", "big", "spare")))
    await smol.stop()
    replicas = {"replicas": [smol.url, big.url]}
    pools = {
        "waits": replicas | {"when_down": "wait"},
        "falls": replicas | {"fallback": spare.url, "route_prefix": "/falls"},
    }
    spare.routes[f"POST /falls{CHAT}"] = lambda job: {}
    stack = await serve(lab, [big], pools=pools, settings=QUICK_PROBES)
    waiting = asyncio.ensure_future(answers(stack, 1, ask(model="smol")))

    assert await reached(stack, f"/falls{CHAT}", ask(model="smol")) == {(200, spare.url)}
    await smol.start()
    assert outcomes(await waiting) == {(200, smol.url)}


async def test_a_replica_without_a_list_holds_no_name_back_once_it_has_been_up(lab):
    silent, listing = fleet = [await lab.replica(models=each) for each in ([], ["a"])]
    silent.routes["/v1/models"] = lambda call: call.reply(404)
    stack = await lab.stack(fleet, settings=IN_TURN | QUICK_PROBES)
    assert await reached(stack, CHAT, ask(model="any")) == {(200, silent.url), (200, listing.url)}

    await silent.stop()
    await stack.broker.until_state(silent, "DOWN")
    assert await reached(stack, CHAT, ask(model="any")) == {(200, listing.url)}


@pytest.mark.parametrize(("make", "path"), [(MockTei, EMBEDDINGS), (MockTgi, CHAT), (llama_cpp, CHAT)])
async def test_replicas_of_one_model_take_any_name_or_none(lab, start, make, path):
    fleet = await start(make("a"), make("a"))
    stack = await serve(lab, fleet, settings=IN_TURN)

    for model in ("whatever", None):
        assert await reached(stack, path, ask(model=model)) == {(200, each.url) for each in fleet}


async def test_servers_without_a_list_are_told_apart_by_an_alias_or_their_pools_name(lab):
    fleet = await lab.replicas(4, models=[])
    for each in fleet:
        each.routes["/v1/models"] = lambda call: call.reply(404)
    pools = {name: {"replicas": [each]} for name, each in zip("abcd", fleet, strict=True)}
    pools["d"]["aliases"] = {"large": "large"}
    stack = await lab.stack(pools=pools)

    assert await reached(stack, CHAT, ask(model="b")) == {(200, fleet[1].url)}
    assert await reached(stack, CHAT, ask(model="large")) == {(200, fleet[3].url)}
    (refused,) = await answers(stack, 1, ask(model="small"))
    assert (refused.status, "`aliases`" in refused.error) == (404, True)


async def test_a_server_without_a_list_gets_only_what_the_others_of_a_mixed_pool_lack(lab):
    silent, a, _ = fleet = [await lab.replica(models=each) for each in ([], ["a"], ["b"])]
    silent.routes["/v1/models"] = lambda call: call.reply(404)
    stack = await lab.stack(fleet, settings=IN_TURN)

    assert await reached(stack, CHAT, ask(model="a")) == {(200, a.url)}
    assert await reached(stack, CHAT, ask(model="c")) == {(200, silent.url)}


@in_one_pool_and_in_many
@pytest.mark.parametrize("order", [1, -1])
async def test_a_request_finds_the_replica_that_has_its_route(lab, start, is_one_pool, order):
    vllm, ollama = fleet = await start(MockVllm(), MockOllama())
    pools = pools_of(fleet[::order], is_one_pool=is_one_pool)
    stack = await serve(lab, fleet, pools=pools, settings=IN_TURN | QUICK_PROBES)

    assert await reached(stack, "/api/chat", ask()) == {(200, ollama.url)}
    for path in (COUNT_TOKENS, "/tokenize"):
        assert await reached(stack, path, ask()) == {(200, vllm.url)}

    await vllm.stop()
    await stack.broker.until_state(vllm, "DOWN")
    assert await reached(stack, COUNT_TOKENS, ask()) == {(503, None)}


async def test_an_engine_says_itself_that_it_lacks_a_route_which_only_another_model_has(lab, start):
    _, ollama = fleet = await start(MockVllm(models=["other"]), MockOllama())
    stack = await serve(lab, fleet)

    assert await reached(stack, COUNT_TOKENS, ask()) == {(404, ollama.url)}


async def test_a_stored_response_is_fetched_from_any_pool(lab, start):
    fleet = await start(MockVllm(models=["a"]), MockVllm(models=["b"]))
    stack = await serve(lab, fleet, pools=pools_of(fleet))
    made = await stack.client().post({"model": "b", "input": "Hi"}, path=RESPONSES)

    fetched = await stack.client().get(f"{RESPONSES}/{made.json['id']}")

    assert outcomes([fetched]) == {(200, fleet[1].url)}


async def test_each_of_ollamas_names_for_the_model_field_has_aliases_and_rights(lab, start):
    _, own, _ = fleet = await start(*(MockOllama(models=[name]) for name in "abc"))
    own.routes["POST /api/show"] = lambda job: job.json
    pools = pools_of(fleet)
    pools["pool-1"]["aliases"] = {"best": "b"}
    stack = await serve(
        lab, fleet, pools=pools, tenants={"team": {"keys": [KEY], "pools": ["pool-0", "pool-1"]}}
    )

    for field in ("name", "Model", "NAME"):
        for name in ("b", "best"):
            (shown,) = await answers(stack, 1, {"model": "", field: name}, path="/api/show", headers=AS_TEAM)
            assert (shown.replica, shown.json[field]) == (own.url, "b")
        for name, status in (("c", 403), ("d", 404)):
            assert await reached(stack, "/api/show", {field: name}, headers=AS_TEAM) == {(status, None)}
    tags = (await stack.client().get("/api/tags", headers=AS_TEAM)).json["models"]
    assert [each["name"] for each in tags] == ["a:latest", "b:latest", "best"]
    assert await listed(stack, headers=AS_TEAM) == ["a:latest", "b:latest", "best"]


async def test_an_adapter_is_found_in_sglangs_field_and_in_vllms_header(lab, start):
    header = "x-amzn-sagemaker-adapter-identifier"
    _, sglang, _, vllm = fleet = await start(
        *(MockSglang(models=each) for each in ([MODEL], [MODEL, "sql"])),
        *(MockVllm(models=each) for each in ([MODEL], [MODEL, "poems"])),
    )
    vllm.routes["POST /invocations"] = lambda job: {"adapter": job.headers[header]}
    pools = pools_of(fleet, is_one_pool=True, aliases={"queries": "sql", "verse": "poems"})
    stack = await serve(lab, fleet, pools=pools, settings=IN_TURN)

    for name in ("sql", "queries"):
        assert await reached(stack, CHAT, ask(lora_path=name)) == {(200, sglang.url)}
    assert {job.json["lora_path"] for job in sglang.requests} == {"sql"}
    for name in ("poems", "verse"):
        sent = await answers(stack, 4, path="/invocations", headers={header: name})
        assert {(each.replica, each.json["adapter"]) for each in sent} == {(vllm.url, "poems")}


@pytest.mark.parametrize(
    ("size", "encoding"), [(0, "gzip"), (LARGE_BODY_BYTES, ""), (LONG_BODY_BYTES, "gzip")]
)
async def test_a_name_is_found_in_those_places_however_the_body_comes(lab, start, size, encoding):
    _, sglang, vllm, _, ollama = fleet = await start(
        *(MockSglang(models=each) for each in ([MODEL], [MODEL, "sql"])),
        MockVllm(models=[MODEL, "poems"]),
        *(MockOllama(models=[name]) for name in "ab"),
    )
    header = "x-amzn-sagemaker-adapter-identifier"
    pools = pools_of(fleet)
    pools["pool-1"]["aliases"] = {"queries": "sql"}
    stack = await serve(lab, fleet, pools=pools)

    for engine, path, fields, headers in (
        (sglang, CHAT, ask(lora_path="sql"), {}),
        (sglang, CHAT, ask(lora_path="queries"), {}),
        (vllm, "/invocations", ask(), {header: "poems"}),
        (ollama, "/api/show", {"Name": "b"}, {}),
    ):
        engine.routes[f"POST {path}"] = lambda job: {}
        body = json.dumps(fields | {"padding": "x" * size}).encode()
        if encoding:
            body, headers = gzip.compress(body, 1), headers | {"content-encoding": encoding}
        answer = await stack.client().post(body, path=path, headers=headers)
        assert answer.replica == engine.url
    assert sglang.requests[-1].json["lora_path"] == "sql"


@pytest.mark.parametrize("has_own_field", [True, False], ids=["lora_path", "base:adapter"])
async def test_an_adapter_is_served_only_on_the_model_that_its_request_names(lab, start, has_own_field):
    a, b, _ = fleet = await start(*(MockSglang(models=each) for each in (["a", "sql"], ["b", "sql"], ["c"])))
    stack = await serve(lab, fleet, pools=pools_of(fleet))

    for base, outcome in {
        "a": (200, a.url),
        "b": (200, b.url),
        "c": (404, None),
        "any": (200, a.url),
    }.items():
        body = ask(model=base, lora_path="sql") if has_own_field else ask(model=f"{base}:sql")
        assert await reached(stack, CHAT, body) == {outcome}


async def test_an_alias_in_the_query_is_renamed_there(lab, start):
    _, host = fleet = await start(llama_cpp("a"), llama_cpp("org/b"))
    host.routes["GET /lora-adapters"] = lambda job: job.query
    stack = await serve(lab, fleet, pools=pools_of(fleet, is_one_pool=True, aliases={"the best": "org/b"}))

    answer = await stack.client().get("/lora-adapters?x=1&model=the%20best&y=2")

    assert (answer.replica, answer.json) == (host.url, {"x": "1", "model": "org/b", "y": "2"})


@pytest.mark.parametrize("root", ["", "/llm"])
async def test_a_key_may_be_in_the_url_and_only_ollamas_heartbeat_needs_none(lab, start, root):
    (ollama,) = await start(MockOllama())
    log = lab.directory / "access.log"
    settings = {"frontend.access_log": log} | ({"frontend.root_path": root} if root else {})
    stack = await serve(lab, [ollama], tenants=TENANTS, settings=settings)
    client = stack.client()

    assert (await client.get(f"{root}/", "HEAD")).status == 200
    for path in ("/", "/api/tags", "/-/key/wrong/api/tags", "/-/key/a%0d%0ab/api/tags", "/-/key/"):
        assert (await client.get(root + path)).status == 401, path
    assert (await client.get(f"{root}/-/key/{KEY}/api/tags")).status == 200
    assert (await client.post(ask(), path=f"/-/key/{KEY}/api/chat?a=b")).status == 200

    (job,) = ollama.requests
    assert (job.query, "authorization" in job.headers) == ({"a": "b"}, False)
    await eventually(lambda: log.exists() and "/api/chat" in log.read_text())
    assert KEY not in log.read_text()


@in_one_pool_and_in_many
async def test_replicas_that_check_the_clients_key_list_and_serve_their_models_for_it(
    lab, start, is_one_pool
):
    _, b = fleet = await start(
        MockVllm(models=["a", "a-too"], api_key=KEY), MockVllm(models=["b"], api_key=KEY)
    )
    stack = await serve(lab, fleet, pools=pools_of(fleet, is_one_pool=is_one_pool), settings=IN_TURN)
    client = stack.client()

    assert await listed(stack, headers=AS_TEAM) == ["a", "a-too", "b"]
    assert (await client.get("/v1/models/b", headers=AS_TEAM)).json["max_model_len"] == b.context_tokens
    for path in ("/v1/models", "/v1/models/b"):
        for headers in ({}, {"authorization": "Bearer wrong"}):
            assert (await client.get(path, headers=headers)).status == 401
    assert await reached(stack, CHAT, ask(model="b"), headers=AS_TEAM) == {(200, b.url)}


async def test_the_list_joins_open_replicas_with_those_that_take_the_clients_key(lab, start):
    _, keyed = fleet = await start(MockVllm(models=["open"]), MockVllm(models=["a", "a-too"], api_key=KEY))
    stack = await serve(lab, fleet, pools=pools_of(fleet))

    assert (await listed(stack), await listed(stack, headers=AS_TEAM)) == (["open"], ["a", "a-too", "open"])
    assert await reached(stack, CHAT, ask(model="a-too"), headers=AS_TEAM) == {(200, keyed.url)}
