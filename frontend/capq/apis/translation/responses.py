"""OpenAI's Responses."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator
from contextlib import suppress

import msgspec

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
    Transcript,
)
from capq.apis.responses import DELTA_KINDS, error_event, next_number
from capq.apis.translation.translation import (
    MAX_NAME_LENGTH,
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
    nested,
    other_fields,
    plain_name,
    sse,
    unknown,
    with_reasoning,
)
from capq.engines.engine import ChatStyle
from capq.protocol.keys import key_of
from capq.protocol.messages import Usage

CUSTOM_INPUT = "input"  # A chat has no tool that takes free text, so such a tool gets this one argument.

_CUSTOM_TEXT = {"type": "string", "description": "The freeform text payload for this tool."}  # As engines do.
_CUSTOM_SCHEMA: Json = {
    "type": "object",
    "properties": {CUSTOM_INPUT: _CUSTOM_TEXT},
    "required": [CUSTOM_INPUT],
}
_CUSTOM_SCHEMA["additionalProperties"] = False
_NO_PARAMETERS = {"type": "object", "properties": {}}
_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter"}
_UNBEGUN: Json = {
    "status": "in_progress",
    "output": [],
    "store": False,
    "background": False,
    "truncation": "disabled",
    "service_tier": "default",
    "top_logprobs": 0,
    **dict.fromkeys(["completed_at", "incomplete_details", "error", "usage", "previous_response_id"]),
}
_ECHOED: Json = {
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "text": {},
    "metadata": {},
    "temperature": 1,
    "top_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    **dict.fromkeys(["instructions", "max_output_tokens", "max_tool_calls"]),
    **dict.fromkeys(["safety_identifier", "prompt_cache_key"]),
}
_TRANSLATED = (
    "input",
    "instructions",
    "max_output_tokens",
    "tools",
    "tool_choice",
    "text",
    "reasoning",
    "include",
)
_IGNORED = ("store", "client_metadata")
_PLAIN_EVENTS = (
    *("created", "queued", "in_progress", "content_part.added", "content_part.done"),
    *(name.removeprefix("response.").replace(".delta", ".done") for name in DELTA_KINDS),
)


def to_chat(request: Json, style: ChatStyle) -> Chat:
    chat, given = Chat(other_fields(request, _TRANSLATED + _IGNORED), {}, []), request.get("input")
    instructions = request.get("instructions")
    messages: list[Json] = (
        [{"role": "system", "content": _content("instructions", instructions)}] if instructions else []
    )
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    each_in("input", items, lambda item: _add_item(messages, item, style))
    tools: list[Json] = []
    each_in("tools", request.get("tools"), lambda tool: tools.extend(_chat_tools(tool, chat, style)))
    fields = {"messages": messages, "tools": tools or None, "max_tokens": request.get("max_output_tokens")}
    fields["response_format"] = chat_format(nested(request, "text", "format"), "text.format")
    fields["reasoning_effort"] = nested(request, "reasoning", "effort")
    fields["tool_choice"] = _chat_choice(request.get("tool_choice"), style)
    chat.fields.update(other_fields(fields, ()))
    if style.is_portable:
        _check_rest(request, chat)
    return chat


def _check_rest(request: Json, chat: Chat) -> None:
    """Deals with what engines pass over in silence."""
    if not (request.get("input") and chat.fields["messages"]):
        raise Inexpressible(field="input", kind="none")

    def check_included(name: object) -> None:
        if name != "reasoning.encrypted_content":  # The client gets the reasoning itself.
            raise Inexpressible(kind=plain_name(str(name)))

    each_in("include", request.get("include"), check_included)
    if request.get("store"):
        chat.left_out.append("store")
    if verbosity := nested(request, "text", "verbosity"):
        chat.fields["verbosity"] = verbosity


def _chat_choice(choice: object, style: ChatStyle) -> object:
    match choice:
        case None | str():
            return choice
        case {"type": "function" | "custom", "name": str(name), **rest}:
            return chat_choice(_flat_name(name, rest.get("namespace"), style))
    raise Inexpressible(field="tool_choice")


def _chat_tools(tool: object, chat: Chat, style: ChatStyle, namespace: Json | None = None) -> list[Json]:
    """Translates one tool. Engines show the model none of a kind that they do not know."""
    if not isinstance(tool, dict):
        raise unknown(tool)
    given, outer, is_portable = tool, namespace["name"] if namespace else "", style.is_portable
    match tool:
        case {"type": "function", "name": str(name)}:
            part, parameters = Part(CALL, name=name, namespace=outer), tool.get("parameters")
        case {"type": "custom", "name": str(name)} if "custom" in style.tool_kinds and (
            is_portable or not outer
        ):
            part, parameters = Part(CALL, name=name, namespace=outer, is_custom=True), _CUSTOM_SCHEMA
        case {"type": "namespace", "name": str(), "tools": list(inner)} if (
            "namespace" in style.tool_kinds and not namespace
        ):
            tools: list[Json] = []
            each_in("tools", inner, lambda each: tools.extend(_chat_tools(each, chat, style, given)))
            return tools
        case {"type": "web_search", "external_web_access": _}:  # Codex offers it to every model, unasked.
            chat.left_out.append("tools.web_search")
            return []
        case _ if is_portable:
            raise unknown(tool)
        case _:
            return []
    flat = _flat_name(part.name, outer, style)
    if is_portable:
        if flat in chat.tools:
            raise Inexpressible(kind="a second tool of that name")
        tool, parameters = tool | {"description": _description(tool, namespace)}, parameters or _NO_PARAMETERS
    chat.tools[flat] = part
    return [chat_tool(flat, tool | {"defer_loading": None} if is_portable else tool, parameters)]


def _description(tool: Json, namespace: Json | None) -> str:
    """Tells the model what only a tool's namespace and its grammar say."""
    grammar = nested(tool, "format", "definition")
    texts = [namespace and namespace.get("description"), tool.get("description")]
    texts.append(grammar and f"The `{CUSTOM_INPUT}` must follow this grammar:\n{grammar}")
    return "\n\n".join(str(text) for text in texts if text)


