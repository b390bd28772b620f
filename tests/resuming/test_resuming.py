"""What makes a stream resume, what keeps it from resuming, and what its client and the operator then see."""

import json

import pytest

from testbed.canned import DONE
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from testbed.tenants import signed, start, with_keys
from testbed.waiting import eventually
from testbed.writer import (
    MODEL,
    PROMPT,
    PROMPT_TOKENS,
    REQUESTS,
    TOKENS,
    WHOLE,
    Heard,
    events_for,
    heard,
    is_question,
    request,
    sse,
    write_whole,
)

pytestmark = pytest.mark.anyio

each_api = pytest.mark.parametrize("path", REQUESTS)
ERROR = sse({"error": {"message": "It broke.", "code": 500}})


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    log_file = shared_lab.directory / "access.jsonl"
    settings = {"defaults.health.eject_after": 1_000_000, "frontend.access_log": log_file}
    return await shared_lab.stack(await shared_lab.replicas(3, models=[MODEL]), capacity=9, settings=settings)


async def begin(stack, path=CHAT, tokens=2, then=write_whole, headers=None, **fields):
    """Starts a stream, and waits until its client has so many tokens. Replicas follow `then` after that."""
    stack.fleet.hold()
    answer = await stack.client().send(request(path, **fields), path=path, headers=headers)
    call = await stack.fleet.next_call()
    events = events_for(call)
    first = next(index for index, event in enumerate(events) if TOKENS[0].encode() in event)
    call.begin()
    call.write(sent := b"".join(events[: first + tokens]))
    await answer.until_body_has(sent)
    stack.fleet.follow(then)
    return answer, call


def continuing_with(*events):
    def script(call):
        if is_question(call):
            return write_whole(call)
        call.begin()
        call.write(b"".join(events))
        return call.end()

    return script


