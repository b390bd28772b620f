"""A stored response lives on one replica, so whatever names it must go there."""

import pytest

from testbed.client import statuses
from testbed.prompts import RESPONSES
from testbed.replica import MODEL, replying

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await shared_lab.stack(3, capacity=1, link="remote", frontends=2)


def ask(previous=None, **fields):
    return {"model": MODEL, "input": "Go on.", "previous_response_id": previous, **fields}


def id_of(answer):
    is_stream = answer.headers["content-type"] == "text/event-stream"
    return (answer.events[0]["response"] if is_stream else answer.json)["id"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_a_chain_follows_its_replica_across_frontends_with_no_pause(stack, protocol, stream):
    for _ in range(10):
        previous = None
        for client in stack.clients(protocol) * 3:
            answer = await client.post(ask(previous, stream=stream), path=RESPONSES)
            assert answer.status == 200, answer
            previous = id_of(answer)


async def test_a_response_is_fetched_and_cancelled_through_any_frontend(stack):
    one, other = stack.clients()
    for _ in range(4):
        response_id = id_of(await one.post(ask(), path=RESPONSES))

        assert (await other.get(f"{RESPONSES}/{response_id}")).json["id"] == response_id
        assert (await other.get(f"{RESPONSES}/{response_id}/cancel", "POST")).json["id"] == response_id


async def test_a_response_can_be_cancelled_while_it_streams_and_fills_its_replica(stack):
    one, other = stack.clients()
    stack.fleet.hold()
    running, call = await stack.open_stream(one, ask(stream=True), path=RESPONSES)

    cancel = await other.send(b"", path=f"{RESPONSES}/{id_of(running)}/cancel")

    assert (await stack.fleet.next_call()).replica is call.replica
    stack.fleet.release()
    assert await statuses([running, cancel]) == [200, 200]


async def test_a_chain_waits_for_its_full_replica_while_others_are_idle(stack):
    one, other = stack.clients()
    first = await one.post(ask(), path=RESPONSES)
    owner = stack.fleet.that_served(first)
    owner.hold()

    answers = await other.send_many(3, ask(id_of(first)), path=RESPONSES)
    await stack.broker.until(in_flight=1, waiting=2)
    owner.release()

    assert await statuses(answers) == [200] * 3
    assert stack.fleet.arrivals == owner.arrivals


async def test_the_refusal_of_a_chains_replica_is_relayed(stack):
    one, other = stack.clients()
    first = await one.post(ask(), path=RESPONSES)
    stack.fleet.that_served(first).script = replying(429, {"error": {"message": "Slow down."}})

    answer = await other.post(ask(id_of(first)), path=RESPONSES)

    assert (answer.status, answer.error) == (429, "Slow down.")


async def test_an_id_that_capq_never_saw_is_left_to_an_engine(stack):
    answer = await stack.clients()[0].post(ask("resp_unheard_of"), path=RESPONSES)

    assert (answer.status, answer.error) == (404, "No response resp_unheard_of here.")
