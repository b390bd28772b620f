"""A tenant's stored responses and cached prompts are its own."""

import signal

import pytest

from capq.broker.core.pins import ENTRY_BYTES, Pins
from testbed.posing import posing_as
from testbed.prompts import CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat, prose
from testbed.replica import MODEL
from testbed.spellings import SPELLINGS, spelled
from testbed.tenants import signed, start, with_keys

pytestmark = pytest.mark.anyio

OWNER, OTHER = signed("owner"), signed("other")
ASK = {"model": MODEL, "input": "Go on."}
TENANTS = with_keys(
    owner={},
    other={},
    narrow={"pools": ["second"]},
    left={"cache_salt": "shared"},
    right={"cache_salt": "shared"},
)


async def two_pools(lab):
    pools = {
        "first": {"replicas": [await posing_as(lab, "vllm")], "named_replicas": True},
        "second": {"replicas": [await posing_as(lab, "vllm", "second")]},
    }
    return await start(lab, frontends=2, pools=pools, tenants=TENANTS)


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await two_pools(shared_lab)


async def store(client, stream=False, **fields):
    answer = await client.post(ASK | {"stream": stream} | fields, path=RESPONSES, headers=OWNER)
    return (answer.events[0]["response"] if stream else answer.json)["id"]


async def uses_of(client, name, headers, model=MODEL):
    """Names a stored response in every way, and gives the statuses."""
    lines = ["GET ", "GET /", "GET ?stream=true", "DELETE ", "POST /cancel", "GET /input_items"]
    answers = [
        await client.get(f"{RESPONSES}/{name}{rest}", method, headers=headers)
        for method, rest in (line.split(" ") for line in lines)
    ]
    body = ASK | {"model": model, "previous_response_id": name}
    return {answer.status for answer in [*answers, await client.post(body, path=RESPONSES, headers=headers)]}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
async def test_only_its_owner_can_name_a_stored_response(stack, protocol, stream):
    name = await store(stack.clients(protocol)[0], stream)

    for client in stack.clients(protocol):
        assert await uses_of(client, name, OTHER) == {404}
        assert await uses_of(client, name, OTHER | {"x-capq-replica": stack.fleet[0].url}) == {404}
        assert await uses_of(client, name, signed("narrow"), "second") == {404}
    assert len(stack.fleet.arrivals) == 1
    for client in stack.clients(protocol):
        assert await uses_of(client, name, OWNER) == {200}


@pytest.mark.parametrize("spelling", SPELLINGS)
async def test_no_spelling_continues_anothers_response(stack, spelling):
    client = stack.clients()[0]
    options = spelled(spelling, ASK | {"previous_response_id": await store(client)}, OTHER)

    for path in (RESPONSES, f"{RESPONSES}/input_tokens", f"{RESPONSES}/compact"):
        assert (await client.post(path=path, **options)).status == 404
    assert len(stack.fleet.arrivals) == 1


async def test_anothers_response_looks_like_one_that_does_not_exist(stack):
    client = stack.clients()[0]

    theirs, none = [
        await client.get(f"{RESPONSES}/{n}", headers=OTHER) for n in (await store(client), "resp_0")
    ]

    assert (theirs.status, theirs.json) == (none.status, none.json)


async def test_a_tenant_cannot_choose_the_id_of_its_response(stack):
    await store(stack.clients()[0], request_id="resp_of_another")

    assert "request_id" not in stack.fleet.arrivals[0].json


async def test_the_wall_stands_while_the_broker_is_away_and_after_it_restarts(lab):
    stack = await two_pools(lab)
    near, far = stack.clients()
    name = await store(near)
    stack.broker.process.signal(signal.SIGKILL)
    await stack.frontends[0].process.until_logged("The broker is away")

    waiting = [
        await each.send(b"", path=f"{RESPONSES}/{name}", method="GET", headers=OTHER) for each in (near, far)
    ]
    assert await uses_of(near, name, OWNER) == {200}
    await lab.restart(stack.broker)

    assert [(await answer).status for answer in waiting] == [404, 404]
    assert (await uses_of(far, name, OWNER), await uses_of(far, name, OTHER)) == ({200}, {404})


def test_a_flood_of_stored_responses_displaces_only_its_own():
    pins = Pins(10 * ENTRY_BYTES)
    for key in range(1, 1000):
        pins.add(key, "url", "quiet" if key <= 3 or key == 500 else "flood")

    assert [key for key in range(1, 990) if pins.find(key)] == [1, 2, 3, 500]


async def cached(client, tenant, body):
    answer = await client.post(body, headers=signed(tenant))
    return answer.json["usage"]["prompt_tokens_details"]["cached_tokens"] > 0


async def test_a_cache_is_shared_only_under_one_salt(stack):
    one, other = stack.clients()
    body = chat(prose(2000))

    hits = [await cached(one, name, body) for name in ("owner", "other", "left")]
    hits_again = [await cached(other, name, body) for name in ("owner", "other", "right")]

    assert (hits, hits_again) == ([False] * 3, [True] * 3)


async def test_a_clients_own_salt_divides_its_tenants_cache_and_opens_no_other(stack):
    client, body = stack.clients()[0], chat(prose(2000))
    await cached(client, "owner", body)
    owners_salt = stack.fleet.arrivals[0].json["cache_salt"]

    assert not await cached(client, "other", body | {"cache_salt": owners_salt})
    assert [await cached(client, "owner", body | {"cache_salt": each}) for each in "aba"] == [
        False,
        False,
        True,
    ]


async def test_every_route_and_spelling_gets_the_same_salt(stack):
    client = stack.clients()[0]
    for path in (CHAT, COMPLETIONS, MESSAGES, RESPONSES, "/invocations", "/v1/embeddings", f"{CHAT}/batch"):
        await client.post(chat(cache_salt=None), path=path, headers=OWNER)
    for spelling in SPELLINGS:
        await client.post(**spelled(spelling, chat(), OWNER))

    (salt,) = {call.json["cache_salt"] for call in stack.fleet.arrivals}
    assert salt.isalnum() and len(stack.fleet.arrivals) == 7 + len(SPELLINGS)


async def test_a_request_that_waited_for_the_engine_to_start_is_salted(lab):
    replica = await posing_as(lab, "vllm")
    await replica.stop()
    lab.configure(pools={"main": {"replicas": [replica], "when_down": "wait"}}, tenants=with_keys(owner={}))
    broker, frontend = await lab.serve("--config", lab.config_file)
    answer = await lab.client(frontend.url).send(headers=OWNER)
    await broker.until(waiting=1)

    await replica.start()

    await answer
    assert replica.arrivals[0].json["cache_salt"]


async def test_a_server_that_is_not_known_to_take_a_salt_gets_none(lab):
    stack = await start(lab, pools={"main": {"replicas": [await lab.replica()]}}, tenants=with_keys(owner={}))

    await stack.client().post(body := b'{ "messages": [] }', headers=OWNER)

    assert stack.replica.arrivals[0].body == body
