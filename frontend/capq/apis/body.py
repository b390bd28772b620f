"""The parts of a request's JSON that say where it should go. Decoding skips the rest unread."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from capq.protocol.acquires import usable_name

BATCHED = "chat"  # The role of what is no message, but one whole chat of a batch.


class ChatMessage(Struct, gc=False):
    role: Any
    content: Any = None
    tool_calls: Any = None


class Named(Struct, gc=False):
    model: Any = None


class Body(Struct, gc=False):
    """A request of any API. Clients may send any value for any field."""

    model: Any = None
    lora_path: Any = None  # SGLang's field for an adapter.
    stream: Any = None
    max_completion_tokens: Any = None
    max_tokens: Any = None
    max_output_tokens: Any = None
    n_predict: Any = None  # llama.cpp's limit, which wins over the others.
    n: Any = None
    best_of: Any = None
    n_cmpl: Any = None  # llama.cpp's name for `n`.
    sampling_params: Any = None  # On engines' own routes, `n` is in here.
    cache_salt: Any = None
    priority: Any = None
    stream_options: Any = None
    background: Any = None
    input_file_id: Any = None
    stop: Any = None
    stop_sequences: Any = None
    include_stop_str_in_output: Any = None
    temperature: Any = None
    top_k: Any = None
    seed: Any = None
    options: Any = None  # In Ollama's API, those three are in here.

    # The conversation.
    previous_response_id: Any = None
    session_id: Any = None
    prompt_cache_key: Any = None
    conversation: Any = None
    metadata: Any = None

    # The prompt.
    tools: Any = None
    system: Any = None
    instructions: Any = None
    messages: list[ChatMessage] | None = None
    input: Any = None
    prompt: Any = None
    text: Any = None
    inputs: Any = None
    input_ids: Any = None
    token_ids: Any = None
    texts: Any = None  # Those that TEI is to rank.


def body_of(document: Mapping[str, Any]) -> Body:
    """Makes a body of any JSON object."""
    body = Body(*map(document.get, Body.__struct_fields__))
    body.messages = messages_of(body.messages) if body.messages else None
    return body


def messages_of(items: Any) -> list[ChatMessage]:
    """Makes messages of a chat's messages, the items of the Responses API, or one text."""
    return [_message(item) for item in (items if type(items) is list else [items])]


def model_name(model: Any) -> str:
    return usable_name(model) if type(model) is str else ""


def to_number(value: Any) -> float:
    """Reads a number as engines do, which take `"8"` for 8. Gives NaN for anything else."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _message(item: Any) -> ChatMessage:
    if type(item) is not dict:
        return ChatMessage(BATCHED if type(item) is list else "user", item)
    return (
        ChatMessage(item["role"], item.get("content"), item.get("tool_calls"))
        if "role" in item
        else ChatMessage("", item)
    )
