"""The few shapes that HTTP/1.1, HTTP/2 and the exchange share. Header names are lower case."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Set
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

if TYPE_CHECKING:
    from capq.frontend.errors import HttpError

Headers = list[tuple[bytes, bytes]]

HOP_BY_HOP = frozenset(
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
FOR_US = HOP_BY_HOP | {b"host", b"content-length", b"expect"}  # of a request's headers
CHUNKED = (b"transfer-encoding", b"chunked")
UPGRADE = (b"connection", b"upgrade"), (b"upgrade", b"websocket")
_ABSOLUTE_FORM = re.compile(rb"[A-Za-z][A-Za-z0-9+.-]*://[^/?]*/?")
_NAME = re.compile(rb"[!#$%&'*+.^_`|~0-9a-z-]+")
_BAD_VALUE = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_name_and_value = b": ".join
_FRAMING = (b"content-length", b"content-type")


class Request(Struct, gc=False):
    method: bytes
    target: bytes  # path and query, as they came
    headers: Headers  # those to pass on. Replaced, never changed: requests may share them
    fields: dict[bytes, bytes]  # the last value of every header. `length` overrules their own
    length: int | None  # of the body; None if only its end will tell
    peer: str = ""  # the client's address
    is_websocket: bool = False  # then its body is all that the client sends after the head


class Head(Struct, gc=False):
    """An answer's status and end-to-end headers."""

    status: int
    headers: Headers
    sized: bool = True  # it has a content-length, or no body


class Downstream(Protocol):
    """The client's side of one exchange. Every call is harmless once the client has gone."""

    def send(self, head: Head | None, data: bytes, end: bool, trailers: Headers | None = None) -> None:
        """Only gRPC has trailers, so only HTTP/2 sends them."""

    def abort(self) -> None:
        """Ends the answer so that no client can take it for complete."""

    def invite_body(self) -> None:
        """Answers `Expect: 100-continue`."""

    def pause_upload(self) -> None: ...

    def resume_upload(self) -> None: ...


class ClientSide(Protocol):
    """What a client connection tells of a request. An `Exchange` takes it, or an adapter around one."""

    def start(self, data: bytes, end: bool) -> None: ...

    def client_data(self, data: bytes, end: bool) -> None: ...

    def client_gone(self) -> None: ...

    def client_slow(self, slow: bool) -> None: ...

    def fail(self, error: HttpError) -> None: ...


Opener = Callable[[Downstream, Request], ClientSide]


def is_valid_header(name: bytes, value: bytes) -> bool:
    """Whether it can be written into an HTTP/1.1 head without ending a line."""
    return bool(_NAME.fullmatch(name)) and not _BAD_VALUE.search(value)


def chunk(data: bytes, end: bool) -> bytes:
    framed = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    return framed + b"0\r\n\r\n" if end else framed


def origin_form(target: bytes) -> bytes:
    """Clients that take us for a proxy send a whole URL."""
    match = _ABSOLUTE_FORM.match(target)
    return b"/" + target[match.end() :] if match else target


def end_to_end(headers: Headers, fields: dict[bytes, bytes], dropped: Set[bytes]) -> Headers:
    """Without `dropped`, and without the headers that `Connection` names."""
    if b"connection" in fields:
        named = b",".join([value for name, value in headers if name == b"connection"]).lower()
        if named != b"keep-alive":
            dropped = dropped | {name for each in named.split(b",") if (name := each.strip()) not in _FRAMING}
    return without(headers, dropped)


def without(headers: Headers, names: Container[bytes]) -> Headers:
    return [header for header in headers if header[0] not in names]


def message(first_line: bytes, headers: Headers, body: bytes = b"") -> bytes:
    """In HTTP/1.1."""
    return b"\r\n".join([first_line, *map(_name_and_value, headers), b"", body])
