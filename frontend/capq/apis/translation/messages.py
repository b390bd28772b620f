"""Anthropic's Messages."""

from __future__ import annotations

from collections.abc import Iterator

import msgspec

from capq.apis.anthropic import DELTA_FIELDS
from capq.apis.dialect import UNDECODABLE, typed_error
from capq.apis.errors import HttpError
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
    chat_choice,
    chat_format,
    chat_image,
    chat_result,
    chat_text,
    chat_tool,
    each_in,
    listed,
    nested,
    other_fields,
    plain_name,
    sse,
    unknown,
    with_reasoning,
)
from capq.engines.engine import ChatStyle
from capq.protocol.messages import NO_USAGE, Usage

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
_NO_ENDING: Json = dict.fromkeys(["stop_reason", "stop_sequence", "stop_details", "container"])
_NO_COUNTS: Json = dict.fromkeys(["cache_creation", "inference_geo", "service_tier"])
ERROR_MARK_LENGTH = 20  # A result that says "error" within so many characters needs no other mark.


def to_chat(request: Json, style: ChatStyle) -> Chat:
    chat = Chat(other_fields(request, _TRANSLATED + _IGNORED), {}, [])
    tools: list[Json] = []
    each_in("tools", request.get("tools"), lambda tool: tools.append(_chat_tool(tool)))
    system, messages = _system_texts("system", request.get("system"), style, tools), list[Json]()

    def add(message: object) -> None:
        match message:
            case {"role": "system", "content": content} if style.hoists_system:
                system.extend(_system_texts("content", content, style, tools))
            case {"role": "system", "content": content}:
                messages.extend(_system_message(_system_texts("content", content, style, tools), style))
            case {"role": "user" | "assistant" as role, "content": str(text)}:
                messages.append({"role": role, "content": text})
            case {"role": "user" | "assistant" as role, "content": list(blocks)}:
                messages.extend(_chat_messages(role, blocks, style))
            case _:
                raise unknown(message)

    each_in("messages", request.get("messages"), add)
    fields: Json = {"messages": _system_message(system, style) + messages, "tools": tools or None}
    fields["stop" if style.tells_stop else "stop_sequences"] = request.get("stop_sequences") or None
    thinks = nested(request, "thinking", "type") != "disabled"
    fields["reasoning_effort"] = nested(request, "output_config", "effort") if thinks else "none"
    fields["response_format"] = chat_format(
        nested(request, "output_config", "format"), "output_config.format"
    )
    chat.fields.update(other_fields(fields | _chat_choice(request.get("tool_choice")), ()))
    if style.is_portable:
        _check_rest(request, chat)
    return chat


def _check_rest(request: Json, chat: Chat) -> None:
    """Deals with what engines pass over in silence."""
    if not (messages := request.get("messages")):
        raise Inexpressible(field="messages", kind="none")
    if messages[-1]["role"] == "assistant":
        raise Inexpressible(field=f"messages[{len(messages) - 1}]", kind="an answer to be continued")
    if chat.fields.get("reasoning_effort") in ("xhigh", "max"):  # Few servers know more than three levels.
        chat.fields["reasoning_effort"] = "high"
    edits = nested(request, "context_management", "edits")
    if any(not isinstance(edit, dict) or edit.get("keep") != "all" for edit in listed(edits)):
        chat.left_out.append("context_management")
    if nested(request, "thinking", "budget_tokens"):
        chat.left_out.append("thinking.budget_tokens")
    for name in ("input_examples", "allowed_callers"):
        if any(tool.get(name) for tool in listed(request.get("tools"))):
            chat.left_out.append(f"tools.{name}")
    config = given if isinstance(given := request.get("output_config"), dict) else {}
    chat.left_out.extend(
        f"output_config.{plain_name(name)}" for name in other_fields(config, ("effort", "format"))
    )


def _chat_choice(choice: object) -> Json:
    match choice:
        case None:
            return {}
        case {"type": "tool", "name": str(name), **rest}:
            chosen: object = chat_choice(name)
        case {"type": "auto" | "any" | "none" as kind, **rest}:
            chosen = "required" if kind == "any" else kind
        case _:
            raise Inexpressible(field="tool_choice")
    return {"tool_choice": chosen, "parallel_tool_calls": not rest.get("disable_parallel_tool_use")}


def _system_texts(field: str, content: object, style: ChatStyle, tools: list[Json]) -> list[str]:
    """Also marks as loaded each of the `tools` that the content adds."""
    texts, added, images = _sorted_blocks(field, content)
    if images:
        raise Inexpressible(field=field, kind="image")
    for function in (tool["function"] for tool in tools if style.loads_tools):
        if function["name"] in added:
            function.pop("defer_loading", None)
    return [text for text in texts if text and not (style.drops_billing and text.startswith(BILLING_LINE))]


def _system_message(texts: list[str], style: ChatStyle) -> list[Json]:
    return [{"role": "system", "content": style.between_systems.join(texts)}] if texts else []


def _sorted_blocks(field: str, content: object) -> tuple[list[str], list[str], list[Json]]:
    """Gives the texts of a system prompt or a tool's result, the tools that it loads, and its images."""
    texts, names, images = [], [], []

    def add(block: object) -> None:
        match block:
            case {"text": str(text)}:
                texts.append(text)
            case {"tool_name": str(name)} | {"type": "tool_addition", "tool": {"name": str(name)}}:
                names.append(name)
            case _:
                images.append(_chat_image(block))

    each_in(field, [{"text": content}] if isinstance(content, str) else content, add)
    return texts, names, images