def chunk(finish_reason=None, **delta):
    return sse({"id": "1", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def continuations(stack):
    return [
        call for call in stack.fleet.arrivals if call.path == CHAT and call.json.get("continue_final_message")
    ]


async def logged(stack, answer):
    def find():
        log_file = stack.lab.directory / "access.jsonl"
        lines = map(json.loads, log_file.read_text().split("\n")[:-1] if log_file.exists() else [])
        return [line for line in lines if line["request_id"] == answer.headers["x-request-id"]]

    (line,) = await eventually(find)
    return line


async def explained(stack, answer):
    await stack.broker.until(in_flight=0)
    return await stack.broker.call("Explain", request_id=answer.headers["x-request-id"])


@pytest.mark.parametrize(
    ("path", "failure"),
    [
        (CHAT, ERROR + DONE),
        (CHAT, chunk("abort", content="lost") + DONE),
        (COMPLETIONS, ERROR.replace(b"500", b"503") + DONE),
        (CHAT, chunk("server_interrupted") + DONE),
        (
            MESSAGES,
            sse({"type": "content_block_stop"})
            + sse({"type": "message_delta", "delta": {"stop_reason": None}})
            + sse({"type": "message_stop"}),
        ),
        (MESSAGES, sse({"type": "error", "error": {"type": "api_error"}}, "error")),
        (RESPONSES, sse({"type": "response.failed", "response": {"error": {"code": "server_error"}}})),
    ],
)
async def test_an_engines_own_failure_is_not_seen(stack, path, failure):
    answer, call = await begin(stack, path)

    call.write(failure)
    call.end()

    assert heard(path, await answer) == WHOLE


def completed(output_tokens, **details):
    usage = {"input_tokens": PROMPT_TOKENS, "output_tokens": output_tokens, "output_tokens_details": details}
    return sse({"type": "response.completed", "response": {"status": "completed", "usage": usage}})


async def test_a_response_that_vllm_completes_with_no_token_to_end_it_was_aborted(stack):
    answer, call = await begin(stack, RESPONSES)

    call.write(completed(2, tool_output_tokens=0))
    call.end()

    assert heard(RESPONSES, await answer) == WHOLE


@pytest.mark.parametrize(
    ("ending", "fields"),
    [
        (completed(3, tool_output_tokens=0), {}),
        (sse({"type": "response.output_text.delta", "delta": ""}) + completed(3, tool_output_tokens=0), {}),
        (completed(2, tool_output_tokens=0), {"stop": ["."]}),
        (completed(2, tool_output_tokens=0), {"include_stop_str_in_output": True}),
        (completed(2, reasoning_tokens=0), {}),
    ],
    ids=["an end token", "as an empty event", "a stop string", "a visible end token", "another server"],
)
async def test_a_response_that_may_have_ended_by_itself_is_passed_on(stack, ending, fields):
    answer, call = await begin(stack, RESPONSES, **fields)

    call.write(ending)
    call.end()

    assert (await answer).body.endswith(ending) and len(stack.fleet.arrivals) == 1


async def test_the_operator_sees_a_resume(stack):
    answer, call = await begin(stack)

    call.die()

    line, why = await logged(stack, await answer), await explained(stack, answer)
    assert (line["status"], line["resumes"], line["output_tokens"]) == (200, 1, len(TOKENS))
    assert why.resumed and [each.replica for each in why.earlier_attempts] == [call.replica.url]
    assert 'capq_resumes_total{pool="default"}' in (await stack.client().get("/metrics")).text


@each_api
@pytest.mark.parametrize("limit", [3, 6])
async def test_the_limit_on_tokens_holds_for_the_whole_answer(stack, path, limit):
    answer, call = await begin(
        stack, path, **{"max_output_tokens" if path == RESPONSES else "max_tokens": limit}
    )

    call.die()

    assert heard(path, await answer) == Heard("".join(TOKENS[:limit]), PROMPT_TOKENS, limit, is_limited=True)


async def test_a_stream_that_is_cut_at_its_limit_gets_no_more_text(stack):
    answer, call = await begin(stack, MESSAGES, max_tokens=2)

    call.die()

    assert heard(MESSAGES, await answer) == Heard("".join(TOKENS[:2]), PROMPT_TOKENS, 2, is_limited=True)


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_a_tool_call_after_the_seam_comes_whole(stack, path):
    parts = [
        {"id": "call_1", "function": {"name": "f", "arguments": '{"a"'}},
        {"function": {"arguments": ":1}"}},
    ]
    calls = continuing_with(
        *(chunk(tool_calls=[{"index": 0, **part}]) for part in parts), chunk("tool_calls"), DONE
    )
    answer, call = await begin(stack, path, then=calls)

    call.die()

    assert json.dumps('{"a":1}') in (await answer).text and "call_1" in answer.text


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            MESSAGES,
            {
                "system": [{"type": "text", "text": "Be brief."}],
                "tools": [{"name": "f", "input_schema": {}}],
                "messages": [
                    {
                        "role": "assistant",
                        "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}],
                    },
                    {
                        "role": "user",
                        "content": [{"type": "tool_result", "tool_use_id": "c", "content": "4"}],
                    },
                ],
            },
        ),
        (
            RESPONSES,
            {
                "instructions": "Be brief.",
                "tools": [{"type": "function", "name": "f", "parameters": {}}],
                "input": [
                    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
                    {"type": "function_call_output", "call_id": "c", "output": "4"},
                ],
            },
        ),
    ],
)
async def test_an_agents_conversation_is_continued_as_the_same_chat(stack, path, fields):
    answer, call = await begin(stack, path, **fields)

    call.die()

    assert heard(path, await answer) == WHOLE
    (second,) = continuations(stack)
    tool_call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert second.json["tools"] == [{"type": "function", "function": {"name": "f", "parameters": {}}}]
    assert second.json["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "c", "content": "4"},
        {"role": "assistant", "content": "Café:"},
    ]


