"""Turns a client's bytes into HTTP/1.1 requests, and refuses what could be read in two ways."""

from __future__ import annotations

import httptools

from capq.apis.errors import HttpError, malformed, over_limit
from capq.apis.http import (
    NOT_FORWARDED,
    Headers,
    Request,
    add_header,
    end_to_end,
    head_bytes,
    message,
    origin_form,
    without,
)


class Incoming:
    def __init__(self, request: Request, keep_alive: bool, is_http10: bool) -> None:
        self.request = request
        self.chunks: list[bytes] = []
        self.keep_alive = keep_alive
        self.is_http10 = is_http10
        self.is_complete = False


class RequestParser:
    __deletable__ = ("_parser",)

    def __init__(self, max_head_bytes: int) -> None:
        self.peer = ""
        self.requests: list[Incoming] = []
        self.in_head = False
        self.target = b""
        self._max_head_bytes = max_head_bytes
        self._parser = httptools.HttpRequestParser(self)
        self._headers: Headers = []
        self._fields: dict[bytes, bytes] = {}
        self._current: Incoming | None = None
        self._read_bytes = 0  # Of the reads that the head spans. Only if they are many is it measured.
        self._unparsed_bytes = 0  # since the last progress; httptools would buffer them without limit

    def close(self) -> None:
        del self._parser  # It refers to this object, and the cycle would wait for the garbage collector.

    def feed(self, data: bytes) -> None:
        """Adds to `requests`. Raises HttpError, and then keeps the requests before the bad one."""
        while data:
            if self._current and self._current.request.is_websocket:
                self._current.chunks.append(data)
                return
            self._unparsed_bytes += len(data)
            self._read_bytes = len(data) + (self._read_bytes if self.in_head else 0)
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                self._unparsed_bytes = 0
                data = (b"" if self._current else self._head_without_upgrade()) + data[upgrade.args[0] :]
                self._parser = httptools.HttpRequestParser(self)
            except httptools.HttpParserError as error:
                if isinstance(error.__context__, HttpError):
                    raise error.__context__ from None
                if self._current and self._current.is_complete and not self._current.keep_alive:
                    return  # whatever follows the last request is not read
                raise malformed(f"the request is not valid HTTP/1.1 ({error})") from None
        if self._unparsed_bytes > self._max_head_bytes:
            raise self._head_too_large()

    def _head_without_upgrade(self) -> bytes:
        """Rebuilds the head to parse it anew, since httptools skips the body after an upgrade offer."""
        parser = self._parser
        line = b"%b %b HTTP/%b" % (parser.get_method(), self.target, parser.get_http_version().encode())
        return message(line, without(self._headers, [b"upgrade"]))

    def _head_too_large(self) -> HttpError:
        return over_limit(
            431, "head_size", "the request's line and headers are too large", self._max_head_bytes
        )

    # httptools

    def on_message_begin(self) -> None:
        self.in_head, self.target, self._current = True, b"", None
        self._headers, self._fields = [], {}

    def on_url(self, piece: bytes) -> None:
        self.target += piece

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.in_head:  # Else it is a trailer.
            add_header(self._headers, self._fields, name, value)

    def on_headers_complete(self) -> None:
        parser, headers, target = self._parser, self._headers, self.target
        self.in_head, self._unparsed_bytes = False, 0
        if (
            self._read_bytes > self._max_head_bytes
            and head_bytes(headers) + len(target) > self._max_head_bytes
        ):
            raise self._head_too_large()
        method, version, fields = parser.get_method(), parser.get_http_version(), self._fields
        if not (target := origin_form(target)).startswith(b"/"):
            raise HttpError(501 if method == b"CONNECT" else 400, "bad_target", "the target must be a path")
        is_websocket = parser.should_upgrade()
        if is_websocket and (method != b"GET" or fields[b"upgrade"].lower() != b"websocket"):
            return
        if version != "1.1" or b"host" not in fields or len(fields) < len(headers):
            _check_unusual(version, headers)
        length: int | None = int(fields.get(b"content-length", 0))
        if b"transfer-encoding" in fields:
            length = None
            if version != "1.1" or fields[b"transfer-encoding"].lower() != b"chunked":
                raise malformed("the only Transfer-Encoding taken is `chunked`, in HTTP/1.1")
        if is_websocket and length != 0:
            raise malformed("a WebSocket request cannot have a body")
        headers, length = end_to_end(headers, fields, NOT_FORWARDED), None if is_websocket else length
        request = Request(method, target, headers, fields, length, self.peer, is_websocket)
        self._current = Incoming(request, parser.should_keep_alive(), version == "1.0")
        self.requests.append(self._current)

    def on_body(self, data: bytes) -> None:
        self._unparsed_bytes = 0
        if self._current:
            self._current.chunks.append(data)

    def on_message_complete(self) -> None:
        self._unparsed_bytes = 0
        if self._current and not self._current.request.is_websocket:
            self._current.is_complete = True


def _check_unusual(version: str, headers: Headers) -> None:
    names = [name for name, _ in headers]
    if version not in ("1.0", "1.1"):
        raise HttpError(505, "bad_version", f"HTTP/{version} is not supported here")
    if names.count(b"host") > 1 or (version == "1.1" and b"host" not in names):
        raise malformed("the request must have one Host header")
    if names.count(b"transfer-encoding") > 1:
        raise malformed("the request has more than one Transfer-Encoding")
