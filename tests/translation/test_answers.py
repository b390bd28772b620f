"""A chat's answer, as the official SDKs of Messages and Responses see it."""

import json

import pytest

from testbed.canned import DONE, event
from testbed.chat_only import (
    CACHED_TOKENS,
    OUTPUT_TOKENS,
    PROMPT_TOKENS,
    TOO_LONG,
    calling,
    chat_only,
    chats_at,
    chunk,
    refusing,
    saying,
    text,
    thought,
)
from testbed.prompts import MESSAGES, RESPONSES
from testbed.replica import replying
from tests.translation.clients import ERRORS, QUESTION, body_for, post

pytestmark = pytest.mark.anyio

OSLO, ROME = {"city": "Oslo"}, {"city": "Rome"}
only_streamed = pytest.mark.parametrize("streams", [True], ids=["streamed"])
only_whole = pytest.mark.parametrize("streams", [False], ids=["whole"])


async def test_reasoning_text_and_usage(sdk, server):
    server.script = chat_only(saying(thought("Hm, "), thought("yes."), text("Grüß "), text('"dich" 🙂\n')))

    said = await sdk.ask()

    assert said.parts == [("reasoning", "Hm, yes."), ("text", 'Grüß "dich" 🙂\n')]
    assert said.ending in ("end_turn", "completed")
    assert said.usage == (PROMPT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS)


async def test_an_empty_answer(sdk, server):
    server.script = chat_only(saying())

    assert (await sdk.ask()).parts == []


@pytest.mark.parametrize(
    ("reason", "endings"),
    [
        ("length", ("max_tokens", "max_output_tokens")),
        ("content_filter", ("refusal", "content_filter")),
        ("eos_token", ("end_turn", "completed")),
    ],
)
async def test_why_it_ended(sdk, server, reason, endings):
    server.script = chat_only(saying(text("One"), finish_reason=reason))

    assert (await sdk.ask()).ending in endings


TWO_CALLS = {
    "in turn": [
        calling(0, "weather", "", "a"),
        calling(0, arguments='{"city": "Oslo"}'),
        calling(1, "time", '{"city": "Rome"}', "b"),
    ],
    "interleaved": [
        calling(0, "weather", '{"city"', "a"),
        calling(1, "time", '{"city": ', "b"),
        calling(1, arguments='"Rome"}'),
        calling(0, arguments=': "Oslo"}'),
    ],
    "with no ids": [calling(0, "weather", '{"city": "Oslo"}'), calling(1, "time", '{"city": "Rome"}')],
    "with one id": [
        calling(0, "weather", '{"city": "Oslo"}', "a"),
        calling(1, "time", '{"city": "Rome"}', "a"),
    ],
    "with the name repeated": [
        calling(0, "weather", '{"city": ', "a"),
        calling(0, "weather", '"Oslo"}', "a"),
        calling(1, "time", '{"city": "Rome"}', "b"),
        calling(1, "time", ""),
    ],
    "with late white space": [
        calling(0, "weather", '{"city": "Oslo"}', "a"),
        calling(1, "time", '{"city": "Rome"}', "b"),
        calling(0, arguments="\n"),
    ],
}


@pytest.mark.parametrize("manner", TWO_CALLS)
async def test_parallel_calls(sdk, server, manner):
    server.script = chat_only(saying(text("Looking."), *TWO_CALLS[manner]))

    said = await sdk.ask(tools=[sdk.tool("weather"), sdk.tool("time")])

    assert said.parts == [("text", "Looking."), ("weather", OSLO), ("time", ROME)]
    assert len(set(said.call_ids) - {""}) == 2
    assert said.ending in ("tool_use", "completed")


@only_streamed
@pytest.mark.parametrize("index", [0, None])
@pytest.mark.parametrize("ids", [("a", "b"), (None, None)])
async def test_calls_that_their_index_does_not_tell_apart(sdk, server, index, ids):
    calls = [
        calling(index, "time", json.dumps(each), key) for each, key in zip((OSLO, ROME), ids, strict=True)
    ]
    server.script = chat_only(saying(*calls))

    assert (await sdk.ask(tools=[sdk.tool("time")])).parts == [("time", OSLO), ("time", ROME)]


@pytest.mark.parametrize("arguments", [None, "", " "])
async def test_a_call_with_no_arguments_that_ends_in_stop(sdk, server, arguments):
    server.script = chat_only(saying(calling(0, "time", arguments, "a"), finish_reason="stop"))

    said = await sdk.ask(tools=[sdk.tool("time")])

    assert (said.parts, said.call_ids) == ([("time", {})], ["a"])
    assert said.ending in ("tool_use", "completed")


@only_whole
async def test_arguments_that_come_as_an_object(sdk, server):
    call = {"id": "a", "type": "function", "function": {"name": "time", "arguments": OSLO}}
    choice = {"message": {"role": "assistant", "tool_calls": [call]}, "finish_reason": "stop"}
    server.script = chat_only(replying(200, {"choices": [choice]}))

    assert (await sdk.ask(tools=[sdk.tool("time")])).parts == [("time", OSLO)]


