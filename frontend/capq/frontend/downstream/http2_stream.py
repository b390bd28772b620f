"""One request on an HTTP/2 connection: its checks, and flow control in both directions."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from time import monotonic
from typing import Final, Protocol

from h2.errors import ErrorCodes
from h2.exceptions import H2Error

from capq.apis.errors import HttpError, malformed, over_limit
from capq.apis.http import (
    NOT_FORWARDED,
    Head,
    Headers,
    Request,
    end_to_end,
    head_bytes,
    is_valid_header,
    origin_form,
)
from capq.frontend.downstream.connection import ServerState
from capq.frontend.downstream.interface import Downstream, RequestHandler
from capq.frontend.downstream.stamp import stamped
from capq.net.http2_machine import Machine

# What follows is written into an HTTP/1.1 request, so nothing here may be able to end a line.
_METHOD: Final = re.compile(rb"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_TARGET: Final = re.compile(rb"/[^\x00-\x20\x7f]*")
_PSEUDO: Final = (b":method", b":path", b":scheme", b":authority")


class Carrier(Protocol):
    """What a stream needs of the connection that carries it."""

    machine: Machine
    server: ServerState
    peer: str
    refusal: HttpError | None
    stalled_since: float

    def send_event(self, stream_id: int, data: bytes) -> bool: ...

    def flush_soon(self) -> None: ...

    def forget(self, stream_id: int) -> None: ...


class Http2Stream(Downstream):
    def __init__(self, connection: Carrier, stream_id: int, headers: Headers) -> None:
        self.is_uploaded = False
        self.stalled_since = math.inf  # when it last made progress, while it has bytes that it cannot send
        self._connection = connection
        self._machine = connection.machine
        self._server = connection.server
        self._id = stream_id
        self._request, self._error = _request(headers, self._server.settings.limits.head_size)
        self._error = self._error or connection.refusal
        self._request.peer = connection.peer
        self._handler: RequestHandler | None = None
        self._chunks: list[bytes] = []
        self._received_bytes = self._unacknowledged_bytes = 0
        self._head: Headers | None = None  # until the first bytes of its body
        self._unsent = bytearray()
        self._trailers: Headers | None = None
        self._ending: ErrorCodes | None = None  # how it ends once all is sent
        self._has_handed_end = self._is_paused = self._is_closed = False

    def received(self, data: bytes, flow_controlled_length: int) -> None:
        self._chunks.append(data)
        self._received_bytes += len(data)
        self._unacknowledged_bytes += flow_controlled_length

    def advance(self) -> None:
        """Acts on the events of one read."""
        if self._unsent:
            self.pump()
        if self._is_closed or self._has_handed_end:
            return
        data, end = b"".join(self._chunks), self.is_uploaded
        self._chunks, self._has_handed_end = [], end
        if end and self._request.length not in (None, self._received_bytes):
            self._error = malformed("the body does not match its Content-Length")
        is_new = self._handler is None
        if is_new and end and not data:
            self._request.length = 0  # Browsers send no Content-Length with a preflight.
        handler = self._handler = self._handler or self._server.open_handler(self, self._request)
        if self._error:
            handler.fail(self._error)
        elif is_new:
            handler.begin(data, end)
        elif data or end:
            handler.client_data(data, end)
        self._acknowledge()

    def pump(self) -> None:
        """Sends what the client's windows and its socket take."""
        if self._is_closed:
            return
        machine, unsent = self._machine, self._unsent
        was_stalled, before = self.stalled_since < math.inf, len(unsent)
        try:
            if not unsent or self._connection.stalled_since == math.inf:
                is_last = self._ending is ErrorCodes.NO_ERROR and not self._trailers
                machine.send_within_window(self._id, unsent, end=is_last)
            if not unsent and self._trailers:
                machine.send_headers(self._id, self._trailers, end_stream=True)
        except H2Error:
            self.drop()
            return
        self._connection.flush_soon()
        if not unsent and self._ending is not None:
            self._end(self._ending)
        elif not unsent:
            self.stalled_since = math.inf
        elif len(unsent) < before or not was_stalled:
            self.stalled_since = monotonic()
        if self._handler and was_stalled != bool(unsent):
            self._handler.client_slow(bool(unsent))

    def reset(self, code: ErrorCodes) -> None:
        with suppress(H2Error):
            self._machine.reset_stream(self._id, code)
        self.drop()

    def drop(self) -> None:
        handler, self._handler, self._is_closed = self._handler, None, True
        self._connection.forget(self._id)
        if handler:
            handler.client_gone()

    def _end(self, code: ErrorCodes) -> None:
        self._handler = None
        if code is ErrorCodes.NO_ERROR and self.is_uploaded:
            self.drop()
        else:
            self.reset(code)  # with NO_ERROR it only asks the client to stop its upload

    def _acknowledge(self) -> None:
        if self._unacknowledged_bytes > self._server.settings.limits.stream_window // 4 and not (
            self._is_paused or self.is_uploaded
        ):
            with suppress(H2Error, KeyError):
                self._machine.increment_flow_control_window(self._unacknowledged_bytes, self._id)
            self._unacknowledged_bytes = 0
            self._connection.flush_soon()

    # Downstream

    def start(self, head: Head) -> None:
        self._head = [(b":status", b"%d" % head.status), *stamped(head.headers)]

    def data(self, data: bytes) -> None:
        is_held_up = self._head or self._unsent or self._is_closed or self._request.method == b"HEAD"
        if is_held_up or (data and not self._connection.send_event(self._id, data)):
            self._send(data)

    def end(self, data: bytes, trailers: Headers | None = None) -> None:
        if self._head and not data and not trailers:
            trailers, self._head = self._head, None  # gRPC needs an answer without messages to be one block
        self._ending, self._trailers = ErrorCodes.NO_ERROR, trailers
        self._send(data)

    def _send(self, data: bytes) -> None:
        if head := self._head:
            self._head = None
            self._send_headers(head)
        if not self._is_closed:
            self._unsent += b"" if self._request.method == b"HEAD" else data
            self.pump()

    def abort(self) -> None:
        self._ending = ErrorCodes.INTERNAL_ERROR
        self.pump()

    def invite_body(self) -> None:
        self._send_headers([(b":status", b"100")])
        self._connection.flush_soon()

    def pause_upload(self) -> None:
        self._is_paused = True

    def resume_upload(self) -> None:
        self._is_paused = False
        self._acknowledge()

    def _send_headers(self, headers: Headers) -> None:
        if not self._is_closed:
            try:
                self._machine.send_headers(self._id, headers)
            except H2Error:
                self.drop()


