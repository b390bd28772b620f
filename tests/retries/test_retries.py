"""A request moves to another replica only when that is safe, and never after the client has seen a byte."""

import asyncio
import signal
import time

import pytest

from capq.frontend.upstream.connection import ROUND_TRIP_SLACK_S
from testbed.canned import DONE, event
from testbed.client import statuses
from testbed.prompts import CHAT, Conversation, chat
from testbed.replica import Call, replying
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

NEVER_EJECT = {"defaults.health.eject_after": 1_000_000}
NO_MORE_PROBES = {"defaults.health.interval": "1h"}


@pytest.fixture(scope="module")
async def shared_stack(lab_for_link, link):
    return await lab_for_link.stack(3, link=link, settings=NEVER_EJECT)


@pytest.fixture(params=["fresh", "pooled"])
def connections(request):
    return request.param


@pytest.fixture
async def stack(stack, connections):
    await prepare(stack, connections)
    return stack


async def prepare(stack, connections):
    """Leaves the frontend with no idle connection to any replica, or with one to each."""
    for replica in stack.fleet:
        await replica.hang_up()
    if connections == "pooled":
        stack.fleet.hold()
        answers = await stack.client().send_many(len(stack.fleet), b"", path="/warm")
        await eventually(lambda: [len(replica.open) for replica in stack.fleet], equals=[1] * len(answers))
        await eventually(lambda: all(call.uploaded for call in stack.fleet.open))
        stack.fleet.release()
        await statuses(answers)
        for replica in stack.fleet:
            replica.reset()


@pytest.mark.parametrize("status", [429, 503])
async def test_a_refused_request_moves_to_another_replica(stack, client, status):
    stack.fleet.hold()
    answer = await client.send()
    refused = await stack.fleet.next_call()

    refused.reply(status, {"error": {"message": "Full."}})
    retried = await stack.fleet.next_call()
    retried.answer()

    assert retried.replica is not refused.replica
    assert retried.body == refused.body
    assert ((await answer).status, answer.replica) == (200, retried.replica.url)


async def test_a_refusal_in_the_first_event_of_a_200_moves_the_request_too(stack, client):
    stack.fleet.hold()
    answer = await client.send(chat(stream=True))
    refused = await stack.fleet.next_call()

    refused.begin()
    refused.write(event({"error": {"message": "The request queue is full.", "code": 503}}) + DONE)
    refused.end()
    (await stack.fleet.next_call()).answer()

    assert (await answer).is_whole_chat_stream
    assert b"error" not in answer.body


async def test_the_last_refusal_is_relayed_once_every_replica_has_refused(stack, client):
    stack.fleet.follow(replying(429, b'{"error": "Full."}', {"retry-after": 9}))

    answer = await client.post()

    assert (answer.status, answer.body, answer.headers["retry-after"]) == (429, b'{"error": "Full."}', "9")
    assert [len(replica.arrivals) for replica in stack.fleet] == [1, 1, 1]


@pytest.mark.parametrize("status", [400, 404, 500, 502])
async def test_other_errors_are_not_retried(stack, status):
    stack.fleet.follow(replying(status))

    assert (await stack.client().post()).status == status
    assert len(stack.fleet.arrivals) == 1


@pytest.mark.parametrize("head_was_sent", [False, True], ids=["before its head", "before its first event"])
async def test_a_stream_that_dies_unseen_moves_to_another_replica(stack, client, head_was_sent):
    stack.fleet.hold()
    answer = await client.send(chat(stream=True))
    doomed = await stack.fleet.next_call()

    if head_was_sent:
        doomed.begin()
    doomed.die()
    retried = await stack.fleet.next_call()
    retried.answer()

    assert (await answer).is_whole_chat_stream
    assert answer.replica == retried.replica.url != doomed.replica.url


async def test_a_prompt_that_kills_replicas_gets_only_one_more_try(stack, client):
    stack.fleet.follow(Call.die)

    answer = await client.post()

    assert answer.status == 502
    assert len(stack.fleet.arrivals) == 2


@pytest.mark.parametrize("path", ["/orders", "/invoices/42/generate", "/games/7/score"])
async def test_a_request_that_may_have_side_effects_is_not_sent_twice(stack, client, path):
    stack.fleet.follow(Call.die)

    answer = await client.post(path=path)

    assert answer.status == 502
    assert len(stack.fleet.arrivals) == 1


