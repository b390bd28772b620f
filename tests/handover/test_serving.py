"""Requests whose two legs both succeed."""

import pytest

from testbed.engines import MockSglang
from testbed.handover import TEXT, body_for, streamed_text
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, prose
from testbed.spellings import spelled
from testbed.tenants import signed, status_of, until_usage, with_keys
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

# Without a model of the caches, no prefill is ever skipped.
ALWAYS_SPLIT = {"placement": "least-loaded"}


async def test_every_api_is_handed_over_and_the_client_sees_none_of_it(split, engine):
    pool = await split(engine, pool=ALWAYS_SPLIT)
    paths = [CHAT, COMPLETIONS, RESPONSES, MESSAGES]
    cases = [(path, stream) for path in paths for stream in (False, True)]

    for path, stream in cases:
        answer = await pool.client.post(body_for(path, stream=stream), path=path)

        assert (answer.status, answer.replica) == (200, pool.decoder.url), answer
        assert TEXT.split()[-1] in answer.text
        assert not any(word in answer.text for word in ("kv_transfer", "bootstrap", pool.prefiller.url))
    assert [(job.path, job.stream) for job in pool.decoder.requests] == cases
    assert [(job.path, job.generated) for job in pool.prefiller.requests] == [
        (path, [1]) for path, _ in cases
    ]
    if engine == "vllm":
        assert pool.decoder.fetched_tokens == sum(job.prompt_tokens for job in pool.decoder.requests)


async def test_odd_bodies_are_handed_over(split, engine):
    pool = await split(engine, pool=ALWAYS_SPLIT)
    body = body_for(
        stream=True, stream_options={"include_usage": True}, min_tokens=3, max_completion_tokens=9
    )
    spellings = ["escaped keys", "UTF-16", "NaN", "large", "gzip"]

    for spelling in spellings:
        answer = await pool.client.post(**spelled(spelling, body))

        assert streamed_text(answer) == TEXT, spelling
    assert [job.generated for job in pool.prefiller.requests] == [[1]] * len(spellings)


async def test_the_cap_holds_on_both_sides(split, engine):
    pool = await split(engine, 2, 2, pool=ALWAYS_SPLIT, mock={"slots": 9, "token_s": 0.002})

    answers = [await pool.client.send(body_for(stream=True)) for _ in range(30)]

    assert [streamed_text(await answer) for answer in answers] == [TEXT] * 30
    assert {each.most_running for each in pool.prefillers + pool.decoders} <= {1, 2}


async def test_the_prefill_slot_is_free_while_the_answer_goes_on(split, engine):
    pool = await split(engine)
    pool.decoder.hold(after=1)
    answer = await (await pool.client.send(body_for(stream=True))).until_head()

    await pool.broker.until(in_flight=1)

    explained = await pool.broker.call("Explain", request_id=answer.headers["x-request-id"])
    assert (explained.prefill_replica, explained.replica) == (pool.prefiller.url, pool.decoder.url)
    pool.decoder.release()
    await answer


async def test_a_tenant_pays_once_and_only_real_cache_hits_count(split, engine):
    pool = await split(engine, pool=ALWAYS_SPLIT, mock={"reports_cache": True}, tenants=with_keys(team={}))
    body = body_for()

    for _ in range(2):
        await pool.client.post(body, headers=signed("team"))

    first, second = pool.prefiller.requests
    await until_usage(pool.stack, "team", 2, 2 * first.prompt_tokens, 10)
    assert [each.cached_tokens for each in (await status_of(pool.stack, "team")).usage] == [
        second.cached_tokens
    ]
    looks = len(pool.decoder.probes)
    await eventually(lambda: len(pool.decoder.probes) > looks + 3)
    decoder = await pool.broker.replica(pool.decoder)
    assert (decoder.role, decoder.prompt_tokens, decoder.cached_tokens) == ("decode", 0, 0)


async def test_a_request_that_queued_before_the_roles_were_known_is_split(split):
    pool = await split("sglang", pool={"when_down": "wait"}, ready=False)
    answer = await pool.client.send(body_for())
    await pool.broker.until(waiting=1)

    await pool.decoder.start()
    await pool.broker.until_state(pool.decoder, "UP")
    await pool.prefiller.start()

    assert (await answer).status == 200
    assert len(pool.decoder.requests) == 1


async def test_several_choices_are_refused_at_once_where_no_replica_can_make_them(split):
    pool = await split("sglang")

    for path, fields in [(CHAT, {"n": 2}), (COMPLETIONS, {"n": "3", "stream": True})]:
        answer = await pool.client.post(body_for(path, **fields), path=path)
        assert (answer.status, answer.json["error"]["code"]) == (400, "choices_not_split")
    assert pool.prefiller.requests == pool.decoder.requests == []
    batch = body_for(COMPLETIONS, ["One prompt.", "Another."], n=1)
    assert (await pool.client.post(batch, path=COMPLETIONS)).status == 200

    async with MockSglang() as whole:
        await pool.broker.call("SetReplica", pool="main", url=whole.url)
        await pool.stack.until_serving(whole)
        answers = [await pool.client.post(body_for(n=2)) for _ in range(4)]
    assert {(answer.status, answer.replica) for answer in answers} == {(200, whole.url)}


async def test_a_clients_own_room_is_not_used(split):
    pool = await split("sglang")

    await pool.client.post(body_for(text=prose(50), bootstrap_room=7, bootstrap_host="127.0.0.1"))

    assert pool.decoder.rooms_seen == pool.prefiller.rooms_seen != [7]
