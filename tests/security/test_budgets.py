"""Nobody can starve the rest of memory for bodies, of the event loop, or of slots by a slow upload."""

import asyncio
import gzip

import psutil
import pytest

from capq.admission.bodies import BodyBudget, RequestBody
from capq.apis.errors import HttpError
from capq.config.frontend import Limits
from testbed.client import statuses
from testbed.posing import posing_as
from testbed.prompts import chat
from testbed.spellings import text_of
from testbed.tenants import signed, start, with_keys
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

BODY_BYTES, BODIES = 10_000, 10
BUDGET = {"frontend.limits.waiting_bodies_size": BODIES * BODY_BYTES + 100}


def of_size(size):
    return text_of(chat("a" * (size - len(text_of(chat("a"))) + 1)))


async def full_of(lab, priority, other_priority):
    """Gives a stack whose one slot is taken, and the requests of `flood` that fill its budget."""
    pools = {"main": {"replicas": [await lab.replica()], "capacity": 1}}
    tenants = with_keys(flood={"priority": priority}, other={"priority": other_priority})
    stack = await start(lab, pools=pools, tenants=tenants, settings=BUDGET)
    stack.replica.hold()
    await stack.client().send(b"{}", headers=signed("flood"))
    await stack.replica.next_call()
    flood = []
    for count in range(1, BODIES + 1):
        flood.append(await stack.client().send(of_size(BODY_BYTES), headers=signed("flood")))
        await stack.broker.until(waiting=count)
    return stack, flood


@pytest.mark.parametrize("priorities", [("low", "high"), ("normal", "normal"), ("high", "high")], ids=str)
async def test_a_flood_loses_its_newest_bodies_to_another_tenant(lab, protocol, priorities):
    stack, flood = await full_of(lab, *priorities)

    other = await stack.client(protocol).send(of_size(2 * BODY_BYTES), headers=signed("other"))

    assert await statuses(flood[-2:]) == [503, 503]
    assert "waiting_bodies_size" in flood[-1].error
    assert (await stack.client(protocol).post(of_size(BODY_BYTES), headers=signed("flood"))).status == 503
    stack.replica.release()
    assert set(await statuses([other, *flood[:-2]])) == {200}


async def test_a_lower_priority_or_a_stranger_displaces_nothing(lab, protocol):
    stack, flood = await full_of(lab, "normal", "low")
    client = stack.client(protocol)

    assert (await client.post(of_size(BODY_BYTES), headers=signed("other"))).status == 503
    assert (await client.post(of_size(BODY_BYTES))).status == 401

    stack.replica.release()
    assert set(await statuses(flood)) == {200}


async def test_an_inflated_body_counts_at_its_full_size(lab):
    pools = {"main": {"replicas": [await posing_as(lab, "vllm")]}}
    stack = await start(lab, pools=pools, tenants=with_keys(team={}), settings=BUDGET)
    headers = signed("team", content_encoding="gzip")

    answers = [
        await stack.client().post(gzip.compress(of_size(n * BODY_BYTES)), headers=headers) for n in (20, 2)
    ]

    assert [answer.status for answer in answers] == [503, 200]


def test_bodies_that_were_sent_go_first_and_empty_ones_never():
    budget, shed = BodyBudget(Limits(waiting_bodies_size=100)), []

    def body(tenant, size):
        each = RequestBody(budget, size, lambda _: shed.append((tenant, size)))
        each.owner = 0, tenant
        each.add(b"x" * size, True)
        return each

    sent = body("quiet", 20)
    sent.is_spare = True
    for size in (41, 39, 0):
        body("flood", size)

    body("quiet", 20)
    assert (shed, sent.is_whole) == ([], False)
    body("quiet", 20)
    assert (shed, budget.held_bytes) == ([("flood", 39)], 81)
    with pytest.raises(HttpError):
        body("quiet", 20)


@pytest.mark.parametrize(
    "messages",
    [[{}] * 400_000, [[]] * 400_000, [{"role": "user", "content": [{}] * 400_000}]],
    ids=["objects", "lists", "parts"],
)
async def test_many_tiny_values_are_read_off_the_event_loop(lab, messages):
    stack = await lab.stack()
    stack.replica.script = lambda call: call.reply(200, {})

    answer = await stack.client().post(body := text_of({"messages": messages}))

    assert (answer.status, stack.replica.arrivals[0].body == body) == (200, True)
    assert len(psutil.Process(stack.frontend.process.pid).children()) == 1


@pytest.mark.parametrize("is_sized", [False, True], ids=["chunked", "with a length"])
async def test_uploads_that_trickle_lose_their_slots(lab, protocol, is_sized):
    settings = {"frontend.timeouts.body": 2, "frontend.limits.buffered_body_size": 1000}
    stack = await lab.stack(capacity=2, settings=settings)
    client = stack.client(protocol)
    headers = {"content-type": "application/octet-stream"} | ({"content-length": 10**6} if is_sized else {})
    uploads = await client.send_many(2, b"x" * 2000, path="/upload", headers=headers, end=False)
    await eventually(lambda: len(stack.replica.arrivals), equals=2)
    after = await client.send()

    def trickle():
        for upload in (each for each in uploads if not each.status):
            upload.upload(b"x", end=False)
        return all(upload.status for upload in uploads)

    await eventually(trickle)
    assert await statuses([*uploads, after]) == [408, 408, 200]


async def test_an_upload_above_the_least_rate_outlasts_the_timer(lab, protocol):
    stack = await lab.stack(settings={"frontend.timeouts.body": 3})
    headers = {"content-type": "application/octet-stream"}
    upload = await stack.client(protocol).send(b"x", path="/upload", headers=headers, end=False)

    for _ in range(40):
        upload.upload(b"x" * 2000, end=False)
        await asyncio.sleep(0.1)
    upload.upload(b"x")

    assert (await upload).status == 200
