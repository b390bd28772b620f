"""A request goes only where it can be served."""

import gzip
import itertools
import json

import pytest

from testbed.client import statuses
from testbed.engine_stacks import AS_TEAM, KEY, QUICK_PROBES, TENANTS, answers, ask, outcomes, serve
from testbed.engines import MODEL, MockLlamaCpp, MockOllama, MockSglang, MockVllm
from testbed.engines.hugging_face import MockTei
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

IN_TURN = {"defaults.placement": "round-robin"}
SPELLINGS = {
    "tiny": ["tiny", "tiny:latest", "TINY", "library/tiny", "registry.ollama.ai/library/tiny:latest"],
    "tiny:1b": ["tiny:1b", "Tiny:1B"],
    "hf.co/Org/Model-GGUF": ["hf.co/Org/Model-GGUF", "hf.co/org/model-gguf:latest"],
}


def a_pool_each(engines):
    return {f"pool-{number}": {"replicas": [engine.url]} for number, engine in enumerate(engines)}


@pytest.mark.parametrize("is_one_pool", [True, False])
async def test_a_model_is_found_under_every_spelling_that_its_engine_takes(lab, start, is_one_pool):
    fleet = await start(*(MockOllama(models=[model]) for model in SPELLINGS), MockVllm(models=["Exact"]))
    stack = await serve(lab, fleet, **({} if is_one_pool else {"pools": a_pool_each(fleet)}))

    for host, names in zip(fleet, [*SPELLINGS.values(), ["Exact"]], strict=True):
        for name in names:
            assert outcomes(await answers(stack, 2, lambda n=name: ask(model=n))) == {(200, host.url)}, name
            assert await stack.client().status_of(f"/v1/models/{name}") == 200
    for name in ("exact", "Exact:latest", "tiny:2b"):
        assert (await stack.client().post(ask(model=name))).status == 404
    shown = await answers(stack, 3, {"model": "tiny:1b"}, path="/api/show")
    assert outcomes(shown) == {(200, fleet[1].url)}


async def test_a_host_with_nothing_pulled_gets_nothing_until_it_has_the_model(lab, start):
    empty, sound = await start(MockOllama(models=[]), MockOllama())
    stack = await serve(lab, [empty, sound], settings=QUICK_PROBES)

    assert await statuses(await stack.client().send_many(10, ask())) == [200] * 10
    assert empty.requests == []

    empty.models, sound.models = [MODEL], []

    async def served():
        return outcomes(await answers(stack, 4))

    await eventually(served, equals={(200, empty.url)})


@pytest.mark.parametrize("placement", ["cache-aware", "round-robin"])
@pytest.mark.parametrize("make", [MockVllm, MockSglang, MockLlamaCpp])
async def test_a_request_goes_to_a_context_that_it_fits(lab, start, make, placement):
    *small, large = fleet = await start(*(make(context_tokens=size) for size in (2048, 2048, 4096)))
    stack = await serve(lab, fleet, settings={"defaults.placement": placement})

    for body in (ask(max_tokens=2500), ask(max_tokens=None, max_completion_tokens=2500), ask("word " * 2400)):
        assert outcomes(await answers(stack, 3, body)) == {(200, large.url)}
    assert [engine.requests for engine in small] == [[], []]
    assert len(outcomes(await answers(stack, 6))) > 1
    assert {each.status for each in await answers(stack, 6, ask("word " * 9000))} == {400}
    assert {each.detail for each in (await stack.broker.replicas()).values()} == {""}


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("make", [MockVllm, MockSglang, MockLlamaCpp])
async def test_an_engine_that_finds_it_too_long_has_it_moved_to_a_larger_one(lab, start, make, streams):
    *small, large = fleet = await start(*(make(context_tokens=size) for size in (2048, 2048, 4096)))
    stack = await serve(lab, fleet, settings=IN_TURN | {"defaults.health.models_interval": 3600})
    for engine in small:
        engine.context_tokens = 100  # It now counts more tokens than capq expects.

    assert outcomes(await answers(stack, 6, ask("word " * 200, stream=streams))) == {(200, large.url)}
    assert 0 < sum(len(engine.requests) for engine in small) <= 6


