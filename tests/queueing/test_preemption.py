"""Batch work gives its slot to another request, and is run again. The official SDK notices nothing."""

import asyncio

import httpx2
import pytest

from testbed.canned import TEXT
from testbed.replica import MODEL
from testbed.tenants import key, start, usage_of, with_keys
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

SLOTS = 2


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    pool = {"replicas": [await shared_lab.replica()], "capacity": SLOTS, "placement": "least-loaded"}
    tenants = with_keys(jobs={}, leaver={}, hurried={}, people={})
    return await start(shared_lab, pools={"main": pool}, tenants=tenants)


@pytest.fixture
async def ask(stack):
    import openai  # It takes seconds.

    async def answer(tenant, question, headers):
        url, messages = f"{stack.frontend.url}/v1", [{"role": "user", "content": question}]
        client = openai.AsyncOpenAI(base_url=url, api_key=key(tenant), max_retries=0, http_client=http)
        return await client.chat.completions.create(model=MODEL, messages=messages, extra_headers=headers)

    def ask(tenant, question, priority="batch", headers=None):
        return asyncio.create_task(answer(tenant, question, {"x-capq-priority": priority, **(headers or {})}))

    async with httpx2.AsyncClient(trust_env=False) as http:
        yield ask


def question_of(call):
    return call.json["messages"][0]["content"]


async def fill(replica, ask, tenant, headers=None):
    """Gives the tasks of the batch requests that hold every slot, and the youngest one's call."""
    replica.hold()
    tasks = []
    for number in range(SLOTS):
        tasks.append(ask(tenant, f"line {number}", headers=headers))
        youngest = await replica.next_call()
    return tasks, youngest


async def test_another_request_gets_through_and_each_pays_for_one_run(stack, ask):
    replica = stack.replica
    tasks, youngest = await fill(replica, ask, "jobs")

    person = ask("people", "hello", "normal")
    await youngest.until_abandoned()
    (call := await replica.next_call()).answer()
    assert question_of(call) == "hello"
    assert (await person).choices[0].message.content == TEXT
    assert (await replica.next_call()).body == youngest.body
    replica.release()

    chats = await asyncio.gather(*tasks)
    assert [each.choices[0].message.content for each in chats] == [TEXT] * SLOTS
    prompts, outputs = zip(*((e.usage.prompt_tokens, e.usage.completion_tokens) for e in chats), strict=True)
    await eventually(lambda: usage_of(stack, "jobs"), equals=(SLOTS, sum(prompts), sum(outputs)))


async def test_one_whose_client_leaves_while_it_is_queued_again_pays_for_one_run(stack, ask):
    async def requests():
        return (await usage_of(stack, "leaver"))[0]

    tasks, _ = await fill(stack.replica, ask, "leaver")
    person = ask("people", "hello", "normal")
    await stack.replica.next_call()
    assert await requests() == 0

    tasks.pop().cancel()
    await eventually(requests, equals=1)
    stack.replica.release()
    await asyncio.gather(person, *tasks)
    await eventually(requests, equals=SLOTS)


async def test_a_deadline_that_was_met_does_not_end_one_that_is_queued_again(stack, ask):
    tasks, _ = await fill(stack.replica, ask, "hurried", {"x-capq-deadline-ms": "1000"})
    person = ask("people", "hello", "normal")
    await stack.replica.next_call()
    await asyncio.sleep(1.2)
    stack.replica.release()

    assert all(each.choices[0].message.content == TEXT for each in await asyncio.gather(person, *tasks))
