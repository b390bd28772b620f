"""Anthropic's Messages."""

from __future__ import annotations

from collections.abc import Iterator

from capq.apis.anthropic import DELTA_FIELDS
from capq.apis.neutral import (
    CALL,
    REASONING,
    TEXT,
    Close,
    End,
    Inexpressible,
    Json,
    NeutralEvent,
    Part,
    Piece,
)
from capq.apis.prompts import BILLING_LINE
from capq.apis.translation.translation import (
    MORE_THAN_TEXT,
    Chat,
    Writer,
    chat_call,
    chat_image,
    chat_result,
    chat_tool,
    listed,
    nested,
    other_fields,
    sse,
    unknown,
    with_reasoning,
)
from capq.engines.engine import ChatStyle
from capq.protocol.messages import Usage

_TRANSLATED = ("messages", "system", "stop_sequences", "tools", "tool_choice", "thinking", "output_config")
_IGNORED = ("cache_control", "context_management")  # Engines act on neither.
_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "content_filter": "refusal",
}
_FINISH_REASONS = {theirs: ours for ours, theirs in _STOP_REASONS.items()}
_DELTA_TYPES = {TEXT: "text_delta", REASONING: "thinking_delta", CALL: "input_json_delta"}
_NO_SIGNATURE = {"type": "signature_delta", "signature": ""}


def to_chat(request: Json, style: ChatStyle) -> Chat:
    chat = other_fields(request, _TRANSLATED + _IGNORED)
    tools = list(map(_chat_tool, listed(request.get("tools"))))
    system, messages = _system_texts(request.get("system"), style, tools), []
    for message in listed(request.get("messages")):
        match message:
            case {"role": "system", "content": content} if style.hoists_system:
                system += _system_texts(content, style, tools)
            case {"role": "system", "content": content}:
                messages += _system_message(_system_texts(content, style, tools), style)
            case {"role": role, "content": str(text)}:
                messages.append({"role": role, "content": text})
            case {"role": role, "content": list(blocks)}:
                messages += _chat_messages(role, blocks, style)
            case _:
                raise unknown(message)
    chat["messages"], chat["tools"] = _system_message(system, style) + messages, tools or None
    chat["stop" if style.tells_stop else "stop_sequences"] = request.get("stop_sequences") or None
    match request.get("tool_choice"):
        case {"type": kind, **choice}:
            chat["tool_choice"] = kind
            chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use")
    thinks = nested(request, "thinking", "type") != "disabled"
    chat["reasoning_effort"] = nested(request, "output_config", "effort") if thinks else "none"
    chat["response_format"] = nested(request, "output_config", "format")
    return Chat(other_fields(chat, ()), {})


def _system_texts(content: object, style: ChatStyle, tools: list[Json]) -> list[str]:
    """Also marks as loaded each of the `tools` that the content adds."""
    texts, added = _texts_and_names(content)
    for function in (tool["function"] for tool in tools if style.loads_tools):
        if function["name"] in added:
            function.pop("defer_loading", None)
    return [text for text in texts if text and not (style.drops_billing and text.startswith(BILLING_LINE))]


def _system_message(texts: list[str], style: ChatStyle) -> list[Json]:
    return [{"role": "system", "content": style.between_systems.join(texts)}] if texts else []


def _texts_and_names(content: object) -> tuple[list[str], list[str]]:
    """Gives the texts of a system prompt or a tool's result, and the tools that it loads."""
    texts, names = [], []
    for block in [{"text": content}] if isinstance(content, str) else listed(content):
        match block:
            case {"text": str(text)}:
                texts.append(text)
            case {"tool_name": str(name)} | {"type": "tool_addition", "tool": {"name": str(name)}}:
                names.append(name)
            case _:
                raise unknown(block)
    return texts, names


def _chat_tool(tool: object) -> Json:
    match tool:
        case {"name": str(name), "input_schema": schema} if isinstance(tool, dict):
            return chat_tool(name, tool, schema)
    raise unknown(tool)


