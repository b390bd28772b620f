"""The real Claude Code and Codex, through capq, on servers that have only chat."""

import asyncio
import json
import secrets

import pytest

from testbed.canned import TEXT, typed
from testbed.chat_only import (
    TOO_LONG,
    USAGE,
    calling,
    chat_only,
    chats_at,
    chunk,
    refusing,
    relaying,
    saying,
    text,
    thought,
)
from testbed.outside.agents import ClaudeCode, Codex
from testbed.prompts import CHAT, chat
from testbed.replica import MODEL, stay_silent
from testbed.waiting import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(300)]

KEY, PROVIDERS_KEY = "the-agents-own-key", "the-providers-key"
TASK = "What does note.txt say?"
THOUGHT = "I should read the note."
GIST = "The note was long."
SUMMARY = f"<summary>{GIST}</summary>"
CALL_ID = "call_of_the_note"


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    lab = shared_lab
    server, provider = await lab.replica(), await lab.replica(api_key=PROVIDERS_KEY)
    own = {"pool": "gpus", "model": MODEL}
    lab.configure(
        pools={
            "gpus": {"replicas": [server], "capacity": 1},
            "cloud": {"replicas": [provider], "provider": True, "api_key": PROVIDERS_KEY},
        },
        models={
            "coder": {"targets": [own]},
            "spilling": {"targets": [own | {"max_wait": 0.2}, {"pool": "cloud", "model": "hosted"}]},
        },
        tenants={"agents": {"keys": [KEY], "pools": ["gpus", "cloud"]}},
    )
    # An agent that starts leaves little CPU for heartbeats.
    settings = {"broker.session.timeout": 10}
    return await lab.stack_before([server], "--config", lab.config_file, settings=settings)


@pytest.fixture
def server(stack):
    return stack.lab.fleet[0]


@pytest.fixture
def provider(stack):
    return stack.lab.fleet[1]


@pytest.fixture(params=[ClaudeCode, Codex])
def agent(request, stack, tmp_path):
    return request.param(tmp_path, stack.frontend.url, KEY)


@pytest.fixture
def note(agent):
    """What note.txt says. Only a tool that has really run can know it."""
    words = secrets.token_hex(8)
    (agent.folder / "note.txt").write_text(words)
    return words


def reading_the_note(agent):
    """A model that calls for the note, and then repeats the tool's result."""
    name, arguments = agent.shell_call("cat note.txt")
    pieces = [calling(0, name, arguments[:9], CALL_ID), calling(0, arguments=arguments[9:])]

    def script(call):
        assert name in [tool["function"]["name"] for tool in call.json["tools"]]
        if results := [each["content"] for each in call.json["messages"] if each["role"] == "tool"]:
            return saying(text("It says: "), text(results[-1]))(call)
        return saying(thought(THOUGHT), text("Let me look."), *pieces)(call)

    return script


def assert_told(outcome, words):
    assert outcome.exit_code == 0 and words in outcome.said, outcome


async def test_a_tool_loop_runs_on_a_server_that_has_only_chat(agent, server, note):
    server.script = chat_only(reading_the_note(agent))

    assert_told(await agent.ask("coder", TASK), note)

    first, second = chats_at(server)
    assert TASK in first["messages"][1]["content"]
    # The engine's cache serves the second turn only if that begins with the first.
    assert second["messages"][: len(first["messages"])] == first["messages"]
    said, result, *_ = second["messages"][len(first["messages"]) :]
    assert (said["content"], said["reasoning_content"]) == ("Let me look.", THOUGHT)
    assert [call["id"] for call in said["tool_calls"]] == [result["tool_call_id"]] == [CALL_ID]
    assert note in result["content"]


def as_a_provider(call):
    """Answers in the request's own API."""
    if call.path != Codex.route:
        return call.answer()
    item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": TEXT}]}
    call.begin()
    call.write(typed("response.created", response={"id": "resp_1"}))
    call.write(typed("response.output_item.done", item=item))
    call.write(typed("response.completed", response={"id": "resp_1", "status": "completed"}))
    return call.end()


