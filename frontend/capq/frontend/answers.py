"""Reads along with an answer, without holding it back or changing it.

An event costs only the upkeep of a short tail. Everything else is read from the start of the answer,
or from that tail at its end. Streamed text cannot fake a marker, since JSON escapes its quotes and newlines.
"""

from __future__ import annotations

import re
from functools import lru_cache

from msgspec import Struct

from capq.client.prompts import UINT32_MAX
from capq.client.session import Usage
from capq.frontend.endpoints import Api
from capq.frontend.errors import HttpError
from capq.frontend.usage import USAGE_KEY, read_usage
from capq.protocol.messages import Outcome
from capq.protocol.structs import often_assigned

OPENING_BYTES = 1024
TAIL_BYTES = 2048
USAGE_BYTES = 1024  # kept from the last `usage`, since much may follow it
EVENT_STREAM = b"text/event-stream"
JSON_LINES = b"application/x-ndjson"

_LONGEST_TAIL_BYTES = 2 * TAIL_BYTES
_NEXT_EVENT = b"\ndata:"
_OVERLAP = 256  # more than any marker, so that one that is split between reads is found
_ID_WITHIN_BYTES = 1 << 20
_EVENT_END = re.compile(rb"(\r\n|\n|\r(?!\n)){2}\Z")
_ERROR = re.compile(rb'(?:^|[\r\n])(?:event: ?error|error:|(?:data: ?)?\{\s*"error"\s*:\s*[{"])')
_OVERLOADED = re.compile(rb'"code":\s*(?:429|503)\b|[Oo]verloaded')
_SERVER_ERROR = re.compile(rb'"code":\s*5\d\d\b|"finish_reason":\s*"error"')
_RESPONSE_ID = re.compile(rb'"id"\s*:\s*"([\w-]{1,200})"')
_FIRST_TOKEN = re.compile(rb"(?:^|[\r\n])(?:data:|\{)")
# `response.created` comes before the prefill.
_FIRST_RESPONSES_TOKEN = re.compile(rb'\.delta"|"response\.output_item\.added"')

# What shows that a stream speaks the API, and what ends it.
_SIGNS = {
    Api.OPENAI: (b'"choices"', rb'(?:^|[\r\n])data: ?\[DONE\]|"finish_reason":\s*"'),
    Api.RESPONSES: (b'"response.', rb'"response\.(?:completed|incomplete|failed)"'),
    Api.ANTHROPIC: (b'"message_start"', rb'"message_stop"|event: ?message_stop'),
    Api.OLLAMA: (b'"done"', rb'"done":\s*true'),
}
_ENDINGS = {api: re.compile(ending) for api, (_, ending) in _SIGNS.items()}


def opens_with_refusal(data: bytes) -> bool:
    """Some engines say 200 before they admit a request, and refuse it in the first event."""
    return b"error" in data and bool(_ERROR.match(data) and _OVERLOADED.search(data))


@lru_cache(maxsize=64)
def _stream_kind(content_type: bytes) -> bytes:
    media_type = content_type.partition(b";")[0].strip().lower()
    return media_type if media_type in (EVENT_STREAM, JSON_LINES) else b""


@often_assigned
class Watcher(Struct, gc=False):
    is_stream: bool = False
    _api: Api = Api.OTHER
    _kind: bytes = b""  # of a stream that can be read
    _tail: bytearray = bytearray()
    # Of what has been cut from the tail.
    _opening: bytes = b""
    _cut_usage: bytes = b""
    _events: int = 0
    _seen_end: bool = False
    _cut_bytes: int = 0

    def begin(self, api: Api, fields: dict[bytes, bytes]) -> None:
        """With the answer's headers."""
        self._api = api
        if kind := _stream_kind(fields.get(b"content-type", b"")):
            self.is_stream = True
            self._kind = kind if fields.get(b"content-encoding", b"identity") == b"identity" else b""

    def feed(self, data: bytes) -> None:
        self._tail += data
        if len(self._tail) > _LONGEST_TAIL_BYTES:
            self._cut_tail()

    def has_first_token(self, data: bytes) -> bool:
        """Call it before `feed`."""
        pattern = _FIRST_RESPONSES_TOKEN if self._api is Api.RESPONSES else _FIRST_TOKEN
        return not self._kind or bool(pattern.search(self._tail[-_OVERLAP:] + data))

    def response_id(self, data: bytes) -> bytes | None:
        """Call it before `feed`. None while it may yet come, and empty once it is not looked for."""
        if match := _RESPONSE_ID.search(self._tail[-_OVERLAP:] + data):
            return match[1]
        return None if self._cut_bytes < _ID_WITHIN_BYTES else b""

    def is_finished(self) -> bool:
        ending = _ENDINGS.get(self._api)
        return self._seen_end or bool(self.is_stream and ending and ending.search(self._tail))

    def is_cut(self) -> bool:
        """Whether a stream whose HTTP body ended cleanly stops short of what its API promises."""
        if not self._kind or self._api not in _SIGNS:
            return False
        speaks_api = _SIGNS[self._api][0] in (self._opening or self._tail[:OPENING_BYTES])
        return speaks_api and not self.is_finished() and not _ERROR.search(self._tail)

    def outcome(self) -> Outcome:
        """Of a stream with a successful status. An error event may as well be the client's mistake."""
        if b"error" not in self._tail:
            return Outcome.SERVED
        if _SERVER_ERROR.search(self._tail) and not _OVERLOADED.search(self._tail):
            return Outcome.FAILED
        if not _ERROR.search(self._tail):
            return Outcome.SERVED
        return Outcome.REFUSED if _OVERLOADED.search(self._tail) else Outcome.UNSPECIFIED

    def error_frame(self, error: HttpError) -> bytes:
        """Empty unless the stream stands between two events: a frame would corrupt half an event."""
        if self._kind == EVENT_STREAM and (not self._tail or _EVENT_END.search(self._tail[-4:])):
            return error.event()
        return error.line() if self._kind == JSON_LINES and bytes(self._tail[-1:]) in (b"", b"\n") else b""

    def usage(self) -> Usage:
        text: bytes | bytearray = self._tail
        events = 0
        if self.is_stream:
            events = min(self._events + text.count(_NEXT_EVENT), UINT32_MAX)  # about one for each token
            text = self._cut_usage + text
        elif self._cut_usage and USAGE_KEY not in text:
            text = self._cut_usage
        return read_usage(text, self._api, self.is_stream, events)

    def _cut_tail(self) -> None:
        """Only now and then, since for each event it would cost more than all the rest."""
        tail, cut = self._tail, len(self._tail) - TAIL_BYTES
        if self.is_stream:
            self._opening = self._opening or bytes(tail[:OPENING_BYTES])
            self._events += tail.count(_NEXT_EVENT, 0, cut + len(_NEXT_EVENT) - 1)
        if (at := tail.rfind(USAGE_KEY, 0, cut + len(USAGE_KEY) - 1)) >= 0:
            self._cut_usage = bytes(tail[at : at + USAGE_BYTES]) + b" "
        if self._api is Api.RESPONSES and not self._seen_end:  # its last event is longer than the tail
            self._seen_end = bool(_ENDINGS[Api.RESPONSES].search(tail))
        self._cut_bytes += cut
        del tail[:cut]
