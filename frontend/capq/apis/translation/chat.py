"""OpenAI's chats and completions."""

from __future__ import annotations

import json
from collections.abc import Iterator

from capq.apis.neutral import CALL, REASONING, TEXT, End, Inexpressible, Json, NeutralEvent, Part, Piece
from capq.apis.openai import REASONING_FIELDS
from capq.apis.translation.translation import MORE_THAN_TEXT, Chat, Writer, chat_call, listed, sse
from capq.engines.engine import ChatStyle
from capq.protocol.messages import Usage

_REPEATED = ("id", "object", "created", "model", "system_fingerprint")
_IN_CHOICE = ("delta", "text", "finish_reason", "stop_reason", "matched_stop")
_IN_DELTA = ("role", "content", "tool_calls", *REASONING_FIELDS)
_IN_CALL = ("index", "id", "type", "function")


def to_chat(request: Json, style: ChatStyle) -> Chat:
    return Chat(request, {}, [])


def read(chunk: Json, *, is_exact: bool = True) -> Iterator[NeutralEvent]:
    """Without `is_exact`, it passes over what servers add unasked, such as the results of their filters."""
    only = _only if is_exact else _object
    for choice in listed(chunk.get("choices")):
        delta = only(only(choice, _IN_CHOICE).get("delta") or {}, _IN_DELTA)
        if names := [name for name in REASONING_FIELDS if delta.get(name)]:
            yield Piece(REASONING, _text(delta[names[0]]), name=" ".join(names))
        if text := delta.get("content") or choice.get("text") or delta.get("refusal"):
            yield Piece(TEXT, _text(text))
        for call in listed(delta.get("tool_calls")):
            function = only(only(call, _IN_CALL).get("function") or {}, ("name", "arguments"))
            key = index if isinstance(index := call.get("index"), int) else None
            if name := function.get("name"):
                yield Part(CALL, key, _text(call.get("id") or ""), _text(name))
            if arguments := function.get("arguments"):
                is_parsed = isinstance(arguments, dict) and not is_exact  # As some servers give them.
                yield Piece(CALL, json.dumps(arguments) if is_parsed else _text(arguments), key)
        if reason := choice.get("finish_reason"):
            stop = choice.get("stop_reason") or choice.get("matched_stop")
            yield End(_text(reason), stop if isinstance(stop, str) else None)


def _only(value: object, names: tuple[str, ...]) -> Json:
    """Gives an object that has nothing in any other field, such as logprobs or a second choice's index."""
    fields = _object(value, names)
    if any(fields[name] for name in fields if name not in names):
        raise Inexpressible(MORE_THAN_TEXT)
    return fields


def _object(value: object, names: tuple[str, ...]) -> Json:
    if not isinstance(value, dict):
        raise Inexpressible(MORE_THAN_TEXT)
    return value


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise Inexpressible(MORE_THAN_TEXT)
    return value


class ChatWriter(Writer):
    def end(self, end: End, usage: Usage) -> bytes:
        stop = {"stop_reason": end.stop_string} if end.stop_string else {}
        data = self._chunk(self._content("") | stop, end.reason)
        options = self._request.get("stream_options")
        if isinstance(options, dict) and options.get("include_usage"):
            prompt, cached, output = usage
            counts: Json = {"prompt_tokens": prompt, "completion_tokens": output}
            counts["total_tokens"] = prompt + output
            counts |= {"prompt_tokens_details": {"cached_tokens": cached}} if cached else {}
            data += sse(self._repeated() | {"choices": [], "usage": counts})
        return data + b"data: [DONE]\n\n"

    def _begin(self, part: Part, index: int) -> bytes:
        if part.kind is CALL:
            return self._call_chunk(chat_call(part.call_id, part.name, ""))
        if index and part.kind is (earlier := self._transcript.parts[index - 1]).kind is REASONING:
            # A chat has one field for all reasoning, so only a blank line can show where a block has closed.
            part.name = earlier.name
            return self._add(part, index, "\n\n")
        return b""

    def _add(self, part: Part, index: int, text: str) -> bytes:
        if part.kind is CALL:
            return self._call_chunk({"function": {"arguments": text}})
        if part.kind is REASONING:
            return self._chunk({"delta": dict.fromkeys(part.name.split(), text)})
        return self._chunk(self._content(text))

    def _content(self, text: str) -> Json:
        return {"delta": {"content": text} if text else {}}

    def _call_chunk(self, call: Json) -> bytes:
        index = sum(part.kind is CALL for part in self._transcript.parts) - 1
        return self._chunk({"delta": {"tool_calls": [{"index": index, **call}]}})

    def _chunk(self, content: Json, finish_reason: str | None = None) -> bytes:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        return sse(self._repeated() | {"choices": [choice]})

    def _repeated(self) -> Json:
        return {name: self._first[name] for name in _REPEATED if name in self._first}


class CompletionWriter(ChatWriter):
    def _content(self, text: str) -> Json:
        return {"text": text}
