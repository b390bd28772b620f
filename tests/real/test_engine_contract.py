"""What capq relies on in each engine, asked of the real program and of our mock of it, so that the two agree.

capq takes no part here.
"""

import asyncio
import contextlib
import json
import signal
import uuid

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from testbed.engines import MODEL, MockEngine, MockLlamaCpp, MockOllama, MockSglang, MockVllm, text_of
from testbed.metrics import totals
from testbed.outside.ollama import OllamaServer
from testbed.outside.vllm import BLOCK_TOKENS
from testbed.waiting import eventually
from tests.real.conftest import OLLAMA_MODELS, SLOTS

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(600)]

VLLM, OLLAMA, LLAMA_CPP, SGLANG = "vllm", "ollama", "llama_cpp", "sglang"
MOCKS = {
    VLLM: lambda: MockVllm(slots=SLOTS),
    OLLAMA: lambda: MockOllama(models=OLLAMA_MODELS),
    LLAMA_CPP: lambda: MockLlamaCpp(slots=SLOTS),
    SGLANG: lambda: MockSglang(slots=SLOTS, health_s=0),
}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
NATIVE_CHAT, NATIVE_GENERATE = "/api/chat", "/api/generate"
APIS = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
PROMPT = "Tell me a story. Once upon a time, there was a"
TOKENS = 3
ENDLESS = {"tokens": 1500, "ignore_eos": True}
LOAD_SERIES = {
    VLLM: ("vllm:num_requests_running", "vllm:num_requests_waiting"),
    LLAMA_CPP: ("llamacpp:requests_processing", "llamacpp:requests_deferred"),
}


def on(*kinds):
    """Runs a test on each of these engines and on its mock."""
    names = [f"{make} {kind}" for kind in kinds for make in ("real", "mock")]
    return pytest.mark.parametrize("engine", names, indirect=True)


def on_mock(*kinds):
    return pytest.mark.parametrize("engine", [f"mock {kind}" for kind in kinds], indirect=True)


on_all = on(*MOCKS)


def body_for(path, prompt=PROMPT, tokens=TOKENS, **more):
    messages = [{"role": "user", "content": prompt}]
    options = {"num_predict": tokens, "temperature": 0}
    fields = {
        CHAT: {"messages": messages, "max_tokens": tokens},
        COMPLETIONS: {"prompt": prompt, "max_tokens": tokens},
        RESPONSES: {"input": prompt, "max_output_tokens": tokens},
        MESSAGES: {"messages": messages, "max_tokens": tokens},
        NATIVE_CHAT: {"messages": messages, "options": options},
        NATIVE_GENERATE: {"prompt": prompt, "options": options},
    }[path]
    return {"model": MODEL, "temperature": 0, **fields, **more}


def events_of(response):
    """The name, or None, and the data of each event."""
    assert response.headers["content-type"].startswith("text/event-stream")
    return parse_events(response.text)


def parse_events(text):
    assert text.endswith("\n\n") and "\r" not in text
    events = [dict(line.split(": ", 1) for line in each.split("\n")) for each in text.split("\n\n")[:-1]]
    return [(each.get("event"), each["data"] == "[DONE]" or json.loads(each["data"])) for each in events]


def chunks_of(response):
    """Those of a chat or completions stream, which must end with [DONE]."""
    *events, done = events_of(response)
    assert done == (None, True) and {name for name, _ in events} == {None}
    return [data for _, data in events]


def names_of(events):
    """A run of deltas counts as one, since an engine may join tokens."""
    assert all(name == data["type"] for name, data in events)
    return list(dict.fromkeys(name for name, _ in events))


def error_in_sglangs_stream(response):
    """Gives the error of a response or a message that has failed before its first token."""
    events = events_of(response)
    if response.url.path == RESPONSES:
        assert names_of(events) == ["response.created", "response.in_progress", "response.failed"]
        return events[-1][1]["response"]["error"]
    assert names_of(events) == ["message_start", "error", "message_stop"]
    return events[1][1]["error"]


def fresh_prompt(words):
    return f"{uuid.uuid4().hex} {'and ' * words}"


class Stream:
    """A streamed request that is read in the background."""

    def __init__(self, client, path, body):
        self.status, self.text = None, ""
        self.task = asyncio.create_task(self._read(client, path, body | {"stream": True}))

    async def _read(self, client, path, body):
        async with client.stream("POST", path, json=body) as response:
            self.status = response.status_code
            async for text in response.aiter_text():
                self.text += text

    async def close(self):
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)


