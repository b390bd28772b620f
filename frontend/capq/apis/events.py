"""Splits a stream into events. The bytes may be cut anywhere."""

from __future__ import annotations

import re
from itertools import pairwise

_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
_BLANK_LINE = re.compile(rb"\n\n|\r\n\r\n|\r\r")

RawEvent = tuple[bytes, bytes]
"""An event's name, which is empty if it has none, and its data."""


class LineSplitter:
    """Splits a stream that has one event on each line."""

    separator = b"\n"

    def __init__(self) -> None:
        self.unfinished = bytearray()
        """The start of an event whose end has not come."""

    def feed(self, data: bytes, end: bool = False) -> list[RawEvent]:
        """Returns the events that `data` completes. The end of the stream completes one too."""
        return [(b"", line) for line in self._split(data, end) if line.strip()]

    def _split(self, data: bytes, end: bool) -> list[bytes]:
        separator, unfinished = self.separator, self.unfinished
        if end:
            data += separator
        if unfinished:
            searched = len(unfinished) - 1
            unfinished += data
            if unfinished.find(separator, searched) < 0:  # A huge event must not be copied for each read.
                return []
            data = bytes(unfinished)
        *whole, rest = data.split(separator)
        unfinished[:] = rest.lstrip(b"\n")
        return whole


class SseSplitter(LineSplitter):
    """Splits server-sent events as the HTML standard does."""

    separator = b"\n\n"
    _ended_in_cr = False

    def feed(self, data: bytes, end: bool = False) -> list[RawEvent]:
        if data and (self._ended_in_cr or data.find(b"\r") >= 0):
            is_rest_of_crlf = self._ended_in_cr and data.startswith(b"\n")
            self._ended_in_cr = data.endswith(b"\r")
            data = data[is_rest_of_crlf:].replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        events = []
        for block in self._split(data, end):
            if block.startswith(b"data: ") and block.find(b"\n") < 0:  # Nearly every event is like this.
                events.append((b"", block[6:]))
            elif event := _parse(block):
                events.append(event)
        return events


def _parse(block: bytes) -> RawEvent | None:
    name, lines = b"", []
    for line in block.removeprefix(_BYTE_ORDER_MARK).split(b"\n"):
        field, _, value = line.partition(b":")
        if field == b"event":
            name = value.strip()
        elif field == b"data":
            lines.append(value.removeprefix(b" "))
        elif field == b"error":  # Older builds of llama.cpp send their errors so.
            name, lines = field, [value.strip()]
    return (name, b"\n".join(lines)) if lines else None


def split_whole(data: bytes) -> tuple[list[bytes], bytes]:
    """Splits server-sent events without changing a byte. Gives the whole ones, and the start of the next."""
    ends = [0, *(match.end() for match in _BLANK_LINE.finditer(data))]
    return [data[start:end] for start, end in pairwise(ends)], data[ends[-1] :]


def parse_whole(event: bytes) -> RawEvent | None:
    """Parses one of those. Gives None for a comment."""
    return _parse(event.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
