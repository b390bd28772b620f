"""A tenant is charged what its engine counted, and its client sees only the counts that it asked for."""

import gzip
import json
import signal

import pytest

from testbed.canned import DONE, chat_event, event
from testbed.client import statuses
from testbed.engines import MockLlamaCpp, MockOllama, MockSglang, MockVllm
from testbed.lab import Stack
from testbed.posing import posing_as
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat
from testbed.replica import MODEL, replying
from testbed.spellings import SPELLINGS, spelled, text_of
from testbed.tenants import signed, start, status_of, until_usage, usage_of, with_keys

pytestmark = pytest.mark.anyio

TEAM = signed("team")
USAGE = {"prompt_tokens": 300, "completion_tokens": 40}
QUESTION = {"messages": [{"role": "user", "content": "Count to five, please."}]}
BODIES = {
    CHAT: QUESTION,
    COMPLETIONS: {"prompt": "One, two, three"},
    RESPONSES: {"input": "Count to five, please."},
    MESSAGES: QUESTION | {"max_tokens": 50},
    "/api/chat": QUESTION,
    "/api/generate": {"prompt": "One, two, three"},
}


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    pools = {"main": {"replicas": [await posing_as(shared_lab, "vllm")], "allow_paths": ["/proxy"]}}
    return await start(shared_lab, pools=pools, tenants=with_keys(team={}, small={"tokens_per_minute": 400}))


@pytest.fixture
async def charged(stack):
    """Waits until the test's one request has been charged so many tokens."""
    before = await usage_of(stack, "team")
    return lambda *counts: until_usage(stack, "team", *map(sum, zip(before, (1, *counts), strict=True)))


def counts_if_asked(call):
    call.begin()
    call.write(chat_event("One") + chat_event("", "stop"))
    if call.json["stream_options"]["include_usage"]:
        call.write(event({"choices": [], "usage": USAGE}))
    call.write(DONE)
    call.end()


@pytest.mark.parametrize("kind", [MockVllm, MockSglang, MockLlamaCpp, MockOllama])
async def test_every_api_of_every_engine_is_counted_exactly(lab, kind):
    async with kind() as engine:
        stack = await start(lab, pools={"main": {"replicas": [engine.url]}}, tenants=with_keys(team={}))
        await stack.until_serving(engine)
        for path in engine.apis:
            for stream in (False, True):
                body = BODIES[path] | {"model": engine.models[0], "stream": stream}
                assert (await stack.client().post(body, path=path, headers=TEAM)).status == 200

        jobs = engine.requests
        prompt, output = sum(job.prompt_tokens for job in jobs), sum(job.generated[0] for job in jobs)
        await until_usage(stack, "team", len(jobs), prompt, output)


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_a_stream_is_counted_however_its_request_is_spelled(stack, charged, spelling):
    stack.replica.script = counts_if_asked

    answer = await stack.client().post(**spelled(spelling, chat(stream=True), TEAM))

    assert answer.body == chat_event("One") + chat_event("", "stop") + DONE
    await charged(300, 40)


@pytest.mark.parametrize(
    ("fields", "sent"),
    [
        ({"stream": "yes"}, {}),
        ({"stream_options": None}, {}),
        ({"stream_options": {"include_usage": False, "other": 1}}, {"other": 1}),
        ({"stream_options": {"continuous_usage_stats": True}}, {}),
    ],
)
async def test_a_client_that_did_not_ask_sees_no_counts(stack, client, charged, fields, sent):
    stack.replica.script = counts_if_asked

    answer = await client.post(chat(stream=True) | fields, headers=TEAM)

    assert stack.replica.arrivals[0].json["stream_options"] == sent | {"include_usage": True}
    assert b"usage" not in answer.body
    await charged(300, 40)


async def test_a_client_that_asked_sees_them(stack, client, charged):
    stack.replica.script = counts_if_asked

    answer = await client.post(chat(stream=True, stream_options={"include_usage": True}), headers=TEAM)

    assert answer.events[-1]["usage"] == USAGE
    await charged(300, 40)


@pytest.mark.parametrize("path", [f"{CHAT}/", f"/proxy{CHAT}", "/invocations", "/inference/v1/generate"])
async def test_a_stream_is_counted_on_any_path(stack, charged, path):
    stack.replica.script = counts_if_asked

    assert b"usage" not in (await stack.client().post(chat(stream=True), path=path, headers=TEAM)).body
    await charged(300, 40)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
async def test_counts_are_hidden_wherever_the_stream_is_cut(stack, charged, line_end):
    quoting = chat_event(json.dumps({"choices": [], "usage": USAGE}))
    kept, counts, end = (
        each.replace(b"\n", line_end) for each in (quoting, event({"choices": [], "usage": USAGE}), DONE)
    )

    async def byte_by_byte(call):
        call.begin()
        for byte in kept + counts + end:
            call.write(bytes([byte]))
            await stack.client().get("/-/live")  # This lets capq read each byte by itself.
        call.end()

    stack.replica.script = byte_by_byte

    assert (await stack.client().post(chat(stream=True), headers=TEAM)).body == kept + end
    await charged(300, 40)


