"""OpenAI's usage API, through the official SDK."""

import asyncio
import signal
import time

import httpx2
import openai
import pytest

from capq.admission.usage_reports import MAX_OPEN
from testbed.prompts import chat
from testbed.tenants import bearer, key, signed, start, with_keys
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

HOUR, DAY = 3600, 86_400
COMPLETIONS, COSTS = "/v1/organization/usage/completions", "/v1/organization/costs"
SINCE = int(time.time()) - HOUR
SECOND_KEY = "MARKER-second-key-of-red"
PRICES = {"small": {"input": 1e6, "output": 2e6}}  # A token of input costs 1.
SENT = [(key("red"), "small"), (key("red"), "large"), (SECOND_KEY, "small"), (key("blue"), "small")]


class Reports:
    """Asks as one tenant."""

    def __init__(self, stack, tenant):
        self._url, self._key = f"{stack.frontend.url}/v1", key(tenant)

    async def page(self, kind="completions", **arguments):
        options = {"base_url": self._url, "admin_api_key": self._key, "max_retries": 5}
        async with openai.AsyncOpenAI(
            **options, http_client=httpx2.AsyncClient(trust_env=False), _strict_response_validation=True
        ) as sdk:
            return await getattr(sdk.admin.organization.usage, kind)(**{"start_time": SINCE} | arguments)

    async def results(self, kind="completions", **arguments):
        return [result for bucket in (await self.page(kind, **arguments)).data for result in bucket.results]

    async def requests(self, **arguments):
        return sum(result.num_model_requests for result in await self.results(**arguments))


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    pools = {"main": {"replicas": [await shared_lab.replica(models=["small", "large"])]}}
    tenants = with_keys(blue={}, idle={}) | {"red": {"keys": [key("red"), SECOND_KEY]}}
    stack = await start(shared_lab, pools=pools, tenants=tenants, prices=PRICES)
    answers = [await stack.client().post(chat(model=model), headers=bearer(secret)) for secret, model in SENT]
    stack.usage_of_each = answers[0].json["usage"]
    await eventually(Reports(stack, "red").requests, equals=3)
    await eventually(Reports(stack, "blue").requests, equals=1)
    return stack


@pytest.fixture
def red(stack):
    return Reports(stack, "red")


async def test_tokens_and_costs_are_those_of_the_answers(stack, red):
    prompt, output = stack.usage_of_each["prompt_tokens"], stack.usage_of_each["completion_tokens"]
    results = await red.results(bucket_width="1h")
    assert sum(each.input_tokens for each in results) == 3 * prompt
    assert sum(each.output_tokens for each in results) == 3 * output
    assert {(each.project_id, each.api_key_id, each.model) for each in results} == {(None, None, None)}

    costs = await red.results("costs", group_by=["line_item", "project_id"])
    assert {(each.project_id, each.line_item) for each in costs} == {("red", "small"), ("red", "large")}
    assert sum(each.amount.value for each in costs) == pytest.approx(2 * (prompt + 2 * output))
    assert {each.amount.value for each in await red.results("costs", line_items=["large"])} == {0}
    assert not stack.replica.open


async def test_groups_and_filters(red):
    results = await red.results(group_by=["api_key_id", "model"])
    assert [each.num_model_requests for each in results] == [1, 1, 1]
    first_key = next(each.api_key_id for each in results if each.model == "large")

    assert await red.requests(models=["small", "other"]) == 2
    assert await red.requests(api_key_ids=[first_key]) == 2
    assert await red.requests(api_key_ids=[first_key], models=["small"], project_ids=["red"]) == 1


async def test_a_tenant_sees_only_its_own(stack, red):
    (blues,) = await Reports(stack, "blue").results(group_by=["api_key_id"])

    assert await red.requests(project_ids=["blue"]) == 0
    assert await red.requests(project_ids=["blue", "red"]) == 3
    assert await red.requests(api_key_ids=[blues.api_key_id]) == 0
    assert await Reports(stack, "idle").results("costs", group_by=["project_id"]) == []
    with pytest.raises(openai.AuthenticationError):
        await Reports(stack, "nobody").page()