class Engine:
    """A real server or a mock, seen through HTTP."""

    def __init__(self, kind, server, client):
        self.kind, self.server, self.client = kind, server, client
        self.is_mock = isinstance(server, MockEngine)
        self.streams = []

    async def read(self, path):
        return (await self.client.get(path)).raise_for_status().json()

    async def ask(self, path, headers=None, **fields):
        return await self.client.post(path, json=body_for(path, **fields), headers=headers)

    async def answer(self, path, **fields):
        return (await self.ask(path, **fields)).raise_for_status().json()

    def open(self, path=CHAT, **fields):
        self.streams.append(Stream(self.client, path, body_for(path, **fields)))
        return self.streams[-1]

    async def open_endless(self, path=CHAT, **fields):
        """Returns once it has a token. A real engine takes minutes over the rest, and a mock is held."""
        if self.is_mock:
            self.server.hold(after=1)
        stream = self.open(path, **ENDLESS, **fields)
        await eventually(lambda: "delta" in stream.text)
        return stream

    async def metrics(self, **labels):
        return totals((await self.client.get("/metrics")).text, **labels)

    async def load(self):
        if self.kind == SGLANG:  # Its metrics lag by dozens of tokens.
            (load,) = (await self.read("/v1/loads"))["loads"]
            return load["num_running_reqs"], load["num_waiting_reqs"]
        metrics = await self.metrics()
        return tuple(metrics[name] for name in LOAD_SERIES[self.kind])

    async def status_of(self, path):
        """None if the port refuses."""
        with contextlib.suppress(httpx.TransportError):
            return (await self.client.get(path)).status_code
        return None


@pytest.fixture
def server_under_test(request):
    """Apart from `engine`, since an async fixture cannot ask for another by name."""
    make, kind = request.node.callspec.params["engine"].split()
    return request.getfixturevalue(kind) if make == "real" else None


@pytest.fixture
async def engine(request, server_under_test):
    kind = request.param.split()[1]
    async with contextlib.AsyncExitStack() as cleanup:
        server = server_under_test or await cleanup.enter_async_context(MOCKS[kind]())
        # No connection is used twice, since llama.cpp closes one after a stream.
        limits = httpx.Limits(max_keepalive_connections=0)
        client = httpx.AsyncClient(
            base_url=server.url, timeout=120, limits=limits, trust_env=False, verify=False
        )
        engine = Engine(kind, server, await cleanup.enter_async_context(client))
        yield engine
        for stream in engine.streams:
            await stream.close()
        if engine.streams and not engine.is_mock and getattr(server, "is_as_new", kind != OLLAMA):
            await eventually(engine.load, equals=(0, 0))


# What it says about itself


@on_all
async def test_the_routes_that_identify_it(engine):
    present = {
        VLLM: "/health /v1/models /version /metrics /server_info /is_paused /is_sleeping /kv_event_sources",
        OLLAMA: "/ /v1/models /api/version /api/tags /api/ps",
        LLAMA_CPP: "/health /v1/models /metrics /props /slots",
        SGLANG: "/ /health /ready /v1/models /metrics /v1/loads /server_info /api/tags",
    }
    routes = {route for each in present.values() for route in each.split()}

    assert {route: await engine.status_of(route) for route in routes} == {
        route: 200 if route in present[engine.kind].split() else 404 for route in routes
    }


@on_all
async def test_the_list_of_models(engine):
    cards = {card["id"]: card for card in (await engine.read("/v1/models"))["data"]}

    assert set(cards) == ({"smol:latest", "other:135m"} if engine.kind == OLLAMA else {MODEL})
    owner = {OLLAMA: "library", LLAMA_CPP: "llamacpp"}.get(engine.kind, engine.kind)
    context = engine.server.context_tokens
    for card in cards.values():
        assert card["owned_by"] == owner
        assert card.get("max_model_len") == (context if engine.kind in (VLLM, SGLANG) else None)
        assert card.get("meta", {}).get("n_ctx") == (context if engine.kind == LLAMA_CPP else None)


@on(VLLM, OLLAMA)
async def test_the_version(engine):
    path, version = ("/version", "0.32.0") if engine.kind == VLLM else ("/api/version", "0.24.0")
    assert await engine.read(path) == {"version": version}


