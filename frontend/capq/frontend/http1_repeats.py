"""Recognises a request's head that repeats the last one on its connection.

An SDK sends the same dozen headers each time, but for the Content-Length, and a callback for each header is
the largest single cost of a request. Only a head that httptools has accepted is ever recognised.
"""

from __future__ import annotations

import re

from msgspec import Struct

from capq.frontend.http import Headers, Request

LONGEST_HEAD_BYTES = 8 << 10
MOST_DIGITS = 15
_LENGTH = re.compile(rb"\r\ncontent-length: ?(\d+)\r\n")


class KnownHead(Struct, gc=False):
    before: bytes  # the head up to the digits of its length
    after: bytes  # and from them on
    method: bytes
    target: bytes
    headers: Headers  # an exchange may give its request others
    fields: dict[bytes, bytes]
    peer: str

    def repeat(self, data: bytes) -> tuple[Request, bytes, int] | None:
        """If `data` is one request or its start: that request, its body so far, and how much is to come."""
        head, after, body = data.partition(self.after)
        digits = head.removeprefix(self.before)
        if not (after and digits.isdigit() and digits != head and len(digits) <= MOST_DIGITS):
            return None
        length = int(digits)
        if len(body) > length:
            return None
        request = Request(self.method, self.target, self.headers, self.fields, length, self.peer)
        return request, body, length - len(body)


def learn(data: bytes, request: Request, header_count: int) -> KnownHead | None:
    """`data` opens with the bytes from which `request` was parsed."""
    head = data[: data.find(b"\r\n\r\n", 0, LONGEST_HEAD_BYTES) + 4]
    is_whole = head.count(b"\n") == head.count(b"\r\n") == header_count + 2
    if is_whole and (length := _LENGTH.search(head.lower())) and int(length[1]) == request.length:
        around = head[: length.start(1)], head[length.end(1) :]
        return KnownHead(
            *around, request.method, request.target, request.headers, request.fields, request.peer
        )
    return None
