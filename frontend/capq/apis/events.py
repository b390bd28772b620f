"""Splits a stream into events. The bytes may be cut anywhere."""

from __future__ import annotations

import re
from typing import Final

_BYTE_ORDER_MARK: Final = b"\xef\xbb\xbf"
_BLANK_LINE: Final = re.compile(rb"\n\n")
# Data that stops after CR LF CR has no blank line yet, since that line's LF may follow.
_ANY_BLANK_LINE: Final = re.compile(rb"(?:\r\n|\n|\r(?!\n)){2}(?!(?<=\r\n\r)\Z)")
_LINE_END: Final = re.compile(rb"\n")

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
        blocks = [*self.split(data), self.take_unfinished()] if end else self.split(data)
        return list(filter(None, map(self.parse, blocks)))

    def split(self, data: bytes) -> list[bytes]:
        """Returns the bytes of each event that `data` completes, and of the blank lines between events."""
        unfinished, blocks, start = self.unfinished, [], 0
        searched = max(0, len(unfinished) - 3)  # A huge event must not be searched anew for each read.
        if unfinished:
            unfinished += data
            if not self._ends(unfinished, searched).search(unfinished, searched):
                return []
            data = self.take_unfinished()
        for match in self._ends(data, searched).finditer(data, searched):
            blocks.append(data[start : match.end()])
            start = match.end()
        if start < len(data):
            unfinished += data[start:].lstrip(b"\r\n")
            if blank := data[start : len(data) - len(unfinished)]:
                blocks.append(blank)
        return blocks

    def take_unfinished(self) -> bytes:
        data = bytes(self.unfinished)
        self.unfinished.clear()
        return data

    def parse(self, block: bytes) -> RawEvent | None:
        """Parses what `split` gave. It gives None for what is no event, such as a comment."""
        return (b"", block) if block.strip() else None

    def _ends(self, data: bytes | bytearray, start: int) -> re.Pattern[bytes]:
        return _LINE_END


class SseSplitter(LineSplitter):
    """Splits server-sent events as the HTML standard does."""

    separator = b"\n\n"

    def parse(self, block: bytes) -> RawEvent | None:
        lines = block.rstrip(b"\r\n").splitlines()
        if len(lines) == 1 and block.startswith(b"data: "):  # Nearly every event is like this.
            return b"", lines[0][6:]
        name, values = b"", []
        for line in lines:
            field, _, value = line.removeprefix(_BYTE_ORDER_MARK).partition(b":")
            if field == b"event":
                name = value.strip()
            elif field == b"data":
                values.append(value.removeprefix(b" "))
            elif field == b"error":  # Older builds of llama.cpp send their errors so.
                name, values = field, [value.strip()]
        return (name, b"\n".join(values)) if values else None

    def _ends(self, data: bytes | bytearray, start: int) -> re.Pattern[bytes]:
        return _BLANK_LINE if data.find(b"\r", start) < 0 else _ANY_BLANK_LINE
