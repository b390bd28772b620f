"""Writes the answer to a chat in the API in which its client has asked."""

from __future__ import annotations

import json
import secrets

from capq.apis.answer import Answer
from capq.apis.dialect import UNDECODABLE
from capq.apis.neutral import CALL, End, Inexpressible, Json, NeutralEvent, Part, Piece, Transcript
from capq.apis.openai import OPENAI
from capq.apis.translation import chat
from capq.apis.translation.responses import custom_text
from capq.apis.translation.translation import Translation, Writer, listed, load_event

_FINISHES = ("stop", "length", "tool_calls", "content_filter")


class _PendingCall:
    """A tool call of the chat. Those of a chat may come interleaved, and those of other APIs may not."""

    def __init__(self, part: Part, call_id: str) -> None:
        self.part = part  # As the chat has it.
        self.call_id = call_id  # The client's.
        self.arguments = ""
        self.written = -1  # How much of them the client has. It is -1 until the call has begun.


class Translator:
    """Takes a chat's events, or its whole answer, and gives the client's. It may raise Inexpressible."""

    def __init__(self, translation: Translation, request: Json, tools: dict[str, Part], now: int) -> None:
        """`request` is the client's, and `now` is in seconds since the epoch."""
        self.answer = Answer()  # What the chat has said of errors and usage.
        self._translation = translation
        self._request = request
        self._tools = tools
        self._now = now
        self._writer: Writer | None = None
        self._calls: list[_PendingCall] = []  # Those that have not ended. Only the first is being written.
        self._by_key: dict[object, _PendingCall] = {}
        self._call_ids: set[str] = set()
        self._end: End | None = None

    def take(self, payload: bytes) -> bytes:
        """Takes one event. After an error, which `answer` then has, it gives nothing."""
        writer = self._writer
        if writer and not self._calls and (batch := OPENAI.read_batch(payload)) and batch[0].kind is not CALL:
            return writer.write(batch[0]) if batch[0].text else b""
        if payload == b"[DONE]":
            self._end = self._end or End("stop")
            return b""
        document = load_event(payload)
        try:
            OPENAI.read(OPENAI.decode(payload), self.answer)
        except UNDECODABLE:
            raise Inexpressible("its answer is no chat completion") from None
        if self.answer.error_status:
            return b""
        events = list(chat.read(_as_chunk(document), is_exact=False))
        data = self._begin(document) if events and not writer else b""
        return data + b"".join(map(self._write, events))

    def end(self) -> tuple[bytes, Json]:
        """Gives the last events, and the whole answer."""
        if not (self._end and self._writer):
            raise Inexpressible("its answer has no end")
        data, end = self._end_calls(), self._end
        if end.reason not in _FINISHES or (end.reason == "stop" and self._by_key):
            end = End("tool_calls" if self._by_key else "stop")  # Servers say `stop` after a call, or `eos`.
        return data + self._writer.end(end, self.answer.usage), self._writer.whole(end, self.answer.usage)

    def fail(self, status: int, code: str, message: str) -> bytes:
        """Gives the events that end a stream which has begun in an error."""
        assert self._writer
        return self._writer.fail(status, code, message)

    def _begin(self, chunk: Json) -> bytes:
        model = str(chunk.get("model") or self._request.get("model"))
        kind, transcript = self._translation.writer, Transcript()
        transcript.first_event, data = kind.opening(self._request, model, secrets.token_hex(12), self._now)
        self._writer = kind(transcript, data, self._request)
        return data

    def _write(self, event: NeutralEvent) -> bytes:
        assert self._writer
        match event:
            case End():
                self._end = event
            case Part():
                self._add_call(event)
            case Piece(kind, text, key) if kind is CALL:
                self._add_arguments(key, text)
            case Piece(_, text) if not self._calls or text.strip():
                return self._end_calls(only_whole=True) + self._write_unless_in_call(event)
        return self._write_calls()

    def _write_unless_in_call(self, piece: Piece) -> bytes:
        assert self._writer
        if self._calls:
            raise Inexpressible("its answer has text in the middle of a tool call")
        return self._writer.write(piece)

    def _add_call(self, part: Part) -> None:
        known = self._by_key.get(part.key)
        if known and part.name == known.part.name and part.call_id in ("", known.part.call_id):
            return  # Some servers repeat the name in each event.
        self._open_call(part)

    def _open_call(self, part: Part) -> _PendingCall:
        """Clients match results to calls by their ids, so each gets one of its own."""
        is_own = part.call_id and part.call_id not in self._call_ids
        call_id = part.call_id if is_own else f"call_{secrets.token_hex(12)}"
        self._call_ids.add(call_id)
        call = self._by_key[part.key] = _PendingCall(part, call_id)
        self._calls.append(call)
        return call

    def _add_arguments(self, key: object, text: str) -> None:
        call, start = self._by_key.get(key), text.lstrip()
        if call and start.startswith("{") and _is_whole(call.arguments):
            call = self._open_call(call.part)  # Some servers give every call the same index, and no id.
        if call and call in self._calls:
            call.arguments += text if call.arguments else start
        elif start:
            raise Inexpressible("its answer has arguments for no open tool call")

    def _write_calls(self) -> bytes:
        """Writes what has come of the first open call, and goes on to the next once its JSON is whole."""
        data = b""
        while len(self._calls) > 1 and _is_whole(self._calls[0].arguments):
            data += self._write_call(self._calls.pop(0), is_last=True)
        return data + self._write_call(self._calls[0], is_last=False) if self._calls else data

    def _end_calls(self, *, only_whole: bool = False) -> bytes:
        if only_whole and not all(_is_whole(call.arguments or "{}") for call in self._calls):
            return b""
        calls, self._calls = self._calls, []
        return b"".join(self._write_call(call, is_last=True) for call in calls)

    def _write_call(self, call: _PendingCall, *, is_last: bool) -> bytes:
        assert self._writer
        own, data = self._tools.get(call.part.name, call.part), b""
        if call.written < 0:
            part = Part(CALL, None, call.call_id, own.name, own.namespace, own.is_custom)
            data, call.written = self._writer.write(part), 0
        if own.is_custom:  # Only whole arguments can be unwrapped.
            text = custom_text(call.arguments) if is_last else ""
        else:
            text = (call.arguments or "{}" * is_last)[call.written :]
            call.written += len(text)
        return data + self._writer.write(Piece(CALL, text)) if text else data


def _as_chunk(document: Json) -> Json:
    """Gives a whole answer as the one event of a stream. An event stays as it is."""
    match listed(document.get("choices")):
        case [{"message": dict(message)} as choice] if not choice.get("delta"):
            calls = [
                call | {"index": number} if isinstance(call, dict) else call
                for number, call in enumerate(listed(message.get("tool_calls")))
            ]
            reason = choice.get("finish_reason") or "stop"
            return {"choices": [choice | {"delta": message | {"tool_calls": calls}, "finish_reason": reason}]}
    return document


def _is_whole(arguments: str) -> bool:
    try:
        return arguments.rstrip().endswith("}") and isinstance(json.loads(arguments), dict)
    except (ValueError, RecursionError):
        return False
