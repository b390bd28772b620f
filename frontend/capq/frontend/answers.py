"""Reads along with an answer, without holding it back or changing it.

An event costs only the upkeep of a short tail. Everything else is read from the start of the answer,
or from that tail at its end. Model output cannot fake a marker, since JSON escapes its quotes and newlines.
"""

from __future__ import annotations

import re
from functools import lru_cache

from capq.client.prompts import UINT32_MAX
from capq.client.session import Usage
from capq.frontend.endpoints import Api
from capq.frontend.errors import HttpError
from capq.protocol.messages import Outcome

OPENING_BYTES = 1024
TAIL_BYTES = 2048
EVENT_STREAM = b"text/event-stream"
JSON_LINES = b"application/x-ndjson"

_OVERLAP = 256  # more than any marker, so that one that is split between reads is found
_ID_WITHIN_BYTES = 1 << 20
_EVENT_END = re.compile(rb"(\r\n|\n|\r(?!\n)){2}\Z")
_ERROR = re.compile(rb'(?:^|[\r\n])(?:event: ?error|error:|(?:data: ?)?\{\s*"error"\s*:\s*[{"])')
_OVERLOADED = re.compile(rb'"code":\s*(?:429|503)\b|[Oo]verloaded')
_SERVER_ERROR = re.compile(rb'"code":\s*5\d\d\b|"finish_reason":\s*"error"')
_COUNT = re.compile(
    rb'"(\w+_tokens|cache_n|prompt_n|predicted_n|prompt_eval_count|eval_count)":\s*(\d{1,12})'
)
_COUNT_ENDING = re.compile(rb'_(?:tokens|n|count)"')  # its literal start makes it far quicker to search for
_RESPONSE_ID = re.compile(rb'"id"\s*:\s*"([\w-]{1,200})"')
_FIRST_TOKEN = re.compile(rb"(?:^|[\r\n])(?:data:|\{)")
_FIRST_RESPONSES_TOKEN = re.compile(
    rb'\.delta"|"response\.output_item\.added"'
)  # `created` precedes the prefill

# What shows that a stream speaks the API, and what ends it.
_SIGNS = {
    Api.OPENAI: (b'"choices"', rb'(?:^|[\r\n])data: ?\[DONE\]|"finish_reason":\s*"'),
    Api.RESPONSES: (b'"response.', rb'"response\.(?:completed|incomplete|failed)"'),
    Api.ANTHROPIC: (b'"message_start"', rb'"message_stop"|event: ?message_stop'),
    Api.OLLAMA: (b'"done"', rb'"done":\s*true'),
}
_ENDINGS = {api: re.compile(ending) for api, (_, ending) in _SIGNS.items()}


@lru_cache(maxsize=64)
def _media_type(content_type: bytes | None) -> bytes:
    return (content_type or b"").partition(b";")[0].strip().lower()


class Watcher:
    __slots__ = (
        "_api",
        "_events",
        "_kind",
        "_opening",
        "_seen_end",
        "_unsearched",
        "has_token",
        "is_stream",
        "tail",
    )

    def __init__(self, api: Api, fields: dict[bytes, bytes]) -> None:
        kind = _media_type(fields.get(b"content-type"))
        self.is_stream = kind in (EVENT_STREAM, JSON_LINES)
        self.has_token = not self.is_stream
        self.tail = bytearray()
        self._kind = kind if fields.get(b"content-encoding", b"identity") == b"identity" else b""
        self._api = api
        self._opening = b""
        self._seen_end = False
        self._events = 0
        self._unsearched = _ID_WITHIN_BYTES

    def feed(self, data: bytes) -> None:
        if self._api is Api.RESPONSES and not self._seen_end:  # its last event is longer than the tail
            self._seen_end = bool(_ENDINGS[Api.RESPONSES].search(self.tail[-_OVERLAP:] + data))
        if self.is_stream:
            self._events += data.count(b"data:")
            if len(self._opening) < OPENING_BYTES:
                self._opening += data[:OPENING_BYTES]
        self.tail += data[-TAIL_BYTES:]
        if len(self.tail) > 2 * TAIL_BYTES:  # cutting it for each event would cost more than all the rest
            del self.tail[:-TAIL_BYTES]

    def finds_first_token(self, data: bytes) -> bool:
        """Call before `feed`, until it is true."""
        pattern = _FIRST_RESPONSES_TOKEN if self._api is Api.RESPONSES else _FIRST_TOKEN
        self.has_token = not self._kind or bool(pattern.search(self.tail[-_OVERLAP:] + data))
        return self.has_token

    def find_response_id(self, data: bytes) -> bytes | None:
        """Call before `feed`. Gives the id once: with the data that completes it."""
        if self._unsearched <= 0:
            return None
        match = _RESPONSE_ID.search(self.tail[-_OVERLAP:] + data)
        self._unsearched = 0 if match else self._unsearched - len(data)
        return match[1] if match else None

    def opens_with_refusal(self, data: bytes) -> bool:
        """Some engines say 200 before they admit a request, and refuse it in the first event."""
        return self.is_stream and b"error" in data and bool(_ERROR.match(data) and _OVERLOADED.search(data))

    def is_finished(self) -> bool:
        ending = _ENDINGS.get(self._api)
        return self._seen_end or bool(self.is_stream and ending and ending.search(self.tail))

    def is_cut(self) -> bool:
        """Whether a stream whose HTTP body ended cleanly stops short of what its API promises."""
        if not self.is_stream or not self._kind or self._api not in _SIGNS:
            return False
        return (
            _SIGNS[self._api][0] in self._opening and not self.is_finished() and not _ERROR.search(self.tail)
        )

    def outcome(self) -> Outcome:
        """For a successful status. An error event may as well be the client's mistake."""
        if not self.is_stream or b"error" not in self.tail:
            return Outcome.SERVED
        if _SERVER_ERROR.search(self.tail) and not _OVERLOADED.search(self.tail):
            return Outcome.FAILED
        if not _ERROR.search(self.tail):
            return Outcome.SERVED
        return Outcome.REFUSED if _OVERLOADED.search(self.tail) else Outcome.UNSPECIFIED

    def error_frame(self, error: HttpError) -> bytes:
        """Empty unless the stream stands between two events: a frame would corrupt half an event."""
        if self._kind == EVENT_STREAM and (not self.tail or _EVENT_END.search(self.tail[-4:])):
            return error.event()
        return error.line() if self._kind == JSON_LINES and bytes(self.tail[-1:]) in (b"", b"\n") else b""

    def usage(self) -> Usage:
        text = self._opening + self.tail if self._api is Api.ANTHROPIC else self.tail
        first = _COUNT_ENDING.search(text)
        if first is None:
            return 0, 0, min(self._events, UINT32_MAX)  # engines send about one event for each token
        count = {name: int(number) for name, number in _COUNT.findall(text, max(0, first.start() - 32))}.get
        cached = count(b"cached_tokens") or count(b"cache_read_input_tokens") or count(b"cache_n", 0)
        prompt = count(b"prompt_tokens") or count(b"input_tokens") or count(b"prompt_eval_count", 0)
        if self._api is Api.ANTHROPIC or not prompt:  # these leave the cached part out
            prompt = (prompt or count(b"prompt_n", 0)) + cached + count(b"cache_creation_input_tokens", 0)
        output = count(b"completion_tokens") or count(b"output_tokens") or count(b"eval_count")
        output = output or count(b"predicted_n", self._events)
        return min(prompt, UINT32_MAX), min(cached, prompt, UINT32_MAX), min(output, UINT32_MAX)
