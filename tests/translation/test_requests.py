"""The chat that a request in Messages or Responses becomes, and the requests that cannot become one."""

import copy
import gzip
import json
import random

import pytest

from testbed.chat_only import chat_only, chats_at, saying, text
from testbed.prompts import MESSAGES, RESPONSES, prose
from testbed.replica import MODEL, replying
from tests.translation.clients import QUESTION, SCHEMA, MessagesClient, ResponsesClient, body_for, post

pytestmark = pytest.mark.anyio

SEEDS = 400
URL = "data:image/png;base64,AAAA"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
INPUT_IMAGE = {"type": "input_image", "image_url": URL}
FORMAT = {"type": "json_schema", "schema": SCHEMA}


def words(content, kind="text"):
    return {"type": kind, "text": content}


def turn(role, *content):
    return {"role": role, "content": list(content)}


# One conversation in each API, and the chat that both mean.
FULL = {
    MESSAGES: {
        "system": [words("x-anthropic-billing-header: cc_version=1;"), words("Be brief."), words("Be kind.")],
        "messages": [
            turn("user", words("Where is this?"), IMAGE),
            turn(
                "assistant",
                {"type": "thinking", "thinking": "Hm.", "signature": ""},
                words("Looking."),
                {"type": "tool_use", "id": "a", "name": "map", "input": {"city": "Oslo"}},
            ),
            *MessagesClient.results("a", [words("Here."), IMAGE]),
            turn("system", words("It is late.")),
        ],
        "tools": [MessagesClient.tool("map")],
        "tool_choice": {"type": "tool", "name": "map", "disable_parallel_tool_use": True},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low", "format": FORMAT},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
        "max_tokens": 64,
        "temperature": 0.5,
    },
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            turn("developer", words("Be kind.", "input_text")),
            turn("user", words("Where is this?", "input_text"), INPUT_IMAGE),
            {"type": "reasoning", "summary": [], "content": [words("Hm.", "reasoning_text")]},
            turn("assistant", words("Looking.", "output_text")),
            {"type": "function_call", "call_id": "a", "name": "map", "arguments": '{"city": "Oslo"}'},
            *ResponsesClient.results("a", [words("Here.", "input_text"), INPUT_IMAGE]),
            turn("developer", words("It is late.", "input_text")),
        ],
        "tools": [ResponsesClient.tool("map")],
        "tool_choice": {"type": "function", "name": "map"},
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": FORMAT},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "prompt_cache_key": "someone",
        "max_output_tokens": 64,
        "temperature": 0.5,
    },
}
CHAT_IMAGE = {"type": "image_url", "image_url": {"url": URL}}
CHAT_CALL = {"id": "a", "type": "function", "function": {"name": "map", "arguments": '{"city": "Oslo"}'}}
FULL_CHAT = {
    "model": MODEL,
    "messages": [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        turn("user", words("Where is this?"), CHAT_IMAGE),
        {"role": "assistant", "content": "Looking.", "tool_calls": [CHAT_CALL]}
        | {"reasoning": "Hm.", "reasoning_content": "Hm."},
        {"role": "tool", "tool_call_id": "a", "content": "Here."},
        turn("user", CHAT_IMAGE, words("It is late.")),
    ],
    "tools": [
        {"type": "function", "function": {"name": "map", "description": "Looks it up.", "parameters": SCHEMA}}
    ],
    "tool_choice": {"type": "function", "function": {"name": "map"}},
    "parallel_tool_calls": False,
    "reasoning_effort": "low",
    "response_format": {
        "type": "json_schema",
        "json_schema": {"name": "answer", "strict": True, "schema": SCHEMA},
    },
    "max_tokens": 64,
    "temperature": 0.5,
}

in_both_apis = pytest.mark.parametrize("route", [MESSAGES, RESPONSES])


@pytest.fixture(autouse=True)
def only_chat(server):
    server.script = chat_only(saying(text("Fine.")))


@in_both_apis
async def test_a_conversation_with_images_tools_and_reasoning(stack, server, route):
    answer = await post(stack, route, body_for(route, **FULL[route]))

    assert (answer.status, answer.headers.get("x-capq-left-out")) == (200, None)
    (sent,) = chats_at(server)
    assert {name: value for name, value in sent.items() if name != "cache_salt"} == FULL_CHAT


@in_both_apis
@pytest.mark.parametrize("size", [100, 3 << 20])
@pytest.mark.parametrize("is_compressed", [False, True])
async def test_large_and_compressed_bodies(stack, server, route, size, is_compressed, streams):
    turns = [{"role": "user", "content": prose(size) + "é"}]
    prompt = {"messages" if route == MESSAGES else "input": turns}
    body = json.dumps(body_for(route, stream=streams, **prompt)).encode()
    headers = {"accept-encoding": "gzip"} | ({"content-encoding": "gzip"} if is_compressed else {})

    answer = await post(stack, route, gzip.compress(body, 1) if is_compressed else body, headers)

    assert answer.status == 200 and "Fine." in answer.text
    call = server.arrivals[-1]
    assert call.json["messages"] == turns
    assert (call.headers.get("content-encoding"), call.headers["accept-encoding"]) == (None, "identity")