@pytest.mark.parametrize("at_once", [1, 8])
async def test_requests_go_where_their_model_is_loaded(lab, start, at_once):
    fleet = await start(*(MockOllama(models=["a", "b"], max_loaded=1) for _ in range(2)))
    for host, model in zip(fleet, "ab", strict=True):
        host.loaded = [f"{model}:latest"]
    stack = await serve(lab, fleet)
    client, models = stack.client(), itertools.cycle("aababbba")

    for _ in range(24 // at_once):
        sent = [await client.send(ask(model=next(models))) for _ in range(at_once)]
        assert await statuses(sent) == [200] * at_once

    assert [{job.model for job in host.requests} for host in fleet] == [{"a"}, {"b"}]


async def test_a_model_that_is_loaded_nowhere_is_loaded_once_where_it_evicts_nothing(lab, start):
    busy, idle = await start(*(MockOllama(models=["a", "b"], max_loaded=1) for _ in range(2)))
    busy.loaded = ["a:latest"]
    stack = await serve(lab, [busy, idle])

    assert outcomes(await answers(stack, 6, lambda: ask(model="b"))) == {(200, idle.url)}


def form(*parts):
    pieces = [
        b'--edge\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n' % (name, value)
        for name, value in parts
    ]
    return b"".join(pieces) + b"--edge--\r\n"


async def test_the_model_is_found_wherever_the_api_puts_it_or_capq_says_that_it_was_not(lab):
    first, second = await lab.replica(models=["first"]), await lab.replica(models=["second"])
    lab.fleet.follow(lambda call: call.reply(200, {}))
    stack = await lab.stack(pools=a_pool_each([first, second]))
    client, model = stack.client(), (b"model", b"second")
    file, huge = (b"file", b'name="model"\r\n\r\nfirst' * 100_000), (b"file", bytes(40 << 20))

    async def transcribe(*parts):
        headers = {"content-type": "multipart/form-data; boundary=edge"}
        return await client.post(form(*parts), path="/v1/audio/transcriptions", headers=headers)

    async def encoded(body, encoding):
        return await client.post(body, headers={"content-encoding": encoding})

    text = json.dumps(ask(model="second")).encode()
    found = [await transcribe(*parts) for parts in ((model, huge), (file, model), (file, model, file))]
    assert outcomes([*found, await encoded(gzip.compress(text), "gzip")]) == {(200, second.url)}
    for answer in (await transcribe(huge, model), await encoded(text[::-1], "br")):
        assert outcomes([answer]) == {(200, second.url)} or 400 <= answer.status < 500
    assert first.arrivals == []


@pytest.mark.parametrize("placement", ["cache-aware", "least-loaded", "round-robin"])
@pytest.mark.parametrize(("make", "told"), [(MockVllm, ["--capacity", 4]), (MockSglang, [])])
async def test_each_rank_has_its_own_room(lab, start, make, told, placement):
    (engine,) = await start(make(slots=2, ranks=2))
    stack = await serve(lab, [engine], *told, settings={"defaults.placement": placement})
    shared = "A shared start draws them to one rank. " * 100
    await answers(stack, 1, ask(shared))
    engine.hold(after=1)

    for number in range(4):
        await stack.client().send(
            ask(f"{shared}{number}", stream=True), headers={"x-data-parallel-rank": "1"}
        )
    await engine.until(running=4)
    engine.release()


@pytest.mark.parametrize("api_key", [None, KEY], ids=["open", "with a key"])
@pytest.mark.parametrize("frontend", ["python", "rust", "unknown"])
async def test_a_later_node_is_asked_for_its_ranks_as_it_numbers_them(lab, start, frontend, api_key):
    (engine,) = await start(MockVllm(slots=2, ranks=2, first_rank=2, frontend=frontend, api_key=api_key))
    if frontend == "unknown":
        del engine.routes["GET /docs"]
    stack = await serve(lab, [engine], "--capacity", 4)
    engine.hold(after=1)

    sent = await stack.client().send_many(4, ask(), headers=AS_TEAM)
    await engine.until(running=4)
    engine.release()

    assert await statuses(sent) == [200] * 4
    named = {job.headers.get("x-data-parallel-rank") for job in engine.requests}
    assert named == {"python": {"0", "1"}, "rust": {"2", "3"}, "unknown": {None}}[frontend]


async def test_no_rank_is_named_that_a_restarted_engine_lacks(lab, start):
    (engine,) = await start(MockVllm(ranks=3))
    stack = await serve(lab, [engine], settings=QUICK_PROBES)
    bodies = [ask("A conversation of its own. " * 50 * number) for number in range(1, 4)]
    assert await statuses([await stack.client().send(body) for body in bodies]) == [200] * 3

    await engine.stop()
    await stack.broker.until_state(engine, "DOWN")
    del engine.ranks[1], engine.ranks[2]
    await engine.start()
    await lab.until_ready(stack)

    assert await statuses([await stack.client().send(body) for body in bodies]) == [200] * 3


@pytest.mark.parametrize("headers", [{}, AS_TEAM], ids=["open", "with tenants"])
async def test_read_only_routes_take_no_slot_and_lists_are_the_union(lab, start, headers):
    fleet = await start(MockOllama(models=["a", "both"]), MockOllama(models=["b", "both"]))
    stack = await serve(lab, fleet, "--capacity", 1, **({"tenants": TENANTS} if headers else {}))
    client = stack.client()
    for host, model in zip(fleet, "ab", strict=True):
        host.hold()
        await client.send(ask(model=model), headers=headers)
        await host.until(running=1)

    listed = [model["name"] for model in (await client.get("/api/tags", headers=headers)).json["models"]]
    assert sorted(listed) == ["a:latest", "b:latest", "both:latest"]
    for method, path in (("GET", "/api/version"), ("GET", "/api/ps"), ("GET", "/"), ("HEAD", "/")):
        assert (await client.get(path, method, headers=headers)).status == 200, path
    assert (await client.post({"model": "b"}, path="/api/show", headers=headers)).status == 200
    preflight = {"origin": "http://localhost", "access-control-request-method": "POST"}
    assert (await client.get("/api/chat", "OPTIONS", headers=preflight)).replica
    assert (await client.get("/api/delete", "DELETE", headers=headers)).status == 403
    for host in fleet:
        host.release()


OWN_ROUTES = {
    MockVllm: "/v1/chat/completions/batch /invocations /inference/v1/generate /pooling /generative_scoring"
    " /v1/decisions",
    MockLlamaCpp: "/responses /completion /infill /reranking /apply-template",
    MockSglang: "/generate /encode /invocations /api/chat",
    MockOllama: "/api/embed /api/embeddings",
    MockTei: "/embed /embed_sparse /embed_all /predict /rerank /similarity /decode",
}


@pytest.mark.parametrize("make", OWN_ROUTES, ids=lambda make: make.__name__)
async def test_a_tenant_reaches_each_engines_own_inference_routes_and_no_control_route(lab, start, make):
    (engine,) = await start(make())
    paths = OWN_ROUTES[make].split()
    engine.routes |= {f"POST {path}": lambda _: {} for path in paths}
    stack = await serve(lab, [engine], tenants=TENANTS)
    client = stack.client()

    seen = {
        path: (await client.post(ask(), path=path, headers=AS_TEAM)).status for path in [*paths, "/sleep"]
    }
    assert seen == dict.fromkeys(paths, 200) | {"/sleep": 403}
    realtime = await client.get(f"/v1/realtime?model={MODEL}", headers=AS_TEAM)
    assert (realtime.status != 403) == (make in (MockVllm, MockSglang))


@pytest.mark.parametrize("kind", ["videos", "batches", "files"])
async def test_an_id_that_one_replica_made_leads_back_to_it(lab, start, kind):
    fleet = await start(MockVllm(), MockVllm())
    for number, engine in enumerate(fleet):
        job = {"id": f"job_{number}", "status": "completed"}
        routes = [f"POST /v1/{kind}", *(f"{method} /v1/{kind}/job_{number}" for method in ("GET", "DELETE"))]
        engine.routes |= dict.fromkeys(routes, lambda _, job=job: job)
        engine.routes[f"GET /v1/{kind}"] = lambda _: {"object": "list", "data": []}
    stack = await serve(lab, fleet, settings=IN_TURN)

    for engine, other in (fleet, fleet[::-1]):
        await stack.broker.call("SetReplica", url=other.url, drained=True)
        (made,) = await answers(stack, 1, {"model": MODEL, "prompt": "A cat"}, path=f"/v1/{kind}")
        await stack.broker.call("SetReplica", url=other.url, drained=False)
        path = f"/v1/{kind}/{made.json['id']}"
        polls = [await stack.client().get(path, method) for method in ("GET", "GET", "GET", "DELETE")]
        assert outcomes(polls) == {(200, engine.url)}
