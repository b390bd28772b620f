"""The hop from GPUStack's server to its workers."""

import os

import aiohttp
import pytest

from testbed.prompts import chat
from testbed.replica import Call, replying
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

INSTANCE = "x-gpustack-model-instance"
HOP = {
    "named_replicas": True,
    "when_down": "wait",
    "allow_paths": ["/proxy"],
    "free_paths": ["/serveLogs", "/files"],
    "health": {"path": "/healthz"},
}


@pytest.fixture
async def workers(stack, add_pool):
    workers = await stack.lab.replicas(2)
    for worker in workers:
        worker.routes["/healthz"] = Call.reply
    entries = [
        {
            "url": each,
            "name": f"worker-{n}",
            "api_key": f"token-{n}",
            "headers": {INSTANCE: f"model-1-{n}.static"},
        }
        for n, each in enumerate(workers)
    ]
    await add_pool(replicas=entries, capacity=1, **HOP)
    return workers


def at(number, **headers):
    return {"x-capq-replica": f"worker-{number}", **headers}


async def test_requests_and_probes_carry_the_workers_token_and_headers(client, workers):
    await client.post(headers=at(1, authorization="Bearer mine", **{INSTANCE: "model-9-9.static"}))

    (call,), probe = workers[1].arrivals, next(each for each in workers[1].probes if each.path == "/healthz")
    for each in (call, probe):
        ours = sorted(pair for pair in each.header_list if pair[0] in ("authorization", INSTANCE))
        assert ours == [("authorization", "Bearer token-1"), (INSTANCE, "model-1-1.static")]
    assert "x-capq-replica" not in call.headers


async def test_the_advertised_address_wins_over_the_url(stack, client, add_pool, replica):
    unreachable = f"http://{stack.lab.port().address}"
    await add_pool(replicas=[{"url": unreachable, "advertised_address": f"127.0.0.1:{replica.port}"}])

    answer = await client.post()

    assert (answer.status, answer.replica, len(replica.arrivals)) == (200, unreachable, 1)


async def test_a_caller_names_its_worker_by_name_or_url(client, workers):
    names = ["worker-1", "worker-1", workers[0].url, workers[0].url]

    answers = [await client.post(headers={"x-capq-replica": name}) for name in names]

    assert [workers.index(workers.that_served(answer)) for answer in answers] == [1, 1, 0, 0]


async def test_a_server_outside_the_pool_cannot_be_named(client, workers, replica):
    answer = await client.post(headers={"x-capq-replica": replica.url})

    assert answer.status == 404
    assert replica.connections_made == 0


async def test_naming_needs_the_pools_leave(stack, add_pool):
    fleet = await stack.lab.replicas(2)
    await add_pool(replicas=fleet, placement="round-robin")

    answers = [await stack.client().post(headers={"x-capq-replica": fleet[0].url}) for _ in range(4)]

    assert {answer.replica for answer in answers} == set(fleet.urls)


async def test_control_calls_pass_a_full_worker_while_inference_waits_for_it(stack, client, workers):
    workers[0].hold()
    answers = await client.send_many(2, path="/proxy/v1/chat/completions", headers=at(0))
    await stack.broker.until(in_flight=1, waiting=1)
    await workers[0].next_call()

    control = await client.send(b"", method="GET", path="/files/size?path=%2Fm", headers=at(0))
    (await workers[0].next_call()).reply(200, {"size": 7})

    assert (await control).json == {"size": 7}
    assert (await client.get("/admin", headers=at(0))).status == 403
    workers[0].release()
    assert [(await answer).replica for answer in answers] == [workers[0].url] * 2


async def test_a_log_streams_raw_and_holds_no_slot(stack, client, workers):
    workers.hold()
    answer = await client.send(b"", method="GET", path="/serveLogs/1?follow=true", headers=at(1))
    call = await workers[1].next_call()

    call.begin(200, {"content-type": "application/octet-stream"})
    await answer.until_head()
    for piece in (b"loading 10%\r", b"\xff\n\n", b"  no newline"):
        call.write(piece)
        await answer.until_body_has(piece)
    assert (await stack.broker.counts())["in_flight"] == 0
    call.end()

    assert (await answer).body == b"loading 10%\r\xff\n\n  no newline"


@pytest.mark.parametrize("path", ["/proxy/work", "/serveLogs/1"])
async def test_a_caller_waits_for_its_worker_to_become_reachable(stack, workers, path):
    await workers[0].stop()
    await stack.broker.until_state(workers[0], "DOWN")

    answer = await stack.client().send(path=path, headers=at(0, **{"x-capq-deadline-ms": 60_000}))
    await stack.broker.until(waiting=1)
    await workers[0].start()

    assert ((await answer).status, answer.replica) == (200, workers[0].url)


async def test_the_wait_ends_at_the_callers_deadline(stack, client, workers):
    await workers[0].stop()
    await stack.broker.until_state(workers[0], "DOWN")

    answer = await client.post(path="/proxy/work", headers=at(0, **{"x-capq-deadline-ms": 100}))

    assert (answer.status, answer.json["error"]["code"]) == (504, "deadline_timeout")
    assert workers.arrivals == []


async def test_a_deadline_must_be_a_number(client, workers):
    assert (await client.post(headers={"x-capq-deadline-ms": "soon"})).status == 400


async def test_a_multipart_upload_streams_to_the_worker(stack, workers):
    first, last = os.urandom(2 << 20), os.urandom(100)

    async def audio():
        yield first
        await eventually(lambda: workers[0].open and workers[0].open[0].body)
        yield last

    form = aiohttp.FormData({"model": "whisper"})
    form.add_field("file", audio(), filename="talk.wav")
    async with aiohttp.ClientSession() as http:
        answer = await http.post(f"{stack.frontend.url}/proxy/upload", data=form, headers=at(0))
        await answer.read()

    (call,) = workers[0].arrivals
    assert answer.status == 200
    assert first + last in call.body
    assert call.headers["content-type"].partition("boundary=")[2].encode() in call.body


@pytest.mark.parametrize("status", [400, 404, 429, 500, 503])
async def test_an_error_status_passes_unchanged_and_is_tried_nowhere_else(stack, workers, status):
    workers.follow(replying(status, b"why", {"content-type": "text/plain", "retry-after": "9"}))

    answer = await stack.client().post(path="/proxy/v1/chat/completions", headers=at(0))

    assert (answer.status, answer.body, answer.headers["retry-after"]) == (status, b"why", "9")
    assert len(workers.arrivals) == 1


async def test_an_events_lines_stay_together_and_a_failure_is_one_more_event(client, workers):
    workers.hold()
    answer = await client.send(chat(stream=True), path="/proxy/v1/messages", headers=at(0))
    call = await workers[0].next_call()
    lines = [b"event: ping\n", b"id: 1\n", b"data: one\n", b"data: two\n", b"\n"]

    call.begin()
    for line in lines:
        call.write(line)
        await answer.until_body_has(line)
    call.die()

    event, error, rest = (await answer.until_over()).body.split(b"\n\n")
    assert event + b"\n\n" == b"".join(lines)
    assert error.startswith(b"event: error\ndata: {")
    assert (rest, answer.cut) == (b"", True)