@on(VLLM, LLAMA_CPP, SGLANG)
async def test_where_the_slots_are_told(engine):
    if engine.kind == VLLM:
        info = await engine.read("/server_info?config_format=json")
        assert info["vllm_config"]["scheduler_config"]["max_num_seqs"] == SLOTS
        assert "max_num_seqs" not in (await engine.client.get("/metrics")).text
    elif engine.kind == LLAMA_CPP:
        props = await engine.read("/props")
        assert props["total_slots"] == len(await engine.read("/slots")) == SLOTS
        assert props["default_generation_settings"]["n_ctx"] == engine.server.context_tokens
    else:
        assert [load["max_running_requests"] for load in (await engine.read("/v1/loads"))["loads"]] == [SLOTS]


@pytest.mark.parametrize("engine", [f"real {kind}" for kind in (VLLM, LLAMA_CPP, SGLANG)], indirect=True)
async def test_every_series_of_the_mock_is_a_real_one(engine):
    def series(page):
        samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
        config = next((each.labels for each in samples if each.name == "vllm:cache_config_info"), {})
        others = {(each.name, *sorted(each.labels.items())) for each in samples if each.labels is not config}
        return others | set(config) | {("block_size", config.get("block_size"))}

    async with MOCKS[engine.kind]() as mock:
        imitated = series((await engine.client.get(f"{mock.url}/metrics")).text)

    assert imitated - series((await engine.client.get("/metrics")).text) == set()


# Answers


@on_all
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_a_whole_answer_and_a_stream_say_the_same(engine, path):
    whole = await engine.answer(path)
    chunks = chunks_of(await engine.ask(path, stream=True))

    (choice,) = whole["choices"]
    parts = [part for chunk in chunks for part in chunk["choices"]]
    if path == CHAT:
        text, texts = choice["message"]["content"], [part["delta"].get("content") or "" for part in parts]
        assert parts[0]["delta"]["role"] == "assistant"
        assert bool(texts[0]) == (engine.kind == OLLAMA), "the others open with a chunk that has no text"
    else:
        text, texts = choice["text"], [part["text"] for part in parts]
    assert "".join(texts) == text != ""
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["finish_reason"]]
    assert choice["finish_reason"] == "length"
    finishes_with_last_token = engine.kind == VLLM or (engine.kind, path) == (SGLANG, COMPLETIONS)
    assert bool(texts[-1]) == finishes_with_last_token
    assert whole["usage"]["completion_tokens"] == TOKENS
    assert whole["usage"]["total_tokens"] == whole["usage"]["prompt_tokens"] + TOKENS
    assert bool(whole["usage"].get("prompt_tokens_details")) == (engine.kind == LLAMA_CPP)
    assert ("timings" in whole) == ("timings" in chunks[-1]) == (engine.kind == LLAMA_CPP)


@on_all
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_a_stream_has_usage_when_it_is_asked_for(engine, path):
    unasked = chunks_of(await engine.ask(path, stream=True))
    *earlier, last = chunks_of(await engine.ask(path, stream=True, stream_options={"include_usage": True}))

    always = (engine.kind, path) == (LLAMA_CPP, COMPLETIONS)
    assert any(chunk.get("usage") for chunk in unasked) == always
    assert last["usage"]["completion_tokens"] == TOKENS
    assert bool(last["choices"]) == always
    zeros = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}
    for chunk in earlier:
        assert chunk.get("usage") == (zeros if (engine.kind, path) == (OLLAMA, COMPLETIONS) else None)


@on_all
async def test_messages(engine):
    whole = await engine.answer(MESSAGES)
    events = events_of(await engine.ask(MESSAGES, stream=True))

    assert names_of(events) == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    texts = [data["delta"]["text"] for name, data in events if name == "content_block_delta"]
    assert whole["content"] == [{"type": "text", "text": "".join(texts)}]
    start, end = events[0][1]["message"], events[-2][1]
    assert whole["stop_reason"] == end["delta"]["stop_reason"] == "max_tokens"
    assert whole["usage"]["output_tokens"] == end["usage"]["output_tokens"] == TOKENS
    assert start["usage"]["input_tokens"] > 0
    assert ("cache_read_input_tokens" in start["usage"]) == (engine.kind == LLAMA_CPP)
    assert ("input_tokens" in end["usage"]) == (engine.kind in (VLLM, OLLAMA))


