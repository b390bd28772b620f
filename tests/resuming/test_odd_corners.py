"""Odd requests and odd moments, which must neither spoil a cut stream nor hold up its frontend."""

import json

import pytest

from testbed.posing import posing_as
from testbed.prompts import CHAT, MESSAGES, RESPONSES
from testbed.tenants import signed, start, with_keys
from testbed.waiting import eventually
from testbed.writer import MODEL, TOKENS, WHOLE, events_for, heard, request, sse, write_whole

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    replicas, settings = await shared_lab.replicas(2, models=[MODEL]), {"defaults.health.eject_after": 1000}
    return await shared_lab.stack(replicas, capacity=2, link="remote", settings=settings)


async def begin(stack, body, path=CHAT, then=write_whole, headers=None):
    """Starts a stream, up to its second token. Gives both its ends, and the events that are still to come."""
    stack.fleet.hold()
    answer = await stack.client().send(body, path=path, headers=headers)
    call = await stack.fleet.next_call()
    call.json = request(path)
    events = events_for(call)
    count = 2 + next(index for index, event in enumerate(events) if TOKENS[0].encode() in event)
    call.begin()
    call.write(sent := b"".join(events[:count]))
    await answer.until_body_has(sent)
    stack.fleet.follow(then)
    return answer, call, events[count:]


def with_field(text):
    return b"%b, %b}" % (json.dumps(request(CHAT)).encode()[:-1], text)


@pytest.mark.parametrize(
    ("field", "obstacle"),
    [
        (rb'"x\ud83d y": 1', ": x??y"),
        (b'"x": {"a": %b}' % (b"9" * 5000), "too long"),
        (b'"stop": %b' % json.dumps(["x" * 4096] * 400).encode(), "stop strings"),
    ],
    ids=["half an emoji", "a huge number", "huge stop strings"],
)
async def test_an_odd_body_ends_in_an_error_that_is_recorded(stack, field, obstacle):
    answer, call, _ = await begin(stack, with_field(field))

    call.die()

    assert (await answer.until_over()).events[-1]["type"] == "error"
    await stack.broker.until(in_flight=0)
    explained = await stack.broker.call("Explain", request_id=answer.headers["x-request-id"])
    assert obstacle in explained.not_resumed


async def test_a_comment_before_the_cut_keeps_the_events_numbered(stack):
    answer, call, rest = await begin(stack, request(RESPONSES), RESPONSES)
    for data in (rest[0], b": ping\n\n"):
        call.write(data)
        await answer.until_body_has(data)

    call.die()

    assert heard(RESPONSES, await answer) == WHOLE


async def test_a_stream_that_writes_on_during_a_failed_rehearsal_stays_whole(lab):
    stack = await lab.stack(await lab.replicas(2, models=[MODEL]), capacity=2)
    refused = []

    async def refuse_one_question(call):
        if call.json.get("continue_final_message") and not refused:
            refused.append(call)
            old.write(more := b"".join(rest[:4]))
            await answer.until_body_has(more)
            return call.reply(500)
        return write_whole(call)

    answer, old, rest = await begin(stack, request(CHAT), then=refuse_one_question)
    await stack.broker.call("SetReplica", url=old.replica.url, drained=True, move=True)
    await eventually(lambda: refused and not refused[0].is_open)
    await stack.broker.until(in_flight=1)

    old.write(b"".join(rest[4:]))
    old.end()

    assert heard(CHAT, await answer) == WHOLE
    assert [call.replica for call in stack.fleet.arrivals if call.path == CHAT] == [old.replica]


async def test_a_stream_that_can_no_longer_move_when_its_rehearsal_gets_a_slot_goes_on(lab):
    pools = {"main": {"capacity": 1, "replicas": await lab.replicas(2, models=[MODEL])}}
    stack = await start(lab, pools=pools, tenants=with_keys(team={}))
    answer, old, rest = await begin(stack, request(CHAT), headers=signed("team"))
    other, busy, others_rest = await begin(stack, request(CHAT), headers=signed("team"))
    await stack.broker.call("SetReplica", url=old.replica.url, drained=True, move=True)
    await stack.broker.until(waiting=1)
    old.write(citation := sse({"choices": [{"delta": {"annotations": [{"type": "url_citation"}]}}]}))
    await answer.until_body_has(citation)

    busy.write(b"".join(others_rest))
    busy.end()
    await other
    await stack.broker.until(in_flight=1, waiting=0)
    old.write(b"".join(rest))
    old.end()

    assert (await answer).is_whole_chat_stream and len(stack.fleet.arrivals) == 2


async def test_a_rehearsal_drops_the_headers_that_its_own_pool_distrusts(lab):
    first, second = await posing_as(lab, "sglang"), await posing_as(lab, "sglang")
    pools = {"a": {"replicas": [first], "trust_clients": True}, "b": {"replicas": [second]}}
    stack = await start(lab, pools=pools)
    _, old, _ = await begin(stack, request(MESSAGES), MESSAGES, headers={"x-override-priority": "9"})

    await stack.broker.call("SetReplica", url=first.url, drained=True, move=True)

    await eventually(lambda: second.arrivals)
    assert "x-override-priority" in old.headers and "x-override-priority" not in second.arrivals[0].headers
    old.die()
