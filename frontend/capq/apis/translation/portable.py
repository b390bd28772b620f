"""Makes of a request in another API a chat that any server takes, and that means the same.

`to_chat` gives a chat as an engine would, with all that only some templates know. This takes that out again:
late system messages, tools that are loaded on demand, and images in a tool's result.
"""

from __future__ import annotations

from typing import Any

from capq.apis.neutral import Inexpressible, Json
from capq.apis.translation.translation import Chat, Translation, plain_name
from capq.engines.engine import ChatStyle
from capq.engines.provider import DEMANDING_FIELDS, SCHEDULING_FIELDS, TUNING_FIELDS

_STYLE = ChatStyle(between_systems="\n\n", drops_billing=True, is_portable=True)

_OF_A_CHAT = (
    *(
        "model",
        "messages",
        "tools",
        "tool_choice",
        "parallel_tool_calls",
        "response_format",
        "stream",
        "stop",
    ),
    *("max_tokens", "temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "logit_bias"),
    *("reasoning_effort", "verbosity", *SCHEDULING_FIELDS, *TUNING_FIELDS, *DEMANDING_FIELDS),
)
# These only name a request or its cache. Strict servers refuse them.
_LABELS = (
    "metadata",
    "user",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "stream_options",
)
# Without these an answer may cost more or come later, but it is as right.
_WISHES = ("service_tier", "speed", "truncation", "max_tool_calls")
_IDLE_VALUES: tuple[object, ...] = (False, 0, [], {}, "auto", "disabled")


def portable_chat(request: Json, translation: Translation, *, is_for_provider: bool) -> Chat:
    """Gives a request as a chat with only the fields that all servers know. Raises Inexpressible."""
    chat = translation.to_chat(request, _STYLE)
    fields = chat.fields
    for name in [name for name in fields if name not in _OF_A_CHAT]:
        if (value := fields.pop(name)) in _IDLE_VALUES and (name, value) != ("truncation", "auto"):
            continue
        if name in _WISHES:
            chat.left_out.append(name)
        elif name not in _LABELS:
            raise Inexpressible(field=plain_name(name))
    fields["messages"], loaded = _plain_messages(fields["messages"])
    for message in fields["messages"] if is_for_provider else ():
        message.pop("reasoning", None)  # Those that take reasoning back know it by its other name.
    functions = [tool["function"] for tool in fields.pop("tools", ())]
    functions = [each for each in functions if not each.pop("defer_loading", False) or each["name"] in loaded]
    if functions:
        fields["tools"] = [{"type": "function", "function": each} for each in functions]
    elif fields.get("tool_choice", "auto") in ("auto", "none"):  # Servers refuse these without tools.
        fields.pop("tool_choice", None)
        fields.pop("parallel_tool_calls", None)
    if fields.get("response_format") == {"type": "text"}:
        del fields["response_format"]
    if fields.get("stream"):
        fields["stream_options"] = {"include_usage": True}
    return chat


def _plain_messages(messages: list[Json]) -> tuple[list[Json], set[str]]:
    """Gives one system message at most, and no two messages of one role in a row. Also lists the tools found.

    A later system message becomes the user's, in its place. In the first one it would spoil the cache.
    """
    plain: list[Json] = []
    loaded: set[str] = set()
    images: list[Json] = []  # Of tools' results. They follow the last result of their turn.
    for message in messages:
        role, parts = message["role"], _parts(message.get("content"))
        if role != "tool" and images:
            _add(plain, {"role": "user"}, images)
            images = []
        if role in ("system", "developer"):
            role = "user" if any(each["role"] != "system" for each in plain[-1:]) else "system"
        elif role == "tool":
            found = [part["name"] for part in parts if part["type"] == "tool_reference"]
            loaded.update(found)
            images += [part for part in parts if part["type"] == "image_url"]
            parts = [part for part in parts if part["type"] == "text"]
            parts += _parts(f"These tools can now be called: {', '.join(found)}" if found else "")
        _add(plain, message | {"role": role}, parts)
    if images:
        _add(plain, {"role": "user"}, images)
    for message in plain:
        if all(part["type"] == "text" for part in message["content"]):
            message["content"] = "\n\n".join(part["text"] for part in message["content"])
    return plain, loaded


def _add(messages: list[Json], message: Json, parts: list[Json]) -> None:
    last = messages[-1] if messages else {}
    is_same = (last.get("role"), last.get("tool_call_id")) == (message["role"], message.get("tool_call_id"))
    if not is_same:
        messages.append(message | {"content": parts})
        return
    # An answer may have text after its calls, and servers want nothing between those and their results.
    last["content"] += parts
    for name in ("tool_calls", "reasoning", "reasoning_content"):
        if name in message:
            last[name] = last[name] + message[name] if name in last else message[name]


def _parts(content: Any) -> list[Json]:
    return (
        list(content) if isinstance(content, list) else [{"type": "text", "text": content}] if content else []
    )