@on_all
async def test_responses(engine):
    whole = await engine.answer(RESPONSES)
    events = events_of(await engine.ask(RESPONSES, stream=True))

    assert [name.removeprefix("response.") for name in names_of(events)] == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done"),
        "incomplete" if engine.kind == SGLANG else "completed",
    ]
    numbers = [data.get("sequence_number") for _, data in events]
    assert numbers == ([None] * len(events) if engine.kind == LLAMA_CPP else list(range(len(events))))
    text = "".join(data["delta"] for name, data in events if name.endswith(".delta"))
    assert events[0][1]["response"]["id"] == events[-1][1]["response"]["id"]
    for response in (whole, events[-1][1]["response"]):
        assert response["id"].startswith("resp_")
        assert response["status"] == ("incomplete" if engine.kind in (VLLM, SGLANG) else "completed")
        assert response["output"][0]["content"][0]["text"] == text
        assert response["usage"]["output_tokens"] == TOKENS
        assert response["usage"]["input_tokens"] > response["usage"]["input_tokens_details"]["cached_tokens"]


@on_all
async def test_only_vllm_stores_responses(engine):
    name = (await engine.answer(RESPONSES))["id"]
    known, unknown = [await engine.ask(RESPONSES, previous_response_id=each) for each in (name, "resp_0")]

    statuses = {VLLM: (200, 404), OLLAMA: (200, 200), LLAMA_CPP: (400, 400), SGLANG: (400, 400)}
    assert (known.status_code, unknown.status_code) == statuses[engine.kind]
    assert await engine.status_of(f"{RESPONSES}/{name}") == {VLLM: 200, SGLANG: 400}.get(engine.kind, 404)


@on_all
async def test_several_choices(engine):
    whole = await engine.answer(CHAT, n=2, temperature=0.01, ignore_eos=True)

    assert [choice["index"] for choice in whole["choices"]] == ([0] if engine.kind == OLLAMA else [0, 1])
    assert whole["usage"]["completion_tokens"] == TOKENS * (2 if engine.kind in (VLLM, SGLANG) else 1)
    assert (await engine.ask(CHAT, n=2)).status_code == (400 if engine.kind == VLLM else 200)


@on(VLLM)
async def test_vllm_counts_tokens_and_caches_whole_blocks(engine):
    prompt, before = fresh_prompt(BLOCK_TOKENS + 10), await engine.metrics()
    usages = [(await engine.answer(CHAT, prompt=prompt, ignore_eos=True))["usage"] for _ in range(2)]

    async def growth():
        return {
            name: value - before[name] for name, value in (await engine.metrics()).items() if name in wanted
        }

    wanted = {
        "vllm:prompt_tokens_total": 2 * usages[0]["prompt_tokens"],
        "vllm:prefix_cache_queries_total": 2 * usages[0]["prompt_tokens"],
        "vllm:prefix_cache_hits_total": BLOCK_TOKENS,
        "vllm:generation_tokens_total": 2 * TOKENS,
        "vllm:request_success_total": 2,
    }
    await eventually(growth, equals=wanted)
    assert usages[1]["prompt_tokens_details"] is None


@on(LLAMA_CPP)
async def test_llama_cpp_reports_its_cache_by_the_token(engine):
    prompt = fresh_prompt(60)
    cold, warm = [(await engine.answer(CHAT, prompt=prompt))["usage"] for _ in range(2)]

    assert cold["prompt_tokens_details"]["cached_tokens"] < cold["prompt_tokens"] / 2
    assert warm["prompt_tokens_details"]["cached_tokens"] == warm["prompt_tokens"] - 1


