"""Flags and settings that each need a forwarder of their own."""

import signal

import psutil
import pytest

from testbed.client import statuses
from testbed.replica import replying
from testbed.waiting import eventually
from tests.forwarder.support import (
    LOOPBACK,
    SAMPLE,
    events_of,
    open_stream,
    predict,
    start_forwarder,
    streaming,
)

pytestmark = pytest.mark.anyio


async def test_the_limit_counts_whole_streams_over_all_workers_and_has_no_queue(lab):
    stack = await start_forwarder(lab, {"max_concurrency": 3}, flags=(*LOOPBACK, "--num-workers", 2))
    await stack.broker.until(sessions=2)
    client = stack.client()
    stack.replica.hold()
    streams = [await open_stream(stack, client) for _ in range(3)]  # each is past its first event

    refused = [await client.post({"args": {}}, path=path) for path in ["/predict", "/stream"] * 10]
    assert {(answer.status, answer.text) for answer in refused} == {(429, '{"detail":"Too many requests"}')}
    assert await client.status_of("/readyz") == 200

    for _, call in streams:
        call.end()
    assert await statuses(answer for answer, _ in streams) == [200] * 3
    await stack.broker.until(in_flight=0)
    stack.replica.script = replying(200, {})
    assert (await predict(client)).status == 200
    assert stack.replica.peak == 3


async def test_false_on_the_command_line_is_false(lab):
    keys = ("model_engine_unwrap", "serialize_results_as_string", "forward_http_status")
    settings = {f"sync.{key}": "false" for key in keys} | {"sync.forward_http_status_in_body": "true"}
    stack = await start_forwarder(lab, settings | {"sync.predict_route": "/run"})
    stack.replica.script = replying(418, {"a": 1})

    answer = await predict(stack.client(), {"x": 1}, url="u")
    assert [(call.path, call.json) for call in stack.replica.arrivals] == [
        ("/run", {"args": {"x": 1}, "url": "u"})
    ]
    assert (answer.status, answer.json) == (200, {"result": {"a": 1}, "status_code": 418})

    answer = await predict(stack.client(), {"serialize_results_as_string": True})
    assert answer.json["result"] == '{"a": 1}'


async def test_bare_answers_passthrough_routes_and_a_second_service(lab):
    streamer = await lab.replica()
    settings = {
        "sync.wrap_response": "false",
        "sync.forwarder_type": "passthrough",
        "sync.routes": "/raw",
        "stream.user_port": streamer.port,
    }
    stack = await start_forwarder(lab, settings)
    client, stack.replica.script, streamer.script = (
        stack.client(),
        replying(200, [1]),
        streaming(b"data: 2\n\n"),
    )
    assert (await predict(client)).json == [1]
    assert events_of(await client.post({"args": {}}, path="/stream")) == [{"result": 2}]

    stack.replica.script = replying(207, b"as it is")
    answer = await client.post(b"not JSON", path="/raw?q=1", method="PUT")
    call = stack.replica.arrivals[-1]
    assert (call.method, call.target, call.body) == ("PUT", "/raw?q=1", b"not JSON")
    assert (answer.status, answer.text) == (207, "as it is")


async def test_it_listens_on_every_address_and_is_ready_once_the_service_is(lab):
    service = await lab.replica()
    service.routes["/health"] = replying(503)
    settings = {"frontend.timeouts.body": "50ms"}
    stack = await start_forwarder(lab, settings, service=service, flags=(), ready=False)
    client, port = stack.client(), int(stack.frontend.url.rpartition(":")[2])
    sockets = psutil.Process(stack.frontend.process.pid).net_connections()
    listeners = {each.laddr.port: each.laddr.ip for each in sockets if each.status == "LISTEN"}
    assert listeners.pop(port) in ("::", "0.0.0.0")
    assert {ip.removeprefix("::ffff:") for ip in listeners.values()} == {"127.0.0.1"}  # the broker's

    assert (await predict(client)).status == 503
    assert [await client.status_of(path) for path in ("/healthz", "/readyz")] == [200, 503]
    assert (await client.post(b'{"args": ', path="/predict", end=False)).status == 408

    service.routes["/health"] = service.script = replying(200, {})
    await eventually(lambda: client.status_of("/readyz"), equals=200)
    assert (await predict(client)).status == 200


async def test_a_stream_that_outlasts_the_graceful_timeout_is_cut(lab):
    stack = await start_forwarder(lab, flags=(*LOOPBACK, "--graceful-timeout", 0))
    stack.replica.hold()
    answer, _ = await open_stream(stack, stack.client())
    stack.frontend.process.signal(signal.SIGTERM)
    assert (await answer.until_over()).cut
    assert list(events_of(answer)[-1]) == ["detail"]
    assert await stack.frontend.process.exit_code() == 0


async def test_a_bad_flag_is_named(lab):
    process = lab.spawn("forwarder", "--config", SAMPLE, "--num-workers", "many")
    assert await process.exit_code() == 1
    assert process.log == "Error: --num-workers: frontend.workers: expected a whole number, not 'many'\n"
