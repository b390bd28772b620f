"""Readers follow an answer's body without changing it, and note what its dialect finds in an `Answer`."""

from __future__ import annotations

import json
import re
from contextlib import suppress

import msgspec

from capq.apis.dialect import UNDECODABLE, Answer, Dialect
from capq.apis.errors import HttpError
from capq.apis.events import LineSplitter, RawEvent, SseSplitter

MAX_EVENT_BYTES = 16 << 20
MAX_DOCUMENT_BYTES = 1 << 20
MAX_COUNTS_BYTES = 2048

_SPLITTERS = {b"text/event-stream": SseSplitter, b"application/x-ndjson": LineSplitter}
_FIRST_ID = re.compile(rb'"id"\s*:\s*"([\w-]{1,200})"')
_decode_start = json.JSONDecoder().raw_decode


class Reader:
    """Reads a body that capq does not look into, such as audio. Any byte of it is content."""

    def __init__(self, dialect: Dialect, *, is_stream: bool = False) -> None:
        self.answer = Answer()
        self.is_stream = is_stream
        self.has_content = False
        self._dialect = dialect

    @property
    def is_mid_event(self) -> bool:
        """Whether it has bytes that it cannot judge until more come."""
        return False

    def feed(self, data: bytes, end: bool) -> None:
        self.has_content |= bool(data)

    def error_frame(self, error: HttpError, dialect: Dialect) -> bytes:
        """Gives an error as the stream's next event. It is empty where no event can follow."""
        return b""


class EventReader(Reader):
    """Decodes each event of a stream."""

    def __init__(self, dialect: Dialect, splitter: LineSplitter) -> None:
        super().__init__(dialect, is_stream=True)
        self._splitter = splitter

    @property
    def is_mid_event(self) -> bool:
        return bool(self._splitter.unfinished)

    def feed(self, data: bytes, end: bool) -> None:
        answer = self.answer
        if data and not (answer.promises_end and self._read_at_once(data)):
            self._read(self._splitter.feed(data))
        if end:  # The end may complete one more event. No client that could be resumed has got that one.
            answer.transcript = None
            if self.is_mid_event:
                self._read(self._splitter.feed(b"", end=True), may_be_cut=answer.promises_end)
        self.has_content = answer.content_events > 0
        if len(self._splitter.unfinished) > MAX_EVENT_BYTES:
            del self._splitter.unfinished[1:-1]  # What is left of it will not decode.
            answer.promises_end = False  # It may have been the last event.

    def _read_at_once(self, data: bytes) -> bool:
        """Reads whole events in one call if all of them are only content, and says whether it did."""
        answer, start = self.answer, self._dialect.text_event_start
        is_whole = start and data.startswith(start) and data.endswith(b"\n\n") and not self.is_mid_event
        if not is_whole or answer.is_closing or answer.error_status:
            return False
        lines = data[len(start) :].replace(b"\n\n" + start, b"\n")
        try:
            if answer.transcript and not answer.transcript.obstacle:
                texts = self._dialect.read_texts(lines, answer)
                answer.content_events += len(texts)
                answer.transcript.add("".join(texts), len(texts))
            else:
                answer.content_events += self._dialect.count_contents(lines, answer)
        except UNDECODABLE:
            return False
        return True

    def _read(self, events: list[RawEvent], *, may_be_cut: bool = False) -> None:
        answer, decode, read = self.answer, self._dialect.decode, self._dialect.read
        for name, payload in events:
            if name == b"error":
                answer.fail(_error_in(payload))
                continue
            try:
                event = decode(payload)
            except UNDECODABLE:
                content_events = answer.content_events
                self._dialect.read_foreign(payload, answer)
                if may_be_cut:  # Half an event is no content.
                    answer.content_events = content_events
            else:
                read(event, answer)

    def error_frame(self, error: HttpError, dialect: Dialect) -> bytes:
        if self.is_mid_event:
            return b""
        is_sse = isinstance(self._splitter, SseSplitter)
        return dialect.error_event(error) if is_sse else dialect.error_line(error)


class DocumentReader(Reader):
    """Decodes a whole JSON answer at its end. Of a huge or invalid one, it decodes only the counts."""

    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self._text = b""
        self._counts: dict[str, object] = {}

    @property
    def is_mid_event(self) -> bool:
        return bool(self._text)

    def feed(self, data: bytes, end: bool) -> None:
        self._text += data
        if self._dialect.stores_answers and not (end or self.answer.id or self.has_content):
            self._find_id()
        if end:
            self._read_whole()
        elif len(self._text) > MAX_DOCUMENT_BYTES:
            self._find_counts()
            self._text, self.has_content = self._text[-MAX_COUNTS_BYTES:], True

    def _read_whole(self) -> None:
        dialect = self._dialect
        try:
            document = dialect.decode(self._text)
        except UNDECODABLE:
            self._find_id()
            self._find_counts()
            with suppress(*UNDECODABLE):
                dialect.read(dialect.decode(json.dumps(self._counts)), self.answer)
        else:
            dialect.read(document, self.answer)
        self._text, self.answer.content_events, self.answer.promises_end = b"", 0, False

    def _find_id(self) -> None:
        if not self.answer.id and (match := _FIRST_ID.search(self._text)):
            self.answer.id = match[1].decode()

    def _find_counts(self) -> None:
        """Takes the last value of each key, since a tool call's arguments come before the real counts."""
        for key in self._dialect.count_keys:
            if (at := self._text.rfind(b'"%b"' % key.encode())) >= 0:
                value = self._text[at : at + MAX_COUNTS_BYTES].partition(b":")[2]
                with suppress(ValueError, RecursionError):
                    self._counts[key] = _decode_start(value.decode("latin-1").lstrip())[0]


def reader_for(dialect: Dialect, fields: dict[bytes, bytes]) -> Reader:
    """Chooses a reader by an answer's headers."""
    media_type = fields.get(b"content-type", b"").partition(b";")[0].strip().lower()
    splitter = _SPLITTERS.get(media_type)
    if fields.get(b"content-encoding", b"identity") != b"identity":
        return Reader(dialect, is_stream=splitter is not None)
    if splitter:
        return EventReader(dialect, splitter())
    return DocumentReader(dialect) if media_type.endswith(b"json") else Reader(dialect)


def _error_in(payload: bytes) -> object:
    try:
        document = msgspec.json.decode(payload, type=dict[str, object])
    except UNDECODABLE:
        return payload.decode(errors="replace")
    return document.get("error", document)
