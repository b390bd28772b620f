"""Keeps a stream at a point from which another replica can go on.

The client gets whole events only. What follows the text, such as a finish reason or an error, is withheld
until the stream's last event shows that the answer is whole.
"""

from __future__ import annotations

import re

from capq.apis import events
from capq.apis.dialect import Answer, Dialect, Transcript
from capq.apis.http import Head, Headers
from capq.apis.readers import MAX_EVENT_BYTES, EventReader
from capq.frontend.downstream.interface import Downstream
from capq.frontend.filters.filter import Filter


class Gate(Filter):
    def __init__(
        self, client: Downstream, dialect: Dialect, closing: re.Pattern[bytes], transcript: Transcript
    ) -> None:
        super().__init__(client)
        self.opening = b""  # The stream up to its first text.
        self.is_complete = False  # The client has its last event.
        self._dialect = dialect
        self._may_close = closing.search
        self._transcript = transcript
        self._is_clear = False  # Nothing is held, so events that can only be text go straight through.
        self._is_open = False  # It holds nothing back any more.
        self._unfinished = b""
        self._withheld = b""
        self._has_failed = False

    def send_event(self, data: bytes) -> None:
        """Passes on whole events that can only be text. The searches only rule out; decoded events decide."""
        if self._is_open or (
            self._is_clear and data[-2:] == b"\n\n" and data.find(b"error") < 0 and not self._may_close(data)
        ):
            self._client.send_event(data)
        else:
            self.send(None, data, False)

    def send(self, head: Head | None, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        if head:
            self._read_head(head, data)
        if not self._is_open:
            data, end = self._sift(data, end)
        if head or data or end:
            self._client.send(head, data, end, trailers)

    @property
    def passes_whole_events(self) -> bool:
        return not self._is_open

    @property
    def withholds_error(self) -> bool:
        return self._has_failed and bool(self._withheld)

    def take_withheld(self) -> bytes:
        """Lets go of what is withheld. Returns that if it is how the replica itself ended the stream."""
        withheld, self._withheld = self._withheld, b""
        return withheld if self._has_failed else b""

    def _read_head(self, head: Head, data: bytes) -> None:
        fields = dict(head.headers)
        is_events = fields.get(b"content-type", b"").startswith(b"text/event-stream")
        if head.status != 200 or head.sized or not is_events or b"content-encoding" in fields:
            self._open("its answer is no plain stream of events")
        self.opening = b"" if self._is_open else data

    def _open(self, obstacle: str) -> None:
        self._is_open = True
        self._transcript.spoil(obstacle)

    def _sift(self, data: bytes, end: bool) -> tuple[bytes, bool]:
        whole, self._unfinished = events.split_whole(self._unfinished + data)
        passed = b""
        for event in whole:
            answer = self._judge(event)
            self._has_failed |= bool(answer.error_status)
            self.is_complete |= answer.has_ended and not (answer.is_closing or self._has_failed)
            goes_on = answer.content_events > 1 and not (answer.is_closing or self._has_failed)
            if self.is_complete or goes_on or not (self._withheld or answer.is_closing or self._has_failed):
                passed, self._withheld = passed + self._withheld + event, b""
            else:
                self._withheld += event
        if len(self._withheld) + len(self._unfinished) > MAX_EVENT_BYTES:
            self._open("one of its events is too large")
        if end and not (self.is_complete or self._is_open):
            last = self._judge(self._unfinished)
            self.is_complete = last.has_ended and not (
                last.is_closing or last.error_status or self._has_failed
            )
            if not self.is_complete and (self._withheld or last.error_status or last.has_ended):
                self._has_failed, self._withheld = True, self._withheld + self._unfinished
        if self._is_open or (end and not self._has_failed):
            passed, self._withheld, self._unfinished = passed + self._withheld + self._unfinished, b"", b""
        self._is_clear = not (self._withheld or self._unfinished or self._has_failed)
        return passed, end and not self._withheld

    def _judge(self, event: bytes) -> Answer:
        """Reads one event as the next of an answer that has had one with content."""
        reader = EventReader(self._dialect, events.SseSplitter())
        reader.answer.content_events = 1
        reader.feed(event, True)
        return reader.answer
