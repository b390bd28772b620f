"""Either leg fails, times out or is cancelled. The fixtures check that nothing is left held."""

import signal

import pytest

from testbed.engines.base import Refusal
from testbed.handover import TEXT, body_for, streamed_text
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

# Probes are so rare that only a request finds out what has happened to a replica.
UNPROBED = {"health": {"interval": 600}}


def refuse_with(server, status):
    def check(job, api):
        raise Refusal(status, "It will not.")

    server._check = check


async def test_a_client_leaves_in_each_phase(split, engine):
    pool = await split(engine, pool={"placement": "least-loaded"})

    for server, tokens in [(pool.prefiller, 0), (pool.decoder, 0), (pool.decoder, 2)]:
        for stream in (True, False):
            server.hold(after=tokens)
            answer = await pool.client.send(body_for(stream=stream))
            await eventually(lambda s=server, t=tokens: s.running and s.requests[-1].generated == [t])

            answer.leave()

            await pool.broker.until(in_flight=0)
            await server.until(running=0)
            server.release()


async def test_a_client_that_leaves_between_the_legs_frees_the_prompt(split):
    pool = await split("vllm", decoders=2, pool={"capacity": 1, "placement": "least-loaded", **UNPROBED})
    for each in pool.decoders:
        each.hold()
    blocker = await pool.client.send(body_for())
    full = await pool.busy(pool.decoders)
    await next(each for each in pool.decoders if each is not full).stop()
    answer = await pool.client.send(body_for())
    await eventually(lambda: pool.prefiller.kept)
    await pool.broker.until(waiting=1)

    answer.leave()

    await eventually(lambda: pool.prefiller.kept, equals={})
    assert full.most_running == 1
    blocker.leave()


@pytest.mark.parametrize("timer", ["first_byte", "total"])
@pytest.mark.parametrize("side", ["prefiller", "decoder"])
async def test_a_timer_ends_a_leg_that_hangs(split, engine, side, timer):
    pool = await split(engine, pool={"timeouts": {timer: 3}})
    getattr(pool, side).hold()

    answer = await pool.client.post(body_for(stream=True))

    if (engine, side, timer) == ("vllm", "prefiller", "first_byte"):
        assert streamed_text(answer) == TEXT
    else:
        assert answer.status in (502, 504)


@pytest.mark.parametrize("fault", ["gone", "dies", 500, 503])
async def test_a_request_outlives_its_prefill_replica(split, engine, fault):
    pool = await split(engine, prefillers=2, pool={"placement": "round-robin", **UNPROBED})
    if fault == "gone":
        await pool.prefiller.stop()
    elif fault == "dies":
        pool.prefiller.hold()
    else:
        refuse_with(pool.prefiller, fault)

    answers = [await pool.client.send(body_for(stream=True)) for _ in range(2)]
    if fault == "dies":
        await (await pool.busy([pool.prefiller])).stop()

    assert [streamed_text(await answer) for answer in answers] == [TEXT] * 2
    assert (await pool.broker.replica(pool.prefiller)).failures >= 1
    assert (await pool.broker.replica(pool.decoder)).failures == 0


async def test_a_prefill_replica_that_always_errs_is_ejected(split, engine):
    pool = await split(engine, prefillers=2, pool={"placement": "round-robin", "health": {"eject_after": 2}})
    refuse_with(pool.prefiller, 500)

    for _ in range(6):
        assert (await pool.client.post(body_for())).status == 200

    await pool.broker.until_state(pool.prefiller, "EJECTED")


async def test_a_request_that_only_the_prefill_replica_rejects_does_not_hang(split, engine):
    pool = await split(engine)
    refuse_with(pool.prefiller, 400)

    answer = await pool.client.post(body_for(stream=True))

    assert streamed_text(answer) == TEXT if engine == "vllm" else answer.error.endswith("It will not.")
    assert (await pool.broker.replica(pool.prefiller)).failures == 0


