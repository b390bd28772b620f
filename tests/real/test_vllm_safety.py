"""The cap, the rates and the tenants' walls, on real vLLM with the official SDKs and a real browser."""

import asyncio
import contextlib

import anthropic
import httpx2
import openai
import pytest
from playwright.async_api import async_playwright

from testbed.engines import MODEL
from testbed.outside.programs import require
from testbed.outside.vllm import BLOCK_TOKENS
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, prose
from testbed.replica import Replica, replying
from testbed.tenants import key, signed, start, usage_of, with_keys
from testbed.waiting import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(600)]

TENANTS = with_keys(
    owner={},
    other={},
    mixed={},
    jobs={},
    left={"cache_salt": "shared"},
    right={"cache_salt": "shared"},
    small={"tokens_per_minute": 1, "token_burst": 400},
    spent={"requests_per_minute": 1},
)
TURN = [{"role": "user", "content": "Count from one to five."}]
ENDLESS = {"model": MODEL, "input": "Go on.", "ignore_eos": True, "max_output_tokens": 2000}
FETCH = """async ([url, headers, body]) => {
    const options = body ? {method: "POST", body: JSON.stringify(body)} : {};
    headers["content-type"] = "application/json";
    try {
        const answer = await fetch(url, {headers, ...options});
        return [answer.status, await answer.text(), answer.headers.get("retry-after")];
    } catch (error) {
        return ["turned away"];
    }
}"""


@pytest.fixture(scope="module")
def engine(real_engines):
    return real_engines.vllms(1)[0]


async def with_tenants(lab, engine):
    stack = await start(lab, pools={"main": {"replicas": [engine.url], "capacity": 2}}, tenants=TENANTS)
    await stack.until_serving(engine)
    return stack


@pytest.fixture(scope="module")
async def shared_stack(shared_lab, engine):
    return await with_tenants(shared_lab, engine)


@pytest.fixture
async def http():
    async with httpx2.AsyncClient(trust_env=False, timeout=None) as http:
        yield http


@pytest.fixture
def sdk(stack, http):
    url = f"{stack.frontend.url}/v1"
    return lambda tenant: openai.AsyncOpenAI(base_url=url, api_key=key(tenant), http_client=http)


@contextlib.asynccontextmanager
async def charged_as_the_engine_counts(stack, engine, tenant, requests):
    async def counters():
        # If the engine seems stalled, the broker tests it with one token in and one out.
        tests = (await engine.metrics(le="1.0"))["vllm:request_params_max_tokens_bucket"]
        metrics = await engine.metrics()
        return metrics["vllm:prompt_tokens_total"] - tests, metrics["vllm:generation_tokens_total"] - tests

    async def difference():
        counted = (now - then for now, then in zip(await counters(), before, strict=True))
        charged = await usage_of(stack, tenant)
        return [ours - theirs for ours, theirs in zip(charged, (requests, *counted), strict=True)]

    await eventually(engine.load, equals=(0, 0))
    before = await counters()
    yield
    await eventually(difference, equals=[0, 0, 0])


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # The SDK says so of completions.
async def test_a_tenants_usage_equals_the_engines_counters(stack, engine, sdk, http):
    ours = sdk("mixed")
    theirs = anthropic.AsyncAnthropic(base_url=stack.frontend.url, api_key=key("mixed"), http_client=http)
    short = {"model": MODEL, "max_tokens": 6}
    calls = [
        (ours.chat.completions.create, short | {"messages": TURN}),
        (ours.chat.completions.create, short | {"messages": [{"role": "user", "content": prose(200)}]}),
        (ours.completions.create, short | {"prompt": "One, two,"}),
        (ours.completions.create, short | {"prompt": ["One, two,", "123456 654321", "A"]}),
        (ours.completions.create, short | {"prompt": [[11, 12, 13], [14]]}),
        (ours.responses.create, {"model": MODEL, "input": "Count.", "max_output_tokens": 6}),
        (ours.responses.create, {"model": MODEL, "input": TURN, "max_output_tokens": 4}),
        (theirs.messages.create, short | {"messages": TURN}),
        (theirs.messages.create, short | {"messages": TURN, "system": "Be brief."}),
    ]

    async def read(create, arguments):
        async for each in await create(**arguments, stream=True):
            assert getattr(each, "choices", True), "the client got counts that it had not asked for"

    def batch(size):
        return ours.post("/chat/completions/batch", cast_to=object, body=short | {"messages": [TURN] * size})

    async with charged_as_the_engine_counts(stack, engine, "mixed", 20):
        await asyncio.gather(
            *(create(**arguments) for create, arguments in calls),
            *(read(*call) for call in calls),
            *map(batch, (2, 3)),
        )


async def test_streams_of_numbers_are_held_to_the_rate(stack, engine):
    body = {"model": MODEL, "max_tokens": 2, "stream": True}
    body["messages"] = [{"role": "user", "content": "123456 " * 40}]
    statuses = []

    async with charged_as_the_engine_counts(stack, engine, "small", 2):
        for _ in range(7):
            statuses.append((await stack.client().post(body, headers=signed("small"))).status)

    assert statuses == [200, 200, *[429] * 5]


