"""The official SDKs put a resumed stream together as one answer, and raise where it is not resumed.

They take seconds to import, so only the process that runs these tests does it.
"""

import json

import httpx2
import pytest

from testbed.author import CHAT, MESSAGES, RESPONSES, Wish
from testbed.author.requests import SAMPLED
from testbed.author.templates import IGNORES_CONTINUING
from testbed.cut_authors import Story, start_pairs

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await start_pairs(shared_lab)


@pytest.fixture
async def ask(stack):
    """Sends a story's request through its SDK. It gives the reasoning, the text, the calls and the usage."""

    async def ask(story):
        async def note_head(_):
            story.has_reached_client.set()

        http.event_hooks = {"response": [note_head]}
        options = {"api_key": "unused", "max_retries": 0, "http_client": http}
        return await ASKERS[story.route](stack.frontend.url, options, story.request)

    async with httpx2.AsyncClient(trust_env=False) as http:
        yield ask


def arguments(request, *names):
    return {name: request[name] for name in names} | {"extra_body": request}


async def openai_chat(url, options, request):
    import openai

    sdk = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
    async with sdk.chat.completions.stream(**arguments(request, "model", "messages")) as stream:
        chat = await stream.get_final_completion()
    message = chat.choices[0].message
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    return message.reasoning, message.content, calls, (chat.usage.prompt_tokens, chat.usage.completion_tokens)


async def openai_responses(url, options, request):
    import openai

    sdk = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
    async with sdk.responses.stream(**arguments(request, "model", "input")) as stream:
        response = await stream.get_final_response()
    thought, _, call = response.output
    calls, usage = [(call.name, json.loads(call.arguments))], response.usage
    return thought.content[0].text, response.output_text, calls, (usage.input_tokens, usage.output_tokens)


async def anthropic_messages(url, options, request):
    import anthropic

    sdk = anthropic.AsyncAnthropic(base_url=url, **options)
    async with sdk.messages.stream(**arguments(request, "model", "messages", "max_tokens")) as stream:
        message = await stream.get_final_message()
    (thought, text, call), usage = message.content, message.usage
    return thought.thinking, text.text, [(call.name, call.input)], (usage.input_tokens, usage.output_tokens)


ASKERS = {CHAT: openai_chat, RESPONSES: openai_responses, MESSAGES: anthropic_messages}


@pytest.mark.parametrize("route", ASKERS)
async def test_reasoning_text_and_a_tool_call_come_whole_wherever_the_cut_was(stack, ask, route):
    story = Story(route, Wish(has_tools=True), thinks=True, such_that=lambda story: story.uncut.calls)
    uncut = story.uncut
    calls = [(name, json.loads(values)) for name, values in uncut.calls]

    for tokens in story.cuts(lambda run: run.reasoning)[::2]:
        story.stage(stack.fleet, story.dying(tokens))

        assert await ask(story) == (uncut.reasoning, uncut.text, calls, uncut.usage)


@pytest.mark.parametrize(
    ("route", "ending"), [*((route, "dying") for route in ASKERS), (CHAT, "aborting"), (MESSAGES, "aborting")]
)
async def test_a_stream_that_is_not_resumed_raises_the_error_of_the_api(stack, ask, route, ending):
    import anthropic
    import openai

    story = Story(route, Wish(sampling=SAMPLED), template=IGNORES_CONTINUING)
    story.stage(stack.fleet, getattr(story, ending)(5))

    with pytest.raises(anthropic.APIStatusError if route == MESSAGES else openai.APIError, match="replica"):
        await ask(story)
