"""Ollama's own API, for chats and for plain prompts."""

from __future__ import annotations

import json
from collections.abc import Iterator

import msgspec

from capq.apis.neutral import CALL, REASONING, TEXT, End, Inexpressible, Json, NeutralEvent, Part, Piece
from capq.apis.translation.translation import MORE_THAN_TEXT, Chat, Writer, listed
from capq.engines.engine import ChatStyle
from capq.protocol.messages import Usage


def to_chat(request: Json, style: ChatStyle) -> Chat:
    raise Inexpressible("Ollama's API cannot continue a text")


def read(line: Json) -> Iterator[NeutralEvent]:
    said = line.get("message") or line
    if not isinstance(said, dict) or line.get("logprobs") or said.get("images"):
        raise Inexpressible(MORE_THAN_TEXT)
    for kind, name in ((REASONING, "thinking"), (TEXT, "content"), (TEXT, "response")):
        if text := said.get(name):
            yield Piece(kind, str(text))
    for call in listed(said.get("tool_calls")):
        match call:  # A call comes whole.
            case {"function": {"name": str(name), "arguments": arguments}}:
                yield Part(CALL, call_id=str(call.get("id", "")), name=name)
                yield Piece(CALL, json.dumps(arguments))
            case _:
                raise Inexpressible(MORE_THAN_TEXT)
    if line.get("done"):
        yield End(str(line.get("done_reason", "stop")), fields=line)


class OllamaWriter(Writer):
    def end(self, end: End, usage: Usage) -> bytes:
        last = {name: value for name, value in end.fields.items() if name != "thinking"}
        return msgspec.json.encode(last | self._said("")) + b"\n"

    def _begin(self, part: Part, index: int) -> bytes:
        follows_reasoning = index and self._transcript.parts[index - 1].kind is REASONING
        return self._add(part, index, "\n\n") if part.kind is REASONING and follows_reasoning else b""

    def _add(self, part: Part, index: int, text: str) -> bytes:
        if part.kind is CALL:
            number = sum(each.kind is CALL for each in self._transcript.parts) - 1
            function = {"index": number, "name": part.name, "arguments": json.loads(text)}
            said = self._said("", tool_calls=[{"id": part.call_id, "function": function}])
        else:
            said = self._said("", thinking=text) if part.kind is REASONING else self._said(text)
        repeated = {name: self._first.get(name) for name in ("model", "created_at")}
        return msgspec.json.encode(repeated | said | {"done": False}) + b"\n"

    def _said(self, text: str, **more: object) -> Json:
        if "message" in self._first:
            return {"message": {"role": "assistant", "content": text, **more}}
        return {"response": text, **more}
