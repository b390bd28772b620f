"""Reads server-sent events as the HTML standard does, from bytes that may be cut anywhere."""

from __future__ import annotations

_BOM = b"\xef\xbb\xbf"


class EventReader:
    def __init__(self) -> None:
        self._line = bytearray()  # so far
        self._data = bytearray()  # the event's `data` lines so far, each with its newline
        self._ended_in_cr = False

    @property
    def held_bytes(self) -> int:
        return len(self._line) + len(self._data)

    def feed(self, chunk: bytes, end: bool) -> list[bytes]:
        """The data of each event that `chunk` completes. The end of the stream completes one too."""
        if chunk:
            is_rest_of_crlf = self._ended_in_cr and chunk.startswith(b"\n")
            chunk, self._ended_in_cr = chunk[is_rest_of_crlf:], chunk.endswith(b"\r")
        events = []
        for piece in (chunk + b"\r\r" if end else chunk).splitlines(keepends=True):
            self._line += piece
            if not piece.endswith((b"\r", b"\n")):
                break
            line, self._line = self._line.rstrip(b"\r\n").removeprefix(_BOM), bytearray()
            name, _, value = line.partition(b":")
            if name == b"data":
                self._data += value.removeprefix(b" ") + b"\n"
            elif not line and self._data:
                events.append(bytes(self._data[:-1]))
                self._data.clear()
        return events
