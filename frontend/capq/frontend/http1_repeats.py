"""Recognises a request's head that repeats the last one on its connection.

An SDK sends the same dozen headers each time, but for the Content-Length, and a callback for each header is
the largest single cost of a request. Only a head that httptools has accepted is ever recognised.
"""

from __future__ import annotations

import re

from capq.frontend.http import Request

LONGEST_HEAD_BYTES = 8 << 10
MOST_DIGITS = 15
_LENGTH = re.compile(rb"\r\ncontent-length: ?(\d+)\r\n")


class KnownHead:
    __slots__ = ("_after", "_before", "_fields", "_headers", "_method", "_peer", "_target")

    def __init__(self, before: bytes, after: bytes, request: Request) -> None:
        """`before` and `after` the digits of the length. An exchange may give `request` other headers."""
        self._before, self._after = before, after
        self._method, self._target, self._peer = request.method, request.target, request.peer
        self._headers, self._fields = request.headers, request.fields

    def repeat(self, data: bytes) -> tuple[Request, int] | None:
        """The request that `data` opens, and where its body starts."""
        if data.startswith(self._before):
            start = len(self._before)
            end = data.find(b"\r", start, start + MOST_DIGITS)
            if end > 0 and (digits := data[start:end]).isdigit() and data.startswith(self._after, end):
                request = Request(
                    self._method, self._target, self._headers, self._fields, int(digits), self._peer
                )
                return request, end + len(self._after)
        return None


def learn(data: bytes, request: Request) -> KnownHead | None:
    """`data` opens with the bytes from which `request` was parsed."""
    head = data[: data.find(b"\r\n\r\n", 0, LONGEST_HEAD_BYTES) + 4]
    is_whole = head.count(b"\n") == head.count(b"\r\n") == len(request.headers) + 2
    if is_whole and (length := _LENGTH.search(head.lower())) and int(length[1]) == request.length:
        return KnownHead(head[: length.start(1)], head[length.end(1) :], request)
    return None
