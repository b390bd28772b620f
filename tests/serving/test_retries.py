"""A request moves to another replica only when that is safe, and never after the client has seen a byte."""

import asyncio

import pytest

from tests.support.engine import DONE, event
from tests.support.prompts import Conversation, chat
from tests.support.replica import Call, replying

pytestmark = pytest.mark.anyio

NEVER_EJECT = {"defaults.health.eject_after": 1_000_000}
NO_MORE_PROBES = {"defaults.health.interval": "1h"}


@pytest.fixture(scope="module")
async def shared_stack(lab_for_link, link):
    return await lab_for_link.stack(3, link=link, settings=NEVER_EJECT)


@pytest.fixture
async def stack(stack):
    """No connection is pooled, since the death of a pooled one earns a retry of its own."""
    for replica in stack.fleet:
        await replica.hang_up()
    return stack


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


async def test_a_request_that_may_have_side_effects_is_not_sent_twice(stack, client):
    stack.fleet.follow(Call.die)

    answer = await client.post(path="/orders")

    assert answer.status == 502
    assert len(stack.fleet.arrivals) == 1


async def test_nothing_is_retried_once_the_client_has_a_byte(stack, client):
    stack.fleet.hold()
    answer, call = await stack.open_stream(client)

    call.die()

    assert (await answer.until_over()).cut
    await stack.broker.until(in_flight=0, waiting=0)
    assert stack.fleet.arrivals == [call]


async def test_a_pooled_connection_that_dies_costs_neither_the_request_nor_the_replica(lab):
    stack = await lab.stack(2, settings={"defaults.health.eject_after": 1})
    stack.fleet.follow(lambda call: call.die(rst=True) if call.reused_connection else call.answer())

    answers = [await stack.client().post(path="/orders") for _ in range(20)]

    assert [answer.status for answer in answers] == [200] * 20
    assert any(call.reused_connection for call in stack.fleet.arrivals)
    assert [await stack.broker.state_of(replica) for replica in stack.fleet] == ["UP", "UP"]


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
