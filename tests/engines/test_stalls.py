"""A stall is noticed in any part of a replica, and fails no request that has nowhere else to go."""

import pytest
from aiohttp import web

from testbed.engine_stacks import ask, outcomes, serve
from testbed.engines import MockOllama, MockVllm
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

PATIENCE_S = 90
AS_OWNER = {"authorization": "Bearer only-the-clients-have-this"}


class GuardedVllm(MockVllm):
    """As with --api-key, which guards only the routes under /v1."""

    def _route(self, job):
        if job.path.startswith("/v1") and job.headers.get("authorization") != AS_OWNER["authorization"]:
            return web.json_response({"error": "Unauthorized"}, status=401)
        return super()._route(job)


def hang(engine, part):
    """Stops the tokens of one rank or model."""
    is_held = engine._is_held
    engine._is_held = lambda job, tokens: job.rank == part or is_held(job, tokens)


async def until_stalled(stack, engine):
    async def status():
        replica = await stack.broker.replica(engine)
        return replica.stalled and replica

    return await eventually(status, timeout=PATIENCE_S)


async def until_ended(answers):
    await eventually(lambda: all(each.finished for each in answers), timeout=PATIENCE_S)
    return outcomes(answers)


async def test_the_only_replica_keeps_its_requests_through_a_stall_and_new_ones_wait(lab, start):
    """Its key keeps the test request out, so only the requests that stay can show that it works again."""
    (engine,) = await start(GuardedVllm(slots=8))
    stack = await serve(lab, [engine], settings={"defaults.health.eject_for": 3600})
    client, long = stack.client(), {"max_tokens": 20, "ignore_eos": True}
    engine.hold(after=2)
    sent = [await client.send(ask(stream=streams, **long), headers=AS_OWNER) for streams in (True, False)]
    await eventually(lambda: sent[0].text and engine.running == 2)
    engine.stall()
    sent.append(await client.send(ask(stream=True), headers=AS_OWNER))

    await until_stalled(stack, engine)
    await client.until_body_has("/health", f"{engine.url} DOWN")
    sent.append(await client.send(ask(), headers=AS_OWNER))
    await stack.broker.until(waiting=1)
    stalled_s = (await stack.broker.replica(engine)).load.silent_s

    async def has_lasted():
        return (await stack.broker.replica(engine)).load.silent_s > stalled_s + 1

    await eventually(has_lasted)
    engine.release()
    engine.resume()

    assert await until_ended(sent) == {(200, engine.url)}
    assert sent[0].is_whole_chat_stream and not any(job.abandoned for job in engine.requests)


async def test_requests_on_a_rank_that_hangs_go_to_its_other_rank(lab, start):
    (engine,) = await start(MockVllm(ranks=2, token_s=0.05))
    stack = await serve(lab, [engine], settings={"defaults.placement": "least-loaded"})
    hang(engine, 1)
    client = stack.client()

    busy = await client.send(ask(stream=True, max_tokens=2000, ignore_eos=True))
    await eventually(lambda: busy.text)
    sent = [await client.send(ask(stream=streams)) for streams in (True, False, True)]
    await eventually(lambda: engine.ranks[1].running)

    assert (await until_stalled(stack, engine)).detail == "it makes no tokens for the requests on rank 1"
    sent += await client.send_many(4, ask())
    assert await until_ended(sent) == {(200, engine.url)}
    assert await stack.broker.state_of(engine) == "UP" and not busy.finished


async def test_requests_for_a_model_that_hangs_go_to_another_host(lab, start):
    hung, sound = fleet = await start(*(MockOllama(models=["a", "b"]) for _ in range(2)))
    hung.loaded, sound.loaded = ["a:latest", "b:latest"], ["other:latest"]
    stack = await serve(lab, fleet)
    hang(hung, "a:latest")

    stream = await stack.client().send(ask(model="a", stream=True, max_tokens=None))

    async def has_moved():
        assert outcomes([await stack.client().post(ask(model="b"))]) == {(200, hung.url)}
        return stream.finished

    await eventually(has_moved, timeout=PATIENCE_S)
    assert outcomes([stream]) == {(200, sound.url)}
