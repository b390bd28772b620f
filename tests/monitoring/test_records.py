"""What is told of each request: a line in the access log, and spans at an OTLP receiver."""

import json
import re
import secrets
import signal
from pathlib import Path

import pytest

from capq.frontend.telemetry.summary import Summary
from testbed.outside.collector import attributes, collecting
from testbed.prompts import CHAT, MODEL, chat
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

PARENT = "b7ad6b7169203331"


@pytest.fixture(scope="module")
async def collector(anyio_backend):
    async with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def log_file(shared_lab):
    return shared_lab.directory / "access log.jsonl"


@pytest.fixture(scope="module")
async def shared_stack(shared_lab, collector, log_file):
    settings = {"frontend.traces": True, "frontend.access_log": log_file}
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.urls["http/protobuf"], "OTEL_BSP_SCHEDULE_DELAY": "50"}
    return await shared_lab.stack(2, capacity=1, settings=settings, env=env)


@pytest.fixture
def line_of(log_file):
    async def line_of(request_id):
        def find():
            lines = log_file.read_text().split("\n")[:-1] if log_file.exists() else []
            return [line for line in map(json.loads, lines) if line["request_id"] == request_id]

        (line,) = await eventually(find)
        return line

    return line_of


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{PARENT}-{flags}", "tracestate": "vendor=1"}


async def test_a_trace_runs_from_the_client_through_the_queue_to_the_replica(stack, client, collector):
    trace_id, headers = new_trace()

    answer = await client.post(chat(stream=True), headers=headers)

    request, queue, attempt = sorted(await collector.trace(trace_id), key=lambda span: span.name)
    assert (request.name, queue.name, attempt.name) == (f"POST {CHAT}", "queue", "replica")
    assert request.parent_span_id.hex() == PARENT
    assert queue.parent_span_id == attempt.parent_span_id == request.span_id
    assert request.start_time_unix_nano <= queue.start_time_unix_nano
    assert queue.end_time_unix_nano == attempt.start_time_unix_nano < request.end_time_unix_nano
    assert [event.name for event in attempt.events] == ["first token"]
    (call,) = stack.fleet.arrivals
    assert call.headers["traceparent"] == f"00-{trace_id}-{attempt.span_id.hex()}-01"
    assert call.headers["tracestate"] == "vendor=1"
    assert attributes(request).items() >= {
        ("http.response.status_code", 200),
        ("gen_ai.request.model", MODEL),
        ("capq.replica", answer.replica),
        ("capq.request_id", answer.headers["x-request-id"]),
    }
    assert attributes(collector.resources[-1].resource)["service.name"] == "capq"


@pytest.mark.parametrize(
    ("path", "route", "operation"),
    [
        (CHAT, CHAT, "chat"),
        ("/v1/messages?beta=true", "/v1/messages", "chat"),
        ("/v1/completions", "/v1/completions", "text_completion"),
        ("/v1/embeddings", "/v1/embeddings", "embeddings"),
        ("/v1/messages/count_tokens", "/v1/messages/count_tokens", None),
        ("/invoices/42", None, None),
    ],
)
async def test_a_span_names_its_scheme_route_and_operation(stack, collector, path, route, operation):
    trace_id, headers = new_trace()

    await stack.client().post(path=path, headers=headers)

    found = attributes(min(await collector.trace(trace_id), key=lambda span: span.name))
    names = ("url.scheme", "http.route", "gen_ai.operation.name")
    assert [found.get(name) for name in names] == ["http", route, operation]


async def test_each_attempt_has_its_spans(stack, collector, line_of):
    trace_id, headers = new_trace()
    stack.fleet.hold()
    answer = await stack.client().send(headers=headers)

    (await stack.fleet.next_call()).reply(503)
    (await stack.fleet.next_call()).answer()

    spans = await collector.trace(trace_id)
    assert [span.name for span in spans[1:]] == ["queue", "replica", "queue", "replica"]
    assert [span.status.message for span in spans] == ["", "", "refused", "", ""]
    line = await line_of((await answer).headers["x-request-id"])
    assert (line["retries"], line["replica"], line["trace_id"]) == (1, answer.replica, trace_id)


async def test_a_client_that_leaves_the_queue_is_recorded(stack, collector, line_of):
    (trace_id, headers), client = new_trace(), stack.client()
    stack.fleet.hold()
    await client.send_many(2)
    await stack.fleet.until_open(2)
    waiter = await client.send(headers=headers | {"x-request-id": "leaver"})
    await stack.broker.until(waiting=1)

    waiter.leave()

    assert [span.name for span in await collector.trace(trace_id)] == [f"POST {CHAT}", "queue"]
    line = await line_of("leaver")
    assert (line["status"], "replica" in line) == (499, False)
    stack.fleet.release()


async def test_a_trace_that_the_client_does_not_sample_is_passed_on_and_not_exported(stack, collector):
    (quiet_id, quiet), (loud_id, loud) = new_trace("00"), new_trace()

    await stack.client().post(headers=quiet)
    assert re.fullmatch(rf"00-{quiet_id}-\w{{16}}-00", stack.fleet.arrivals[0].headers["traceparent"])
    await stack.client().post(headers=loud)

    await collector.trace(loud_id)
    assert collector.spans(quiet_id) == []


