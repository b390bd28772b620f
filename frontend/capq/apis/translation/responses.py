"""OpenAI's Responses."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator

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
    Transcript,
)
from capq.apis.responses import DELTA_KINDS, next_number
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

CUSTOM_INPUT = "input"  # A chat has no tool that takes free text, so such a tool gets this one argument.

_CUSTOM_TEXT = {"type": "string", "description": "The freeform text payload for this tool."}  # As engines do.
_CUSTOM_SCHEMA = {"type": "object", "properties": {CUSTOM_INPUT: _CUSTOM_TEXT}, "required": [CUSTOM_INPUT]}
_TRANSLATED = ("input", "instructions", "max_output_tokens", "tools", "text", "reasoning", "include")
_IGNORED = ("store", "client_metadata")
_PLAIN_EVENTS = (
    *("created", "queued", "in_progress", "content_part.added", "content_part.done"),
    *(name.removeprefix("response.").replace(".delta", ".done") for name in DELTA_KINDS),
)


def to_chat(request: Json, style: ChatStyle) -> Chat:
    chat, given = Chat(other_fields(request, _TRANSLATED + _IGNORED), {}), request.get("input")
    instructions = request.get("instructions")
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else listed(given):
        _add_item(messages, item, style)
    tools = [each for tool in listed(request.get("tools")) for each in _chat_tools(tool, chat, style)]
    fields = {"messages": messages, "tools": tools or None, "max_tokens": request.get("max_output_tokens")}
    fields["response_format"] = nested(request, "text", "format")
    fields["reasoning_effort"] = nested(request, "reasoning", "effort")
    chat.fields.update(other_fields(fields, ()))
    return chat


def _chat_tools(tool: object, chat: Chat, style: ChatStyle, namespace: str = "") -> list[Json]:
    """Translates one tool. Engines show the model none of a kind that they do not know."""
    if not isinstance(tool, dict):
        raise unknown(tool)
    match tool:
        case {"type": "function", "name": str(name)}:
            chat.tools[flat := _flat_name(name, namespace)] = Part(CALL, name=name, namespace=namespace)
            return [chat_tool(flat, tool, tool.get("parameters"))]
        case {"type": "namespace", "name": str(name), "tools": list(tools)} if (
            "namespace" in style.tool_kinds
        ):
            return [each for inner in tools for each in _chat_tools(inner, chat, style, name)]
        case {"type": "custom", "name": str(name)} if "custom" in style.tool_kinds and not namespace:
            chat.tools[name] = Part(CALL, name=name, is_custom=True)
            return [chat_tool(name, tool, _CUSTOM_SCHEMA | {"additionalProperties": False})]
    return []


def _flat_name(name: str, namespace: object) -> str:
    return f"{namespace}__{name}" if namespace else name


def _add_item(messages: list[Json], item: object, style: ChatStyle) -> None:
    match item:
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": text, **rest}:
            namespace = "namespace" in style.tool_kinds and rest.get("namespace")
            _add_call(messages, call_id, _flat_name(name, namespace), text)
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": text}:
            _add_call(messages, call_id, name, json.dumps({CUSTOM_INPUT: text}, ensure_ascii=False))
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": key, "output": output}:
            messages.append(chat_result(key, _content(output)))
        case {"type": "reasoning", "content": [{"text": str(text)}]}:
            messages.append(with_reasoning({"role": "assistant", "content": ""}, text))
        case {"role": "assistant", "content": str(text) | [{"text": str(text)}]}:
            if not messages or messages[-1]["role"] != "assistant" or messages[-1]["content"]:
                messages.append({"role": "assistant"})
            messages[-1]["content"] = text
        case {"role": "developer", "content": [{"text": str(text)}, *more]} if style.developer_label:
            labelled = {"type": "input_text", "text": style.developer_label + text}
            messages.append({"role": "system", "content": _content([labelled, *more])})
        case {"role": role, "content": content}:
            messages.append({"role": role, "content": _content(content)})
        case _:
            raise unknown(item)


def _add_call(messages: list[Json], call_id: str, name: str, arguments: object) -> None:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    messages[-1].setdefault("tool_calls", []).append(chat_call(call_id, name, arguments))


def _content(content: object) -> str | list[Json]:
    return content if isinstance(content, str) else list(map(_content_part, listed(content)))


def _content_part(part: object) -> Json:
    match part:
        case {"type": "input_text" | "output_text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return chat_image(url)
    raise unknown(part)


def read(event: Json) -> Iterator[NeutralEvent]:
    name = str(event.get("type"))
    if event.get("logprobs") or event.get("content_index"):
        raise Inexpressible(MORE_THAN_TEXT)
    item = given if isinstance(given := event.get("item"), dict) else {}
    match name.removeprefix("response."), item.get("type") or event.get("response") or event.get("delta"):
        case _, str(text) if name in DELTA_KINDS:
            yield Piece(DELTA_KINDS[name], text, event.get("item_id"))
        case "output_item.added", "message" | "reasoning" as kind:
            yield Part(TEXT if kind == "message" else REASONING, item.get("id"))
        case "output_item.added", "function_call" | "custom_tool_call" as kind:
            call_id, tool, namespace = (str(item.get(key) or "") for key in ("call_id", "name", "namespace"))
            yield Part(CALL, item.get("id") or call_id, call_id, tool, namespace, kind == "custom_tool_call")
            yield Piece(CALL, str(item.get("arguments") or item.get("input") or ""))
        case "output_item.done", _ if not item.get("encrypted_content"):
            yield Close(item.get("id") or item.get("call_id"))
        case "completed" | "incomplete", dict(response):
            yield End("length" if response.get("status") == "incomplete" else "stop")
        case short, _ if short not in _PLAIN_EVENTS and name not in DELTA_KINDS:
            raise Inexpressible(MORE_THAN_TEXT)


class ResponsesWriter(Writer):
    def __init__(self, transcript: Transcript, last_event: bytes, request: Json) -> None:
        super().__init__(transcript, last_event, request)
        self._number = next_number(last_event)
        if not isinstance(self._first.get("response"), dict):
            raise Inexpressible(MORE_THAN_TEXT)

    def end(self, end: End, usage: Usage) -> bytes:
        prompt, cached, output = usage
        counts = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + output,
        }
        data, items = self.close(), [_item(part, is_done=True) for part in self._transcript.parts]
        response = self._first["response"] | {"status": "completed", "output": items, "usage": counts}
        if end.reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return data + self._event(response["status"], response=response)

    def _begin(self, part: Part, index: int) -> bytes:
        part.key = {TEXT: "msg_", REASONING: "rs_", CALL: "fc_"}[part.kind] + secrets.token_hex(8)
        data = self._event("output_item.added", output_index=index, item=_item(part, is_done=False))
        if part.kind is CALL:
            return data
        return data + self._event("content_part.added", **_place(part, index), part=_content_of(part))

    def _add(self, part: Part, index: int, text: str) -> bytes:
        more: Json = {"logprobs": []} if part.kind is TEXT else {}
        return self._event(f"{_names(part)[0]}.delta", **_place(part, index), delta=text, **more)

    def _close(self, part: Part, index: int) -> bytes:
        (name, field), place = _names(part), _place(part, index)
        more: Json = (
            {"name": part.name} if part.kind is CALL else {"logprobs": []} if part.kind is TEXT else {}
        )
        data = self._event(f"{name}.done", **place, **more, **{field: part.text.decode()})
        if part.kind is not CALL:
            data += self._event("content_part.done", **place, part=_content_of(part))
        return data + self._event("output_item.done", output_index=index, item=_item(part, is_done=True))

    def _event(self, name: str, /, **fields: object) -> bytes:
        if self._number is not None:
            fields["sequence_number"], self._number = self._number, self._number + 1
        return sse({"type": f"response.{name}", **fields}, is_named=True)


def _names(part: Part) -> tuple[str, str]:
    """Gives what the events of a part's text are called, and the field that has that text."""
    if part.kind is not CALL:
        return "output_text" if part.kind is TEXT else "reasoning_text", "text"
    return ("custom_tool_call_input", "input") if part.is_custom else ("function_call_arguments", "arguments")


def _place(part: Part, index: int) -> Json:
    return {"item_id": part.key, "output_index": index} | ({} if part.kind is CALL else {"content_index": 0})


def _content_of(part: Part) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if part.kind is TEXT else {}
    return {"type": _names(part)[0], "text": part.text.decode(), **more}


def _item(part: Part, *, is_done: bool) -> Json:
    item: Json = {"id": part.key, "status": "completed" if is_done else "in_progress"}
    if part.kind is CALL:
        item |= {"type": "custom_tool_call" if part.is_custom else "function_call", "call_id": part.call_id}
        item |= {"namespace": part.namespace} if part.namespace else {}
        return item | {"name": part.name, _names(part)[1]: part.text.decode()}
    item["content"] = [_content_of(part)] if is_done else []
    if part.kind is TEXT:
        return item | {"type": "message", "role": "assistant"}
    return item | {"type": "reasoning", "summary": []}
