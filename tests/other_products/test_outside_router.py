"""A service that picks each request's replica, as Ray Serve's ingress request router does."""

import pytest

from testbed.client import statuses
from testbed.prompts import CHAT, chat
from testbed.replica import Call, replying, stay_silent

pytestmark = pytest.mark.anyio


@pytest.fixture
async def router(stack):
    return await stack.lab.replica()


@pytest.fixture
async def fleet(stack, add_pool, router):
    fleet = await stack.lab.replicas(2)
    replicas = [{"url": replica, "name": f"app#{number}"} for number, replica in enumerate(fleet)]
    await add_pool(replicas=replicas, capacity=1, outside_router={"url": router})
    return fleet


def choosing(replica, **more):
    return replying(200, {"host": "127.0.0.1", "port": replica.port, "replica_id": "", **more})


async def test_it_sees_the_clients_headers_and_its_choice_is_followed(client, router, fleet):
    router.script = choosing(fleet[1])

    answers = [await client.post(headers={"x-session-id": "s1"}) for _ in range(3)]

    assert [answer.replica for answer in answers] == [fleet[1].url] * 3
    asked = router.arrivals[0]
    assert (asked.method, asked.target, asked.body) == ("POST", "/internal/route", b"")
    assert (asked.headers["x-session-id"], asked.headers["x-serve-router-request-path"]) == ("s1", CHAT)


async def test_the_replicas_id_counts_before_its_address(client, router, fleet):
    router.script = choosing(fleet[1], replica_id="app#0")

    assert (await client.post()).replica == fleet[0].url


async def test_it_gets_the_body_where_the_pool_says_so(client, add_pool, router, replica):
    await add_pool(replicas=[replica], outside_router={"url": router, "send_body": True})
    router.script, body = choosing(replica), chat()

    await client.post(body)

    assert [call.json for call in (*router.arrivals, *replica.arrivals)] == [body, body]


async def test_only_the_router_can_set_its_headers(client, router, fleet):
    router.script = choosing(fleet[0], request_headers={"X-Serve-Router-Rank": "3", "x-tier": "gold"})

    await client.post(headers={"x-serve-router-token": "mine", "x-tier": "tin"})

    (asked,), (call,) = router.arrivals, fleet.arrivals
    assert "x-serve-router-token" not in asked.headers | call.headers
    assert call.headers["x-serve-router-rank"] == "3"
    assert [value for name, value in call.header_list if name == "x-tier"] == ["gold"]


async def test_a_client_that_names_its_replica_cannot_set_them_either(client, add_pool, router, replica):
    await add_pool(replicas=[replica], named_replicas=True, outside_router={"url": router})

    await client.post(headers={"x-capq-replica": replica.url, "X-Serve-Router-Token": "mine"})

    (call,) = replica.arrivals
    assert ("x-serve-router-token" in call.headers, router.arrivals) == (False, [])


async def test_a_client_cannot_set_them_for_the_fallback_either(client, add_pool, router, replica):
    await add_pool(fallback=replica, outside_router={"url": router})

    await client.post(headers={"X-Serve-Router-Token": "mine"})

    (call,) = replica.arrivals
    assert ("x-serve-router-token" in call.headers, router.arrivals) == (False, [])


async def test_its_choice_still_waits_for_a_slot(stack, router, fleet):
    router.script = choosing(fleet[0])
    fleet.hold()

    answers = await stack.client().send_many(3)
    await stack.broker.until(in_flight=1, waiting=2)
    fleet.release()

    assert await statuses(answers) == [200] * 3
    assert fleet.peaks == [1, 0]


def endless_answer(call):
    call.begin()
    call.write(b" " * (2 << 20))


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (replying(404), "answered 404"),
        (replying(307, headers={"location": "/internal/route"}), "answered 307"),
        (replying(200, b"<html>"), "without a valid"),
        (replying(200, {"replica_id": "stranger"}), "not in the pool"),
        (replying(200, {"replica_id": "app#0", "request_headers": {"a": "b\r\nc: d"}}), "not valid"),
        (endless_answer, "too large"),
        (Call.die, "cannot be reached"),
    ],
)
async def test_any_other_answer_is_a_503(stack, router, fleet, script, cause):
    router.script = script

    answer = await stack.client().post()

    assert answer.status == 503
    assert cause in answer.error
    assert fleet.arrivals == []


async def test_a_silent_router_is_a_503(stack, add_pool, router, replica):
    await add_pool(replicas=[replica], outside_router={"url": router, "timeout": "100ms"})
    router.script = stay_silent

    answer = await stack.client().post()

    assert answer.status == 503
    assert "did not answer" in answer.error


async def test_a_client_that_leaves_takes_its_question_along(client, router, fleet):
    router.hold()
    answer = await client.send()
    asked = await router.next_call()

    answer.leave()

    await asked.until_abandoned()
    assert fleet.arrivals == []