@on(LLAMA_CPP)
async def test_llama_cpp_hangs_up_after_a_stream_without_saying_so(engine):
    body = json.dumps(body_for(CHAT, stream=True))
    url = httpx.URL(engine.server.url)
    reader, writer = await asyncio.open_connection(url.host, url.port)
    with contextlib.closing(writer):
        writer.write(f"POST {CHAT} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        answer = await reader.readuntil(b"\r\n0\r\n\r\n")
        writer.write(b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n")

        assert b"connection: close" not in answer.lower()
        with contextlib.suppress(ConnectionError):
            assert await reader.read() == b""


# Errors


@on_all
@pytest.mark.parametrize("path", APIS)
async def test_malformed_json(engine, path):
    response = await engine.client.post(path, content="{oops", headers={"content-type": "application/json"})

    assert response.status_code == (500 if engine.kind == LLAMA_CPP else 400)
    is_flat = engine.kind == SGLANG and path in (CHAT, COMPLETIONS)
    assert (response.json() if is_flat else response.json()["error"])["message"]


@on_all
@pytest.mark.parametrize("path", [CHAT, MESSAGES])
async def test_an_unknown_model(engine, path):
    response = await engine.ask(path, model="nope")

    if engine.kind in (LLAMA_CPP, SGLANG):
        assert response.status_code == 200
        return
    kind, message = {
        VLLM: ("NotFoundError", "The model `nope` does not exist. Valid aliases: smol."),
        OLLAMA: ("not_found_error", "model 'nope' not found"),
    }[engine.kind]
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["message"]) == (404, kind, message)
    assert response.json().get("type") == ("error" if path == MESSAGES else None)


@on(VLLM, LLAMA_CPP, SGLANG)
@pytest.mark.parametrize("path", APIS)
async def test_a_stream_whose_prompt_is_past_the_context(engine, path):
    context = engine.server.context_tokens
    response = await engine.ask(path, prompt=fresh_prompt(context + 100), stream=True)

    if engine.kind == SGLANG and path in (RESPONSES, MESSAGES):
        error = error_in_sglangs_stream(response)
        assert error.get("code", error.get("type")) == (
            "server_error" if path == RESPONSES else "invalid_request_error"
        )
    else:
        assert response.status_code == 400
        error = response.json().get("error", response.json())
    if engine.kind == LLAMA_CPP:
        assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", context)
        assert error["n_prompt_tokens"] > context
    elif engine.kind == VLLM:
        assert error["message"] == (
            "This model's maximum context length is 2048 tokens. However, your prompt contains at least 2049 "
            "input tokens, which exceeds this limit even without any output tokens. Please reduce the length "
            "of the input prompt. (parameter=input_tokens, value=2049)"
        )
    else:
        assert "This model's maximum context length is" in error["message"]


@on(VLLM)
async def test_vllm_refuses_max_tokens_only_past_the_whole_context(engine):
    context = engine.server.context_tokens
    refused = await engine.ask(CHAT, tokens=context + 1)

    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "max_tokens")
    assert refused.json()["error"]["message"].startswith(
        "max_tokens=2049 cannot be greater than max_model_len"
    )
    assert (await engine.ask(CHAT, tokens=context, stop=[" "])).status_code == 200


@on(SGLANG)
@pytest.mark.parametrize("path", APIS)
async def test_sglang_refuses_a_limit_past_the_context(engine, path):
    response = await engine.ask(path, tokens=engine.server.context_tokens + 1)

    words = "max_completion_tokens is too large" if path in (CHAT, MESSAGES) else "Requested token count"
    assert response.status_code == 400
    assert response.json().get("error", response.json())["message"].startswith(words)


@on(VLLM)
async def test_what_vllms_engine_refuses_comes_inside_a_stream(engine):
    rank = {"x-data-parallel-rank": "1"}
    whole, stream = [await engine.ask(CHAT, headers=rank, stream=each) for each in (False, True)]

    assert (whole.status_code, stream.status_code) == (400, 200)
    assert chunks_of(stream) == [whole.json()]
    assert whole.json()["error"]["message"] == "data_parallel_rank 1 is out of range [0, 1)."


# Queueing


@on(VLLM, LLAMA_CPP, SGLANG)
async def test_a_request_past_the_slots_waits_until_a_client_leaves(engine):
    first, _ = [await engine.open_endless() for _ in range(SLOTS)]
    extra = engine.open(**ENDLESS)

    await eventually(engine.load, equals=(SLOTS, 1))
    if engine.kind == VLLM:
        await eventually(lambda: extra.status)
        assert (await engine.metrics(reason="capacity"))["vllm:num_requests_waiting_by_reason"] == 1
        assert 0 < (await engine.metrics())["vllm:kv_cache_usage_perc"] < 1
    assert (extra.status, extra.text) == (200 if engine.kind == VLLM else None, "")
    assert await engine.status_of("/health") == 200

    await first.close()
    await eventually(lambda: extra.text)
    await eventually(engine.load, equals=(SLOTS, 0))


@on(VLLM)
async def test_each_choice_takes_a_slot(engine):
    await engine.open_endless(n=SLOTS + 1, temperature=1)
    await eventually(engine.load, equals=(SLOTS, 1))


@on(OLLAMA)
async def test_ollama_queues_what_it_has_no_slot_for(engine):
    answers = await asyncio.gather(*(engine.ask(CHAT) for _ in range(3)))
    assert [answer.status_code for answer in answers] == [200] * 3


# Ollama's own