async def test_a_call_that_the_limit_cuts_short_is_not_completed(responses, server):
    server.script = chat_only(saying(calling(0, "time", '{"city": "Os', "a"), finish_reason="length"))

    said = await responses.ask(tools=[responses.tool("time")])

    assert (said.parts, said.ending) == ([("time", None)], "max_output_tokens")


async def test_an_answer_goes_back_as_one_message_that_its_results_follow(sdk, server):
    calls = TWO_CALLS["in turn"]
    server.script = chat_only(saying(thought("Hm."), text("Looking."), *calls, text("Wait.")))
    tools = [sdk.tool("weather"), sdk.tool("time")]
    said = await sdk.ask(tools=tools)

    await sdk.ask([*QUESTION, *said.history, *sdk.results(said.call_ids, "Cold.")], tools=tools)

    _, answer, *results = chats_at(server)[-1]["messages"]
    assert (answer["content"].replace("\n", ""), answer["reasoning_content"]) == ("Looking.Wait.", "Hm.")
    repeated = [(each["id"], json.loads(each["function"]["arguments"])) for each in answer["tool_calls"]]
    assert repeated == [("a", OSLO), ("b", ROME)]
    assert results == [{"role": "tool", "tool_call_id": each, "content": "Cold."} for each in "ab"]


@pytest.mark.parametrize("namespace", ["files", "n" * 62])
async def test_namespaces_and_custom_tools_keep_their_own_form(responses, server, namespace):
    patch = '*** Begin Patch\n+"é"\n'
    tools = [
        {"type": "namespace", "name": namespace, "description": "Files.", "tools": [responses.tool("find")]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: /.+/"}},
    ]

    def call_both(call):
        find, custom = (tool["function"]["name"] for tool in call.json["tools"])
        wrapped = json.dumps({"input": patch})
        pieces = [calling(1, custom, wrapped[:20], "b"), calling(1, arguments=wrapped[20:])]
        saying(calling(0, find, json.dumps(OSLO), "a"), *pieces)(call)

    server.script = chat_only(call_both)
    said = await responses.ask(tools=tools)
    done = {"type": "custom_tool_call_output", "call_id": "b", "output": "Done."}
    await responses.ask([*QUESTION, *said.history, *responses.results("a", "Found."), done], tools=tools)

    assert said.parts == [(f"{namespace}.find", OSLO), ("patch", patch)]
    sent = chats_at(server)[-1]
    find, custom = (tool["function"] for tool in sent["tools"])
    assert len(find["name"]) <= 64 and "Files." in find["description"] and "/.+/" in custom["description"]
    calls = [each["function"] for each in sent["messages"][1]["tool_calls"]]
    assert [(each["name"], json.loads(each["arguments"])) for each in calls] == [
        (find["name"], OSLO),
        ("patch", {"input": patch}),
    ]


async def test_a_refusal_keeps_its_status_and_its_words(sdk, server):
    server.script = chat_only(refusing(400, TOO_LONG))

    with pytest.raises(ERRORS) as raised:
        await sdk.ask()

    error = raised.value.response.json()["error"]
    assert (raised.value.status_code, error["message"]) == (400, TOO_LONG)
    assert error["type"] == "invalid_request_error"


@pytest.mark.parametrize("is_in_stream", [False, True])
async def test_too_long_has_the_code_of_responses(stack, server, is_in_stream):
    error = event({"error": {"message": TOO_LONG, "code": 400}})
    in_stream = replying(200, error + DONE, {"content-type": "text/event-stream"})
    server.script = chat_only(in_stream if is_in_stream else refusing(400, TOO_LONG))

    answer = await post(stack, RESPONSES, body_for(RESPONSES, stream=True))

    assert (answer.status, answer.error) == (400, TOO_LONG)
    assert answer.json["error"]["code"] == "context_length_exceeded"


LAST_BYTES = {
    "an error": event({"error": {"message": "Out of memory.", "code": 500}}),
    "a dropped connection": b"",
    "an early end": b"",
    "no JSON": event("{oops"),
}


@only_streamed
@pytest.mark.parametrize("how", LAST_BYTES)
async def test_a_stream_that_breaks_makes_the_sdk_raise(sdk, server, how):
    def script(call):
        call.begin()
        call.write(chunk(text("One")) + LAST_BYTES[how])
        return call.die() if how == "a dropped connection" else call.end()

    server.script = chat_only(script)

    with pytest.raises(ERRORS, match="Out of memory" if how == "an error" else "capq"):
        await sdk.ask()


@pytest.mark.parametrize("route", [MESSAGES, RESPONSES])
@pytest.mark.parametrize("document", [b"<html>", b"{}", b'{"choices": [{"message": {"content": 5}}]}'])
async def test_what_is_no_chat_completion_gets_502(stack, server, route, document):
    server.script = chat_only(replying(200, document))

    answer = await post(stack, route, body_for(route))

    assert answer.status == 502 and "capq" in answer.error