@pytest.mark.parametrize(
    ("path", "fields", "obstacle"),
    [
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"structured_outputs": {"regex": "a"}}, "structured_outputs"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"n": 2}, ": n"),
        (CHAT, {"logprobs": True}, "logprobs"),
        (CHAT, {"stop_regex": "a+"}, "stop_regex"),
        (CHAT, {"frequency_penalty": 2}, "frequency_penalty"),
        (CHAT, {"include_reasoning": False}, "include_reasoning"),
        (CHAT, {"skip_special_tokens": False}, "skip_special_tokens"),
        (CHAT, {"invented_tomorrow": 0}, "invented_tomorrow"),
        (COMPLETIONS, {"logprobs": 0}, "logprobs"),
        (COMPLETIONS, {"echo": True}, "echo"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "document"}]}]}, "document"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "response_format"),
        (RESPONSES, {"max_tool_calls": 1}, "max_tool_calls"),
    ],
)
async def test_a_request_that_could_get_a_wrong_answer_ends_in_an_error(stack, path, fields, obstacle):
    answer, call = await begin(stack, path, **fields)

    call.die()

    assert (await answer.until_over()).cut and answer.events[-1]["type"] == "error"
    assert len(stack.fleet.arrivals) == 1
    assert obstacle in (await logged(stack, answer))["not_resumed"]
    assert obstacle in (await explained(stack, answer)).not_resumed


@pytest.mark.parametrize(
    ("delta", "obstacle"),
    [
        ({"reasoning": "Hm"}, "several blocks"),
        ({"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f"}}]}, "tool call"),
        ({"audio": {"data": "AA"}}, "more than text"),
    ],
    ids=str,
)
async def test_after_more_than_text_the_client_gets_the_engines_own_error(stack, delta, obstacle):
    answer, call = await begin(stack)

    call.write(rest := chunk(**delta) + ERROR + DONE)
    call.end()

    assert (await answer).body.endswith(rest)
    line = await logged(stack, answer)
    assert (line["status"], line["error"]) == (500, "error_in_answer") and obstacle in line["not_resumed"]


async def test_an_error_that_is_the_requests_own_is_passed_on(stack):
    answer, call = await begin(stack)

    call.write(rest := ERROR.replace(b"500", b"400") + DONE)
    call.end()

    assert (await answer).body.endswith(rest) and len(stack.fleet.arrivals) == 1


async def test_a_continuation_that_comes_as_reasoning_is_an_error(stack):
    answer, call = await begin(stack, then=continuing_with(chunk(reasoning="rest"), chunk("stop"), DONE))

    call.die()

    assert (await answer.until_over()).cut and answer.events[-1]["type"] == "error"


async def test_a_request_that_has_killed_two_replicas_gets_no_third(stack):
    answer, call = await begin(
        stack, then=lambda call: write_whole(call) if is_question(call) else call.die()
    )

    call.die()

    assert (await answer.until_over()).cut and len(continuations(stack)) == 1
    assert (await logged(stack, answer))["not_resumed"] == "two replicas had failed on it"


async def test_a_resume_that_is_refused_moves_on(stack):
    def refuse_once(call):
        return call.reply(503) if continuations(stack) == [call] else write_whole(call)

    answer, call = await begin(stack, then=refuse_once)

    call.die()

    assert heard(CHAT, await answer) == WHOLE and len(continuations(stack)) == 2


@pytest.mark.parametrize("reply", [(404,), (200, {"tokens": [7]})], ids=["no tokenizer", "another prompt"])
async def test_without_proof_of_the_new_prompt_the_stream_ends_in_an_error(stack, reply):
    answer, call = await begin(stack, then=lambda call: call.reply(*reply))

    call.die()

    assert (await answer.until_over()).cut and answer.events[-1]["type"] == "error"
    assert not continuations(stack)