@on(OLLAMA)
@pytest.mark.parametrize("path", [NATIVE_CHAT, NATIVE_GENERATE])
async def test_a_native_answer_is_a_stream_of_lines_by_default(engine, path):
    def text(part):
        return part["message"]["content"] if path == NATIVE_CHAT else part["response"]

    whole, stream = await engine.answer(path, stream=False), await engine.ask(path)

    assert stream.headers["content-type"] == "application/x-ndjson"
    parts = [json.loads(line) for line in stream.text.splitlines()]
    assert [part["done"] for part in parts] == [False] * TOKENS + [True]
    assert "".join(map(text, parts)) == text(whole) != ""
    for last in (whole, parts[-1]):
        assert (last["done_reason"], last["eval_count"]) == ("length", TOKENS)
        assert last["prompt_eval_count"] > 0


@on(OLLAMA)
async def test_a_model_has_many_spellings(engine):
    for name in (
        "smol:latest",
        "SMOL",
        "library/smol",
        "registry.ollama.ai/library/smol:latest",
        "other:135m",
    ):
        assert (await engine.answer(CHAT, model=name))["model"] == name
    for name in ("other", "smol:135m"):
        response = await engine.ask(NATIVE_CHAT, model=name)
        assert (response.status_code, response.json()) == (404, {"error": f"model '{name}' not found"})


@on(OLLAMA)
async def test_a_request_loads_its_model(engine):
    async def loaded():
        return {model["name"]: model["context_length"] for model in (await engine.read("/api/ps"))["models"]}

    pulled = {model["name"] for model in (await engine.read("/api/tags"))["models"]}
    assert pulled == {"smol:latest", "other:135m"}
    for name in pulled:
        response = await engine.client.post(NATIVE_GENERATE, json={"model": name, "keep_alive": 0})
        assert response.json()["done_reason"] == "unload"
    await eventually(loaded, equals={})

    await engine.answer(CHAT)
    assert set(await loaded()) == {"smol:latest"}
    await engine.answer(CHAT, model="other:135m")
    assert await loaded() == dict.fromkeys(pulled, engine.server.context_tokens)
    shown = (await engine.client.post("/api/show", json={"model": MODEL})).json()
    assert (shown["capabilities"], shown["model_info"]["llama.context_length"]) == (["completion"], 8192)


@on(OLLAMA)
async def test_ollama_cuts_a_prompt_past_the_context(engine):
    options = {"num_ctx": 256, "num_predict": 1}
    whole = await engine.answer(NATIVE_CHAT, prompt=fresh_prompt(400), options=options, stream=False)
    assert whole["prompt_eval_count"] == 256


@on(OLLAMA)
async def test_a_bad_format_gets_500(engine):
    response = await engine.ask(NATIVE_CHAT, format={"type": "nonsense"})
    assert (response.status_code, response.json()) == (500, {"error": "invalid JSON schema in format"})


@pytest.mark.parametrize("make", ["real", "mock"])
async def test_ollama_with_nothing_pulled(make, lab):
    async with contextlib.AsyncExitStack() as cleanup:
        if make == "real":
            server = cleanup.enter_context(OllamaServer(lab.port(), lab.directory / "ollama.log", models=()))
            await server.until_loaded()
        else:
            server = await cleanup.enter_async_context(MockOllama(models=()))
        client = await cleanup.enter_async_context(httpx.AsyncClient(base_url=server.url, trust_env=False))

        assert (await client.get("/v1/models")).json() == {"object": "list", "data": None}
        assert (await client.get("/api/tags")).json() == {"models": []}


# How it stalls and stops


@on(VLLM)
@pytest.mark.parametrize(
    ("stop", "go_on"), [("/pause?mode=abort", "/resume"), ("/sleep?level=1", "/wake_up")]
)
async def test_a_pause_aborts_open_answers_and_holds_new_ones(engine, stop, go_on):
    chat, response = await engine.open_endless(CHAT), await engine.open_endless(RESPONSES)
    try:
        (await engine.client.post(stop)).raise_for_status()
        await asyncio.gather(chat.task, response.task)
        late = engine.open()
        await eventually(lambda: late.status, equals=200)

        (_, last), (_, done) = parse_events(chat.text)[-2:]
        assert (last["choices"][0]["finish_reason"], done) == ("abort", True)
        assert parse_events(response.text)[-1][1]["response"]["status"] == "completed"
        assert await engine.read("/is_paused") == {"is_paused": True}
        assert await engine.read("/is_sleeping") == {"is_sleeping": True}
        assert (await engine.metrics(sleep_state="awake"))["vllm:engine_sleep_state"] == ("pause" in stop)
        await eventually(engine.load, equals=(0, 0))
        assert (await engine.status_of("/health"), late.text) == (200, "")
    finally:
        await engine.client.post(go_on)
    if engine.is_mock:
        engine.server.release()
    await late.task
    assert late.text.endswith("data: [DONE]\n\n")


