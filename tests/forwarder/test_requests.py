"""Envelopes, streams and routes, under the settings that llm-engine ships."""

import json

import pytest

from testbed.replica import Call, replying
from tests.forwarder.support import events_of, open_stream, predict, start_forwarder, streaming

pytestmark = pytest.mark.anyio

CHAT = "/v1/chat/completions"
BODY_SIZE = 100_000


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    settings = {
        "forwarder.sync.extra_routes": f"['{CHAT}','/only-sync']",
        "stream.routes": f"['{CHAT}','/only-stream']",
        "frontend.limits.body_size": BODY_SIZE,
        "frontend.limits.buffered_body_size": BODY_SIZE,
    }
    return await start_forwarder(shared_lab, settings)


async def test_the_service_gets_args_and_its_answer_comes_back_as_a_string(stack, client):
    stack.replica.script = replying(200, '{"text":"é","n":[1,2.5]}'.encode())
    auth = {"kind": "basic", "username": "ann", "password": "secret"}
    answer = await predict(client, {"prompt": "hi"}, callback_auth=auth, return_pickled=False)
    (call,) = stack.replica.arrivals
    assert (call.method, call.target, call.json) == ("POST", "/predict", {"prompt": "hi"})
    assert call.headers["content-type"] == answer.headers["content-type"] == "application/json"
    assert call.headers["x-request-id"] == answer.headers["x-request-id"]
    assert (answer.status, answer.json) == (200, {"result": json.dumps({"text": "é", "n": [1, 2.5]})})


@pytest.mark.parametrize(
    ("envelope", "payload"),
    [({}, {}), ({"url": "u"}, {"url": "u"}), ({"args": [1]}, [1]), ({"args": "text"}, "text")],
)
async def test_every_field_is_optional_and_args_may_be_any_json(stack, envelope, payload):
    stack.replica.script = replying(200, {})
    assert (await stack.client().post(envelope, path="/predict")).status == 200
    assert [call.json for call in stack.replica.arrivals] == [payload]


async def test_args_may_ask_for_an_object(stack):
    stack.replica.script = replying(200, b'{"a": 1, "b": NaN}')
    answer = await predict(stack.client(), {"serialize_results_as_string": False})
    assert answer.json == {"result": {"a": 1, "b": None}}


@pytest.mark.parametrize("status", [201, 400, 429, 500, 503])
async def test_the_status_is_the_services(stack, status):
    stack.replica.script = replying(status, {"error": "no"})
    answer = await predict(stack.client())
    assert (answer.status, answer.json) == (status, {"result": '{"error": "no"}'})


async def test_an_answer_without_content_stays_so(stack, client):
    stack.replica.script = lambda call: (call.begin(204, {}), call.end())
    answer = await predict(client)
    assert (answer.status, answer.body) == (204, b"")


@pytest.mark.parametrize(
    ("status", "expected"),
    [(200, (502, "the service's answer is not JSON")), (500, (500, "Internal Server Error"))],
)
async def test_an_answer_that_is_not_json_is_an_error(stack, status, expected):
    stack.replica.script = replying(status, b"Internal Server Error")
    answer = await predict(stack.client())
    assert (answer.status, answer.json["detail"]) == expected


async def test_half_an_answer_is_an_error(stack, client):
    stack.replica.script = lambda call: (
        call.begin(200, {"content-length": 9}),
        call.write(b"12"),
        call.die(),
    )
    answer = await predict(client)
    assert answer.status == 502
    assert "closed the connection" in answer.json["detail"]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\xfe\xfd",
        pytest.param(b"[" * 50_000, id="deep"),
        b'{"callback_url": 5}',
        b'{"callback_auth": {"kind": "other"}}',
        b'{"args": {"serialize_results_as_string": "maybe"}}',
    ],
)
async def test_a_bad_envelope_is_refused(stack, body):
    answer = await stack.client().post(body, path="/predict")
    assert (answer.status, list(answer.json), stack.replica.arrivals) == (422, ["detail"], [])


async def test_an_envelope_may_come_in_parts(stack, client):
    stack.replica.script = replying(200, {})
    answer = await client.send(b'{"args": ', path="/predict", end=False)
    await client.get("/healthz")
    answer.upload(b'{"x": 1}}')
    assert (await answer).status == 200
    assert [call.json for call in stack.replica.arrivals] == [{"x": 1}]


async def test_a_client_that_expects_100_continue_is_told_to_send_its_envelope(stack, client):
    stack.replica.script = replying(200, {})
    envelope = b'{"args": {"x": 1}}'
    headers = {"expect": "100-continue", "content-length": len(envelope)}
    answer = await client.send(b"", path="/predict", headers=headers, end=False)
    await answer.changes.until(lambda: answer.interim, "100 Continue")
    answer.upload(envelope)
    assert ((await answer).interim, answer.status) == ([100], 200)
    assert [call.json for call in stack.replica.arrivals] == [{"x": 1}]