async def test_background_responses_hold_their_slots(stack, engine, sdk):
    responses = sdk("owner").responses

    def begin():
        return responses.create(background=True, extra_body=ENDLESS)

    running = [await begin(), await begin()]
    third = asyncio.create_task(begin())
    await stack.broker.until(in_flight=2, waiting=1)
    await eventually(engine.load, equals=(2, 0))

    await responses.cancel(running.pop().id)
    running.append(await third)

    await stack.broker.until(in_flight=2, waiting=0)
    for response in running:
        await responses.cancel(response.id)


async def test_a_background_stream_holds_its_slot_after_its_client_has_left(stack, engine, sdk):
    body = ENDLESS | {"background": True, "stream": True}
    answer = await stack.client().send(body, path=RESPONSES, headers=signed("owner"))
    await answer.until_body_has(b"output_text.delta")
    answer.leave()

    made = (await engine.metrics())["vllm:generation_tokens_total"]

    async def has_gone_on():
        return (await engine.metrics())["vllm:generation_tokens_total"] > made + 10

    await eventually(has_gone_on)
    await stack.broker.until(in_flight=1)
    await sdk("owner").responses.cancel(answer.events[0]["response"]["id"])


async def test_background_responses_are_charged_in_full(stack, engine):
    body = ENDLESS | {"background": True, "max_output_tokens": 20}

    async with charged_as_the_engine_counts(stack, engine, "jobs", 2):
        await stack.client().post(body, path=RESPONSES, headers=signed("jobs"))
        answer = await stack.client().send(body | {"stream": True}, path=RESPONSES, headers=signed("jobs"))
        (await answer.until_body_has(b"output_text.delta")).leave()


async def test_control_routes_are_shut_without_keys(lab, engine):
    _, frontend = await lab.serve(engine.url)
    client = lab.client(frontend.url)

    for path in ("/pause", "/sleep", "/reset_prefix_cache", "/%70ause", "/collective_rpc"):
        assert (await client.get(path, "POST")).status == 403
    assert (await client.status_of("/server_info"), await client.status_of("/version")) == (403, 200)
    assert (await engine.get("/is_paused")).json() == {"is_paused": False}


async def test_a_stored_response_is_its_tenants_alone(sdk):
    short = {"model": MODEL, "input": "Hi.", "max_output_tokens": 2}
    owner, other = sdk("owner").responses, sdk("other").responses
    stored = await owner.create(**short)

    for use in (other.retrieve, other.cancel, lambda name: other.create(**short, previous_response_id=name)):
        with pytest.raises(openai.NotFoundError):
            await use(stored.id)
    assert (await other.create(**short, extra_body={"request_id": stored.id})).id != stored.id
    assert (await owner.retrieve(stored.id)).output == stored.output
    await owner.create(**short, previous_response_id=stored.id)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
async def test_a_cached_prefix_is_found_only_under_its_salt(stack, engine, path):
    text = prose(12) + "1" * BLOCK_TOKENS
    field = {COMPLETIONS: "prompt", RESPONSES: "input"}.get(path)
    body = {field: text} if field else {"messages": [{"role": "user", "content": text}]}
    body |= {"model": MODEL, "max_output_tokens" if path == RESPONSES else "max_tokens": 1}

    async def hits(tenant):
        before = await engine.metrics()
        assert (await stack.client().post(body, path=path, headers=signed(tenant))).status == 200
        after = await engine.metrics()
        return after["vllm:prefix_cache_hits_total"] > before["vllm:prefix_cache_hits_total"]

    assert [await hits(tenant) for tenant in ("left", "other", "right")] == [False, False, True]


@contextlib.asynccontextmanager
async def site():
    server = await Replica().start()
    server.routes["/"] = replying(200, b"<title>A page</title>", {"content-type": "text/html"})
    try:
        yield server.url
    finally:
        await server.close()


async def test_a_page_works_through_capq_exactly_if_it_works_against_the_engine(lab, real_engines):
    chromium, (engine,) = require("chromium"), real_engines.vllms(1)
    chat = {"model": MODEL, "messages": TURN, "max_tokens": 2}
    async with site() as welcome, site() as stranger, async_playwright() as playwright:
        await engine.restart(["--allowed-origins", f'["{welcome}"]'])
        url = (await with_tenants(lab, engine)).frontend.url
        page = await (await playwright.chromium.launch(executable_path=chromium)).new_page()

        async def fetch(target, tenant, body=None):
            return await page.evaluate(FETCH, [target, signed(tenant), body])

        await page.goto(stranger)
        for target, tenant, body in [
            (engine.url + CHAT, "owner", chat),
            (url + CHAT, "owner", chat),
            (url + CHAT, "nobody", chat),
            (f"{url}/v1/models", "owner", None),
        ]:
            assert await fetch(target, tenant, body) == ["turned away"]

        await page.goto(welcome)
        streamed = await fetch(url + CHAT, "spent", chat | {"stream": True})
        limited = await fetch(url + CHAT, "spent", chat)
        assert (streamed[0], streamed[1].endswith("[DONE]\n\n")) == (200, True)
        assert (limited[0], int(limited[2]) > 0) == (429, True)
        assert (await fetch(f"{url}/v1/models", "owner"))[0] == 200
        assert (await fetch(url + CHAT, "nobody", chat))[0] == 401
        assert (await fetch(url + CHAT, "owner", chat | {"model": "none"}))[0] == 404

        engine.kill()
        assert (await fetch(url + COMPLETIONS, "owner", {"prompt": "Hi"}))[0] in (502, 503)