async def test_a_client_that_takes_gzip_is_counted(stack, client, charged):
    def compresses(call):
        body = text_of({"choices": [], "usage": USAGE})
        if call.headers.get("accept-encoding") == "identity":
            return call.reply(200, body)
        return call.reply(200, gzip.compress(body), {"content-encoding": "gzip"})

    stack.replica.script = compresses

    await client.post(headers=TEAM | {"accept-encoding": "gzip, br"})

    await charged(300, 40)


@pytest.mark.parametrize("is_first", [False, True], ids=["counts last", "counts first"])
async def test_a_huge_answer_is_counted(stack, charged, is_first):
    fields = [("data", [[0.125] * 1000] * 1000), ("usage", {"prompt_tokens": 8000})]
    stack.replica.script = replying(200, dict(reversed(fields) if is_first else fields))

    await stack.client().post({"model": MODEL, "input": ["a"] * 1000}, path="/v1/embeddings", headers=TEAM)

    await charged(8000, 0)


@pytest.mark.parametrize("stream", [False, True])
async def test_ollamas_cached_tokens_are_counted(lab, stream):
    pools = {"main": {"replicas": [await posing_as(lab, "ollama")]}}
    stack = await start(lab, pools=pools, tenants=with_keys(team={}))
    last = {"done": True, "prompt_eval_count": 90, "prompt_eval_cached_count": 60, "eval_count": 7}
    lines = b'{"done":false}\n' * stream + text_of(last) + b"\n"
    stack.replica.script = replying(200, lines, {"content-type": "application/x-ndjson"} if stream else {})

    await stack.client().post(chat(stream=stream), path="/api/chat", headers=TEAM)

    await until_usage(stack, "team", 1, 90, 7)
    assert (await status_of(stack, "team")).usage[0].cached_tokens == 60


@pytest.mark.parametrize(
    ("path", "piece", "kind"),
    [
        (CHAT, chat_event("x"), "text/event-stream"),
        ("/api/chat", b'{"done":false}\n', "application/x-ndjson"),
    ],
    ids=["events", "lines"],
)
async def test_a_client_that_leaves_pays_for_what_was_streamed(stack, client, charged, path, piece, kind):
    stack.replica.hold()
    answer = await client.send(chat("a" * 395, stream=True), path=path, headers=TEAM)
    call = await stack.replica.next_call()
    call.begin(200, {"content-type": kind})
    call.write(piece * 30)
    await answer.until_body_has(piece * 30)

    answer.leave()

    await charged(100, 30)


async def test_the_engines_counts_hold_a_tenant_to_its_rate(stack):
    stack.replica.script = replying(200, {"usage": {"prompt_tokens": 4000, "completion_tokens": 1}})
    assert (await stack.client().post(chat(max_tokens=1), headers=signed("small"))).status == 200
    await until_usage(stack, "small", 1, 4000, 1)

    assert (await stack.client().post(chat(max_tokens=1), headers=signed("small"))).status == 429


@pytest.mark.parametrize("outage", ["silent", "requests lost", "replies lost", "dropped", "restarted"])
async def test_requests_that_end_without_the_broker_are_counted_once(lab, outage):
    replica, port = await lab.replica(), lab.port()
    lab.configure(pools={"main": {"replicas": [replica], "capacity": 8}}, tenants=with_keys(team={}))
    relay = await lab.relay(port.address)
    broker, frontend = (
        await lab.broker("--config", lab.config_file, port=port),
        await lab.frontend(relay.address),
    )
    stack = Stack(lab, broker, [frontend], lab.fleet)
    await lab.until_ready(stack)
    client = stack.client()
    replica.hold()
    running = await client.send_many(2, headers=TEAM)
    calls = [await replica.next_call() for _ in running]

    {
        "silent": relay.go_silent,
        "requests lost": relay.requests.hold,
        "replies lost": relay.replies.hold,
        "dropped": lambda: relay.drop(and_refuse=True),
        "restarted": broker.process.kill,
    }[outage]()
    replica.script = replying(200, {"usage": USAGE})
    replica.script(calls[0])
    await frontend.process.until_logged("The broker is away")
    replica.script(calls[1])
    assert await statuses([*running, *await client.send_many(3, headers=TEAM)]) == [200] * 5
    if outage == "restarted":
        await lab.restart(broker, signal.SIGKILL)
    relay.resume()

    await until_usage(stack, "team", 5, 1500, 200)
    await frontend.process.until_logged("In touch with the broker")
    relay.drop()
    await client.post(headers=TEAM)
    await until_usage(stack, "team", 6, 1800, 240)
