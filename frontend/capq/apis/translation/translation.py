"""What it takes to read and write an answer in any API, and to put its request as a chat."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import msgspec

from capq.apis.dialect import UNDECODABLE
from capq.apis.neutral import CALL, End, Inexpressible, Json, NeutralEvent, Part, Piece, Transcript
from capq.engines.engine import ChatStyle
from capq.protocol.messages import Usage

CHAT_ROUTE = "/v1/chat/completions"
TRANSLATED_ROUTES = ("/v1/messages", "/v1/responses")  # A server that has only chat gets these as chats.
MORE_THAN_TEXT = "its answer has more than text, reasoning and tool calls"
MAX_NAME_LENGTH = 64


class Chat(NamedTuple):
    """A request as a chat, or as a completion."""

    fields: Json
    tools: dict[str, Part]  # How its own API calls each tool that has another name or form in the chat.
    left_out: list[str]  # The fields that it goes without. Only a portable chat lists them.


class Writer:
    """Writes the rest of an answer as one API's events, and adds it to the transcript."""

    def __init__(self, transcript: Transcript, last_event: bytes, request: Json) -> None:
        self._transcript = transcript
        self._first = load_event(transcript.first_event)
        self._request = request

    @staticmethod
    def opening(request: Json, model: str, name: str, now: int) -> tuple[bytes, bytes]:
        """Begins an answer of capq's own. Gives its first event's JSON, and the events before any part."""
        raise NotImplementedError

    def write(self, event: Part | Piece) -> bytes:
        transcript = self._transcript
        if isinstance(event, Part):
            data = self.close()
            transcript.parts.append(event)
            return data + self._begin(event, len(transcript.parts) - 1)
        data = b""
        if not transcript.open_part(event.kind):
            if event.kind is CALL:
                raise Inexpressible(MORE_THAN_TEXT)
            data = self.write(Part(event.kind, name=event.name))
        transcript.add(event)
        return data + self._add(transcript.parts[-1], len(transcript.parts) - 1, event.text)

    def close(self) -> bytes:
        """Closes the parts that are open. llama.cpp leaves all of them open until the end."""
        events = [self._close(part, at) for at, part in enumerate(self._transcript.parts) if part.is_open]
        for part in self._transcript.parts:
            part.is_open = False
        return b"".join(events)

    def end(self, end: End, usage: Usage) -> bytes:
        raise NotImplementedError

    def whole(self, end: End, usage: Usage) -> Json:
        """Gives an answer that began with `opening` as one document."""
        raise NotImplementedError

    def fail(self, status: int, code: str, message: str) -> bytes:
        """Ends an answer that began with `opening` in an error."""
        raise NotImplementedError

    def _begin(self, part: Part, index: int) -> bytes:
        return b""

    def _add(self, part: Part, index: int, text: str) -> bytes:
        raise NotImplementedError

    def _close(self, part: Part, index: int) -> bytes:
        return b""


class Translation(NamedTuple):
    """One API's way to the neutral model and back. Each function may raise Inexpressible."""

    read: Callable[[Json], Iterator[NeutralEvent]]
    writer: type[Writer]
    to_chat: Callable[[Json, ChatStyle], Chat]
    chat_route: str = CHAT_ROUTE  # Where what `to_chat` gives is sent.
    limit: str = ""  # Its field for the most tokens to write. It is set if `to_chat` changes the prompt.


def load_event(payload: bytes) -> Json:
    try:
        return msgspec.json.decode(payload, type=dict[str, Any])
    except UNDECODABLE:
        raise Inexpressible(MORE_THAN_TEXT) from None


def sse(document: Json, *, is_named: bool = False) -> bytes:
    name = f"event: {document['type']}\n".encode() if is_named else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(document))


def other_fields(request: Json, handled: Collection[str]) -> Json:
    """Gives the fields that a translation does not handle. They go into the chat as they are."""
    return {name: value for name, value in request.items() if name not in handled and value is not None}


def nested(document: Json, outer: str, inner: str) -> Any:
    return value.get(inner) if isinstance(value := document.get(outer), dict) else None


def listed(value: object) -> list[Any]:
    """Gives a field that must be a list, or absent."""
    if value is not None and not isinstance(value, list):
        raise unknown(value)
    return value or []


def unknown(item: object) -> Inexpressible:
    kind = item.get("type") if isinstance(item, dict) else None
    return Inexpressible(kind=plain_name(str(kind or type(item).__name__)))


def each_in(name: str, items: object, translate: Callable[[Any], object]) -> None:
    """Translates each item of a list in a request. An error then names the place of the item."""
    place = name
    try:
        for number, item in enumerate(listed(items)):
            place = f"{name}[{number}]"
            translate(item)
    except Inexpressible as lack:
        lack.field = f"{place}.{lack.field}" if lack.field else place
        raise


def plain_name(name: str) -> str:
    """Makes a name that a client has chosen fit for a record."""
    return re.sub(r"[^\w.-]", "?", name[:MAX_NAME_LENGTH], flags=re.ASCII)


def chat_tool(name: str, tool: Json, parameters: object) -> Json:
    given = {
        key: tool[key] for key in ("description", "strict", "defer_loading") if tool.get(key) is not None
    }
    return {"type": "function", "function": {"name": name, "parameters": parameters, **given}}


def chat_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def chat_format(given: object, field: str) -> object:
    """Translates the format of an answer, which a chat has one level deeper."""
    match given:
        case {"type": "json_schema", "schema": _, **rest} if isinstance(given, dict):
            schema = {"name": "answer", "strict": True, "schema": given["schema"]} | rest
            return {"type": "json_schema", "json_schema": schema}
        case None | {"type": "text" | "json_object" | "json_schema"}:
            return given
    raise Inexpressible(field=field)


def chat_call(call_id: str, name: str, arguments: object) -> Json:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}


def chat_result(call_id: object, content: object) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def chat_text(text: str) -> Json:
    return {"type": "text", "text": text}


def chat_image(url: str, detail: object = None) -> Json:
    return {
        "type": "image_url",
        "image_url": {"url": url} | ({"detail": detail} if detail in ("low", "high") else {}),
    }


def with_reasoning(message: Json, reasoning: str) -> Json:
    """Adds an assistant's reasoning under both of the names that engines have for it."""
    return message | {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else message
