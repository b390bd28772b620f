"""A request reaches the replica as it was sent. Parsing only informs routing."""

import gzip
import json

import pytest

from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from testbed.replica import MODEL, replying

pytestmark = pytest.mark.anyio

BODIES = {
    "invented fields": b'{"zeal": 11, "messages": [{"role":"user","content":"Hi","mood":{}}],"model":"tiny"}',
    "an invented role": b'{"model":"tiny","messages":[{"role":"narrator","content":"Hi"}]}',
    "null content": b'{"model":"tiny","messages":[{"role":"assistant","content":null,"tool_calls":[{}]}]}',
    "token ids": b'{"model":"tiny","prompt":[[1,2,3],[4]],"input":[5,6]}',
    "unsorted keys": b'{"model":"tiny","response_format":{"schema":{"z":1.0,"a":1e3,"m":-0}}}',
    "half an emoji": rb'{"model":"tiny","messages":[{"role":"user","content":"\ud83d"}],"prompt":"\ud83d"}',
    "half an emoji in names": rb'{"model":"\ud83d","prompt_cache_key":"\ud83d","cache_salt":"\ud83d"}',
    "NaN": b'{"model":"tiny","temperature":NaN,"max_tokens":Infinity,"messages":[]}',
    "huge numbers": b'{"model":"tiny","max_tokens":99999999999999999999999,"max_output_tokens":-1}',
    "wrong types": b'{"model":7,"messages":"Hi","stream":"yes","tools":3,"system":{},"input":[[],null,1]}',
    "wrong types inside": b'{"messages":[7,null,{"content":[7,null,{"text":7}]}],"metadata":7}',
    "a repeated key": b'{"model":"other","model":"tiny"}',
    "not an object": b"[1, 2]",
    "not JSON": b'{"model": "tiny", ',
    "not UTF-8": b'{"model":"tiny","messages":[{"role":"user","content":"\xff\xfe"}]}',
    "nothing": b"",
}


@pytest.fixture(scope="module")
async def shared_stack(lab_for_link, link):
    pool = {"replicas": [await lab_for_link.replica()], "aliases": {"gpt-4": MODEL}}
    return await lab_for_link.stack(pools={"chat": pool}, link=link)


@pytest.fixture
def forward(stack, client):
    """Sends a request, and returns it as the replica saw it."""
    stack.replica.script = replying(200)

    async def forward(body=None, **options):
        answer = await client.post(body, **options)
        assert answer.status == 200, answer
        return stack.replica.arrivals[-1]

    return forward


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
async def test_any_body_is_forwarded_byte_for_byte(forward, body):
    for path in (CHAT, COMPLETIONS, MESSAGES, RESPONSES):
        assert (await forward(body, path=path)).body == body


async def test_a_compressed_body_keeps_its_bytes_and_its_label(forward):
    body = gzip.compress(BODIES["invented fields"])

    call = await forward(body, headers={"content-encoding": "gzip"})

    assert (call.body, call.headers["content-encoding"]) == (body, "gzip")


async def test_a_body_of_unknown_length_is_forwarded_whole(stack, client):
    answer = await client.send(b'{"model":', end=False)
    answer.upload(b'"tiny"', end=False)
    answer.upload(b"}")

    assert (await answer).status == 200
    assert stack.replica.arrivals[0].body == b'{"model":"tiny"}'


@pytest.mark.parametrize(
    "template",
    [
        '{ "z":1.50, "model" : "MODEL" ,"a":{"z":1,"a":2,"m":3}}',
        '{"metadata":{"model":"gpt-4"},"user":"gpt-4","prompt":"\\"model\\":\\"gpt-4\\"","model":"MODEL"}',
        '{"prompt":"\\ud83d é","temperature":NaN,"model":"MODEL"}',
    ],
    ids=["spacing and order", "lookalikes", "lenient JSON"],
)
async def test_an_alias_changes_the_top_level_model_and_nothing_else(forward, template):
    call = await forward(template.replace("MODEL", "gpt-4").encode())

    assert call.body.decode() == template.replace("MODEL", MODEL)


async def test_a_model_that_no_replica_lists_is_left_to_the_engine(forward):
    assert json.loads((await forward({"model": "unheard-of"})).body) == {"model": "unheard-of"}


@pytest.mark.parametrize("method", ["GET", "PUT", "PATCH", "DELETE", "OPTIONS"])
async def test_the_method_and_the_target_are_kept(forward, method):
    target = "/files/a%20b%2Fc;v=1?q=%7e+x&q=&empty"

    call = await forward(b"payload", method=method, path=target)

    assert (call.method, call.target, call.body) == (method, target, b"payload")


async def test_the_host_is_the_replicas_own(stack, forward):
    call = await forward(headers={"host": "llm.example.com"})

    assert [value for name, value in call.header_list if name == "host"] == [
        f"127.0.0.1:{stack.replica.port}"
    ]


async def test_end_to_end_headers_are_kept(forward):
    headers = {
        "authorization": "Bearer mine",
        "x-api-key": "mine",
        "anthropic-beta": "a,b",
        "x-odd": "caf\xe9",
    }

    call = await forward(headers=headers, path=f"{MESSAGES}?beta=true")

    assert call.target == f"{MESSAGES}?beta=true"
    assert call.headers.keys() >= headers.keys()
    assert [call.headers[name] for name in ("authorization", "x-api-key")] == ["Bearer mine", "mine"]


async def test_hop_by_hop_headers_stop_at_capq(stack):
    hop_by_hop = {"x-hop": "1", "keep-alive": "timeout=5", "te": "gzip", "proxy-authorization": "Basic eA=="}

    await stack.client("h1").post(headers={"connection": "keep-alive, X-Hop", **hop_by_hop})

    (call,) = stack.replica.arrivals
    assert not call.headers.keys() & hop_by_hop.keys()
    assert "x-hop" not in call.headers.get("connection", "").lower()


async def test_the_replicas_hop_by_hop_headers_stop_at_capq_too(stack, client):
    stack.replica.script = replying(
        200, b"{}", {"connection": "x-hop", "x-hop": 1, "keep-alive": "timeout=5"}
    )

    answer = await client.post()

    assert answer.status == 200
    assert not answer.headers.keys() & {"x-hop", "keep-alive"}


async def test_repeated_headers_of_an_answer_stay_apart(stack, client):
    stack.replica.script = replying(200, b"{}", {"set-cookie": "a=1", "Set-Cookie": "b=2"})

    answer = await client.post()

    assert [value for name, value in answer.header_list if name == "set-cookie"] == ["a=1", "b=2"]


async def test_one_request_id_names_the_request_on_both_sides(stack, client):
    named = await client.post(headers={"x-request-id": "mine-1"})
    unnamed = [await client.post() for _ in range(2)]

    assert named.headers["x-request-id"] == "mine-1"
    assert unnamed[0].headers["x-request-id"] != unnamed[1].headers["x-request-id"]
    seen = [call.headers["x-request-id"] for call in stack.replica.arrivals]
    assert seen == [answer.headers["x-request-id"] for answer in (named, *unnamed)]
