"""What `llm-comply` finds wrong with answers that pass through capq, and with those that capq writes."""

import asyncio
import contextlib
import json
import os
import subprocess

import pytest

from testbed.chat_only import calling, chat_only, chats_at, saying, text, thought
from testbed.outside.llama import MODEL, LlamaServer
from testbed.outside.programs import require
from testbed.replica import MODEL as SCRIPTED_MODEL

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]

# The suite sets no temperature and few limits, and both of its runs must get the same short answers.
BRIEF_AND_STEADY = ["--temp", 0, "--n-predict", 6, "--reverse-prompt", " is", "--no-cache-prompt"]
# The suite's schema calls these `response.reasoning.*`, which OpenAI's SDK and Codex do not know.
OPENAIS_NAMES = {f"unknown SSE event type: response.reasoning_text.{name}" for name in ("delta", "done")}
# A request that names no model is not translated, so this is the server's own answer.
WITH_NO_MODEL = ("error-handling", "HTTP 404 (expected [400, 422])")


async def results(url, api, model):
    """Runs the suite of one API, and gives the result of each of its tests."""
    arguments = ["--format", api, "--base-url", f"{url}/v1", "--api-key", "unused", "--model", model]
    process = await asyncio.create_subprocess_exec(
        require("llm-comply"), *arguments, "--json", stdout=subprocess.PIPE, env={"PATH": os.environ["PATH"]}
    )
    try:
        output, _ = await process.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
    return {each["id"]: each for each in json.loads(output)["results"] if each["status"] != "skipped"}


def errors_in(found):
    return {name: each["errors"] for name, each in found.items() if each.get("errors")}


@pytest.fixture(scope="module")
async def before_an_engine(shared_lab):
    lab = shared_lab
    with LlamaServer(lab.port(), 2, lab.directory / "llama.log", BRIEF_AND_STEADY) as engine:
        await engine.until_loaded()
        yield await lab.stack([engine], settings={"broker.session.timeout": 10})


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await shared_lab.stack()


@pytest.mark.parametrize("api", ["open-responses", "anthropic", "openai-chat"])
async def test_capq_adds_no_error_to_those_of_an_engine(before_an_engine, api):
    stack = before_an_engine

    direct = await results(stack.replica.url, api, MODEL)
    through = await results(stack.frontend.url, api, MODEL)

    own, all_of_them = errors_in(direct), errors_in(through)
    print(
        api,
        "errors, direct and through capq:",
        *(sum(map(len, each.values())) for each in (own, all_of_them)),
    )
    assert {
        name: errors for name, errors in all_of_them.items() if len(errors) > len(own.get(name, ()))
    } == {}
    assert len(through) >= 8
    assert not [error for errors in own.values() for error in errors if error.startswith("exception")]


def as_a_model(thoughts):
    def script(call):
        deltas = [*map(thought, thoughts), text("Hello"), text(" there.")]
        for at, tool in enumerate(call.json.get("tools", ())):
            deltas += [calling(at, tool["function"]["name"], '{"location":'), calling(at, None, '"Oslo"}')]
        saying(*deltas)(call)

    return script


@pytest.mark.parametrize("thoughts", [[], ["Let me ", "think."]], ids=["plain", "reasoning"])
@pytest.mark.parametrize("api", ["open-responses", "anthropic"])
async def test_what_capq_writes_itself_has_no_error(stack, api, thoughts):
    stack.replica.script = chat_only(as_a_model(thoughts))

    found = await results(stack.frontend.url, api, SCRIPTED_MODEL)

    errors = {(name, error) for name, errors in errors_in(found).items() for error in errors}
    assert {each for each in errors - {WITH_NO_MODEL} if each[1] not in OPENAIS_NAMES} == set()
    assert {bool(each.get("stream")) for each in chats_at(stack.replica)} == {True, False}
