"""Which real engine gets a request, and what capq reads of it."""

import asyncio
import contextlib
import re

import pytest

from capq.engines import ENGINES, engine_named
from testbed.engine_stacks import AS_TEAM, KEY, TENANTS, answers, ask, outcomes, serve, until_told
from testbed.engines import MODEL
from testbed.outside.ollama import OllamaServer
from testbed.outside.programs import require
from testbed.outside.vllm import BLOCK_TOKENS
from testbed.users import PATIENCE_S
from testbed.waiting import eventually
from tests.real.commands import attempt

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(900)]

OTHER = "other:135m"
SHORT_CONTEXT = 256


@pytest.fixture
async def ollamas(lab):
    """Starts an Ollama server for each list of models."""
    with contextlib.ExitStack() as cleanup:

        async def start(*lists):
            servers = [
                cleanup.enter_context(OllamaServer(lab.port(), lab.directory / "ollama.log", models=models))
                for models in lists
            ]
            await asyncio.gather(*(server.until_loaded() for server in servers))
            return servers

        yield start


async def test_ollama_is_found_under_every_spelling_and_an_empty_one_gets_nothing(lab, ollamas):
    empty, other, host = await ollamas([], [OTHER], [MODEL])
    pools = {"first": {"replicas": [other.url]}, "second": {"replicas": [empty.url, host.url]}}
    stack = await serve(lab, [empty, other, host], pools=pools)

    for name in (MODEL, "smol:latest", "SMOL", "library/smol", "registry.ollama.ai/library/smol:latest"):
        for path in ("/v1/chat/completions", "/api/chat"):
            body = ask(model=name, options={"num_predict": 1}, max_tokens=1)
            assert outcomes(await answers(stack, 1, body, path=path)) == {(200, host.url)}, name
    listed = (await stack.client().get("/api/tags")).json["models"]
    assert {model["name"] for model in listed} == {OTHER, "smol:latest"}


async def test_a_clients_mistakes_eject_no_ollama_and_a_restart_readmits_one(lab, ollamas):
    pair = await ollamas([MODEL], [MODEL])
    stack = await serve(lab, pair, settings={"defaults.health.eject_for": 3600})
    for host in pair:  # With the model loaded on both, the mistakes reach both.
        await host.post("/api/generate", {"model": MODEL})
        await until_told(stack, host, lambda each: list(each.load.loaded_models), ["smol:latest"])

    mistakes = await answers(stack, 16, lambda: ask(format={"type": "nope"}), path="/api/chat")
    assert outcomes(mistakes) == {(500, host.url) for host in pair}
    assert [await stack.broker.state_of(host) for host in pair] == ["UP", "UP"]

    broken = pair[0]
    await broken.restart({"OLLAMA_LOAD_TIMEOUT": "1ns"})
    await stack.broker.until_state(broken, "UP")

    async def is_ejected():
        await asyncio.gather(*(answers(stack, 1) for _ in range(4)))
        return await stack.broker.state_of(broken) == "EJECTED"

    await eventually(is_ejected, timeout=PATIENCE_S)
    broken.kill()
    await stack.broker.until_state(broken, "DOWN")
    await broken.restart()
    await stack.broker.until_state(broken, "UP")


async def test_the_ollama_command_works_for_a_tenant(lab, ollamas):
    other, host = await ollamas([OTHER], [MODEL])
    pools = {
        "first": {"replicas": [other.url]},
        "second": {"replicas": [host.url], "aliases": {"best": MODEL}},
    }
    stack = await serve(
        lab, [other, host], pools=pools, tenants={"team": {"keys": [KEY], "pools": ["second"]}}
    )

    async def ollama(*arguments, path=f"/-/key/{KEY}"):
        env = [f"HOME={lab.directory}", f"OLLAMA_HOST={stack.frontend.url}{path}", "OLLAMA_NO_CLOUD=1"]
        done = await attempt("env", *env, require("ollama"), *arguments)
        return done.returncode, (done.stderr if done.returncode else done.stdout).decode()

    _, table = await ollama("list")
    assert [line.split()[0] for line in table.splitlines()] == ["NAME", "smol:latest", "best"]
    for name in (MODEL, "best"):
        assert "llama" in (await ollama("show", name))[1]
    assert (await ollama("run", "best", ""))[0] == 0  # With no prompt, it only loads the model.
    assert await host.loaded_models() == ["smol:latest"]
    assert (await ollama("show", OTHER))[1].startswith("Error: capq: tenant 'team' may not use")
    assert (await ollama("list", path=""))[0] == 1


@pytest.fixture
def server(request, name):
    return request.getfixturevalue(name.replace(".", "_"))