def _chat_messages(role: str, blocks: list[object], style: ChatStyle) -> list[Json]:
    """Translates one message. Each tool result in it becomes a message of its own."""
    results: list[Json] = []
    content, calls, reasoning = [], [], ""
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                reasoning += text
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": arguments}:
                calls.append(chat_call(call_id, name, arguments))
            case {"type": "tool_result", "tool_use_id": str(call_id), **rest}:
                texts, found = _texts_and_names(rest.get("content"))
                if texts or not found or style.keeps_empty_result:
                    results.append(chat_result(call_id, style.between_results.join(texts)))
                if found and style.loads_tools:
                    references = [{"type": "tool_reference", "name": name} for name in found]
                    results.append(chat_result(call_id, references))
            case {"type": "image", "source": {"url": str(url)}}:
                content.append(chat_image(url))
            case {"type": "image", "source": {"media_type": str(media_type), "data": str(data)}}:
                content.append(chat_image(f"data:{media_type};base64,{data}"))
            case {"type": "text", "text": str(text)}:
                content += [{"type": "text", "text": text}] if text else []
            case _:
                raise unknown(block)
    if not (content or calls or reasoning):
        return results
    said = content[0].get("text", content) if len(content) == 1 else content or ""
    message = {"role": role, "content": said} | ({"tool_calls": calls} if calls else {})
    return [*results, with_reasoning(message, reasoning)]


def read(event: Json) -> Iterator[NeutralEvent]:
    index = event.get("index")
    match event.get("type"), event.get("content_block") or event.get("delta"):
        case "content_block_start", {"type": "text" | "thinking" as name, **block}:
            yield Part(kind := TEXT if name == "text" else REASONING, index)
            yield Piece(kind, str(block.get(name) or ""))
        case "content_block_start", {"type": "tool_use", "id": str(call_id), "name": str(name), **rest} if (
            not rest.get("input")
        ):
            yield Part(CALL, index, call_id, name)
        case "content_block_delta", {"type": "signature_delta"}:
            pass
        case "content_block_delta", dict(delta) if kinds := [
            k for k, name in DELTA_FIELDS.items() if name in delta
        ]:
            yield Piece(kinds[0], str(delta[DELTA_FIELDS[kinds[0]]] or ""), index)
        case "content_block_stop", _:
            yield Close(index)
        case "message_delta", {"stop_reason": str(reason)}:
            yield End(_FINISH_REASONS.get(reason, reason), fields=event["delta"])
        case "message_start" | "message_stop" | "ping", _:
            pass
        case _:
            raise Inexpressible(MORE_THAN_TEXT)


class MessagesWriter(Writer):
    def end(self, end: End, usage: Usage) -> bytes:
        is_at_stop = end.reason == "stop" and end.stop_string
        reason = "stop_sequence" if is_at_stop else _STOP_REASONS.get(end.reason, end.reason)
        prompt, cached, output = usage
        counts = {"input_tokens": prompt - cached, "cache_read_input_tokens": cached} if prompt else {}
        delta = end.fields or {"stop_reason": reason, "stop_sequence": end.stop_string}
        data = self.close() + _event("message_delta", delta=delta, usage=counts | {"output_tokens": output})
        return data + _event("message_stop")

    def _begin(self, part: Part, index: int) -> bytes:
        block: Json = {"type": DELTA_FIELDS[part.kind], DELTA_FIELDS[part.kind]: ""}
        if part.kind is CALL:
            block = {"type": "tool_use", "id": part.call_id, "name": part.name, "input": {}}
        return _event("content_block_start", index=index, content_block=block)

    def _add(self, part: Part, index: int, text: str) -> bytes:
        delta = {"type": _DELTA_TYPES[part.kind], DELTA_FIELDS[part.kind]: text}
        return _event("content_block_delta", index=index, delta=delta)

    def _close(self, part: Part, index: int) -> bytes:
        # Clients need a signature to send the block back. Engines make one up, and check none.
        signature = _event("content_block_delta", index=index, delta=_NO_SIGNATURE)
        return signature * (part.kind is REASONING) + _event("content_block_stop", index=index)


def _event(kind: str, **fields: object) -> bytes:
    return sse({"type": kind, **fields}, is_named=True)