@on(VLLM)
async def test_an_abort_before_the_first_token_hardly_shows(engine):
    for _ in range(SLOTS):
        await engine.open_endless()
    shapes = [(CHAT, True), (COMPLETIONS, True), (RESPONSES, False), (MESSAGES, False)]
    asks = asyncio.gather(*(engine.ask(path, stream=streams) for path, streams in shapes))
    await eventually(engine.load, equals=(SLOTS, len(shapes)))
    try:
        await engine.client.post("/pause?mode=abort")
        chat, completion, response, message = await asks
    finally:
        await engine.client.post("/resume")

    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks_of(chat)] == [None]
    assert completion.text == "data: [DONE]\n\n"
    assert (response.json()["status"], response.json()["usage"]["output_tokens"]) == ("completed", 0)
    assert (message.json().get("stop_reason"), message.json()["usage"]["output_tokens"]) == (None, 0)


@on(VLLM)
async def test_a_stalled_vllm_looks_healthy_and_idle_and_a_draining_one_refuses_with_500(engine):
    """Two things in one test, since each start of a real server is dear."""
    server = engine.server
    if engine.is_mock:
        server.stall()
    else:
        await server.restart(["--shutdown-timeout", 300])
        server.signal_engine_core(signal.SIGSTOP)
    stuck = engine.open()
    await eventually(lambda: stuck.status, equals=200)
    assert (await engine.status_of("/health"), await engine.load(), stuck.text) == (200, (0, 0), "")
    server.resume() if engine.is_mock else server.signal_engine_core(signal.SIGCONT)
    await stuck.task

    async def refusal():
        response = await engine.ask(CHAT, tokens=1, stream=True)
        return response.is_error and (response.status_code, response.json()["error"]["message"])

    running = await engine.open_endless()
    server.drain() if engine.is_mock else server.signal(signal.SIGTERM)
    await eventually(refusal, equals=(500, "cannot schedule new futures after shutdown"))
    assert await engine.status_of("/health") == 200
    so_far = len(running.text)
    if engine.is_mock:
        server.hold(after=2)
    await eventually(lambda: len(running.text) > so_far)
    if not engine.is_mock:
        server.kill()


@on(SGLANG)
async def test_what_sglang_says_of_an_abort(engine):
    chat, message = await engine.open_endless(CHAT), await engine.open_endless(MESSAGES)
    if engine.is_mock:
        engine.server.abort()
    else:
        await engine.server.control("/abort_request", abort_all=True)
    await asyncio.gather(chat.task, message.task)

    assert parse_events(chat.text)[-2][1]["choices"][0]["finish_reason"] == "abort"
    assert parse_events(message.text)[-2][1]["delta"] == {"stop_reason": "end_turn"}, "as if it were whole"
    if engine.is_mock:
        engine.server.release()
    whole = events_of(await engine.ask(MESSAGES, prompt="Say hi.", tokens=100, stream=True))
    assert whole[-2][1]["delta"] == {"stop_reason": "end_turn"}
    deltas = [name for name, _ in whole].count("content_block_delta")
    assert whole[-2][1]["usage"]["output_tokens"] > deltas, "the token that ends it counts too"