def _request(block: Headers, max_head_bytes: int) -> tuple[Request, HttpError | None]:
    """Checks a block of headers. A bad one still makes a request, so that its error has the right dialect."""
    pseudo: dict[bytes, bytes] = {}
    fields: dict[bytes, bytes] = {}
    headers: Headers = []
    lengths: set[bytes] = set()
    for name, value in block:
        if name.startswith(b":") and name in _PSEUDO:
            pseudo[name] = value
            continue
        is_padded = value and (value[0] <= ord(" ") or value[-1] <= ord(" "))
        fields[name] = value = value.strip(b" \t") if is_padded else value
        headers.append((name, value))
        if name == b"content-length":
            lengths.add(value)
    method, target = pseudo.get(b":method", b""), origin_form(pseudo.get(b":path", b""))
    error = None
    if head_bytes(block) > max_head_bytes:
        error = over_limit(431, "head_size", "the request's headers are too large", max_head_bytes)
    elif len(pseudo) + len(headers) < len(block) or not (
        _METHOD.fullmatch(method) and _TARGET.fullmatch(target)
    ):
        error = malformed("the request needs one valid :method and :path")
    elif not all(is_valid_header(name, value) for name, value in headers):
        error = malformed("the request has a header that is not valid")
    elif b"transfer-encoding" in fields or len(lengths) > 1 or not all(_is_length(each) for each in lengths):
        error = malformed("the length of the request's body is ambiguous")
    elif method == b"CONNECT":
        error = HttpError(501, "bad_target", "CONNECT is not supported")
    length = int(lengths.pop()) if lengths and not error else None
    return Request(method, target, end_to_end(headers, fields, NOT_FORWARDED), fields, length), error


def _is_length(value: bytes) -> bool:
    return value.isdigit() and len(value) < 20
