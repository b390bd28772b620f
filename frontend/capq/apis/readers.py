"""Readers follow an answer's body, and note what its dialect finds in an `Answer`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Final

import msgspec

from capq.apis.answer import ABORTED, Answer
from capq.apis.dialect import UNDECODABLE, Dialect
from capq.apis.errors import HttpError
from capq.apis.events import LineSplitter, SseSplitter
from capq.apis.http import EVENT_STREAM
from capq.apis.neutral import Piece

MAX_EVENT_BYTES: Final = 16 << 20
MAX_DOCUMENT_BYTES: Final = 1 << 20
MAX_COUNTS_BYTES: Final = 2048
READ_BATCH_BYTES: Final = 4096  # Decoding events in batches costs a fraction of decoding each as it comes.

_SPLITTERS: Final = {EVENT_STREAM: SseSplitter, b"application/x-ndjson": LineSplitter}
_EVENT_START: Final = re.compile(rb"(?:event: (?!error)[\w.]+\n)?data: ")
_FIRST_ID: Final = re.compile(rb'"id"\s*:\s*"([\w-]{1,200})"')
_decode_start: Final = json.JSONDecoder().raw_decode


class Reader:
    """Reads a body that capq does not look into, such as audio. Any byte of it is content."""

    passed: list[bytes | Piece] | None = None
    """If it is a list, that gets the JSON of each event that is passed on, or one piece for a batch."""
    last_event = b""
    """It ends with the last event that the client has."""
    is_whole = False
    """Whether all of the answer has been passed on, though its body may not have ended. Only a gate knows."""

    def __init__(self, dialect: Dialect, *, is_stream: bool = False) -> None:
        self.answer = Answer()
        self.is_stream = is_stream
        self.has_content = False
        self._dialect = dialect

    @property
    def may_be_no_events(self) -> bool:
        """Whether it has bytes that it cannot judge until more come, and that may never make sense."""
        return False

    @property
    def has_verdict(self) -> bool:
        """Whether it has seen content, an error or an end."""
        return self.has_content or self.answer.has_ended or bool(self.answer.error_status)

    @property
    def is_cut(self) -> bool:
        """Whether a body that has ended has left its client without the end of the answer."""
        return self.answer.promises_end and not (self.answer.has_ended or self.answer.error_status)

    def feed(self, data: bytes, end: bool) -> bytes:
        """Reads the next bytes, and gives those that the client may have now."""
        self.has_content |= bool(data)
        return data

    def relay(self, data: bytes) -> bytes:
        """Does what `feed` does in mid-answer, but may put the reading off until `catch_up`."""
        return self.feed(data, False)

    def catch_up(self) -> Answer:
        """Reads what `relay` has put off."""
        return self.answer

    def open(self) -> bytes:
        """Stops withholding, and gives what it has withheld."""
        return b""

    def take_own_error(self) -> bytes:
        """Forgets what it has withheld. It gives that if it is an error that the client's SDK would raise."""
        return b""

    def error_frame(self, error: HttpError, dialect: Dialect) -> bytes:
        """Gives an error as the stream's next event. It is empty where no event can follow."""
        return b""


