"""Where an engine, a version or a route cannot keep tenants' cached prompts apart, capq does not use it."""

import pytest

from testbed.check_command import check
from testbed.posing import posing_as
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat
from testbed.replica import replying
from testbed.tenants import reload, signed, start, with_keys

pytestmark = pytest.mark.anyio

A = signed("a")
TWO = with_keys(a={}, b={})
EMBEDDINGS = "/v1/embeddings"
OPENAI = {CHAT, COMPLETIONS, RESPONSES}


async def vllm(lab, version, *, is_v0=False, caches=True):
    replica, labels = await posing_as(lab, "vllm"), 'model_name="tiny"' + ("" if is_v0 else ',engine="0"')
    metrics = f"vllm:num_requests_running{{{labels}}} 0\n"
    metrics += f'vllm:cache_config_info{{enable_prefix_caching="{caches}"}} 1\n'
    replica.routes["/version"] = replying(200, {"version": version})
    replica.routes["/metrics"] = replying(200, metrics.encode())
    return replica


async def sglang(lab, version, *, caches=True):
    replica = await posing_as(lab, "sglang")
    replica.routes["/ready"] = replying(200)
    replica.routes["/get_server_info"] = replying(
        200, {"version": version, "disable_radix_cache": not caches}
    )
    return replica


async def served(stack, paths):
    """Gives the paths that are served. The others must be refused with the way out."""
    answers = {path: await stack.client().post(path=path, headers=A) for path in paths}
    refusals = [answer for answer in answers.values() if answer.status == 403]
    assert all("cache_salt" in answer.text for answer in refusals)
    paths = {call.path for call in stack.fleet.arrivals}
    assert len(paths) + len(refusals) == len(answers)
    return paths


@pytest.mark.parametrize(
    ("engine", "version", "apart"),
    [
        (vllm, "0.6.6.post1", set()),
        (vllm, "0.9.1", {CHAT}),
        (vllm, "0.10.2", OPENAI),
        (vllm, "0.26.0+cpu", {*OPENAI, EMBEDDINGS}),
        (vllm, "0.32.0", {*OPENAI, EMBEDDINGS, MESSAGES}),
        (vllm, "0.1.dev9731+g1b2c3d4", {*OPENAI, EMBEDDINGS, MESSAGES}),
        (sglang, "0.4.6", set()),
        (sglang, "0.5.9", OPENAI),
        (sglang, "1.0.1", {*OPENAI, MESSAGES, "/generate"}),
    ],
)
async def test_a_route_is_open_only_on_a_version_that_honours_the_salt(lab, engine, version, apart):
    stack = await start(lab, pools={"main": {"replicas": [await engine(lab, version)]}}, tenants=TWO)
    own = ["/cohere/v2/chat"] if engine is vllm else ["/generate", "/api/chat", "/api/generate"]
    stack.replica.script = replying(200, {})

    assert await served(stack, [*OPENAI, MESSAGES, EMBEDDINGS, *own]) == apart
    assert all(call.json["cache_salt"] for call in stack.replica.arrivals)


@pytest.mark.parametrize(
    ("caches", "tenants", "is_served"),
    [
        (False, TWO, True),
        (True, with_keys(a={}), True),
        (True, with_keys(a={"cache_salt": "ours"}, b={"cache_salt": "ours"}), True),
        (True, TWO, False),
    ],
    ids=["no cache", "one tenant", "one salt", "two salts"],
)
async def test_vllms_v0_engine_never_gets_the_salt_that_it_rejects(lab, caches, tenants, is_served):
    replica = await vllm(lab, "0.10.2", is_v0=True, caches=caches)
    stack = await start(lab, pools={"main": {"replicas": [replica]}}, tenants=tenants)

    assert await served(stack, OPENAI) == (OPENAI if is_served else set())
    assert not any("cache_salt" in call.json for call in replica.arrivals)


async def test_a_server_without_a_cache_takes_every_route(lab):
    replica = await sglang(lab, "1.0.1", caches=False)
    stack = await start(lab, pools={"main": {"replicas": [replica]}}, tenants=TWO)

    assert await served(stack, ["/api/chat", EMBEDDINGS]) == {"/api/chat", EMBEDDINGS}


async def test_a_pool_of_several_versions_uses_those_that_honour_the_salt(lab):
    old, new = await vllm(lab, "0.24.0"), await vllm(lab, "0.32.0")
    stack = await start(lab, pools={"main": {"replicas": [old, new], "named_replicas": True}}, tenants=TWO)
    new.hold()

    await stack.client().send_many(6, path=MESSAGES, headers=A)
    named = await stack.client().post(path=MESSAGES, headers=A | {"x-capq-replica": old.url})

    await new.until_open(6)
    new.release()
    assert (named.status, old.arrivals) == (403, [])


