"""A server error ejects something only if another replica serves the same request."""

import asyncio

import pytest

from testbed.client import statuses
from testbed.engine_stacks import answers, ask, outcomes, serve
from testbed.engines import MODEL, MockOllama
from testbed.engines.base import Refusal
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

NATIVE = "/api/chat"
SETTINGS = {"defaults.placement": "round-robin", "defaults.health.eject_for": 3600}


async def hosts(start, count, **options):
    fleet = await start(*(MockOllama(**options) for _ in range(count)))
    for host in fleet:
        host.loaded = [f"{model}:latest" for model in host.models]
    return fleet


def cannot_load(host, model):
    load = host._before_generating

    async def load_others(job):
        if job.rank.startswith(model):
            raise Refusal(500, "llama runner process has terminated", "api_error")
        await load(job)

    host._before_generating = load_others


async def taken_out(stack):
    """Gives each replica that is not up, and each model that is out on one."""
    statuses = (await stack.broker.replicas()).values()
    return [(each.url, *each.ejected_models) for each in statuses if each.detail or each.ejected_models]


@pytest.mark.parametrize("streams", [True, False])
@pytest.mark.parametrize("count", [1, 2, 3])
async def test_a_request_that_fails_everywhere_blames_nobody(lab, start, count, streams):
    fleet = await hosts(start, count, models=[MODEL, "other"])
    stack = await serve(lab, fleet, settings=SETTINGS)
    mistake = ask(format={"type": "nope"}, stream=streams)

    assert outcomes(await answers(stack, 8 * count, mistake, path=NATIVE)) == {(500, h.url) for h in fleet}
    # Every replica is in doubt by now, and good requests come between the bad ones.
    client, bodies = stack.client(), [mistake, mistake, ask(stream=streams)] * 10
    assert await statuses([await client.send(each, path=NATIVE) for each in bodies]) == [500, 500, 200] * 10

    assert await taken_out(stack) == []
    assert sum(len(host.requests) for host in fleet) <= 2 * (8 * count + 20) + 10


async def test_a_model_that_cannot_load_is_out_on_that_host_alone(lab, start):
    broken, sound = await hosts(start, 2, models=["big", MODEL])
    cannot_load(broken, "big")
    stack = await serve(lab, [broken, sound], settings=SETTINGS)

    async def after_more_requests():
        await asyncio.gather(*(answers(stack, 1, ask(model="big")) for _ in range(4)))
        return await taken_out(stack)

    await eventually(after_more_requests, equals=[(broken.url, "big:latest")])
    assert outcomes(await answers(stack, 4, ask(model="big"))) == {(200, sound.url)}
    assert outcomes(await answers(stack, 4)) == {(200, broken.url), (200, sound.url)}


async def test_a_bad_model_that_only_one_host_has_takes_nothing_else_out(lab, start):
    (broken,), (sound,) = await hosts(start, 1, models=["big", MODEL]), await hosts(start, 1)
    cannot_load(broken, "big")
    stack = await serve(lab, [broken, sound], settings=SETTINGS)

    assert outcomes(await answers(stack, 12, ask(model="big"))) == {(500, broken.url)}
    assert outcomes(await answers(stack, 4)) == {(200, broken.url), (200, sound.url)}