@on(SGLANG)
async def test_how_sglang_is_full_is_marked_unhealthy_and_drains(engine):
    """Three things in one test, since each start of a real server is dear."""
    server = engine.server
    if engine.is_mock:
        server.max_queued = 1
    else:
        await server.restart(["--max-queued-requests", 1], {"SGLANG_HEALTH_CHECK_TIMEOUT": 2})

    async def serves():
        return (await engine.ask(CHAT)).is_success

    server.stall() if engine.is_mock else server.signal_scheduler(signal.SIGSTOP)
    assert [await engine.status_of(path) for path in ("/ready", "/health", "/ready")] == [200, 503, 503]
    server.resume() if engine.is_mock else server.signal_scheduler(signal.SIGCONT)
    await eventually(serves)  # The health check's own request may still fill its queue.
    assert await engine.status_of("/ready") == 503
    await eventually(lambda: engine.status_of("/health"), equals=200)
    assert await engine.status_of("/ready") == 200

    await eventually(engine.load, equals=(0, 0))
    running, _ = [await engine.open_endless() for _ in range(SLOTS)]
    engine.open(**ENDLESS)
    await eventually(engine.load, equals=(SLOTS, 1))
    assert [(await engine.ask(path)).status_code for path in APIS] == [503, 503, 400, 503]
    assert (await engine.ask(RESPONSES)).json()["error"]["message"] == "503: The request queue is full."
    assert [chunk["error"]["code"] for chunk in chunks_of(await engine.ask(CHAT, stream=True))] == [503]
    response, message = [await engine.ask(path, stream=True) for path in (RESPONSES, MESSAGES)]
    assert error_in_sglangs_stream(response) == {
        "code": "server_error",
        "message": "The request queue is full.",
    }
    assert error_in_sglangs_stream(message)["type"] == "overloaded_error"

    server.drain() if engine.is_mock else server.signal(signal.SIGTERM)
    await eventually(lambda: engine.status_of("/ready"), equals=503)
    assert await engine.status_of("/health") == 503
    so_far = len(running.text)
    if engine.is_mock:
        server.hold(after=2)
    await eventually(lambda: len(running.text) > so_far)
    if not engine.is_mock:
        server.kill()


# What only the mocks can be made to do at will


@on_mock(VLLM, LLAMA_CPP)
async def test_a_closed_port_leaves_answers_hanging_until_the_process_ends(engine):
    stream = await engine.open_endless()
    await engine.server.close_port()
    engine.server.release()
    assert await engine.status_of("/health") is None and not stream.task.done()

    await engine.server.restart()
    with pytest.raises(httpx.TransportError):
        await stream.task
    assert await engine.load() == (0, 0)


@on_mock(VLLM)
async def test_a_crash_ends_a_stream_with_an_error(engine):
    stream = await engine.open_endless()
    engine.server.crash()
    await stream.task

    (_, last), (_, done) = parse_events(stream.text)[-2:]
    assert (last["error"]["code"], done, await engine.status_of("/health")) == (500, True, 503)


@on_mock(VLLM)
async def test_a_full_queue_is_503_or_an_event(engine):
    for _ in range(SLOTS):
        await engine.open_endless()
    engine.server.max_queued = SLOTS

    assert (await engine.ask(CHAT)).status_code == 503
    assert [chunk["error"]["code"] for chunk in chunks_of(await engine.ask(CHAT, stream=True))] == [503]


@on_mock(LLAMA_CPP, SGLANG)
async def test_loading(engine):
    engine.server.loading = True
    assert await engine.status_of("/health") == 503


@on_mock(*MOCKS)
async def test_the_gate_and_the_records(engine):
    mock = engine.server
    mock.hold()
    asks = []
    for number in range(mock.slots + 1):
        asks.append(asyncio.create_task(engine.ask(CHAT, headers={"X-Number": str(number)})))
        await eventually(lambda: len(mock.requests), equals=number + 1)
    await mock.until(running=mock.slots, waiting=1)

    mock.release(mock.requests[0])
    assert (await asks[0]).json()["choices"][0]["message"]["content"] == text_of(TOKENS)
    asks[1].cancel()
    await eventually(lambda: mock.requests[1].abandoned)
    mock.release()
    await asyncio.gather(*asks, return_exceptions=True)

    assert (mock.most_running, mock.most_waiting, await mock.load()) == (mock.slots, 1, (0, 0))
    assert (mock.requests[1].headers["x-number"], mock.requests[1].json) == ("1", body_for(CHAT))


async def test_a_pinned_request_waits_on_its_rank_while_another_has_room():
    async with (
        MockVllm(slots=1, ranks=2) as mock,
        httpx.AsyncClient(base_url=mock.url, trust_env=False) as client,
    ):
        engine = Engine(VLLM, mock, client)
        mock.hold()
        asks = asyncio.gather(*(engine.ask(CHAT, headers={"x-data-parallel-rank": "1"}) for _ in range(2)))
        await mock.until(running=1, waiting=1)

        assert [(await engine.metrics(engine=rank))["vllm:num_requests_running"] for rank in "01"] == [0, 1]
        assert "process_start_time_seconds" not in await engine.metrics()
        mock.abort(rank=1)
        assert [answer.json()["choices"][0]["finish_reason"] for answer in await asks] == ["abort"] * 2