def _flat_name(name: str, namespace: object, style: ChatStyle) -> str:
    flat = f"{namespace}__{name}" if namespace and "namespace" in style.tool_kinds else name
    if style.is_portable and namespace and len(flat) > MAX_NAME_LENGTH:  # Providers refuse a longer one.
        return f"{key_of(flat):016x}_{name}"[:MAX_NAME_LENGTH]
    return flat


def custom_text(arguments: str) -> str:
    """Unwraps what a tool that takes free text was called with in a chat."""
    with suppress(ValueError, RecursionError):
        match json.loads(arguments):
            case dict(fields) if isinstance(text := fields.get(CUSTOM_INPUT), str):
                return text
    return arguments


def _add_item(messages: list[Json], item: object, style: ChatStyle) -> None:
    match item:
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": text, **rest}:
            _add_call(messages, call_id, _flat_name(name, rest.get("namespace"), style), text)
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": text, **rest}:
            arguments = json.dumps({CUSTOM_INPUT: text}, ensure_ascii=False)
            _add_call(messages, call_id, _flat_name(name, rest.get("namespace"), style), arguments)
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": key, "output": output}:
            messages.append(chat_result(key, _content("output", output)))
        case {"type": "reasoning", "content": [{"text": str(text)}]}:
            messages.append(with_reasoning({"role": "assistant", "content": ""}, text))
        case {"type": "reasoning", **rest} if style.is_portable:  # With no text, it only names another's.
            parts = _content("content", rest.get("content") or rest.get("summary"))
            if thought := "".join(part.get("text", "") for part in parts if isinstance(part, dict)):
                messages.append(with_reasoning({"role": "assistant", "content": ""}, thought))
        case {"role": "assistant", "content": str(text) | [{"text": str(text)}]}:
            if not messages or messages[-1]["role"] != "assistant" or messages[-1]["content"]:
                messages.append({"role": "assistant"})
            messages[-1]["content"] = text
        case {"role": "developer", "content": [{"text": str(text)}, *more]} if style.developer_label:
            labelled = {"type": "input_text", "text": style.developer_label + text}
            messages.append({"role": "system", "content": _content("content", [labelled, *more])})
        case {"role": "user" | "assistant" | "system" | "developer" as role, "content": content}:
            messages.append({"role": role, "content": _content("content", content)})
        case _:
            raise unknown(item)


