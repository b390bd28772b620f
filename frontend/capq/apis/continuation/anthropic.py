"""Continues Anthropic's Messages, as a chat."""

from __future__ import annotations

import json
import re

from capq.apis.continuation.continuation import (
    CannotResume,
    Continuation,
    Ending,
    Json,
    chat_tool_call,
    shared_fields,
    sse,
    text_content,
)

_TRANSLATED = ("messages", "system", "max_tokens", "stop_sequences", "tools", "tool_choice")
_IGNORED = ("stream", "stream_options", "metadata", "service_tier", "cache_control")
_STOP_REASONS = {"length": "max_tokens", "tool_calls": "tool_use"}
_TEXT = ("text",)


class MessagesContinuation(Continuation):
    closing = re.compile(rb"content_block_stop")

    def text_event(self, text: str) -> bytes:
        return _event("content_block_delta", index=0, delta={"type": "text_delta", "text": text})

    def last_events(self, ending: Ending) -> bytes:
        events = [_event("content_block_stop", index=0)]
        for index, call in enumerate(ending.tool_calls.values(), 1):
            block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
            arguments = {"type": "input_json_delta", "partial_json": call.arguments}
            events += [
                _event("content_block_start", index=index, content_block=block),
                _event("content_block_delta", index=index, delta=arguments),
                _event("content_block_stop", index=index),
            ]
        reason = (
            "stop_sequence" if ending.stop_string else _STOP_REASONS.get(ending.finish_reason, "end_turn")
        )
        delta = {"stop_reason": reason, "stop_sequence": ending.stop_string}
        events.append(
            _event("message_delta", delta=delta, usage={"output_tokens": ending.usage.output_tokens})
        )
        return b"".join(events) + _event("message_stop")

    def _read_opening(self, events: list[Json]) -> None:
        """Takes nothing, since no later event has an id."""

    def _translate(self, request: Json) -> Json:
        chat = shared_fields(request, _TRANSLATED + _IGNORED)
        chat["messages"] = [each for message in request["messages"] for each in _chat_messages(message)]
        if system := request.get("system"):
            if type(system) is not str and (len(system) > 1 or system[0]["text"].startswith("x-anthropic-")):
                raise CannotResume("engines join its system blocks in different ways")
            text = system if type(system) is str else "".join(block["text"] for block in system)
            chat["messages"].insert(0, {"role": "system", "content": text})
        chat["max_tokens"], chat["stop"] = request["max_tokens"], request.get("stop_sequences") or []
        if tools := request.get("tools"):
            chat["tools"] = [_chat_tool(tool) for tool in tools]
            chat["tool_choice"] = (request.get("tool_choice") or {}).get("type", "auto")
        return chat


def _event(kind: str, **fields: object) -> bytes:
    return sse({"type": kind, **fields}, is_named=True)


def _chat_tool(tool: Json) -> Json:
    function = {
        "name": tool["name"],
        "description": tool.get("description"),
        "parameters": tool["input_schema"],
    }
    return {
        "type": "function",
        "function": {key: value for key, value in function.items() if value is not None},
    }


def _chat_messages(message: Json) -> list[Json]:
    """Translates one message. Each tool result in it becomes a message of its own."""
    role, content = message["role"], message["content"]
    if type(content) is str:
        return [{"role": role, "content": content}]
    messages: list[Json] = []
    calls, rest = [], []
    for block in content:
        if block["type"] == "tool_use":
            calls.append(chat_tool_call(block["id"], block["name"], json.dumps(block["input"])))
        elif block["type"] == "tool_result":
            result = text_content(block.get("content") or "", _TEXT)
            messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": result})
        else:
            rest.append(block)
    if rest or calls:
        messages.append(
            {"role": role, "content": text_content(rest, _TEXT)} | ({"tool_calls": calls} if calls else {})
        )
    return messages
