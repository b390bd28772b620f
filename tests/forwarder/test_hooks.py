"""The callback and logging hooks. Receivers are mock servers on loopback."""

import base64
import json
import signal
import stat

import pytest

from capq.forwarder import hooks
from capq.forwarder.envelopes import Envelope
from capq.forwarder.settings import HookSettings
from capq.frontend.telemetry.metrics import WorkerMetrics
from testbed.replica import replying
from testbed.waiting import eventually
from tests.forwarder.support import predict, start_forwarder, streaming

pytestmark = pytest.mark.anyio

POSTED = {"result": '"the answer"', "task_id": None}


@pytest.fixture(scope="module")
async def receivers(shared_lab):
    """The default one, another that is allowed, and one that is not."""
    return await shared_lab.replicas(3)


@pytest.fixture(scope="module")
async def shared_stack(shared_lab, receivers):
    settings = {
        "hooks.default_callback_url": f"{receivers[0].url}/default",
        "hooks.default_callback_auth": "{kind: basic, username: ops, password: ours}",
        "hooks.allowed_callback_hosts": f"127.0.0.1:{receivers[1].port}",
        "hooks.user_id": "user-7",
        "hooks.endpoint_name": "echo",
        "hooks.log_sink": shared_lab.directory / "records.jsonl",
        "max_concurrency": 1,
    }
    return await start_forwarder(shared_lab, settings)


@pytest.fixture(autouse=True)
async def scripts(stack, receivers):
    stack.replica.script = replying(200, "the answer")
    receivers.follow(replying(200))


def credentials(call):
    return base64.b64decode(call.headers["authorization"].removeprefix("Basic ")).decode()


async def test_the_default_receiver_gets_the_answer(stack, receivers):
    await predict(stack.client())
    call = await receivers[0].next_call()
    assert (call.method, call.path, call.json, credentials(call)) == ("POST", "/default", POSTED, "ops:ours")


async def test_a_request_may_name_an_allowed_receiver_and_its_password(stack, receivers):
    auth = {"kind": "basic", "username": "ann", "password": "hers"}
    await predict(stack.client(), callback_url=f"{receivers[1].url}/done?job=1", callback_auth=auth)
    call = await receivers[1].next_call()
    assert (call.target, call.json, credentials(call)) == ("/done?job=1", POSTED, "ann:hers")
    assert receivers[0].arrivals == []


async def test_the_default_password_goes_only_to_the_default_host(stack, receivers):
    for receiver, expected in zip(receivers[:2], ["ops:ours", "user-7:"], strict=True):
        await predict(stack.client(), callback_url=f"{receiver.url}/other")
        assert credentials(await receiver.next_call()) == expected


async def test_a_callback_delays_no_answer_and_holds_no_slot(stack, receivers):
    receivers[0].hold()
    for _ in range(3):
        assert (await predict(stack.client())).status == 200
    for _ in range(3):
        (await receivers[0].next_call()).reply()


async def test_a_callback_gets_three_tries_and_follows_no_redirect(stack, receivers):
    receivers[1].script = replying(307, headers={"location": receivers[2].url})
    url = f"{receivers[1].url}/secret-path"
    answer = await predict(stack.client(), {"prompt": "the prompt"}, callback_url=url)
    process = stack.frontend.process
    await process.until_logged(f"The callback hook failed for request {answer.headers['x-request-id']}")
    assert (len(receivers[1].arrivals), receivers[2].arrivals) == (3, [])
    written = process.log + process.output
    assert [text for text in ("the prompt", "the answer", "secret-path", "ours") if text in written] == []


@pytest.mark.parametrize(
    ("url", "status"),
    [
        ("http://{other}/", 403),
        ("http://{other}/{allowed}", 403),
        ("http://{other}#@{allowed}", 403),
        ("http://{other}?@{allowed}", 403),
        ("http://{allowed}@{other}/", 422),
        ("http://{other}\\@{allowed}/", 422),
        ("http://{allowed}\t@{other}/", 422),
        ("http://{allowed}/\r\nhost: {other}", 422),
        ("ftp://{allowed}/", 422),
        ("//{allowed}/", 422),
    ],
)
async def test_no_other_host_is_called(stack, receivers, url, status):
    url = url.format(allowed=f"127.0.0.1:{receivers[1].port}", other=f"127.0.0.1:{receivers[2].port}")
    answer = await predict(stack.client(), callback_url=url)
    assert (answer.status, answer.json["detail"].startswith("callback_url: ")) == (status, True)
    assert stack.replica.arrivals == receivers.arrivals == []


async def test_the_sink_gets_one_record_for_an_answer_and_none_for_a_stream(stack, receivers):
    client, sink = stack.client(), stack.lab.directory / "records.jsonl"
    stack.replica.script = streaming(b"data: 1\n\n")
    await client.post({"args": "for the record"}, path="/stream")
    stack.replica.script = replying(200, "the answer")
    await predict(client, "for the record", callback_auth={"kind": "basic", "username": "a", "password": "b"})

    await receivers[0].next_call()
    (line,) = await eventually(
        lambda: sink.exists() and [line for line in sink.read_text().splitlines() if "for the record" in line]
    )
    record = json.loads(line)
    assert json.loads(record["REQUEST_BODY"]) == {"args": "for the record"}
    assert (record["RESPONSE_BODY"], record["ENDPOINT_NAME"]) == (POSTED, "echo")
    assert stat.S_IMODE(sink.stat().st_mode) == 0o600
    assert len(receivers[0].arrivals) == 1


async def test_a_drain_waits_for_the_hooks(lab):
    sink = await lab.replica()
    stack = await start_forwarder(lab, {"hooks.log_sink": f"{sink.url}/records"})
    stack.replica.hold()
    sink.hold()
    answer = await stack.client().send({"args": 1}, path="/predict")
    call = await stack.replica.next_call()
    stack.frontend.process.signal(signal.SIGTERM)
    await stack.frontend.process.until_logged("Draining")
    call.reply(200, "the answer")
    assert (await answer).status == 200

    (await sink.next_call()).reply(500)
    second_try = await sink.next_call()
    assert second_try.json["RESPONSE_BODY"] == POSTED
    second_try.reply()
    assert await stack.frontend.process.exit_code() == 0


@pytest.mark.parametrize(("limit", "value"), [("MAX_PENDING", 2), ("MAX_PENDING_BYTES", 150)])
async def test_pending_deliveries_are_bounded(receivers, monkeypatch, caplog, limit, value):
    monkeypatch.setattr(hooks, limit, value)
    pending = []
    subject = hooks.Hooks(
        HookSettings(default_callback_url=receivers[0].url), pending.append, WorkerMetrics(None)
    )
    envelope = Envelope.parse(b"{}")

    for _ in range(2):  # the room comes back
        for _ in range(5):
            subject.run(b"id", envelope, subject.callback_for(envelope), "x" * 100)
        while pending:
            await pending.pop()
    assert (len(receivers[0].arrivals), caplog.text.count("have not ended")) == (4, 6)