@pytest.mark.parametrize("fault", ["gone", "dies", "dies in mid-stream", 503])
async def test_a_request_outlives_its_decode_replica(split, engine, fault):
    pool = await split(engine, decoders=2, pool={"placement": "least-loaded", **UNPROBED})
    computed = pool.prefiller.ranks[0].finished

    async def refuse_after_both_prefills(job):
        """An earlier refusal would race with the prefill leg, and leave room for the second request."""
        await eventually(lambda: len(computed) >= 2)
        raise Refusal(fault, "It will not.")

    if fault == "gone":
        await pool.decoder.stop()
    elif fault == 503:
        pool.decoder._before_generating = refuse_after_both_prefills
    for each in pool.decoders:
        each.hold(after=2 if fault == "dies in mid-stream" else 0)

    answers = [await pool.client.send(body_for(stream=True)) for _ in range(2)]
    if str(fault).startswith("dies"):
        await pool.busy([pool.decoder])
        for answer in answers if fault == "dies in mid-stream" else ():
            await answer.until_body_has(TEXT.split()[1].encode())
        await pool.decoder.stop()
    await pool.decoders[1].until(running=2)
    pool.decoders[1].release()

    assert [(await answer).is_whole_chat_stream for answer in answers] == [True] * 2
    assert all(streamed_text(answer).startswith(TEXT[:7]) for answer in answers)
    # A prompt is computed again unless no decode replica has heard of it.
    assert len(computed) == (2 if fault == "gone" else 3)


async def test_a_decode_replica_computes_a_prompt_that_it_cannot_fetch(split):
    pool = await split("vllm")
    pool.decoder._peers = {}

    answer = await pool.client.post(body_for(stream=True))

    assert streamed_text(answer) == TEXT
    assert ["kv_transfer_params" in job.json for job in pool.decoder.requests] == [True, False]
    pool.prefiller.kept.clear()  # Only their lease's end frees these.


async def test_with_no_prefill_replica_up(split, engine):
    pool = await split(engine, pool={"when_down": "wait"})
    await pool.prefiller.stop()
    await pool.broker.until_state(pool.prefiller, "DOWN")

    answer = await pool.client.send(body_for())

    if engine == "sglang":
        await pool.broker.until(waiting=1)
        await pool.prefiller.start()
    assert (await answer).status == 200
    assert len(pool.decoder.requests) == 1


async def test_a_new_broker_learns_of_both_slots(split, engine):
    pool = await split(engine, frontends=1)
    pool.prefiller.hold()
    answer = await pool.client.send(body_for(stream=True))
    await pool.busy(pool.prefillers)

    await pool.stack.lab.restart(pool.broker, signal.SIGKILL)

    await pool.broker.until(in_flight=2)
    pool.prefiller.release()
    assert streamed_text(await answer) == TEXT


async def test_while_the_broker_is_away(split, engine):
    pool = await split(engine, frontends=1)
    pool.prefiller.hold()
    earlier = await pool.client.send(body_for())
    await pool.busy(pool.prefillers)
    pool.broker.process.kill()
    await pool.stack.frontend.process.until_logged("The broker is away")

    later = await pool.client.send(body_for())
    pool.prefiller.release()

    assert (await earlier).status == 200
    if engine == "sglang":  # Only the broker pairs replicas, and this decode replica cannot work alone.
        await pool.stack.lab.restart(pool.broker)
    assert (await later).status == 200
    assert len(pool.prefiller.requests) == (2 if engine == "sglang" else 1)


@pytest.mark.parametrize("prefillers", [1, 3])
async def test_a_request_whose_prefill_replicas_cannot_be_reached_goes_to_the_fallback(
    split, lab, prefillers
):
    fallback = await lab.replica()
    lab.fleet.remove(fallback)  # It is no replica, so the start must not wait for it.
    pool = await split("sglang", prefillers=prefillers, pool={"fallback": fallback.url, **UNPROBED})
    lab.fleet.append(fallback)
    for each in pool.prefillers:
        await each.stop()

    answer = await pool.client.post(body_for())

    assert (answer.status, answer.replica) == (200, fallback.url)