DOCUMENT = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "A"}}
INNER_NAMESPACE = {"type": "namespace", "name": "inner", "tools": [ResponsesClient.tool("map")]}


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (MESSAGES, {"messages": [turn("user", words("A"), DOCUMENT)]}, "`messages[0].content[1]` (document)"),
        (
            MESSAGES,
            {"messages": MessagesClient.results("a", [DOCUMENT])},
            "`messages[0].content[0].content[0]`",
        ),
        (MESSAGES, {"messages": [*QUESTION, turn("assistant", words("It is"))]}, "`messages[1]`"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`tools[0]`"),
        (MESSAGES, {"mcp_servers": [{"name": "a"}]}, "`mcp_servers`"),
        (MESSAGES, {"system": [IMAGE]}, "`system` (image)"),
        (RESPONSES, {"input": [turn("user", {"type": "input_file"})]}, "`input[0].content[0]` (input_file)"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "`input[0]` (item_reference)"),
        (RESPONSES, {"input": [{"type": "reasoning", "summary": []}]}, "`input`"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "`tools[0]` (web_search)"),
        (RESPONSES, {"tools": [ResponsesClient.tool("map")] * 2}, "`tools[1]`"),
        (RESPONSES, {"tools": [INNER_NAMESPACE | {"tools": [INNER_NAMESPACE]}]}, "`tools[0].tools[0]`"),
        (RESPONSES, {"tool_choice": {"type": "allowed_tools"}}, "`tool_choice`"),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "`include[0]`"),
        (RESPONSES, {"conversation": "conv_1"}, "`conversation`"),
        (RESPONSES, {"background": True}, "`background`"),
    ],
)
async def test_what_a_chat_cannot_express_is_refused_by_name(stack, server, route, fields, named):
    answer = await post(stack, route, body_for(route, **fields))

    assert (answer.status, chats_at(server)) == (400, [])
    assert named in answer.error
    assert route == MESSAGES or answer.json["error"]["code"] == "not_expressible"  # Messages has no codes.


async def test_a_stored_response_cannot_be_continued(lab):
    stack = await lab.stack()  # With tenants, capq itself answers 404 for an id that it has not seen.
    stack.replica.script = chat_only(saying(text("Fine.")))

    answer = await stack.client().post(body_for(RESPONSES, previous_response_id="resp_1"), path=RESPONSES)

    assert (answer.status, chats_at(stack.replica)) == (400, [])
    assert "`previous_response_id`" in answer.error


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking.budget_tokens"),
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_tool_uses"}]}}, "context_management"),
        (
            MESSAGES,
            {"tools": [{"name": "a", "input_schema": {}, "input_examples": [{}]}]},
            "tools.input_examples",
        ),
        (RESPONSES, {"tools": [{"type": "web_search", "external_web_access": False}]}, "tools.web_search"),
        (RESPONSES, {"store": True, "truncation": "auto"}, "store, truncation"),
    ],
)
async def test_what_is_harmless_to_leave_out_is_named_in_a_header(stack, route, fields, named, streams):
    answer = await post(stack, route, body_for(route, stream=streams, **fields))

    assert (answer.status, answer.headers["x-capq-left-out"]) == (200, named)


def nest(depth):
    return [nest(depth - 1)] if depth else []


ODD_VALUES = [None, True, 0, -1, 1.5, 10**30, float("nan"), "", "x", "\ud800", "a\r\nb", [], {}, [None], [[]]]
ODD_VALUES += [
    ["x"],
    [{}],
    {"type": None},
    {"type": []},
    {"type": "x"},
    {"text": 1},
    {"\udc00": 1},
    nest(300),
]


def places_in(value):
    """Lists each container inside a value, with each of its keys."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places_in(value[key])]]


def spoil(body, rng):
    """Replaces or removes a few values, anywhere but in the model's name."""
    places = [place for place in places_in(body) if place[1] != "model"]
    for container, key in rng.sample(places, rng.randint(1, 3)):
        other, other_key = rng.choice(places)
        if isinstance(container, dict) and rng.random() < 0.2:
            container.pop(key)
        elif rng.random() < 0.2 and (isinstance(other, list) or other_key in other):
            container[key] = copy.deepcopy(other[other_key])
        else:
            container[key] = rng.choice(ODD_VALUES)
    return body


@in_both_apis
async def test_a_malformed_request_is_served_or_gets_400(stack, route):
    statuses, base = set(), body_for(route, **FULL[route])
    if route == RESPONSES:
        custom = {"type": "custom", "name": "patch", "format": {"definition": "start: /.+/"}}
        base["tools"] = [*base["tools"], INNER_NAMESPACE, custom]
    for seed in range(SEEDS):
        body = spoil(json.loads(json.dumps(base)) | {"stream": seed % 2 == 0}, random.Random(seed))
        # Another process reads a compressed body, so what it finds must survive the way back.
        headers = {"content-encoding": "gzip"} if seed % 3 == 0 else {}

        answer = await post(
            stack, route, gzip.compress(json.dumps(body).encode()) if headers else body, headers
        )

        assert answer.status in (200, 400), (seed, answer)
        assert answer.status == 400 or "Fine." in answer.text, (seed, answer)
        statuses.add(answer.status)
    assert statuses == {200, 400}


@in_both_apis
async def test_a_schema_of_any_depth_is_served_or_gets_400(stack, server, route):
    choice = {"message": {"content": "Fine."}}
    server.script = chat_only(replying(200, {"choices": [choice]}))  # It need not parse the request.
    tool = (MessagesClient if route == MESSAGES else ResponsesClient).tool("map")
    body = json.dumps(body_for(route, tools=[tool]))
    for depth in [*range(900, 1010, 2), 1500, 10_000]:  # Each parser and encoder gives up somewhere in here.
        deep = body.replace('"string"', "[" * depth + "]" * depth).encode()

        assert (await post(stack, route, deep)).status in (200, 400), depth