def _chat_image(block: object) -> Json:
    match block:
        case {"type": "image", "source": {"url": str(url)}}:
            return chat_image(url)
        case {"type": "image", "source": {"media_type": str(media_type), "data": str(data)}}:
            return chat_image(f"data:{media_type};base64,{data}")
    raise unknown(block)


def _chat_tool(tool: object) -> Json:
    match tool:
        case {"name": str(name), "input_schema": schema} if isinstance(tool, dict):
            return chat_tool(name, tool, schema)
    raise unknown(tool)


def _chat_messages(role: str, blocks: list[object], style: ChatStyle) -> list[Json]:
    """Translates one message. Each tool result in it becomes a message of its own."""
    results: list[Json] = []
    content, calls, thoughts = [], [], []

    def add(block: object) -> None:
        match block:
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": arguments}:
                calls.append(chat_call(call_id, name, arguments))
            case {"type": "tool_result", "tool_use_id": str(call_id)} if isinstance(block, dict):
                results.extend(_chat_results(call_id, block, style))
            case {"type": "text", "text": str(text)}:
                content.extend([chat_text(text)] if text else [])
            case _:
                content.append(_chat_image(block))

    each_in("content", blocks, add)
    if not (content or calls or any(thoughts)):
        return results
    said = content[0].get("text", content) if len(content) == 1 else content or ""
    message = {"role": role, "content": said} | ({"tool_calls": calls} if calls else {})
    return [*results, with_reasoning(message, "".join(thoughts))]


def _chat_results(call_id: str, result: Json, style: ChatStyle) -> list[Json]:
    texts, found, images = _sorted_blocks("content", result.get("content"))
    if images and not style.is_portable:
        raise Inexpressible(kind="image")
    text = style.between_results.join(texts)
    if style.is_portable and result.get("is_error") and "error" not in text[:ERROR_MARK_LENGTH].lower():
        text = f"Error: {text}"  # A chat has no other way to say so.
    results = [chat_result(call_id, text)] if texts or not found or style.keeps_empty_result else []
    more = [{"type": "tool_reference", "name": name} for name in found if style.loads_tools] + images
    return [*results, chat_result(call_id, more)] if more else results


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
    @staticmethod
    def opening(request: Json, model: str, name: str, now: int) -> tuple[bytes, bytes]:
        message: Json = {
            "id": f"msg_{name}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
        }
        message |= _NO_ENDING | {"usage": _NO_COUNTS | _counts(NO_USAGE) | {"input_tokens": 0}}
        event = {"type": "message_start", "message": message}
        return msgspec.json.encode(event), sse(event, is_named=True)

    def end(self, end: End, usage: Usage) -> bytes:
        data = self.close() + _event("message_delta", delta=_ending(end), usage=_counts(usage))
        return data + _event("message_stop")

    def whole(self, end: End, usage: Usage) -> Json:
        blocks = [block for part in self._transcript.parts if (block := _whole_block(part, end))]
        counts = _NO_COUNTS | _counts(usage) | {"input_tokens": usage.prompt_tokens - usage.cached_tokens}
        message: Json = self._first["message"]
        return message | _ending(end) | {"content": blocks, "usage": counts}

    def fail(self, status: int, code: str, message: str) -> bytes:
        return sse(typed_error(HttpError(status, code, ""), message), is_named=True)

    def _begin(self, part: Part, index: int) -> bytes:
        return _event("content_block_start", index=index, content_block=_block(part, ""))

    def _add(self, part: Part, index: int, text: str) -> bytes:
        delta = {"type": _DELTA_TYPES[part.kind], DELTA_FIELDS[part.kind]: text}
        return _event("content_block_delta", index=index, delta=delta)

    def _close(self, part: Part, index: int) -> bytes:
        # Clients need a signature to send the block back. Engines make one up, and check none.
        signature = _event("content_block_delta", index=index, delta=_NO_SIGNATURE)
        return signature * (part.kind is REASONING) + _event("content_block_stop", index=index)


def _block(part: Part, text: str) -> Json:
    if part.kind is CALL:
        return {
            "type": "tool_use",
            "id": part.call_id,
            "name": part.name,
            "input": {},
            "caller": {"type": "direct"},
        }
    more: Json = {"citations": None} if part.kind is TEXT else {"signature": ""}
    return {"type": DELTA_FIELDS[part.kind], DELTA_FIELDS[part.kind]: text, **more}


def _whole_block(part: Part, end: End) -> Json | None:
    """Leaves out a call that the limit has cut short, since half its input is no JSON."""
    block = _block(part, part.text.decode())
    try:
        return block | {"input": msgspec.json.decode(part.text, type=Json)} if part.kind is CALL else block
    except UNDECODABLE:
        if end.reason == "length":
            return None
        raise Inexpressible("the arguments of its tool call are no JSON object") from None


def _ending(end: End) -> Json:
    is_at_stop = end.reason == "stop" and end.stop_string
    reason = "stop_sequence" if is_at_stop else _STOP_REASONS.get(end.reason, end.reason)
    return _NO_ENDING | (end.fields or {"stop_reason": reason, "stop_sequence": end.stop_string})


def _counts(usage: Usage) -> Json:
    prompt, cached, output = usage
    counts = dict.fromkeys(["cache_creation_input_tokens", "output_tokens_details", "server_tool_use"])
    counts |= {"input_tokens": prompt - cached if prompt else None, "output_tokens": output}
    return counts | {"cache_read_input_tokens": cached if prompt else None}


def _event(kind: str, **fields: object) -> bytes:
    return sse({"type": kind, **fields}, is_named=True)
