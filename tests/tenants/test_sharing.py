"""Fairness, priority, deadlines, salts and usage, over HTTP."""

import re
from collections import Counter

import pytest

from testbed.canned import DONE, WORDS, chat_event
from testbed.client import statuses
from testbed.prompts import chat, prose
from testbed.replica import MODEL, Call
from testbed.tenants import signed, start, status_of, with_keys

pytestmark = pytest.mark.anyio

SLOTS = 2
TENANTS = with_keys(
    **{f"{size}_{weight}": {"weight": weight} for size in ("small", "large") for weight in (1, 3)},
    flood={},
    light={},
    plain={},
    trusted={"max_priority": "high"},
    batch={"priority": "low"},
    salted={"cache_salt": "pepper"},
    same_salt={"cache_salt": "pepper"},
    counted={},
    metered={"requests_per_minute": 1000, "tokens_per_minute": 1, "token_burst": 1000},
    single={"max_concurrent": 1},
)


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    pools = {
        "main": {"replicas": [await shared_lab.replica()], "capacity": SLOTS},
        "pair": {"replicas": await shared_lab.replicas(2, models=["pair"])},
    }
    return await start(shared_lab, pools=pools, tenants=TENANTS)


@pytest.fixture
def replica(stack):
    return stack.fleet[0]


async def fill_slots(stack, tenant="plain"):
    stack.fleet[0].hold()
    answers = await stack.client().send_many(SLOTS, headers=signed(tenant))
    return answers, [await stack.fleet[0].next_call() for _ in range(SLOTS)]


@pytest.mark.parametrize(("small", "large"), [(1, 3), (3, 1)])
async def test_work_follows_weight_whatever_the_size_of_prompts(stack, replica, small, large):
    answers, running = await fill_slots(stack)
    client, work = stack.client("h2"), Counter()
    connection = await client.connect()
    for tenant, size, count in [(f"small_{small}", 1000, 200 * small), (f"large_{large}", 8000, 30 * large)]:
        for _ in range(count):
            body = chat(prose(size), user=tenant, max_tokens=len(WORDS))
            answers.append(await client.send(body, headers=signed(tenant), over=connection))
    await stack.broker.until(waiting=len(answers) - SLOTS)

    replica.release()
    assert set(await statuses(answers)) == {200}

    left = Counter(call.json["user"] for call in replica.arrivals[len(running) :])
    for call in replica.arrivals[len(running) :]:
        tenant = call.json["user"]
        work[tenant] += call.prompt_tokens - call.cached_tokens + 2 * len(WORDS)
        left[tenant] -= 1
        if not left[tenant]:  # from here on they do not compete
            break
    assert work[f"small_{small}"] / work[f"large_{large}"] == pytest.approx(small / large, rel=0.1)


async def test_a_light_tenant_gets_the_next_slot_beside_a_flood(stack, replica):
    answers, running = await fill_slots(stack, "flood")
    client = stack.client()

    async def free_a_slot():
        running.pop(0).answer()
        running.append(await replica.next_call())
        return running[-1].json.get("user")

    answers += await client.send_many(20 * SLOTS, headers=signed("flood"))
    await stack.broker.until(waiting=20 * SLOTS)
    for lap in range(4):
        assert [await free_a_slot() for _ in range(5)] == [None] * 5
        answers.append(await client.send(chat(user="light"), headers=signed("light")))
        await stack.broker.until(waiting=20 * SLOTS - 5 * (lap + 1) + 1)
        assert await free_a_slot() == "light"

    replica.release()
    assert set(await statuses(answers)) == {200}


async def test_classes_go_in_order_within_each_tenants_ceiling(stack, replica):
    answers, (call, _) = await fill_slots(stack)
    asks = {
        "low by default": signed("batch", x_capq_priority="high"),
        "capped": signed("plain", x_capq_priority="high"),
        "high": signed("trusted", x_capq_priority="HIGH"),
    }
    for number, (name, headers) in enumerate(asks.items(), 1):
        answers.append(await stack.client().send(chat(user=name), headers=headers))
        await stack.broker.until(waiting=number)

    replica.script = Call.answer
    call.answer()

    await statuses(answers[SLOTS:])
    assert [call.json["user"] for call in replica.arrivals[SLOTS:]] == list(reversed(asks))
    replica.release()