@pytest.mark.parametrize("name", ["vllm", "llama.cpp", "ollama"])
async def test_each_engine_has_the_routes_that_capq_believes(server, name):
    engine, claimed = engine_named(name), {route for each in ENGINES for route in each.api_routes.split()}
    claimed |= {"/api/chat", "/generate", "/infill"}

    statuses = {route: (await server.post(route, {"model": MODEL})).status_code for route in claimed}

    found = {route for route, status in statuses.items() if status != 404}
    believed = claimed & {*engine.routes, *engine.api_routes.split()}
    pooling = {route for route in claimed if re.search("embed|rerank|score|classify", route)}
    assert found == (believed - pooling if name == "vllm" else believed)  # Its model does not pool.


@pytest.mark.parametrize("is_one_pool", [True, False])
async def test_a_route_that_one_of_two_engines_lacks_goes_to_the_other(lab, vllm, ollama, is_one_pool):
    for fleet in ([vllm, ollama], [ollama, vllm]):
        groups = [fleet] if is_one_pool else [[each] for each in fleet]
        pools = {f"pool-{n}": {"replicas": [each.url for each in group]} for n, group in enumerate(groups)}
        stack = await serve(lab, fleet, pools=pools, settings={"defaults.placement": "round-robin"})

        chats = await answers(stack, 2, ask(options={"num_predict": 1}), path="/api/chat")
        counts = await answers(stack, 2, path="/v1/messages/count_tokens")

        assert (outcomes(chats), outcomes(counts)) == ({(200, ollama.url)}, {(200, vllm.url)})


async def test_cache_hits_come_from_the_counters_of_a_default_vllm(lab, vllm):
    stack, before = await serve(lab, [vllm]), await vllm.metrics()
    text = ask()["messages"][0]["content"] + " and" * 2 * BLOCK_TOKENS

    prompt_tokens = sum(each.json["usage"]["prompt_tokens"] for each in await answers(stack, 3, ask(text)))

    hits = 2 * 2 * BLOCK_TOKENS
    await until_told(
        stack, vllm, lambda each: (each.prompt_tokens, each.cached_tokens), (prompt_tokens, hits)
    )
    name = "vllm:prefix_cache_hits_total"
    assert (await vllm.metrics())[name] - before[name] == hits
    assert f"{hits / prompt_tokens:.0%}" in await lab.run("status", "--broker", stack.broker.address)


async def test_a_request_finds_the_vllm_that_it_fits_and_vllms_own_routes_pass(lab, vllm_pair):
    """Two things in one test, since each start of a real server is dear."""
    small, large = vllm_pair
    await small.restart(["--max-model-len", SHORT_CONTEXT, "--enable-scale-out"])
    stack = await serve(lab, vllm_pair, tenants=TENANTS)

    long_answers = await answers(
        stack, 4, lambda: ask(max_tokens=SHORT_CONTEXT + 1, stop=[" ", "a", "e", "."]), headers=AS_TEAM
    )
    assert outcomes(long_answers) == {(200, large.url)}
    # Each digit is a token, so this prompt is several times as long as it looks.
    dense = await stack.client().send(ask("7" * SHORT_CONTEXT, max_tokens=1), headers=AS_TEAM)
    await eventually(lambda: dense.finished, timeout=PATIENCE_S)
    assert outcomes([dense]) == {(200, large.url)}

    await stack.broker.call("SetReplica", url=large.url, drained=True)
    for path, body in {
        "/invocations": ask(),
        "/v1/chat/completions/batch": ask() | {"messages": [ask()["messages"]] * 2},
        "/inference/v1/generate": {"token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 2}},
    }.items():
        assert outcomes(await answers(stack, 1, body, path=path, headers=AS_TEAM)) == {(200, small.url)}, path


async def test_a_vllm_with_ranks_and_a_key_lists_its_model_and_fills_each_rank(lab, real_engines):
    """Two things in one test, since each start of a real server is dear. Only the client has the key."""
    ranks = ["--data-parallel-size", 2, "--data-parallel-address", "127.0.0.1", "--api-server-count", 1]
    (vllm,) = real_engines.vllms(1, [*ranks, "--api-key", KEY])
    stack = await serve(lab, [vllm], "--capacity", 4)
    client, shared = stack.client(), "A shared start draws them to one rank. " * 20

    (card,) = (await client.get("/v1/models", headers=AS_TEAM)).json["data"]
    assert (card["id"], card["max_model_len"]) == (MODEL, vllm.context_tokens)
    assert await client.status_of("/v1/models") == 401
    assert "swagger" in (await vllm.get("/docs")).text  # This tells its frontend from the one in Rust.

    async def running():
        return [(await vllm.metrics(engine=rank))["vllm:num_requests_running"] for rank in "01"]

    for number in range(4):
        await client.send(
            ask(f"{shared}{number}", stream=True, max_tokens=1500, ignore_eos=True), headers=AS_TEAM
        )
    await eventually(running, equals=[2, 2], timeout=PATIENCE_S)
    await client.close()
    vllm.kill()
