"""The real thing: the openai SDK, two frontends, a broker, and two llama.cpp servers."""

import asyncio
import contextlib
import itertools
import json
import re
import shlex

import openai
import pytest

from testbed.outside.llama import CONTEXT_TOKENS_PER_SLOT, MODEL, LlamaServer
from testbed.waiting import eventually
from tests.real.commands import ROOT, run

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]

# They differ, so that no default could pass for a capacity that was read from the engine.
SLOTS = (2, 3)
ENDLESS_TOKENS = CONTEXT_TOKENS_PER_SLOT - 100
# Inference leaves little CPU for heartbeats, and a lapsed one would let a frontend place requests by itself.
PATIENT_SESSIONS = {"broker.session.timeout": 5}


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    lab = shared_lab
    with contextlib.ExitStack() as running:
        engines = [
            running.enter_context(LlamaServer(lab.port(), slots, lab.directory / f"llama-{slots}.log"))
            for slots in SLOTS
        ]
        for engine in engines:
            await engine.until_loaded()
        yield await lab.stack(engines, link="remote", frontends=2, settings=PATIENT_SESSIONS)


@pytest.fixture
async def sdks(stack):
    """A client for each frontend. It does not retry, which would hide a failure."""
    async with contextlib.AsyncExitStack() as opened:
        yield [
            await opened.enter_async_context(
                openai.AsyncOpenAI(base_url=f"{frontend.url}/v1", api_key="unused", max_retries=0)
            )
            for frontend in stack.frontends
        ]


class Conversation:
    """About a text of its own, of some 200 tokens. Each turn goes through the other frontend."""

    def __init__(self, subject, sdks):
        self._sdks = itertools.cycle(sdks)
        notes = " ".join(f"{subject} of shelf {shelf} were counted and then put back." for shelf in range(16))
        self._messages = [{"role": "system", "content": notes}]
        self.usages = []
        self.replicas = set()

    async def ask(self, question):
        self._messages.append({"role": "user", "content": question})
        stream = await next(self._sdks).chat.completions.create(
            model=MODEL,
            messages=self._messages,
            max_tokens=8,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        chunks = [chunk async for chunk in stream]
        answer = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        assert answer.strip()
        self._messages.append({"role": "assistant", "content": answer})
        self.usages.append(chunks[-1].usage)
        self.replicas.add(stream.response.headers["x-capq-replica"])


async def start_endless_answer(sdk, number):
    """Returns a stream whose first chunk has come."""
    stream = await sdk.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": f"Count upwards from {number}."}],
        max_tokens=ENDLESS_TOKENS,
        temperature=0,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    await anext(stream)
    return stream


async def test_capacity_and_models_are_read_from_the_engines(stack, sdks):
    replicas = await stack.broker.replicas()

    assert {url: (each.engine, each.capacity) for url, each in replicas.items()} == {
        engine.url: ("llama.cpp", engine.slots) for engine in stack.fleet
    }
    for sdk in sdks:
        assert [model.id async for model in sdk.models.list()] == [MODEL]


async def test_later_turns_reuse_the_cache_through_either_frontend(stack, sdks):
    conversations = [Conversation(subject, sdks) for subject in ("Apples", "Books", "Candles", "Drums")]

    await asyncio.gather(*(each.ask("What was counted?") for each in conversations))
    # One at a time, since a request may rightly leave a busy replica, cache or no cache.
    for question in ("Where were they put?", "How many shelves are there?"):
        for each in conversations:
            await stack.broker.until(in_flight=0)
            await each.ask(question)

    assert set.union(*(each.replicas for each in conversations)) == set(stack.fleet.urls)
    for each in conversations:
        assert len(each.replicas) == 1
        assert each.usages[0].prompt_tokens_details.cached_tokens < each.usages[0].prompt_tokens / 10
        for earlier, later in itertools.pairwise(each.usages):
            assert later.prompt_tokens_details.cached_tokens >= earlier.prompt_tokens


async def test_an_abandoned_stream_gives_its_slot_to_the_next_in_the_queue(stack, sdks):
    async def loads():
        return [await engine.load() for engine in stack.fleet]

    full = [(slots, 0) for slots in SLOTS]
    first, *others = [await start_endless_answer(sdks[0], number) for number in range(sum(SLOTS))]
    waiter = asyncio.create_task(start_endless_answer(sdks[1], 100))
    await stack.broker.until(in_flight=sum(SLOTS), waiting=1)
    assert await loads() == full, "the extra request waits in capq, not in an engine"

    await first.close()
    successor = await waiter
    assert successor.response.headers["x-capq-replica"] == first.response.headers["x-capq-replica"]
    assert await loads() == full

    for stream in (successor, *others):
        await stream.close()
    await eventually(loads, equals=[(0, 0)] * len(SLOTS))
    for engine in stack.fleet:
        assert await engine.longest_answer() < ENDLESS_TOKENS, "it stopped only because it was done"


async def test_the_commands_of_getting_started_work(stack, lab):
    page = (ROOT / "docs/getting-started.md").read_text().partition("## Other engines")[0]
    for shown, engine in zip(("127.0.0.1:8001", "127.0.0.1:8002"), stack.fleet, strict=True):
        page = page.replace(f"http://{shown}", engine.url)
    lines = re.findall(r"^(?:capq|curl) .*", page.replace("\\\n", ""), re.M)
    check, serve, curl, status, explain = (shlex.split(line, comments=True) for line in lines)

    assert re.search(r"5 slots up.*llama\.cpp.*smol.*nothing wrong", await lab.run(*check[1:]), re.DOTALL)
    broker, frontend = await lab.serve(*serve[2:])
    answer = await run(
        *(word.replace("http://127.0.0.1:7770", frontend.url) for word in curl), "--noproxy", "*"
    )
    head, _, body = answer.partition("\r\n\r\n")
    assert json.loads(body)["choices"][0]["message"]["content"]
    request_id, replica = (
        re.search(rf"{name}: (\S+)", head)[1] for name in ("x-request-id", "x-capq-replica")
    )
    for command in (status[1:], [word.replace("REQUEST_ID", request_id) for word in explain[1:]]):
        assert replica.removeprefix("http://") in await lab.run(*command, "--broker", broker.address)