class EventReader(Reader):
    """Decodes each event of a stream."""

    def __init__(self, dialect: Dialect, splitter: LineSplitter) -> None:
        super().__init__(dialect, is_stream=True)
        self._splitter = splitter
        self._unread = bytearray()

    @property
    def is_mid_event(self) -> bool:
        """Whether the client has half an event."""
        return bool(self._splitter.unfinished)

    @property
    def may_be_no_events(self) -> bool:
        return self.is_mid_event

    def feed(self, data: bytes, end: bool) -> bytes:
        self._unread += data
        answer, splitter = self.catch_up(), self._splitter
        if end and (self._is_event(last := splitter.take_unfinished()) or not answer.promises_end):
            self._read_event(last)
        elif end:
            splitter.unfinished += last
        self.has_content = answer.content_events > 0
        return data

    def relay(self, data: bytes) -> bytes:
        self._unread += data
        if len(self._unread) > READ_BATCH_BYTES:
            self.catch_up()
        return data

    def catch_up(self) -> Answer:
        if self._unread:
            data, splitter = bytes(self._unread), self._splitter
            self._unread.clear()
            events = self._read_batch(data) or list(filter(None, map(self._read_event, splitter.split(data))))
            if self.passed is not None:
                self.passed += events
            if events:
                last = events[-1]
                self.last_event = last if isinstance(last, bytes) else data[data.rfind(b"\n\n", 0, -2) + 1 :]
            if len(splitter.unfinished) > MAX_EVENT_BYTES:
                del splitter.unfinished[1:-1]  # What is left of it will not decode.
                self.answer.promises_end = False  # It may have been the last event.
        return self.answer

    def error_frame(self, error: HttpError, dialect: Dialect) -> bytes:
        self.catch_up()
        if self.is_mid_event:
            return b""
        is_sse = isinstance(self._splitter, SseSplitter)
        return dialect.error_event(error, self.last_event) if is_sse else dialect.error_line(error)

    def _read_batch(self, data: bytes) -> list[bytes | Piece]:
        """Reads whole events in one call, if all of them only add to one part. Else it gives nothing."""
        answer, start = self.answer, _EVENT_START.match(data)
        if not (start and answer.promises_end and data.endswith(b"\n\n")) or self._splitter.unfinished:
            return []
        if not (batch := self._dialect.read_batch(data[start.end() :].replace(b"\n\n" + start[0], b"\n"))):
            return []
        answer.content_events += batch[1]
        return [batch[0]]

    def _read_event(self, block: bytes) -> bytes:
        """Reads one event, and gives its JSON. That is empty for a comment."""
        name, payload = self._splitter.parse(block) or (None, b"")
        if name == b"error":
            self.answer.fail(error_in(payload))
        elif name is not None:
            try:
                event = self._dialect.decode(payload)
            except UNDECODABLE as error:
                is_json = payload == b"[DONE]" or isinstance(error, msgspec.ValidationError)
                if is_json or not self.answer.is_strict:
                    self._dialect.read_foreign(payload, self.answer)
                else:
                    self.answer.error_status = ABORTED
            else:
                self._dialect.read(event, self.answer)
        return payload

    def _is_event(self, block: bytes) -> bool:
        """Says whether the last bytes of a stream lack no more than their blank line."""
        name, payload = self._splitter.parse(block) or (b"", b"")
        with suppress(*UNDECODABLE):
            return name == b"error" or payload == b"[DONE]" or bool(self._dialect.decode(payload))
        return False


class DocumentReader(Reader):
    """Decodes a whole JSON answer at its end. Of a huge or invalid one, it decodes only the counts."""

    def __init__(self, dialect: Dialect) -> None:
        super().__init__(dialect)
        self._text = b""
        self._counts: dict[str, object] = {}

    @property
    def may_be_no_events(self) -> bool:
        return bool(self._text)

    def feed(self, data: bytes, end: bool) -> bytes:
        self._text += data
        if self._dialect.stores_answers and not (end or self.answer.id or self.has_content):
            self._find_id()
        if end:
            self._read_whole()
        elif len(self._text) > MAX_DOCUMENT_BYTES:
            self._find_counts()
            self._text, self.has_content = self._text[-MAX_COUNTS_BYTES:], True
        return data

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


def reader_for(
    dialect: Dialect,
    fields: dict[bytes, bytes],
    event_reader: Callable[[Dialect, LineSplitter], Reader] = EventReader,
) -> Reader:
    """Chooses a reader by an answer's headers."""
    media_type = fields.get(b"content-type", b"").partition(b";")[0].strip().lower()
    splitter = _SPLITTERS.get(media_type)
    if fields.get(b"content-encoding", b"identity") != b"identity":
        return Reader(dialect, is_stream=splitter is not None)
    if splitter:
        return event_reader(dialect, splitter())
    return DocumentReader(dialect) if media_type.endswith(b"json") else Reader(dialect)


def error_in(payload: bytes) -> object:
    try:
        document = msgspec.json.decode(payload, type=dict[str, object])
    except UNDECODABLE:
        return payload.decode(errors="replace")
    return document.get("error", document)