@pytest.mark.parametrize("headers", [{}, {"traceparent": "nonsense"}])
async def test_a_request_without_a_trace_starts_one(stack, collector, line_of, headers):
    answer = await stack.client().post(path="/some/where", headers=headers)

    line = await line_of(answer.headers["x-request-id"])
    request, *_ = await collector.trace(line["trace_id"])
    assert (request.name, request.parent_span_id) == ("POST", b"")


async def test_a_line_tells_how_a_request_went_and_neither_record_holds_a_secret(
    stack, collector, log_file, line_of
):
    body = {"model": MODEL, "messages": [{"role": "user", "content": "hush"}]}

    answer = await stack.client().post(
        body, path=f"{CHAT}?key=hush", headers={"authorization": "Bearer hush"}
    )

    line, usage = await line_of(answer.headers["x-request-id"]), answer.json["usage"]
    assert line.items() >= {("method", "POST"), ("path", CHAT), ("status", 200), ("client", "127.0.0.1")}
    assert line.items() >= {("pool", "default"), ("model", MODEL), ("replica", answer.replica)}
    assert (line["prompt_tokens"], line["output_tokens"]) == (
        usage["prompt_tokens"],
        usage["completion_tokens"],
    )
    assert 0 <= line["queue_ms"] <= line["duration_ms"]
    assert "hush" not in log_file.read_text() + str(await collector.trace(line["trace_id"]))


async def test_a_request_that_the_fallback_serves_is_recorded_with_its_model(stack, collector, line_of):
    (trace_id, headers), fallback = new_trace(), await stack.lab.replica()
    settings = json.dumps({"route_prefix": "/spare", "fallback": fallback.url})
    await stack.broker.call("SetPool", name="spare", settings_json=settings)
    await stack.client().until_body_has("/-/routes", "/spare")

    answer = await stack.client().post(path=f"/spare{CHAT}", headers=headers)

    await stack.broker.call("RemovePool", name="spare")
    line = await line_of(answer.headers["x-request-id"])
    assert (line["model"], line["pool"], line["replica"]) == (MODEL, "spare", fallback.url)
    request, *_ = await collector.trace(trace_id)
    assert attributes(request)["gen_ai.request.model"] == MODEL


async def test_a_clients_text_stays_text(stack, line_of):
    model = 'a"}\n{"status": 1, "\x1b[31m'

    answer = await stack.client().post(chat() | {"model": model})

    assert (await line_of(answer.headers["x-request-id"]))["model"] == model


async def test_an_error_of_ours_is_named(stack, line_of):
    await stack.client().post(headers={"x-capq-deadline-ms": "soon", "x-request-id": "mistaken"})

    assert (await line_of("mistaken")).items() >= {("status", 400), ("error", "bad_request")}


async def test_the_log_follows_a_rotation(stack, log_file, line_of):
    await stack.client().post(headers={"x-request-id": "before"})
    await line_of("before")

    log_file.rename(log_file.with_suffix(".1"))

    await stack.client().post(headers={"x-request-id": "after"})
    assert (await line_of("after"))["status"] == 200


async def test_workers_deliver_their_last_records_as_they_stop(lab, collector):
    settings = {"frontend.traces": True, "frontend.access_log": "-", "frontend.workers": 2}
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.urls["grpc"], "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    stack = await lab.stack(settings=settings, env=env | {"OTEL_SERVICE_NAME": "door"})
    trace_id, headers = new_trace()
    await stack.client().post(headers=headers)

    stack.frontend.process.signal(signal.SIGTERM)

    assert await stack.frontend.process.exit_code() == 0
    assert len(collector.spans(trace_id)) == 3
    assert "door" in [attributes(each.resource)["service.name"] for each in collector.resources]
    assert [json.loads(line)["trace_id"] for line in stack.frontend.process.output.splitlines()] == [trace_id]


async def test_a_collector_that_refuses_spans_is_named_once(stack, collector):
    process, collector.status = stack.frontend.process, 401
    for _ in range(3):
        trace_id, headers = new_trace()
        await stack.client().post(headers=headers)
        await collector.trace(trace_id)
    await process.until_logged("Spans are being lost")

    collector.status = 200
    await stack.client().post()

    await process.until_logged("takes spans again")
    assert len(re.findall("WARNING|ERROR", process.unread_log())) == 1


async def test_a_mistake_ends_the_command_and_is_named(lab):
    no_folder = lab.spawn("frontend", "--port", 0, "--access-log", lab.directory / "no" / "log")
    no_protocol = lab.spawn("frontend", "--port", 0, "--traces", env={"OTEL_EXPORTER_OTLP_PROTOCOL": "udp"})

    assert [await each.exit_code() for each in (no_folder, no_protocol)] == [1, 1]
    assert "cannot write the access log" in no_folder.log
    assert "must be http/protobuf or grpc" in no_protocol.log


def test_the_manual_explains_each_field():
    page = (Path(__file__).parents[2] / "docs" / "request-records.md").read_text()

    assert [name for name in Summary.__struct_fields__ if f"`{name}`" not in page] == []
