"""On real engines, no tenant finds what another has sent, on any route that capq lets it use."""

import secrets

import pytest

from scripts.cache import MODEL_NAME as MODEL
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from testbed.tenants import signed, with_keys

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(600)]

APART = with_keys(a={}, b={})
TOGETHER = with_keys(a={"cache_salt": "ours"}, b={"cache_salt": "ours"})


def chat_of(text):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


BODIES = {
    CHAT: chat_of,
    MESSAGES: chat_of,
    COMPLETIONS: lambda text: {"prompt": text, "max_tokens": 1},
    RESPONSES: lambda text: {"input": text, "max_output_tokens": 1},
    "/completion": lambda text: {"prompt": text, "n_predict": 1},
    "/generate": lambda text: {"text": text, "sampling_params": {"max_new_tokens": 1}},
    "/api/chat": lambda text: chat_of(text) | {"options": {"num_predict": 1}},
    "/api/generate": lambda text: {"prompt": text, "options": {"num_predict": 1}},
}


def request_for(path, digits=40):
    """Each digit is a token. Templates have up to 30 tokens of their own, which are no secret."""
    text = "".join(secrets.choice("0123456789") for _ in range(digits))
    return {"model": MODEL, "stream": False, **BODIES[path](text)}


async def client_for(lab, engine, tenants):
    lab.configure(pools={"main": {"replicas": [engine.url]}}, tenants=tenants)
    return (await lab.stack_before([engine], "--config", lab.config_file)).client()


async def cached(client, tenant, path, body):
    answer = await client.post(body, path=path, headers=signed(tenant))
    assert answer.status == 200, answer.text
    counts = answer.json.get("usage") or answer.json.get("meta_info") or answer.json["timings"]
    counts = counts | (counts.get("prompt_tokens_details") or counts.get("input_tokens_details") or {})
    return counts.get("cached_tokens") or counts.get("cache_read_input_tokens") or counts.get("cache_n") or 0


async def assert_refused(client, paths):
    for path in paths:
        answer = await client.post(request_for(path), path=path, headers=signed("b"))
        assert (answer.status, "cache_salt" in answer.text) == (403, True), path


async def assert_salted(client, engine, name, paths, digits):
    """Falls back on the engine's metric of that name, since not every API tells of hits."""

    async def hits(tenant, path, body):
        before = (await engine.metrics()).get(name, 0)
        in_answer = await cached(client, tenant, path, body)
        return in_answer or (await engine.metrics()).get(name, 0) - before

    for path in paths:
        body = request_for(path, digits)
        _, of_other, of_own = [await hits(tenant, path, body) for tenant in "aba"]
        assert of_other <= 30 < of_own, path


async def test_llama_cpp_computes_each_prompt_afresh_where_tenants_differ(lab, llama_cpp):
    client = await client_for(lab, llama_cpp, APART)

    for path in (CHAT, COMPLETIONS, RESPONSES, "/completion"):
        body = request_for(path)
        await cached(client, "a", path, body)
        assert await cached(client, "b", path, body | {"cache_prompt": True}) == 0, path
    await assert_refused(client, [MESSAGES])


async def test_llama_cpps_choice_of_a_slot_does_not_follow_the_prompt(lab, llama_cpp):
    client, body = await client_for(lab, llama_cpp, APART), request_for("/completion", 4)

    answers = [await client.post(body, path="/completion", headers=signed("b")) for _ in range(30)]

    assert {answer.json["id_slot"] for answer in answers} == set(range(llama_cpp.slots))


async def test_llama_cpp_keeps_its_cache_for_tenants_with_one_salt(lab, llama_cpp):
    client = await client_for(lab, llama_cpp, TOGETHER)

    for path in (CHAT, MESSAGES):
        body = request_for(path)
        await cached(client, "a", path, body)
        assert await cached(client, "b", path, body) > 40


async def test_llama_cpp_itself_ignores_cache_prompt_in_messages(lab, llama_cpp):
    """If this fails, that route can be opened."""
    client, body = lab.client(llama_cpp.url), request_for(MESSAGES) | {"cache_prompt": False}

    await cached(client, "a", MESSAGES, body)

    assert await cached(client, "b", MESSAGES, body) > 40


async def test_ollama_generates_only_for_tenants_with_one_salt(lab, ollama):
    paths = (CHAT, COMPLETIONS, MESSAGES, RESPONSES, "/api/chat", "/api/generate")
    await assert_refused(await client_for(lab, ollama, APART), paths)

    client = await client_for(lab, ollama, TOGETHER)
    assert (await client.post(request_for("/api/chat"), path="/api/chat", headers=signed("b"))).status == 200


async def test_vllm_honours_the_salt(lab, vllm):
    client = await client_for(lab, vllm, APART)

    await assert_salted(
        client, vllm, "vllm:prefix_cache_hits_total", (CHAT, COMPLETIONS, MESSAGES, RESPONSES), 140
    )  # It caches whole blocks.


async def test_sglang_honours_the_salt_but_for_ollamas_api(lab, sglang):
    client = await client_for(lab, sglang, APART)

    await assert_salted(
        client,
        sglang,
        "sglang:cached_tokens_total",
        (CHAT, COMPLETIONS, MESSAGES, RESPONSES, "/generate"),
        40,
    )
    await assert_refused(client, ["/api/chat", "/api/generate"])