async def test_a_session_goes_on_at_a_provider_when_its_server_fills_up(stack, agent, server, provider, note):
    server.script, provider.script = chat_only(stay_silent), as_a_provider
    session = asyncio.ensure_future(agent.ask("spilling", TASK))
    try:
        await eventually(
            lambda: session.done() or any(call.path == CHAT and call.uploaded for call in server.open)
        )
        (first_turn,) = server.open
        other = await stack.client().send(chat(model="coder"), headers={"authorization": f"Bearer {KEY}"})

        async def waiting():
            return sum(pool.waiting for pool in (await stack.broker.status()).pools)

        await eventually(waiting, equals=1)
        reading_the_note(agent)(first_turn)

        assert_told(await session, TEXT)
    finally:
        session.cancel()
    server.release()
    assert (await other).status == 200
    (second_turn,) = provider.arrivals
    assert (second_turn.path, second_turn.json["model"]) == (agent.route, "hosted")
    assert note.encode() in second_turn.body
    assert THOUGHT.encode() not in second_turn.body  # A provider refuses reasoning that it has not signed.
    assert KEY not in json.dumps(second_turn.header_list)


async def test_a_stream_that_is_cut_in_a_tool_call_is_asked_for_again(agent, server, note):
    name, arguments = agent.shell_call("echo half")

    async def cut(call):
        server.script = chat_only(reading_the_note(agent))
        call.begin()
        call.write(chunk(text("Half a ")) + chunk(calling(0, name, arguments[:-1], "call_cut")))
        await call.drain()
        call.die()

    server.script = chat_only(cut)

    assert_told(await agent.ask("coder", TASK), note)

    _, _, last = chats_at(server)
    assert [each["tool_call_id"] for each in last["messages"] if each["role"] == "tool"] == [CALL_ID]


async def test_a_plain_turn_on_a_real_engine(agent, server, llama_cpp):
    written = []
    # The small model might never stop by itself.
    server.script = chat_only(relaying(llama_cpp.url, written.append, temperature=0, stop=[".", "\n"]))

    outcome = await agent.ask("coder", "What is the capital of France?", is_brief=True)

    lines = b"".join(written).splitlines()
    choices = [
        each for line in lines if line.startswith(b"data: {") for each in json.loads(line[6:])["choices"]
    ]
    words = "".join(each["delta"].get("content") or "" for each in choices).strip()
    assert words and (outcome.exit_code, outcome.said) == (0, words), outcome


async def test_claude_code_gets_the_engines_words_for_too_long(stack, server, llama_cpp, tmp_path):
    server.script = chat_only(relaying(llama_cpp.url))
    agent = ClaudeCode(tmp_path, stack.frontend.url, KEY)

    outcome = await agent.ask("coder", "one two " * 3000, is_brief=True)

    # The first words are its own, and show that it has understood the others.
    assert "Prompt is too long" in outcome.said and "exceeds the available context size" in outcome.said


async def test_claude_code_compacts_a_session_that_has_grown_too_long(stack, server, tmp_path):
    agent = ClaudeCode(tmp_path, stack.frontend.url, KEY)
    turns = [reading_the_note(agent), refusing(400, TOO_LONG), saying(text(SUMMARY)), saying(text("Done."))]
    server.script = chat_only(lambda call: turns.pop(0)(call))

    assert_told(await agent.ask("coder", TASK), "Done.")

    assert GIST in json.dumps(chats_at(server)[-1])


async def test_codex_gets_the_code_for_too_long(stack, server, tmp_path):
    server.script = chat_only(refusing(400, TOO_LONG))

    outcome = await Codex(tmp_path, stack.frontend.url, KEY).ask("coder", TASK)

    assert "ran out of room in the model's context window" in outcome.log


async def test_an_agent_that_is_told_its_context_compacts_by_the_usage(agent, server):
    nearly_full = USAGE | {"prompt_tokens": 62_000}
    first = saying(calling(0, *agent.shell_call("ls"), CALL_ID), usage=nearly_full)
    turns = [first, saying(text(SUMMARY)), saying(text("Done."))]
    server.script = chat_only(lambda call: turns.pop(0)(call))

    assert_told(await agent.ask("coder", TASK, context_tokens=65_536), "Done.")

    assert GIST in json.dumps(chats_at(server)[-1])