@pytest.mark.parametrize("header", [{"x_capq_priority": "urgent"}, {"x_capq_deadline_ms": "-1"}], ids=str)
async def test_a_malformed_class_or_deadline_is_a_400(client, header):
    assert (await client.post(headers=signed("plain", **header))).status == 400


async def test_a_request_past_its_deadline_never_reaches_a_replica(stack, replica, client):
    assert (await client.post(headers=signed("plain", x_capq_deadline_ms=0))).status == 504
    answers, _ = await fill_slots(stack)
    answers.append(await client.send(headers=signed("plain", x_capq_deadline_ms=600_000)))

    late = await client.post(headers=signed("plain", x_capq_deadline_ms=20))

    assert (late.status, late.json["error"]["code"]) == (504, "deadline_timeout")
    replica.release()
    assert await statuses(answers) == [200] * 3
    assert len(replica.arrivals) == 3


async def test_placement_matches_prompts_only_under_the_same_salt(stack):
    body = chat(prose(20_000), model="pair")

    async def is_matched(tenant):
        answer = await stack.client().post(body, headers=signed(tenant))
        why = await stack.broker.call("Explain", request_id=answer.headers["x-request-id"])
        return any(candidate.cached_tokens for candidate in why.candidates)

    matched = [await is_matched(tenant) for tenant in ("plain", "salted", "same_salt", "light")]

    assert matched == [False, False, True, False]
    assert all(call.json == body for call in stack.fleet.arrivals)


async def test_a_retry_is_not_refused_for_its_own_first_try(stack):
    def refuse_once(call):
        stack.fleet.follow(Call.answer)
        call.begin(503, {"content-length": 10})

    stack.fleet.follow(refuse_once)

    assert (await stack.client().post(chat(model="pair"), headers=signed("single"))).status == 200
    assert len(stack.fleet.arrivals) == 2


async def test_a_stream_without_usage_is_charged_its_events_and_a_429_says_what_is_left(stack, replica):
    def stream(call):
        call.begin()
        call.write(chat_event("word") * 599 + DONE)
        call.end()

    replica.script = stream
    await stack.client().post(chat(prose(400), stream=True), headers=signed("metered"))

    answer = await stack.client().post(chat(prose(4000)), headers=signed("metered"))

    headers = answer.headers
    assert (answer.status, answer.json["error"]["type"]) == (429, "rate_limit_error")
    assert int(headers["x-ratelimit-remaining-tokens"]) == pytest.approx(300, abs=10)
    assert (headers["x-ratelimit-limit-tokens"], headers["x-ratelimit-limit-requests"]) == ("1", "1000")
    assert headers["retry-after"] == "60"
    assert {"x-ratelimit-reset-tokens", "x-ratelimit-remaining-requests"} < headers.keys()


async def test_usage_is_shown_by_tenant_and_model(stack, replica):
    text = prose(4000)
    for body in (chat(text), chat(text, stream=True), chat(model="pair")):
        await stack.client().post(body, headers=signed("counted"))
    await stack.broker.until(in_flight=0)
    prompt = sum(call.prompt_tokens for call in replica.arrivals)
    totals = {"requests": 2, "prompt_tokens": prompt, "cached_tokens": 960, "output_tokens": 2 * len(WORDS)}

    usage = {each.model: each for each in (await status_of(stack, "counted")).usage}
    scraper = stack.lab.client((await stack.broker.process.announced("Metrics")).removesuffix("/metrics"))
    metrics = (await scraper.get("/metrics")).text
    table = await stack.lab.run("status", "--broker", stack.broker.address)

    assert usage["pair"].requests == 1
    for name, total in totals.items():
        assert getattr(usage[MODEL], name) == total
        assert f'capq_tenant_{name}_total{{model="{MODEL}",tenant="counted"}} {total}' in metrics
    assert re.search(rf"counted\W+{MODEL}\W.*\W2\W+{prompt:,}\W+960\W+10\b", table)