@pytest.mark.parametrize(
    ("engine", "salt_of_b", "is_cached"),
    [("llama.cpp", "theirs", False), ("llama.cpp", "ours", True), ("vllm", "theirs", True)],
)
async def test_placement_counts_only_on_a_cache_that_the_request_may_use(lab, engine, salt_of_b, is_cached):
    pools = {"main": {"replicas": [await posing_as(lab, engine) for _ in range(2)]}}
    tenants = with_keys(a={"cache_salt": "ours"}, b={"cache_salt": salt_of_b})
    stack = await start(lab, pools=pools, tenants=tenants)

    for name in ("first", "second"):
        await stack.client().post(chat("Once upon a time. " * 500), headers=signed("a", x_request_id=name))
        await stack.broker.until(in_flight=0)

    explained = await stack.broker.call("Explain", request_id="second")
    assert ("of the prompt cached" in explained.why_there) == is_cached


async def test_a_replica_is_shared_through_any_pool_that_lists_it(lab):
    first, second = await posing_as(lab, "ollama"), await posing_as(lab, "ollama")
    tenants = with_keys(a={"pools": ["first"]}, b={"pools": ["second"]})
    pools = {"first": {"replicas": [first]}, "second": {"replicas": [second]}}
    stack = await start(lab, pools=pools, tenants=tenants)
    assert (await stack.client().post(headers=A)).status == 200

    lab.configure(pools=pools | {"second": {"replicas": [first, second]}}, tenants=tenants)
    await reload(stack.broker.process)

    assert (await stack.client().post(headers=A)).status == 403
    assert (await stack.client().post(headers=signed("b"))).status == 200
    assert (len(first.arrivals), len(second.arrivals)) == (1, 1)


@pytest.mark.parametrize("engine", ["ollama", "llama.cpp", "vllm"])
async def test_a_body_that_only_an_engine_can_read_is_no_way_round(lab, engine):
    stack = await start(lab, pools={"main": {"replicas": [await posing_as(lab, engine)]}}, tenants=TWO)

    answer = await stack.client().post(b'{"model": "tiny", "messages": []}\0 and more', headers=A)

    assert (answer.status, stack.replica.arrivals) == (400, [])


async def test_a_request_that_waited_for_the_engine_to_start_is_refused_too(lab):
    replica = await posing_as(lab, "ollama")
    await replica.stop()
    lab.configure(pools={"main": {"replicas": [replica], "when_down": "wait"}}, tenants=TWO)
    broker, frontend = await lab.serve("--config", lab.config_file)
    answer = await lab.client(frontend.url).send(chat(), headers=A)
    await broker.until(waiting=1)

    await replica.start()

    assert ((await answer).status, replica.arrivals) == (403, [])


@pytest.mark.parametrize(
    ("tenants", "is_shared"),
    [
        (TWO, True),
        (with_keys(a={"pools": ["first"]}, b={"pools": ["second"]}), True),
        (with_keys(a={"pools": ["first"]}, b={"pools": ["own"]}), False),
        (with_keys(a={"cache_salt": "ours"}, b={"cache_salt": "ours"}), False),
    ],
    ids=["one pool", "two pools with one replica", "pools of their own", "one salt"],
)
async def test_check_says_what_tenants_lose_on_a_replica_that_they_share(lab, tenants, is_shared):
    losses = {
        await posing_as(lab, "ollama"): "403 shared_cache on every route that generates",
        await posing_as(lab, "llama.cpp"): "no cache hits",
        await sglang(lab, "0.5.9"): "403 shared_cache on /generate, /v1/messages",
        await vllm(lab, "0.32.0"): "",
        await vllm(lab, "0.9.1", caches=False): "",
    }
    pools = {"first": list(losses), "second": list(losses), "own": [await lab.replica()]}
    lab.configure(pools={name: {"replicas": each} for name, each in pools.items()}, tenants=tenants)

    lines = (await check("--config", lab.config_file)).output.splitlines()

    warned = {line.split(": ")[1]: line for line in lines if "cache_salt" in line}
    assert warned.keys() == {replica.url for replica, loss in losses.items() if loss and is_shared}
    assert all(loss in warned.get(replica.url, loss) for replica, loss in losses.items())