def _add_call(messages: list[Json], call_id: str, name: str, arguments: object) -> None:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    messages[-1].setdefault("tool_calls", []).append(chat_call(call_id, name, arguments))


def _content(field: str, content: object) -> str | list[Json]:
    if isinstance(content, str):
        return content
    parts: list[Json] = []
    each_in(field, content, lambda part: parts.append(_content_part(part)))
    return parts


def _content_part(part: object) -> Json:
    match part:
        case {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text", "text": str(text)}:
            return chat_text(text)
        case {"type": "refusal", "refusal": str(text)}:
            return chat_text(text)
        case {"type": "input_image", "image_url": str(url), **rest}:
            return chat_image(url, rest.get("detail"))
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
        self._cut_call: Part | None = None
        if not isinstance(self._first.get("response"), dict):
            raise Inexpressible(MORE_THAN_TEXT)

    @staticmethod
    def opening(request: Json, model: str, name: str, now: int) -> tuple[bytes, bytes]:
        response = {"id": f"resp_{name}", "object": "response", "created_at": now, "model": model}
        response = _encodable(response | _UNBEGUN | _echo(request))
        events = [
            {"type": f"response.{kind}", "response": response, "sequence_number": number}
            for number, kind in enumerate(("created", "in_progress"))
        ]
        return msgspec.json.encode(events[0]), b"".join(sse(each, is_named=True) for each in events)

    def end(self, end: End, usage: Usage) -> bytes:
        if last := end.reason in _INCOMPLETE and self._transcript.open_part(CALL):
            self._cut_call = last
        data, response = self.close(), self.whole(end, usage)
        return data + self._event(response["status"], response=response)

    def whole(self, end: End, usage: Usage) -> Json:
        prompt, cached, output = usage
        counts = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + output,
        }
        items = [self._done_item(part) for part in self._transcript.parts]
        response: Json = self._first["response"] | {"status": "completed", "output": items, "usage": counts}
        if reason := _INCOMPLETE.get(end.reason):
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
        return response

    def fail(self, status: int, code: str, message: str) -> bytes:
        """SDKs raise on the first event, and Codex reads the second."""
        assert self._number is not None
        data, self._number = error_event(HttpError(status, code, ""), message, self._number), self._number + 1
        failure = {"status": "failed", "error": {"code": code or "server_error", "message": message}}
        return data + self._event("failed", response=self._first["response"] | failure)

    def _begin(self, part: Part, index: int) -> bytes:
        prefix = "ctc_" if part.is_custom else {TEXT: "msg_", REASONING: "rs_", CALL: "fc_"}[part.kind]
        part.key = prefix + secrets.token_hex(8)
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
        return data + self._event("output_item.done", output_index=index, item=self._done_item(part))

    def _done_item(self, part: Part) -> Json:
        """Marks a call that was cut short, since a client must not run it with half its arguments."""
        return _item(part, is_done=True) | ({"status": "incomplete"} if part is self._cut_call else {})

    def _event(self, name: str, /, **fields: object) -> bytes:
        if self._number is not None:
            fields["sequence_number"], self._number = self._number, self._number + 1
        return sse({"type": f"response.{name}", **fields}, is_named=True)


def _echo(request: Json) -> Json:
    """Gives the settings that a response repeats, each with its default."""
    echo = {name: usual if request.get(name) is None else request[name] for name, usual in _ECHOED.items()}
    unsaid = dict.fromkeys(["description", "parameters", "strict"])
    echo["tools"] = [unsaid | tool if tool.get("type") == "function" else tool for tool in echo["tools"]]
    text = echo["text"] if isinstance(echo["text"], dict) else {}
    reasoning = {name: nested(request, "reasoning", name) for name in ("effort", "summary")}
    return echo | {"text": {"format": {"type": "text"}} | other_fields(text, ()), "reasoning": reasoning}


def _encodable(document: Json) -> Json:
    """Replaces each half of a surrogate pair. A client's JSON may have one, and UTF-8 cannot."""
    try:
        msgspec.json.encode(document)
    except UnicodeEncodeError:
        document = json.loads(json.dumps(document, ensure_ascii=False).encode(errors="replace"))
    return document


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
