"""An answer is judged by what its engine says of it, in every API, and never by what its model writes."""

import json
from typing import NamedTuple

import pytest
from prometheus_client.parser import text_string_to_metric_families

from testbed.canned import DONE, chat_event, event
from testbed.prompts import CHAT, MESSAGES, RESPONSES, chat
from testbed.replica import replying
from testbed.streams import (
    ANTHROPIC,
    APIS,
    MISLEADING_ARGUMENTS,
    MISLEADING_TEXTS,
    OLLAMA,
    OPENAI_CHAT,
    OPENAI_COMPLETIONS,
    OPENAI_RESPONSES,
    OUTPUT_TOKENS,
    choice,
    response,
    typed,
)
from testbed.tenants import signed, start, with_keys
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

KEY = signed("team")
WITH_USAGE = {"stream_options": {"include_usage": True}}

each_api = pytest.mark.parametrize("api", APIS, ids=repr)


class Verdict(NamedTuple):
    """What the access log, the metrics and the broker say of one request."""

    status: int
    error: str
    failures: int  # Counted against replicas.
    output_tokens: int  # Charged to the tenant.
    is_charged: bool = True


SERVED = Verdict(200, "", 0, OUTPUT_TOKENS)


def failed(status, output_tokens, failures=1):
    return Verdict(status, "error_in_answer", failures, output_tokens)


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    log_file = shared_lab.directory / "access.jsonl"
    settings = {"defaults.health.eject_after": 1_000_000, "frontend.access_log": log_file}
    pools = {"main": {"replicas": await shared_lab.replicas(2)}}
    return await start(shared_lab, settings=settings, pools=pools, tenants=with_keys(team={}))


async def totals(stack):
    await stack.broker.until(in_flight=0)
    status = await stack.broker.status()
    usage = [each for tenant in status.tenants for each in tenant.usage]
    families = text_string_to_metric_families((await stack.client().get("/metrics", headers=KEY)).text)
    return {
        "failures": sum(each.failures for pool in status.pools for each in pool.replicas),
        "requests": sum(each.requests for each in usage),
        "output_tokens": sum(each.output_tokens for each in usage),
    } | {
        (each.name, each.labels.get("status") or each.labels["code"]): each.value
        for family in families
        for each in family.samples
        if each.name in ("capq_requests_total", "capq_errors_total") and each.labels["pool"]
    }


async def log_line(stack, answer):
    log_file, request_id = stack.lab.directory / "access.jsonl", answer.headers["x-request-id"]

    def find():
        lines = log_file.read_text().split("\n")[:-1] if log_file.exists() else []
        return [line for line in map(json.loads, lines) if line["request_id"] == request_id]

    (line,) = await eventually(find)
    return line


async def judged(stack, path, script, *, stream=True, rest=b""):
    """Makes a request that any replica answers by `script`. Returns the answer and the verdict.

    The replica ends with `rest`, if there is any, once the client has the start of the answer.
    """
    before = await totals(stack)
    stack.fleet.follow(script)

    answer = await stack.client().send(chat(stream=stream, **WITH_USAGE), path=path, headers=KEY)
    if rest:
        await answer.until_head()
        (call,) = stack.fleet.open
        call.write(rest)
        call.end()

    line = await log_line(stack, await answer)
    added = {key: value - before.get(key, 0) for key, value in (await totals(stack)).items()}
    status, error = line["status"], line.get("error", "")
    assert added["capq_requests_total", str(status)] == 1
    assert added.get(("capq_errors_total", "error_in_answer"), 0) == bool(error)
    assert line.get("output_tokens", 0) == added["output_tokens"]
    return answer, Verdict(status, error, added["failures"], added["output_tokens"], added["requests"] > 0)


def streaming(api, data, *, ends=True):
    def script(call):
        call.begin(200, {"content-type": api.media_type})
        call.write(data)
        if ends:
            call.end()

    return script


async def verdict_on(stack, api, data, rest=b""):
    answer, verdict = await judged(stack, api.path, streaming(api, data, ends=not rest), rest=rest)
    assert (answer.status, answer.body) == (200, data + rest)
    return verdict


def misleading_content(api):
    return [*map(api.says, MISLEADING_TEXTS), *map(api.calls_tool, MISLEADING_ARGUMENTS)]


@each_api
async def test_a_model_cannot_make_a_healthy_stream_a_failure(stack, api):
    content = b"".join(misleading_content(api))

    assert await verdict_on(stack, api, api.opening + content + api.ending) == SERVED
    assert len(stack.fleet.arrivals) == 1


@each_api
async def test_a_tool_call_that_opens_a_stream_is_no_refusal(stack, api):
    refusal = api.calls_tool({"error": {"code": 503, "message": "overloaded"}})

    assert await verdict_on(stack, api, refusal + api.ending) == SERVED
    assert len(stack.fleet.arrivals) == 1


@pytest.mark.parametrize(
    ("path", "document"),
    [
        (CHAT, {"choices": [{"message": {"content": MISLEADING_TEXTS}, "finish_reason": "stop"}]}),
        (MESSAGES, {"type": "message", "content": [{"input": each} for each in MISLEADING_ARGUMENTS]}),
        (RESPONSES, {"id": "resp_2", "status": "completed", "error": None, "output": MISLEADING_ARGUMENTS}),
        (OLLAMA.path, {"message": {"tool_calls": MISLEADING_ARGUMENTS}, "done": True}),
    ],
    ids=["chat", "messages", "responses", "ollama"],
)
async def test_a_model_cannot_make_a_whole_answer_a_failure(stack, path, document):
    counts = (
        {"eval_count": OUTPUT_TOKENS} if "done" in document else {"usage": {"output_tokens": OUTPUT_TOKENS}}
    )

    _, verdict = await judged(stack, path, replying(200, document | counts), stream=False)

    assert (verdict, len(stack.fleet.arrivals)) == (SERVED, 1)


