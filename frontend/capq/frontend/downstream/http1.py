"""A client connection. It speaks HTTP/1.1, unless it opens with the HTTP/2 preface."""

from __future__ import annotations

import asyncio
import math
import select
import socket
import struct
from functools import cache
from http import HTTPStatus
from time import monotonic
from typing import Final

from capq.apis import errors
from capq.apis.endpoints import endpoint_of
from capq.apis.errors import HttpError
from capq.apis.http import CHUNKED, UPGRADE, Head, Headers, chunk, message
from capq.frontend.downstream.connection import Connection, ServerState
from capq.frontend.downstream.http1_parser import Incoming, RequestParser
from capq.frontend.downstream.http2 import PREFACE, Http2Connection
from capq.frontend.downstream.interface import Downstream, RequestHandler
from capq.frontend.downstream.stamp import stamped

MAX_PIPELINED_BYTES: Final = 1 << 20
MAX_PIPELINED_REQUESTS: Final = 1000
LINGER_S: Final = 10.0

_PHRASES: Final = {status.value: status.phrase.encode() for status in HTTPStatus}
_CLOSE: Final = (b"connection", b"close")
_KEEP_ALIVE: Final = (b"connection", b"keep-alive")


class Http1Connection(Connection, Downstream):
    def __init__(self, server: ServerState) -> None:
        super().__init__(server)
        self._parser = RequestParser(server.settings.limits.head_size)
        self._opening: bytes | None = b""  # until it is clear that this is no HTTP/2
        self._incoming: Incoming | None = None  # the request being answered
        self._handler: RequestHandler | None = None
        self._error: HttpError | None = None  # to send after the answers that are owed
        self._head: Head | None = None  # until the first bytes of its body
        self._pipelined_bytes = 0
        self._is_chunked = self._keeps_alive = self._has_handed_end = False
        self._is_drained = False
        self._is_paused = self._is_closing = self._is_timing_head = False

    @property
    def is_busy(self) -> bool:
        has_unsent = self.transport in self._writes.pending or self.transport.get_write_buffer_size()
        return bool(self._incoming or has_unsent)

    def drain(self) -> None:
        self._is_drained = True
        if not self._incoming and not self._parser.in_head and self._opening is None:
            self.close()

    def check_timers(self, now: float) -> None:
        if self._is_paused and not self.transport.is_closing() and _has_hung_up(self.transport):
            self.transport.abort()
        elif self._incoming or self._is_closing or self.deadline < math.inf or self.stalled_since < math.inf:
            super().check_timers(now)
        else:
            self.deadline = now + self.server.settings.timeouts.keep_alive

    def deadline_passed(self) -> None:
        if self._parser.in_head and not self._is_closing:
            self._refuse(errors.timed_out("head", self.server.settings.timeouts.head))
        else:
            self.close()

    # asyncio.Protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._parser.peer = self.peer

    def data_received(self, data: bytes) -> None:
        """Reads on while a request is open, since a paused transport would not notice the client leave."""
        if self._is_closing:
            return
        if self._opening is not None:
            data, self._opening = self._opening + data, None
            if PREFACE.startswith(data[: len(PREFACE)]):
                self._await_preface(data)
                return
        if self._incoming and self._incoming.is_complete:
            self._pipelined_bytes += len(data)
            if self._pipelined_bytes > MAX_PIPELINED_BYTES:
                self.pause_upload()
        if not self._error:
            try:
                self._parser.feed(data)
            except HttpError as error:
                self._error = error
        if len(self._parser.requests) > MAX_PIPELINED_REQUESTS:
            self.pause_upload()
        self._advance()

    def connection_lost(self, error: Exception | None) -> None:
        self._is_closing = True
        self._parser.close()
        self.leave()
        if handler := self._handler:
            self._handler = None
            handler.client_gone()

    def pause_writing(self) -> None:
        self.stalled_since = monotonic()
        if self._handler:
            self._handler.client_slow(True)

    def resume_writing(self) -> None:
        if self.transport.is_closing():
            return
        self.stalled_since = math.inf
        if self._handler:
            self._handler.client_slow(False)
        else:
            self._advance()

    # Downstream

    def start(self, head: Head) -> None:
        self._head = head

    def data(self, data: bytes) -> None:
        if (incoming := self._incoming) is None or self._is_closing:
            return
        if self._head:
            self._writes.write_now(self.transport, self._with_head(self._head, data, False, incoming))
        elif data:
            self._writes.write_event(self.transport, chunk(data, False) if self._is_chunked else data)

    def end(self, data: bytes, trailers: Headers | None = None) -> None:
        if (incoming := self._incoming) is None or self._is_closing:
            return
        if self._head:
            data = self._with_head(self._head, data, True, incoming)
        elif self._is_chunked:
            data = chunk(data, True)
        self._writes.write(self.transport, data)
        self._incoming = self._handler = None
        if not self._keeps_alive or self._is_drained:
            self._close_gently(incoming.is_complete and not self._parser.requests)
            return
        if self._is_paused and len(self._parser.requests) < MAX_PIPELINED_REQUESTS:
            self.resume_upload()
        if self._parser.requests or self._parser.in_head or self._error:
            asyncio.get_running_loop().call_soon(self._advance)  # once this request's slot is released

    def abort(self) -> None:
        if self._incoming and self._incoming.is_http10 and not self.transport.is_closing():
            # To this client a close is the normal end of an answer, so it has to be a reset.
            sock = self.transport.get_extra_info("socket")
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._incoming = self._handler = None
        self._close_gently(True)

    def invite_body(self) -> None:
        if self._incoming and not self._incoming.is_http10:
            self.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def pause_upload(self) -> None:
        if not self._is_paused and not self.transport.is_closing():
            self._is_paused = True
            self.transport.pause_reading()

    def resume_upload(self) -> None:
        if self._is_paused and not self.transport.is_closing():
            self._is_paused = False
            self.transport.resume_reading()

    def _await_preface(self, data: bytes) -> None:
        if len(data) < len(PREFACE):
            self._opening = data
            self.deadline = min(self.deadline, monotonic() + self.server.settings.timeouts.head)
            return
        self._parser.close()
        self.leave()
        successor = Http2Connection(self.server)
        self.transport.set_protocol(successor.as_protocol())
        successor.connection_made(self.transport)
        successor.data_received(data)

    def _advance(self) -> None:
        """Hands what has been parsed to the handlers, one request at a time."""
        if (incoming := self._incoming) and self._handler:
            self._hand_over_body(incoming, self._handler)
        requests = self._parser.requests
        if requests and not self._incoming and not self._is_closing:  # Its answer's end starts the next.
            if self.stalled_since < math.inf:
                self.pause_upload()  # it sends requests, and reads no answers
                return
            self._start(requests.pop(0))
        if self._is_closing:
            return
        if not (self._incoming or requests):
            self._await_request()
        elif self._error and self._handler and self._incoming and not self._incoming.is_complete:
            self._handler.fail(self._error)

    def _start(self, incoming: Incoming) -> None:
        self._incoming, self._pipelined_bytes, self.deadline = incoming, 0, math.inf
        self._is_timing_head = False
        if self._is_paused and not self._parser.requests:
            self.resume_upload()
        data = b"".join(incoming.chunks)
        incoming.chunks.clear()
        handler = self._handler = self.server.open_handler(self, incoming.request)
        self._has_handed_end = incoming.is_complete
        if self.refusal:
            incoming.keep_alive = False
            handler.fail(self.refusal)
        elif self._error and not incoming.is_complete:
            handler.fail(self._error)
        else:
            handler.begin(data, incoming.is_complete)

    def _hand_over_body(self, incoming: Incoming, handler: RequestHandler) -> None:
        if incoming.chunks or (incoming.is_complete and not self._has_handed_end):
            data, self._has_handed_end = b"".join(incoming.chunks), incoming.is_complete
            incoming.chunks.clear()
            handler.client_data(data, incoming.is_complete)

    def _await_request(self) -> None:
        """Times the next head if it has begun. Until then, `check_timers` runs the keep-alive timer."""
        if self._error:
            self._refuse(self._error)
        elif self._parser.in_head and not self._is_timing_head and not self.refusal:
            self._is_timing_head, self.deadline = True, monotonic() + self.server.settings.timeouts.head

    def _with_head(self, head: Head, data: bytes, end: bool, incoming: Incoming) -> bytes:
        headers, self._head = stamped(head.headers), None
        data = b"" if incoming.request.method == b"HEAD" else data
        self._is_chunked = not (head.sized or incoming.is_http10)
        self._keeps_alive = (
            incoming.keep_alive
            and incoming.is_complete
            and (head.sized or self._is_chunked)
            and not self.server.closes_connections
        )
        if self._is_chunked:
            headers, data = [*headers, CHUNKED], chunk(data, end)
        if not self._keeps_alive:
            headers = [*headers, *UPGRADE] if head.status == 101 else [*headers, _CLOSE]
        elif incoming.is_http10:
            headers = [*headers, _KEEP_ALIVE]
        return message(_status_line(head.status), headers, data)

    def _refuse(self, error: HttpError) -> None:
        """Answers with an error that comes before there is a handler."""
        self.server.count_error(error.code)
        head, body = endpoint_of(self._parser.target, {}).dialect.error_answer(error)
        self.write(message(_status_line(head.status), [*stamped(head.headers), _CLOSE], body))
        self._close_gently(False)

    def _close_gently(self, has_read_all: bool) -> None:
        self._is_closing = True
        if has_read_all or self.transport.is_closing():
            self.close()
        else:
            self.resume_upload()
            self.linger(LINGER_S)


def _has_hung_up(transport: asyncio.Transport) -> bool:
    """Asks the kernel, since a paused transport does not notice by itself."""
    poll = select.poll()
    poll.register(transport.get_extra_info("socket").fileno(), getattr(select, "POLLRDHUP", select.POLLHUP))
    return bool(poll.poll(0))


@cache
def _status_line(status: int) -> bytes:
    return b"HTTP/1.1 %d %b" % (status, _PHRASES.get(status, b""))
