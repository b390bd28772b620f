"""Requests and heads, whichever version of HTTP carries them. Header names are lower case."""

from __future__ import annotations

import re
from collections.abc import Container
from typing import Final, cast

import msgspec
from librt.strings import BytesWriter

Headers = list[tuple[bytes, bytes]]

HOP_BY_HOP: Final = frozenset(
    [
        b"connection",
        b"http2-settings",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"trailer",
        b"transfer-encoding",
        b"upgrade",
    ]
)
NOT_FORWARDED: Final = HOP_BY_HOP | {b"host", b"content-length", b"expect", b"x-request-id"}
BUSY: Final = (429, 503, 529)  # With these a server says that it has no room, and has done no work.
EVENT_STREAM: Final = b"text/event-stream"
CHUNKED: Final = (b"transfer-encoding", b"chunked")
UPGRADE: Final = (b"connection", b"upgrade"), (b"upgrade", b"websocket")
_ABSOLUTE_FORM: Final = re.compile(rb"[A-Za-z][A-Za-z0-9+.-]*://[^/?]*/?")
# These turn each byte that a name or a value may not have into a zero.
_NAME_BYTES: Final = re.sub(rb"[^!#$%&'*+.^_`|~0-9a-z-]", b"\0", bytes(range(256)))
_VALUE_BYTES: Final = re.sub(rb"[\x00-\x08\x0a-\x1f\x7f]", b"\0", bytes(range(256)))
MAX_KEPT_NAMES: Final = 1024
MAX_KEPT_NAME_BYTES: Final = 64
_lower_names: Final[dict[bytes, bytes]] = {}
_FRAMING: Final = (b"content-length", b"content-type")


class Request:
    """A request's head."""

    def __init__(
        self,
        method: bytes,
        target: bytes,
        headers: Headers,
        fields: dict[bytes, bytes],
        length: int | None,
        peer: str = "",
        is_websocket: bool = False,
    ) -> None:
        self.method = method
        self.target = target  # The path and the query, as they came.
        self.headers = headers  # Those to pass on to the replica.
        self.fields = fields  # The last value of every header that came.
        self.length = length  # The body's. None if only its end will tell.
        self.peer = peer  # The client's address.
        self.is_websocket = is_websocket  # Its body is then all that the client sends after the head.

    def with_target(self, target: bytes) -> Request:
        return Request(
            self.method, target, self.headers, self.fields, self.length, self.peer, self.is_websocket
        )

    @property
    def path(self) -> bytes:
        return self.target.partition(b"?")[0]

    @property
    def reads(self) -> bool:
        return self.method in (b"GET", b"HEAD")

    @property
    def asks_options(self) -> bool:
        return self.method == b"OPTIONS" and self.length == 0

    @property
    def is_preflight(self) -> bool:
        """Whether a browser asks if its page may make a request. It sends no credentials with that."""
        return self.asks_options and b"access-control-request-method" in self.fields

    @property
    def expects_continue(self) -> bool:
        return self.fields.get(b"expect", b"").lower() == b"100-continue"


class Head:
    """An answer's status and end-to-end headers."""

    def __init__(self, status: int, headers: Headers, sized: bool = True) -> None:
        self.status = status
        self.headers = headers
        self.sized = sized  # It has a content-length, or no body.


def whole_answer(status: int, content_type: bytes, body: bytes) -> tuple[Head, bytes]:
    return Head(status, [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]), body


def json_answer(document: object, status: int = 200) -> tuple[Head, bytes]:
    return whole_answer(status, b"application/json", msgspec.json.encode(document))


def is_under(path: str, prefix: str) -> bool:
    """Says whether the path starts with the prefix, in whole segments."""
    prefix = prefix.rstrip("/")
    return path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/")


def is_valid_header(name: bytes, value: bytes) -> bool:
    """Says whether a header can be written into an HTTP/1.1 head without ending a line."""
    return bool(name) and 0 not in name.translate(_NAME_BYTES) and 0 not in value.translate(_VALUE_BYTES)


def add_header(headers: Headers, fields: dict[bytes, bytes], name: bytes, value: bytes) -> None:
    """Adds a header as HTTP/1.1 has brought it. A name that is kept is neither lowered nor hashed again."""
    if (lower := _lower_names.get(name)) is None:
        lower = name.lower()
        if len(_lower_names) >= MAX_KEPT_NAMES:
            _lower_names.clear()
        if len(name) <= MAX_KEPT_NAME_BYTES:
            _lower_names[name] = lower
    fields[lower] = value = value.rstrip() if value and value[-1] <= ord(" ") else value
    headers.append((lower, value))


def head_bytes(headers: Headers) -> int:
    """Measures headers as HTTP/1.1 writes them."""
    return sum(len(name) + len(value) + 4 for name, value in headers)


def chunk(data: bytes, end: bool) -> bytes:
    framed = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return framed + b"0\r\n\r\n" if end else framed


def origin_form(target: bytes) -> bytes:
    """Drops the scheme and host, which clients send if they take capq for a forward proxy."""
    match = None if target.startswith(b"/") else _ABSOLUTE_FORM.match(target)
    return b"/" + target[match.end() :] if match else target


def end_to_end(headers: Headers, fields: dict[bytes, bytes], dropped: frozenset[bytes]) -> Headers:
    """Removes `dropped`, and the headers that `Connection` names. `fields` must be made of `headers`."""
    if b"connection" in fields:
        named = b",".join([value for name, value in headers if name == b"connection"]).lower()
        if named != b"keep-alive":
            dropped = dropped | {name for each in named.split(b",") if (name := each.strip()) not in _FRAMING}
    return without(headers, dropped)


def without(headers: Headers, names: Container[bytes]) -> Headers:
    pairs = cast("list[tuple[bytes, ...]]", headers)  # Compiled code would take each pair apart, and copy it.
    return cast(Headers, [pair for pair in pairs if pair[0] not in names])


def message(first_line: bytes, headers: Headers, body: bytes = b"") -> bytes:
    """Writes a request or an answer in HTTP/1.1."""
    head = BytesWriter()
    head.write(first_line)
    for name, value in headers:
        head.write(b"\r\n")
        head.write(name)
        head.write(b": ")
        head.write(value)
    head.write(b"\r\n\r\n")
    return head.getvalue() + body
