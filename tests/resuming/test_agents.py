"""Requests in the shapes that Claude Code and Codex send become the chats that engines make of them.

Those of vLLM and llama.cpp were seen, token for token. SGLang's were read in its source.
"""

import pytest

from capq.apis.translation import MESSAGES, RESPONSES
from capq.engines import llama_cpp, sglang, vllm
from capq.frontend.resuming.fields import check_lasting
from capq.frontend.resuming.plan import CannotResume

BILLING = "x-anthropic-billing-header: cc_version=2;"
CACHED = {"cache_control": {"type": "ephemeral"}}
SCHEMA = {"type": "object"}


def text(words, kind="text", **more):
    return {"type": kind, "text": words, **more}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def thought(words):
    return {"role": "assistant", "reasoning": words, "reasoning_content": words}


CLAUDE_CODE = {
    "system": [text(BILLING), text("Be brief.", **CACHED)],
    "messages": [
        {"role": "user", "content": [text("It is Monday."), text("Fetch it.")]},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "I lack a tool.", "signature": "s"},
                {"type": "tool_use", "id": "a", "name": "Search", "input": {}},
            ],
        },
        {
            "role": "user",
            "content": [
                {
                    "type": "tool_result",
                    "tool_use_id": "a",
                    "content": [{"type": "tool_reference", "tool_name": "Fetch"}],
                    **CACHED,
                }
            ],
        },
        {
            "role": "system",
            "content": [
                text("A tool is new."),
                {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "New"}},
            ],
        },
    ],
    "tools": [
        {"name": "Search", "description": "Finds tools.", "input_schema": SCHEMA},
        *({"name": name, "input_schema": SCHEMA, "defer_loading": True} for name in ("Fetch", "New")),
    ],
    "metadata": {"user_id": "u"},
    "max_tokens": 32000,
    "thinking": {"type": "adaptive", "display": "omitted"},
    "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    "output_config": {"effort": "high"},
    "stream": True,
}
CODEX = {
    "input": [
        {"type": "message", "id": "m", "role": "developer", "content": [text("Be brief.", "input_text")]},
        {
            "type": "reasoning",
            "summary": [],
            "content": [text("Hm.", "reasoning_text")],
            "encrypted_content": None,
        },
        {"type": "message", "role": "assistant", "content": [text("I look.", "output_text", annotations=[])]},
        {"type": "function_call", "call_id": "a", "namespace": "goals", "name": "get", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "None."},
    ],
    "tools": [
        {"type": "function", "name": "run", "strict": False, "parameters": SCHEMA},
        {
            "type": "namespace",
            "name": "goals",
            "tools": [{"type": "function", "name": "get", "parameters": SCHEMA}],
        },
        {"type": "custom", "name": "patch", "description": "Edits files."},
        {"type": "tool_search", "execution": "client"},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "k",
    "client_metadata": {"turn_id": "t"},
    "stream": True,
}


def continued(translation, request, module, style=0):
    continuing = module.ENGINE.continuing
    chat = translation.to_chat(request, continuing.styles[style]).fields
    check_lasting(chat, continuing.lasting_fields)
    tools = [tool["function"] for tool in chat["tools"]]
    return chat["messages"], {tool["name"]: tool.get("defer_loading") for tool in tools}


SEARCH = [
    CLAUDE_CODE["messages"][0],
    thought("I lack a tool.") | {"content": "", "tool_calls": [call("a", "Search", "{}")]},
]
EMPTY = result("a", "")
FOUND = result("a", [{"type": "tool_reference", "name": "Fetch"}])
NEWS = {"role": "system", "content": "A tool is new."}


@pytest.mark.parametrize(
    ("module", "style", "system", "after_search", "is_new_deferred"),
    [
        (vllm, 0, "Be brief.", [EMPTY, FOUND, NEWS], None),
        (vllm, 1, "Be brief.A tool is new.", [EMPTY, FOUND], None),
        (llama_cpp, 0, f"{BILLING}Be brief.", [EMPTY, NEWS], True),
        (sglang, 0, f"{BILLING}\nBe brief.", [FOUND, NEWS], None),
    ],
)
def test_claude_code(module, style, system, after_search, is_new_deferred):
    messages, deferred = continued(MESSAGES, CLAUDE_CODE, module, style)

    assert messages == [{"role": "system", "content": system}, *SEARCH, *after_search]
    assert deferred == {"Search": None, "Fetch": True, "New": is_new_deferred}


@pytest.mark.parametrize(
    ("module", "first", "called", "shown"),
    [
        (vllm, ("developer", "Be brief."), "goals__get", ["run", "goals__get", "patch"]),
        (llama_cpp, ("developer", "Be brief."), "get", ["run"]),
        (sglang, ("system", "Developer instructions:\nBe brief."), "get", ["run", "patch"]),
    ],
)
def test_codex(module, first, called, shown):
    messages, tools = continued(RESPONSES, CODEX, module)

    assert list(tools) == shown
    assert messages == [
        {"role": first[0], "content": [text(first[1])]},
        thought("Hm.") | {"content": "I look.", "tool_calls": [call("a", called, "{}")]},
        result("a", "None."),
    ]


def test_a_message_is_not_continued_as_a_chat_that_would_not_name_its_stop_sequence():
    request = CLAUDE_CODE | {"stop_sequences": ["User:"]}
    continued(MESSAGES, request, vllm)

    with pytest.raises(CannotResume, match="stop_sequences"):
        continued(MESSAGES, request, llama_cpp)
