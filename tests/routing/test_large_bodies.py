"""A body too large to parse on the event loop is routed by a helper process, to the same effect."""

import contextlib
import json

import psutil
import pytest

from capq.admission.bodies import LARGE_BODY_BYTES
from testbed.prompts import MODEL
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

BUFFERED_BYTES = 2 * LARGE_BODY_BYTES


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    pools = {
        "chat": {"replicas": await shared_lab.replicas(2), "aliases": {"short": MODEL}},
        "other": {"replicas": [await shared_lab.replica(models=["other"])]},
    }
    return await shared_lab.stack(
        pools=pools, settings={"frontend.limits.buffered_body_size": BUFFERED_BYTES}
    )


def with_image(model, *earlier, size=LARGE_BODY_BYTES):
    image = [{"type": "image_url", "image_url": {"url": "a" * size}}]
    messages = [{"role": "user", "content": each} for each in (*earlier, image)]
    return json.dumps({"model": model, "messages": messages}).encode()


def helpers(stack):
    return psutil.Process(stack.frontend.process.pid).children()


async def test_it_reaches_the_pool_of_its_model_unchanged(stack, client):
    answer = await client.post(body := with_image("other"))

    (call,) = stack.fleet[2].arrivals
    assert (answer.status, call.body == body, len(helpers(stack))) == (200, True, 1)


async def test_it_continues_a_conversation_that_began_small(stack):
    for chat in "abcd":
        opening = f"{chat} " * 4000
        first = await stack.client().post(
            {"model": MODEL, "messages": [{"role": "user", "content": opening}]}
        )

        assert (await stack.client().post(with_image(MODEL, opening))).replica == first.replica


@pytest.mark.parametrize(
    "size", [LARGE_BODY_BYTES, 2 * BUFFERED_BYTES], ids=["held whole", "streaming through"]
)
async def test_its_alias_is_resolved(stack, client, size):
    await client.post(with_image("short", size=size))

    assert [call.body == with_image(MODEL, size=size) for call in stack.fleet.arrivals] == [True]


async def test_its_error_is_the_same(stack):
    small, large = [
        await stack.client().post(with_image("none", size=size)) for size in (1, LARGE_BODY_BYTES)
    ]

    assert (large.status, large.json) == (404, small.json)


async def test_a_helper_that_dies_costs_no_request_and_is_replaced(stack):
    await stack.client().post(with_image(MODEL))
    (helper,) = helpers(stack)

    helper.kill()

    assert [(await stack.client().post(with_image(MODEL))).status for _ in range(2)] == [200, 200]
    assert [each != helper for each in helpers(stack)] == [True]


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that a process reads from pipes")
async def test_the_helper_is_sent_the_body_and_nothing_that_grows_with_the_fleet(lab):
    names = [[f"{replica}-{number}".ljust(100, "x") for number in range(100)] for replica in range(20)]
    stack = await lab.stack([await lab.replica(models=[MODEL, *each]) for each in names])
    await stack.client().until_body_has("/v1/models", names[-1][-1])
    await stack.client().post(body := with_image(MODEL))
    (helper,) = helpers(stack)
    before = helper.io_counters().read_chars

    await stack.client().post(body)

    beyond_body = helper.io_counters().read_chars - before - len(body)
    assert 0 <= beyond_body < len(json.dumps(names)) / 10


async def test_the_helper_ends_with_its_worker(lab):
    stack = await lab.stack()
    await stack.client().post(with_image(MODEL))
    (helper,) = helpers(stack)

    stack.frontend.process.kill()

    with contextlib.suppress(psutil.NoSuchProcess):
        await eventually(helper.status, equals=psutil.STATUS_ZOMBIE)
