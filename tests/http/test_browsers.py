"""A page may read capq's own answers if the engine would let it read its own."""

import pytest

from testbed.posing import posing_as
from testbed.prompts import CHAT, chat
from testbed.replica import Call
from testbed.tenants import signed, start, with_keys

pytestmark = pytest.mark.anyio

PAGE, STRANGER = "http://page.example", "http://stranger.example"
ALLOWED = "access-control-allow-origin"


def letting_in(origin):
    """A replica's script, after Starlette's CORS middleware."""

    def script(call):
        asked = call.headers.get("access-control-request-headers", "")
        headers = {ALLOWED: origin} if call.headers.get("origin") == origin else {}
        if call.method == "OPTIONS":
            status = 200 if headers and "x-refused" not in asked else 400
            return call.reply(status, headers=headers | {"access-control-allow-headers": asked or "accept"})
        return call.reply(200, {}, headers) if headers else Call.answer(call)

    return script


@pytest.fixture
async def stack(lab):
    main, private = await posing_as(lab, "vllm"), await posing_as(lab, "vllm")
    main.script, private.script = letting_in(PAGE), letting_in("http://nobody.example")
    pools = {"main": {"replicas": [main]}, "private": {"replicas": [private], "route_prefix": "/private"}}
    return await start(lab, pools=pools, tenants=with_keys(team={}, spent={"requests_per_minute": 1}))


async def preflight(client, origin=PAGE, path=CHAT, asked="authorization"):
    headers = {"access-control-request-method": "POST", "access-control-request-headers": asked}
    return await client.get(path, "OPTIONS", headers={"origin": origin} | headers)


async def test_a_preflight_needs_no_key_and_no_slot_but_another_options_does(stack, client):
    allowed, refused = await preflight(client), await preflight(client, STRANGER)

    assert (allowed.status, allowed.headers[ALLOWED]) == (200, PAGE)
    assert (refused.status, ALLOWED in refused.headers) == (400, False)
    assert (await client.get(CHAT, "OPTIONS", headers={"origin": PAGE})).status == 401
    await stack.broker.until(grants=0)


@pytest.mark.parametrize("origin", [PAGE, STRANGER])
async def test_capqs_own_answers_follow_the_engine(stack, client, origin):
    await client.post(headers=signed("spent"))
    answers = [
        await client.get("/v1/models", headers=signed("team", origin=origin)),
        await client.get("/health", headers={"origin": origin}),
        await client.post(headers={"origin": origin}),
        await client.post(chat("a" * 500_000), headers={"origin": origin}),
        await client.post(path="/pause", headers=signed("team", origin=origin)),
        await client.post(headers=signed("spent", origin=origin)),
    ]

    assert [answer.status for answer in answers] == [200, 200, 401, 401, 403, 429]
    assert {answer.headers.get(ALLOWED) for answer in answers} == {PAGE if origin == PAGE else None}
    assert origin != PAGE or "retry-after" in answers[-1].headers["access-control-expose-headers"]


async def test_a_refused_header_or_another_pool_changes_nothing(client):
    await preflight(client)
    await preflight(client, asked="x-refused")

    assert ALLOWED not in (await client.post(path=f"/private{CHAT}", headers={"origin": PAGE})).headers
    assert (await client.post(headers={"origin": PAGE})).headers[ALLOWED] == PAGE


async def test_a_page_learns_that_the_fleet_is_down(stack, client):
    await preflight(client)

    await stack.fleet[0].stop()

    again, answer = await preflight(client), await client.post(headers=signed("team", origin=PAGE))
    assert (again.status, again.headers["access-control-allow-headers"]) == (204, "authorization")
    assert (answer.status in (502, 503), answer.headers[ALLOWED]) == (True, PAGE)
    assert ALLOWED not in (await preflight(client, STRANGER)).headers


async def test_a_client_may_leave_while_the_engine_is_asked(stack, client):
    replica = stack.fleet[0]
    replica.hold()
    answer = await client.send(headers={"origin": PAGE})
    call = await replica.next_call()

    answer.leave()
    await client.get("/-/live")
    letting_in(PAGE)(call)

    replica.script = letting_in(PAGE)
    assert (await client.post(headers={"origin": PAGE})).headers[ALLOWED] == PAGE
