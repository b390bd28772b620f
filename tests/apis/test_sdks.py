"""The official SDKs work through capq, and raise when a stream is cut.

They take seconds to import, so only the process that runs these tests does it.
"""

import httpx2
import pytest

from testbed.canned import TEXT
from testbed.replica import MODEL

pytestmark = pytest.mark.anyio

QUESTION = [{"role": "user", "content": "Count to five."}]


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await shared_lab.stack()


@pytest.fixture
async def options(protocol):
    async with httpx2.AsyncClient(http1=protocol == "h1", http2=protocol == "h2", trust_env=False) as http:
        yield {"api_key": "unused", "max_retries": 0, "http_client": http}


async def openai_chat(url, options):
    import openai

    sdk = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
    stream = await sdk.chat.completions.create(model=MODEL, messages=QUESTION, stream=True)
    return "".join([chunk.choices[0].delta.content async for chunk in stream if chunk.choices])


async def openai_responses(url, options):
    import openai

    sdk = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
    stream = await sdk.responses.create(model=MODEL, input=QUESTION, stream=True)
    return "".join([event.delta async for event in stream if event.type == "response.output_text.delta"])


async def anthropic_messages(url, options):
    import anthropic

    sdk = anthropic.AsyncAnthropic(base_url=url, **options)
    stream = await sdk.messages.create(model=MODEL, messages=QUESTION, max_tokens=9, stream=True)
    return "".join([event.delta.text async for event in stream if event.type == "content_block_delta"])


every_api = pytest.mark.parametrize("read_stream", [openai_chat, openai_responses, anthropic_messages])


@every_api
async def test_a_whole_stream_is_read(stack, options, read_stream):
    assert await read_stream(stack.frontend.url, options) == TEXT


@every_api
@pytest.mark.parametrize("last_bytes", [b"", b'data: {"ty'], ids=["between events", "inside an event"])
async def test_a_cut_stream_raises(stack, options, read_stream, last_bytes):
    import anthropic
    import openai

    def die_early(call):
        call.stream(3)
        call.write(last_bytes)
        call.die()

    stack.replica.script = die_early

    with pytest.raises((openai.APIError, anthropic.APIError)):
        await read_stream(stack.frontend.url, options)
    assert len(stack.replica.arrivals) == 1


async def test_models_are_listed(stack, options):
    import openai

    sdk = openai.AsyncOpenAI(base_url=f"{stack.frontend.url}/v1", **options)

    assert [model.id async for model in sdk.models.list()] == [MODEL]
