"""What takes a slot, what does not, and what happens to those that must wait."""

import pytest

from testbed.client import statuses
from testbed.prompts import CHAT, MESSAGES, Conversation, chat, prose
from testbed.replica import Call
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

MAX_WAITING = 8


@pytest.fixture(scope="module")
async def shared_stack(lab_for_link, link):
    settings = {"defaults.max_waiting": MAX_WAITING, "defaults.free_paths": "/logs"}
    return await lab_for_link.stack(capacity=1, link=link, settings=settings)


async def fill(stack, client, waiting=MAX_WAITING):
    """Takes the only slot, and queues more requests behind it."""
    stack.replica.hold()
    answers = [await client.send()]
    await stack.replica.next_call()
    answers += await client.send_many(waiting)
    await stack.broker.until(in_flight=1, waiting=waiting)
    return answers


async def test_like_requests_are_served_in_the_order_that_they_came(stack, client):
    answers = await fill(stack, client, waiting=0)
    for place in range(1, 6):
        answers.append(await client.send(headers={"x-place": place}))
        await stack.broker.until(waiting=place)

    stack.replica.release()

    assert await statuses(answers) == [200] * 6
    assert [call.headers["x-place"] for call in stack.replica.arrivals[1:]] == list("12345")


@pytest.mark.parametrize(
    ("method", "path"),
    [("POST", "/generate"), ("POST", "/v1/embeddings"), ("GET", "/render?text=hi"), ("POST", "/logsmith")],
)
async def test_an_unfamiliar_path_needs_a_slot_too(stack, client, method, path):
    answers = await fill(stack, client, waiting=0)

    answers.append(await client.send(b"", method=method, path=path))
    await stack.broker.until(in_flight=1, waiting=1)
    stack.replica.release()

    assert await statuses(answers) == [200, 200]
    assert stack.replica.peak == 1


async def test_capq_answers_for_itself_while_the_queue_is_full(stack, client):
    answers = await fill(stack, client)

    for path in ("/health", "/metrics", "/v1/models", "/-/healthz", "/-/routes", "/-/live"):
        assert (path, await client.status_of(path)) == (path, 200)

    stack.replica.release()
    assert await statuses(answers) == [200] * len(answers)


async def test_cheap_requests_are_forwarded_while_the_queue_is_full(stack, client):
    answers = await fill(stack, client)
    stack.replica.script = lambda call: call.reply(200, call.target.encode())

    for method, path in [
        ("POST", "/v1/messages/count_tokens"),
        ("POST", "/tokenize"),
        ("POST", "/v1/responses/resp_1/cancel"),
        ("GET", "/v1/responses/resp_1"),
        ("GET", "/logs/today"),
    ]:
        assert (await client.get(path, method)).text == path
    await stack.broker.until(in_flight=1, waiting=MAX_WAITING)

    stack.replica.release()
    assert await statuses(answers) == [200] * len(answers)


async def test_a_full_queue_refuses_at_once_and_says_when_to_retry(stack, client):
    answers = await fill(stack, client)

    refusals = [await client.post() for _ in range(20)]

    assert {refusal.status for refusal in refusals} == {503}
    assert "queue" in refusals[0].error and "full" in refusals[0].error
    assert refusals[0].json["error"].keys() == {"message", "type", "param", "code"}
    assert all(1 <= int(refusal.headers["retry-after"]) <= 60 for refusal in refusals)
    delays = {(each.headers["retry-after"], each.headers.get("retry-after-ms")) for each in refusals}
    assert len(delays) > 1, "SDKs add no jitter of their own"
    stack.replica.release()
    assert await statuses(answers) == [200] * len(answers)


async def test_an_anthropic_client_is_refused_in_its_own_shape(stack, client):
    answers = await fill(stack, client)

    refusal = await client.post(path=f"{MESSAGES}?beta=true")

    assert refusal.status == 503
    assert refusal.json["type"] == "error"
    assert refusal.json["error"].keys() == {"type", "message"}
    stack.replica.release()
    assert await statuses(answers) == [200] * len(answers)


async def test_a_cold_request_is_not_starved_by_endless_warm_ones(stack):
    client, warm = stack.client(), Conversation().next_turn()
    await client.post(warm)
    answers = await fill(stack, client, waiting=0)
    answers += await client.send_many(3, warm)
    cold = await client.send(chat(prose(8000)), path=CHAT)
    await stack.broker.until(waiting=4)
    (running,) = stack.replica.open

    async def replace_the_running_request():
        nonlocal running
        answers.append(await client.send(warm))
        await stack.broker.until(waiting=5)
        running.answer()
        running = await stack.replica.next_call()
        return running.json != warm

    await eventually(replace_the_running_request)
    stack.replica.script = Call.answer
    running.answer()

    assert await statuses([cold, *answers]) == [200] * (1 + len(answers))
