"""Work that outlives its request's connection holds a slot until it has ended."""

import signal
import uuid

import pytest

from testbed.canned import event, typed
from testbed.posing import posing_as
from testbed.prompts import RESPONSES, chat
from testbed.replica import MODEL
from testbed.tenants import signed, start, until_usage, usage_of, with_keys
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

JOB = {"model": MODEL, "input": "Go on.", "background": True}
USAGE = {"input_tokens": 70, "output_tokens": 900}
TEAM = signed("team")


class Jobs:
    """A replica's script. Each POST starts a job, and a GET tells of it until `finish`."""

    def __init__(self):
        self.ids, self.polls, self.poll_status = [], [], 200
        self._state = {"status": "queued"}

    def __call__(self, call):
        if call.method == "POST":
            self.ids.append(f"job_{uuid.uuid4().hex}")
            return call.reply(200, {"id": self.ids[-1], "status": "queued"})
        self.polls.append(call)
        return call.reply(self.poll_status, {"id": call.path.split("/")[3], **self._state})

    def finish(self, status="completed", **more):
        self._state = {"status": status, "usage": USAGE, **more}

    async def until_polled(self, times):
        wanted = len(self.polls) + times
        await eventually(lambda: len(self.polls) >= wanted)


def response_event(kind, **response):
    return typed(f"response.{kind}", response=response)


@pytest.fixture(scope="module")
async def shared_stack(lab_for_link, link):
    pools = {"main": {"replicas": [await posing_as(lab_for_link, "vllm")], "capacity": 1}}
    tenants = with_keys(team={}, other={})
    settings = {"frontend.batches.serve": "never"}  # The replica has that API, though it poses as vLLM.
    return await start(
        lab_for_link, frontends=link == "remote", settings=settings, pools=pools, tenants=tenants
    )


@pytest.fixture
def jobs(stack):
    stack.replica.script = Jobs()
    return stack.replica.script


@pytest.mark.parametrize("path", [RESPONSES, "/v1/videos", "/v1/batches"])
async def test_the_next_request_waits_for_the_job_whose_usage_is_counted(stack, client, jobs, path):
    requests, prompt, output = await usage_of(stack, "team")
    first = await client.post(JOB, path=path, headers=TEAM)
    second = await client.send(JOB, path=path, headers=TEAM)

    await stack.broker.until(in_flight=1, waiting=1)
    assert (first.json["status"], len(jobs.ids)) == ("queued", 1)
    assert (await client.get(f"{path}/{jobs.ids[0]}", headers=TEAM)).json["status"] == "queued"

    jobs.finish()
    await second
    await until_usage(stack, "team", requests + 2, prompt + 140, output + 1800)
    assert {call.path for call in jobs.polls} == {f"{path}/{each}" for each in jobs.ids}


@pytest.mark.parametrize("status", ["cancelled", "failed", "incomplete"])
async def test_any_end_frees_the_slot(stack, jobs, status):
    await stack.client().post(JOB, path=RESPONSES, headers=TEAM)

    jobs.finish(status)

    await stack.broker.until(in_flight=0)


async def test_a_busy_replica_keeps_the_slot_and_one_that_has_lost_the_job_does_not(stack, jobs):
    jobs.poll_status = 503
    await stack.client().post(JOB, path=RESPONSES, headers=TEAM)
    await jobs.until_polled(4)
    await stack.broker.until(in_flight=1)

    jobs.poll_status = 404

    await stack.broker.until(in_flight=0)


async def test_a_batchs_output_belongs_to_its_tenant(stack, jobs):
    client, made = stack.client(), f"file_{uuid.uuid4().hex}"
    batch = await client.post({}, path="/v1/batches", headers=TEAM)
    jobs.finish(output_file_id=made)
    await client.get(f"/v1/batches/{batch.json['id']}", headers=TEAM)

    answers = [await client.get(f"/v1/files/{made}/content", headers=signed(t)) for t in ("other", "team")]

    assert [answer.status for answer in answers] == [404, 200]


@pytest.mark.parametrize("flag", [True, "true", 1])
@pytest.mark.parametrize("how", ["left before its answer", "left in mid-stream", "cut in mid-stream"])
async def test_a_stream_that_breaks_off_does_not_free_the_slot(stack, client, flag, how):
    requests, prompt, output = await usage_of(stack, "team")
    stack.replica.hold()
    answer = await client.send(JOB | {"background": flag, "stream": True}, path=RESPONSES, headers=TEAM)
    call, name = await stack.replica.next_call(), f"resp_{uuid.uuid4().hex}"
    stack.replica.script = jobs = Jobs()
    if how == "left before its answer":
        answer.leave()
        await client.get("/-/live")
    call.begin()
    call.write(response_event("created", id=name, status="queued"))
    call.write(event({"type": "response.output_text.delta", "delta": "One"}))
    if how != "left before its answer":
        await answer.until_body_has(b"One")
        answer.leave() if how == "left in mid-stream" else call.die()

    await jobs.until_polled(1)
    await stack.broker.until(in_flight=1)
    jobs.finish()

    await until_usage(stack, "team", requests + 1, prompt + 70, output + 900)
    assert {poll.path for poll in jobs.polls} == {f"{RESPONSES}/{name}"}


async def test_an_engines_own_ways_to_go_on_without_a_client_are_covered(lab):
    pools = {
        "sglang": {"replicas": [sglang := await posing_as(lab, "sglang")], "capacity": 1},
        "llama": {"replicas": [llama := await posing_as(lab, "llama.cpp", "other")]},
    }
    stack = await lab.stack(pools=pools)
    await stack.client().post(chat(model="other"), headers={"x-conversation-id": "one"})
    assert "x-conversation-id" not in llama.arrivals[0].headers

    sglang.hold()
    answer = await stack.client().send({"model": MODEL, "text": "Hi", "background": True}, path="/generate")
    call = await sglang.next_call()
    answer.leave()
    after = await stack.client().send()
    await stack.broker.until(in_flight=1, waiting=1)

    assert not call.abandoned
    sglang.release()
    await after


@pytest.mark.parametrize("on_broker_loss", ["share", "abort"])
async def test_a_new_broker_hears_of_the_job(lab, on_broker_loss):
    stack = await lab.stack(capacity=1, link="remote", settings={"frontend.on_broker_loss": on_broker_loss})
    stack.replica.script = jobs = Jobs()
    await stack.client().post(JOB, path=RESPONSES, headers={"accept-encoding": "gzip"})
    assert stack.replica.arrivals[0].headers["accept-encoding"] == "identity"

    stack.broker.process.signal(signal.SIGKILL)
    await jobs.until_polled(6)  # By now the frontend's timer has lapsed.
    await lab.restart(stack.broker)

    await stack.broker.until(in_flight=1, recovering=False)
    jobs.finish()