@pytest.mark.parametrize("waits_for", ["/tokenize", CHAT])
async def test_a_client_that_leaves_during_a_resume_frees_the_new_replica(stack, waits_for):
    answer, call = await begin(stack, then=lambda call: call.path == waits_for or write_whole(call))
    call.die()
    (second,) = await eventually(lambda: [each for each in stack.fleet.open if each.path == waits_for])

    answer.leave()

    await second.until_abandoned()


async def pair(lab, **options):
    return await lab.stack(await lab.replicas(2, models=[MODEL]), **options)


async def test_a_resumed_stream_goes_before_all_that_wait(lab):
    stack = await pair(lab, capacity=1)
    answer, call = await begin(stack, then=lambda call: not is_question(call) or write_whole(call))
    high = {"x-capq-priority": "high"}
    others = await stack.client().send_many(4, request(CHAT), headers=high)
    await stack.broker.until(in_flight=2, waiting=3)
    (other,) = (each for each in stack.fleet.open if each is not call)
    await stack.broker.call("SetReplica", url=call.replica.url, drained=True)
    call.die()
    await stack.broker.until(in_flight=1, waiting=4)

    stack.fleet.follow(write_whole)
    write_whole(other)

    assert [heard(CHAT, await each) for each in (answer, *others)] == [WHOLE] * 5
    assert [each.path for each in other.replica.arrivals[1:5]] == ["/tokenize"] * 2 + ["/detokenize"] * 2
    assert other.replica.arrivals[5] in continuations(stack)
    assert stack.fleet.peaks == [1, 1]


async def test_a_drain_moves_what_it_can_and_lets_the_rest_finish(lab):
    stack = await pair(lab, capacity=4, link="remote")
    old, new = stack.fleet
    await stack.broker.call("SetReplica", url=new.url, drained=True)
    plain, moved = await begin(stack)
    guided, staying = await begin(stack, response_format={"type": "json_object"})
    await stack.broker.call("SetReplica", url=new.url, drained=False)

    await lab.run("replica", "drain", old.url, "--move", "--broker", stack.broker.address)

    assert heard(CHAT, await plain) == WHOLE
    await moved.until_abandoned()
    staying.write(b"".join(events_for(staying)[3:]))
    staying.end()
    assert heard(CHAT, await guided) == WHOLE
    assert (await stack.broker.replica(old)).failures == 0


async def test_a_stream_that_falls_silent_is_resumed(lab):
    stack = await pair(lab, capacity=1, settings={"defaults.timeouts.gap": 2})

    answer, call = await begin(stack)

    assert heard(CHAT, await answer) == WHOLE
    await call.until_abandoned()


@pytest.mark.parametrize(
    ("settings", "model"),
    [
        ({"defaults.resume": "false"}, MODEL),
        ({}, "tiny"),
        ({"frontend.limits.waiting_bodies_size": 200}, MODEL),
    ],
    ids=["switched off", "an unknown engine", "no room"],
)
async def test_some_set_ups_never_resume(lab, settings, model):
    stack = await lab.stack(await lab.replicas(2, models=[model]), capacity=1, settings=settings)
    answer, call = await begin(stack)

    call.die()

    assert (await answer.until_over()).cut and len(stack.fleet.arrivals) == 1


async def test_a_tenant_pays_for_one_answer(lab):
    pools = {"main": {"capacity": 1, "replicas": await lab.replicas(2, models=[MODEL])}}
    stack = await start(lab, pools=pools, tenants=with_keys(team={}))
    answer, call = await begin(stack, headers=signed("team"), stream_options=None)

    call.die()

    assert b"usage" not in (await answer).body and answer.is_whole_chat_stream
    await stack.broker.until(in_flight=0)
    ((usage,),) = (tenant.usage for tenant in (await stack.broker.status()).tenants)
    assert (usage.requests, usage.prompt_tokens, usage.output_tokens) == (1, PROMPT_TOKENS, len(TOKENS))
    assert continuations(stack)[0].json["cache_salt"] == call.json["cache_salt"]
    assert continuations(stack)[0].json["messages"][0]["content"] == PROMPT