async def test_an_envelope_that_stops_coming_is_a_408(lab):
    stack = await start_forwarder(lab, {"frontend.timeouts.body": "200ms"})
    answer = await stack.client().post(b'{"args": ', path="/predict", end=False)
    assert (answer.status, answer.json) == (408, {"detail": "the body timer ran out after 0.2 s"})
    assert stack.replica.arrivals == []


async def test_envelopes_answers_and_events_are_bounded(stack):
    client, large = stack.client(), "x" * BODY_SIZE
    assert (await predict(client, {"x": large})).status == 413
    stack.replica.script = replying(200, {"x": large})
    answer = await predict(client)
    assert (answer.status, "limits.body_size" in answer.json["detail"]) == (502, True)
    stack.replica.script = lambda call: (call.begin(), call.write(f"data: {large}".encode()))
    answer = await client.post({"args": {}}, path="/stream")
    assert (answer.status, "limits.buffered_body_size" in answer.json["detail"]) == (502, True)
    await client.until_body_has("/metrics", "capq_frontend_body_bytes 0.0")


async def test_each_event_is_wrapped(stack, client):
    stack.replica.script = streaming(b'data: {"t": "a"}\n\n: ping\n\n', b"data: text\r\n\r\ndata: [DONE]\n\n")
    answer = await client.post({"args": {"prompt": "hi"}}, path="/stream")
    assert [(call.target, call.json) for call in stack.replica.arrivals] == [("/stream", {"prompt": "hi"})]
    assert answer.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert events_of(answer) == [{"result": {"t": "a"}}, {"result": "text"}, {"result": "[DONE]"}]


async def test_args_may_ask_for_events_as_strings(stack):
    stack.replica.script = streaming(b'data: {"t":  1}\n\n')
    answer = await stack.client().post({"args": {"serialize_results_as_string": True}}, path="/stream")
    assert events_of(answer) == [{"result": '{"t":  1}'}]


async def test_a_stream_that_the_service_refuses_gives_its_status_and_detail(stack, client):
    stack.replica.script = replying(400, {"error": "too long"})
    answer = await client.post({"args": {}}, path="/stream")
    assert (answer.status, answer.json) == (400, {"detail": {"error": "too long"}})


@pytest.mark.parametrize("ending", [Call.die, Call.end])
async def test_the_status_waits_for_the_first_event(stack, client, ending):
    stack.replica.script = lambda call: (call.begin(), call.write(b": ping\n\n"), ending(call))
    answer = await client.post({"args": {}}, path="/stream")
    assert (answer.status, list(answer.json)) == (502, ["detail"])


async def test_a_broken_stream_never_looks_complete(stack, client):
    stack.replica.hold()
    answer, call = await open_stream(stack, client)
    call.write(b'data: {"half')
    call.die()
    assert (await answer.until_over()).cut
    assert [list(event) for event in events_of(answer)] == [["result"], ["detail"]]


async def test_a_client_that_leaves_stops_the_service(stack, client):
    stack.replica.hold()
    answer, call = await open_stream(stack, client)
    answer.leave()
    await call.until_abandoned()
    await stack.broker.until(in_flight=0)


async def test_an_extra_route_keeps_its_path_and_streams_when_args_say_so(stack, client):
    args = {"model": "tiny", "messages": [{"role": "user", "content": "hi"}]}
    whole = await client.post({"args": args}, path=CHAT)
    streamed = await client.post({"args": args | {"stream": True}}, path=CHAT)
    assert [call.target for call in stack.replica.arrivals] == [CHAT, CHAT]
    assert "choices" in json.loads(whole.json["result"])
    first, *_, last = events_of(streamed)
    assert ("choices" in first["result"], last) == (True, {"result": "[DONE]"})


@pytest.mark.parametrize(("path", "stream"), [("/only-sync", True), ("/only-stream", False)])
async def test_an_extra_route_serves_only_the_ways_it_is_listed_for(stack, path, stream):
    answer = await stack.client().post({"args": {"stream": stream}}, path=path)
    assert (answer.status, stack.replica.arrivals) == (400, [])


async def test_nothing_else_reaches_the_service(stack, client):
    unknown, wrong_method = await client.post({}, path="/admin"), await client.get("/predict")
    assert (unknown.status, unknown.json) == (404, {"detail": "Not Found"})
    assert (wrong_method.status, wrong_method.headers["allow"]) == (405, "POST")
    assert stack.replica.arrivals == []


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
async def test_health_is_the_json_string_ok(client, path):
    answer = await client.get(path)
    assert (answer.status, answer.headers["content-type"], answer.text) == (200, "application/json", '"OK"')


async def test_envelopes_are_freed_when_their_answers_end(lab):
    stack = await start_forwarder(lab)
    stack.replica.script = replying(200, {})
    client, process, args = stack.client(), stack.frontend.process, {"image": "x" * (1 << 20)}
    await predict(client, args)
    before = process.memory

    for _ in range(60):
        assert (await predict(client, args)).status == 200

    assert process.memory - before < 20 << 20