@each_api
async def test_a_model_cannot_turn_a_failure_into_a_refusal(stack, api):
    content = misleading_content(api)

    verdict = await verdict_on(stack, api, api.opening + b"".join(content) + api.server_error)

    assert (verdict, len(stack.fleet.arrivals)) == (failed(500, len(content)), 1)


@pytest.mark.parametrize(
    ("api", "ending", "status"),
    [
        (OPENAI_CHAT, chat_event("", "abort") + DONE, 502),
        (OPENAI_CHAT, chat_event("", "error") + DONE, 500),
        (OPENAI_CHAT, b'error: {"code": 500, "message": "It broke."}\n\n', 500),
        (OPENAI_COMPLETIONS, choice(text="", finish_reason="abort") + DONE, 502),
        (OPENAI_RESPONSES, response("response.failed", "failed"), 500),
        (OPENAI_RESPONSES, response("response.completed", "cancelled"), 502),
        (OPENAI_RESPONSES, typed("error", code="server_error", message="It broke."), 500),
        (ANTHROPIC, event("It broke.", "error"), 500),
    ],
    ids=["abort", "error", "error field", "text abort", "failed", "cancelled", "error event", "not JSON"],
)
async def test_a_stream_that_ends_badly_is_a_failure_and_only_its_content_is_charged(
    stack, api, ending, status
):
    verdict = await verdict_on(stack, api, api.opening + api.says("One") + api.says(" two"), ending)

    assert (verdict, len(stack.fleet.arrivals)) == (failed(status, 2), 1)


@each_api
@pytest.mark.parametrize("has_opening", [False, True], ids=["alone", "after an opening"])
async def test_a_stream_with_only_an_error_is_a_failure_without_output(stack, api, has_opening):
    assert await verdict_on(stack, api, api.opening * has_opening + api.server_error) == failed(500, 0)


async def test_a_stream_that_is_aborted_before_any_content_gets_one_more_try(stack):
    data = OPENAI_CHAT.opening + chat_event("", "abort") + DONE

    assert await verdict_on(stack, OPENAI_CHAT, data) == failed(502, 0, failures=2)
    assert [len(replica.arrivals) for replica in stack.fleet] == [1, 1]


@pytest.mark.parametrize(
    ("path", "document"),
    [
        (CHAT, {"error": {"message": "It broke.", "code": 500}}),
        (MESSAGES, {"type": "error", "error": {"type": "api_error"}}),
        (RESPONSES, {"id": "resp_3", "status": "failed", "error": {"code": "server_error"}}),
        (RESPONSES, {"id": "resp_4", "status": "failed", "error": None}),
        (OLLAMA.path, {"error": "the model runner has stopped"}),
    ],
    ids=["chat", "messages", "responses", "responses without a cause", "ollama"],
)
async def test_a_whole_answer_that_tells_of_an_error_is_a_failure(stack, path, document):
    answer, verdict = await judged(stack, path, replying(200, document), stream=False)

    assert (answer.json, verdict) == (document, failed(500, 0))


async def test_fetching_a_stored_response_that_failed_is_no_failure(stack):
    stored = (await stack.client().post(path=RESPONSES, headers=KEY)).json
    stack.fleet.follow(replying(200, stored | {"status": "failed", "error": {"code": "server_error"}}))

    answer = await stack.client().get(f"{RESPONSES}/{stored['id']}", headers=KEY)

    line = await log_line(stack, answer)
    assert (answer.json["status"], line["status"], line.get("error", "")) == ("failed", 200, "")


async def test_a_response_that_reaches_its_limit_is_served(stack):
    api, usage = OPENAI_RESPONSES, {"output_tokens": OUTPUT_TOKENS}
    ending = response("response.incomplete", "incomplete", usage=usage)

    assert await verdict_on(stack, api, api.opening + api.says("One") + ending) == SERVED


@each_api
@pytest.mark.parametrize("trouble", ["overload", "death"])
async def test_a_request_moves_unseen_until_its_first_content(stack, client, api, trouble):
    whole = api.opening + api.says("One") + api.ending
    stack.fleet.hold()
    answer = await client.send(chat(stream=True, **WITH_USAGE), path=api.path, headers=KEY)
    first = await stack.fleet.next_call()
    first.begin(200, {"content-type": api.media_type})
    first.write(api.opening)
    await client.get("/-/healthz")  # By its answer the frontend has read the opening.

    first.write(api.overload_error) if trouble == "overload" else first.die()
    streaming(api, whole)(second := await stack.fleet.next_call())

    assert ((await answer).status, answer.body) == (200, whole)
    assert answer.replica == second.replica.url != first.replica.url


@each_api
async def test_the_last_overload_is_relayed_and_costs_the_tenant_nothing(stack, api):
    verdict = await verdict_on(stack, api, api.opening + api.overload_error)

    assert verdict.status in (429, 503)
    assert (verdict.is_charged, verdict.output_tokens) == (False, 0)
    assert [len(replica.arrivals) for replica in stack.fleet] == [1, 1]


@each_api
async def test_an_overload_after_content_is_a_failure_that_neither_moves_nor_is_refunded(stack, api):
    verdict = await verdict_on(stack, api, api.opening + api.says("One"), api.overload_error)

    assert (verdict, len(stack.fleet.arrivals)) == (failed(502, 1), 1)