@pytest.mark.parametrize(("width", "seconds"), [("1h", HOUR), ("1d", DAY)])
async def test_pages_cover_the_span_once(red, width, seconds):
    end = (int(time.time()) // seconds + 1) * seconds
    span = {"start_time": end - 5 * seconds + 1, "end_time": end, "bucket_width": width, "limit": 2}
    pages = [await red.page(**span)]
    while pages[-1].has_more:
        pages.append(await red.page(**span, page=pages[-1].next_page))

    assert ([len(page.data) for page in pages], pages[-1].next_page) == ([2, 2, 1], None)
    buckets = [bucket for page in pages for bucket in page.data]
    starts = range(end - 5 * seconds, end, seconds)
    assert [(each.start_time, each.end_time) for each in buckets] == [(at, at + seconds) for at in starts]
    assert sum(result.num_model_requests for each in buckets for result in each.results) == 3
    assert (await red.page(start_time=end + 2 * DAY)).data == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"bucket_width": "1m"}, "must be 1d or 1h"),
        ({"kind": "costs", "bucket_width": "1h"}, "must be 1d"),
        ({"group_by": ["user_id"]}, "does not record 'user_id'"),
        ({"user_ids": ["ann"]}, "does not record 'user_ids'"),
        ({"batch": True}, "does not record 'batch'"),
        ({"limit": 32}, "from 1 to 31"),
        ({"limit": 0}, "from 1 to 31"),
        ({"page": "2"}, "next_page"),
        ({"start_time": openai.omit}, "start_time is needed"),
        ({"start_time": SINCE * 1000}, "Unix seconds"),
        ({"start_time": -1}, "Unix seconds"),
        ({"end_time": SINCE}, "after start_time"),
        ({"start_time": SINCE - 30 * DAY, "bucket_width": "1h"}, "by the hour only since"),
    ],
)
async def test_what_cannot_be_answered_gets_400(red, arguments, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        await red.page(**arguments)


async def test_without_tenants_and_without_the_broker(lab):
    pools = {"main": {"replicas": [await lab.replica()]}}
    stack = await start(lab, frontends=1, pools=pools, tenants=with_keys(red={}))
    client, path = stack.client(), f"{COMPLETIONS}?start_time={SINCE}"
    assert (await client.post(headers=signed("red"))).status == 200
    await eventually(Reports(stack, "red").requests, equals=1)

    lab.configure(pools=pools)
    await lab.restart(stack.broker)
    broker = stack.broker.process
    await client.until_status(path, 200)
    anyone = Reports(stack, "red")
    assert await anyone.requests() == await anyone.requests(project_ids=["red"]) == 0
    assert (await client.post()).status == 200
    await eventually(anyone.requests, equals=1)

    async def statuses_of_many():
        answers = await asyncio.gather(*(client.get(path) for _ in range(MAX_OPEN + 1)))
        return {answer.status for answer in answers}

    broker.signal(signal.SIGSTOP)
    assert {503} <= await statuses_of_many() <= {429, 503}  # Its session may time out before the last comes.
    broker.kill()
    await broker.exit_code()
    await eventually(lambda: client.status_of(path), equals=503)


async def test_a_listed_path_is_forwarded_and_the_other_needs_a_store(lab):
    pools = {"main": {"replicas": [await lab.replica()], "allow_paths": [COSTS]}}
    stack = await start(lab, pools=pools, settings={"broker.store": "none"})

    await stack.client().get(f"{COSTS}?start_time={SINCE}")
    answer = await stack.client().get(f"{COMPLETIONS}?start_time={SINCE}")

    assert (answer.status, answer.json["error"]["code"]) == (503, "no_usage")
    assert [call.path for call in stack.fleet.arrivals] == [COSTS]