@pytest.mark.parametrize("after_s", [0, 0.2], ids=["at once", "later"])
@pytest.mark.parametrize(
    ("path", "retry_on", "runs"),
    [("/orders", "unreachable,died", 1), (CHAT, "unreachable,died", 2), (CHAT, "unreachable", 1)],
)
async def test_a_request_that_crashes_its_replica_spares_the_fleet(
    lab, connections, after_s, path, retry_on, runs
):
    stack = await lab.stack(5, settings={"defaults.retry_on": retry_on})
    await prepare(stack, connections)
    stack.fleet.hold()
    answer = await stack.client().send(path=path)

    for _ in range(runs):
        call = await stack.fleet.next_call()
        await asyncio.sleep(after_s)
        await call.replica.stop()

    assert (await answer).status == 502
    assert len(stack.fleet.arrivals) == runs


async def test_a_late_reset_is_no_keep_alive_race(stack, client):
    stack.fleet.hold()
    answer = await client.send(path="/orders")
    call = await stack.fleet.next_call()

    await asyncio.sleep(1)
    call.die(rst=True)

    assert (await answer).status == 502
    assert stack.fleet.arrivals == [call]


async def test_nothing_is_retried_once_the_client_has_a_byte(stack, client):
    stack.fleet.hold()
    answer, call = await stack.open_stream(client)

    call.die()

    assert (await answer.until_over()).cut
    await stack.broker.until(in_flight=0, waiting=0)
    assert stack.fleet.arrivals == [call]


async def test_a_pooled_connection_that_is_reset_at_once_costs_neither_the_request_nor_the_replica(lab):
    stack = await lab.stack(2, settings=NEVER_EJECT)
    stack.fleet.follow(lambda call: call.die(rst=True) if call.reused_connection else call.answer())
    races = lost = 0

    while races < 10:
        started_at, earlier = time.monotonic(), len(stack.fleet.arrivals)
        answer = await stack.client().post(path="/orders")
        lost += answer.status != 200
        if time.monotonic() - started_at < ROUND_TRIP_SLACK_S:  # A busy machine makes a reset a late one.
            assert answer.status == 200
            races += stack.fleet.arrivals[earlier].reused_connection

    await stack.broker.until(in_flight=0)
    assert sum(each.failures for each in (await stack.broker.replicas()).values()) == lost


async def test_a_request_that_a_closed_connection_never_delivered_is_served(lab):
    stack = await lab.stack()
    client = stack.client()
    connection = await client.connect()
    await client.post(over=connection)

    # When it wakes, the frontend finds the request and the close in one turn of its loop.
    stack.frontend.process.signal(signal.SIGSTOP)
    answer = await client.send(path="/orders", over=connection)
    await stack.replica.hang_up()
    stack.frontend.process.signal(signal.SIGCONT)

    assert (await answer).status == 200
    assert [call.path for call in stack.replica.arrivals].count("/orders") == 1


async def test_a_connection_is_not_reused_once_an_engine_would_have_closed_it(lab):
    stack = await lab.stack()
    client = stack.client()
    connection = await client.connect()
    await client.post(over=connection)

    await asyncio.sleep(5)
    await client.post(over=connection)

    assert [call.reused_connection for call in stack.replica.arrivals] == [False, False]


async def test_a_chat_whose_replica_died_moves_before_any_probe_and_then_stays(lab, link):
    stack = await lab.stack(3, link=link, settings=NO_MORE_PROBES)
    client, conversation = stack.client(), Conversation()
    home = stack.fleet.that_served(await client.post(conversation.next_turn()))

    await home.stop()
    answers = [await client.post(conversation.next_turn()) for _ in range(5)]

    assert {answer.status for answer in answers} == {200}
    (new_home,) = {answer.replica for answer in answers}
    assert new_home != home.url


async def test_a_request_that_reaches_no_replica_is_a_502_that_names_the_cause(lab):
    stack = await lab.stack(settings=NO_MORE_PROBES)

    await stack.replica.stop()
    answer = await stack.client().post()

    assert answer.status == 502
    assert "refused" in answer.error.lower()


async def test_retries_stop_when_their_budget_is_spent(lab):
    stack = await lab.stack(3, settings=NEVER_EJECT | {"defaults.retry_budget": 0.1})
    stack.fleet.follow(replying(503))
    requests, reserve = 150, 100

    assert {(await stack.client().post()).status for _ in range(requests)} == {503}

    assert reserve <= len(stack.fleet.arrivals) - requests <= reserve + 0.1 * requests
