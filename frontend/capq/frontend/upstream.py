"""One HTTP/1.1 connection to a replica."""

from __future__ import annotations

import asyncio
import ssl
from typing import TYPE_CHECKING, Protocol, cast

import httptools

from capq.frontend.http import Headers

if TYPE_CHECKING:
    from capq.frontend.origins import Origin

MOST_HEAD_BYTES = 256 << 10
_NO_BODY = (204, 304)


class Listener(Protocol):
    def upstream_ready(self) -> None: ...

    def upstream_head(self, status: int, headers: Headers, fields: dict[bytes, bytes], sized: bool) -> None:
        """Always followed by `upstream_data`, unless the listener has closed the connection."""

    def upstream_data(self, data: bytes, end: bool) -> None:
        """All that came in one read. With `end`, the connection is no longer the listener's."""

    def upstream_lost(self, cause: str) -> None: ...

    def upstream_busy(self, busy: bool) -> None:
        """The replica has stopped reading the request, or reads again."""


class Upstream(asyncio.Protocol):
    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.listener: Listener | None = None
        self.is_connected = False
        self.is_reused = False
        self.has_answered = False  # any byte of this request's answer has come
        self.idle_since = 0.0
        self._transport: asyncio.Transport
        self._connecting: asyncio.Task[object] | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._is_head_request = self._is_sent = self._is_paused = False
        self._head_bytes = self._status = 0
        self._headers: Headers = []
        self._new_head: Headers | None = None
        self._chunks: list[bytes] = []
        self._ends_at_close = self._ended = self._keep_alive = False

    def connect(self) -> None:
        origin, loop = self.origin, asyncio.get_running_loop()
        # By host and port: cancelling a connect on a ready-made socket can close someone else's descriptor.
        self._connecting = loop.create_task(
            loop.create_connection(lambda: self, origin.host, origin.port, ssl=origin.tls)
        )
        self._connecting.add_done_callback(self._connect_ended)

    def begin(self, data: bytes, *, is_head_request: bool, is_whole: bool) -> None:
        self._is_head_request = is_head_request
        self.write(data, is_whole)

    def write(self, data: bytes, end: bool) -> None:
        self._is_sent = end
        if not self._transport.is_closing():  # else connection_lost is on its way
            self._transport.write(data)

    def pause_answer(self, paused: bool) -> None:
        if paused != self._is_paused and self.is_connected and not self._transport.is_closing():
            self._is_paused = paused
            (self._transport.pause_reading if paused else self._transport.resume_reading)()

    def close(self) -> None:
        """Closing the socket is what tells an engine to stop."""
        self.listener = None
        if self.is_connected:
            self._transport.abort()
        elif self._connecting:
            self._connecting.cancel()

    def _connect_ended(self, task: asyncio.Task[object]) -> None:
        self._connecting = None
        if not task.cancelled() and (error := task.exception()):
            self._lose(_connect_failure(error))

    def _lose(self, cause: str) -> None:
        listener = self.listener
        self.close()
        if listener:
            listener.upstream_lost(cause)

    # asyncio.Protocol

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport, self.is_connected = cast(asyncio.Transport, transport), True
        if self.listener:
            self.listener.upstream_ready()
        else:
            self.close()

    def data_received(self, data: bytes) -> None:
        listener = self.listener
        if listener is None:
            return self.close()  # an idle connection has nothing to say
        self.has_answered = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._keep_alive = False
            if not self._ended:
                return self._lose("it sent an answer that is not valid HTTP")
        if not self._status:
            self._head_bytes += len(data)
            return self._lose("its headers are too large") if self._head_bytes > MOST_HEAD_BYTES else None
        if self._new_head is not None and not self._deliver_head(listener, self._new_head):
            return None
        chunks, ended = self._chunks, self._ended
        data = b"".join(chunks)
        chunks.clear()
        if ended:
            self._end_request()
        return listener.upstream_data(data, ended)

    def connection_lost(self, error: Exception | None) -> None:
        self.origin.discard(self)
        if (listener := self.listener) and self._ends_at_close and error is None:
            self.listener = None
            listener.upstream_data(b"", True)
        else:
            self._lose("it closed the connection")
        del self._parser  # it refers to us, and the cycle would wait for the collector

    def pause_writing(self) -> None:
        if self.listener:
            self.listener.upstream_busy(True)

    def resume_writing(self) -> None:
        if self.listener:
            self.listener.upstream_busy(False)

    # httptools

    def on_message_begin(self) -> None:
        if self._ended:
            raise ValueError("a second answer")
        self._headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # else it is a trailer
            self._headers.append((name.lower(), value.rstrip()))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._status, self._new_head = status, self._headers
            self._ended = self._is_head_request

    def on_body(self, data: bytes) -> None:
        if not self._ended:
            self._chunks.append(data)

    def on_message_complete(self) -> None:
        if self._status:  # else it was an interim answer
            self._ended, self._keep_alive = True, self._parser.should_keep_alive()

    def _deliver_head(self, listener: Listener, headers: Headers) -> bool:
        self._new_head, fields = None, dict(headers)
        sized = b"content-length" in fields or self._is_head_request or self._status in _NO_BODY
        self._ends_at_close = not sized and b"chunked" not in fields.get(b"transfer-encoding", b"").lower()
        listener.upstream_head(self._status, headers, fields, sized)
        return self.listener is listener

    def _end_request(self) -> None:
        if not (self._keep_alive and self._is_sent) or self._transport.get_write_buffer_size():
            return self.close()
        if self._is_paused:
            self.pause_answer(False)
        self.listener, self.is_reused = None, True
        self.has_answered = self._ended = self._keep_alive = False
        self._status = self._head_bytes = 0
        return self.origin.put_back(self)


def _connect_failure(error: BaseException) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate was not accepted ({error.verify_message})"
    if isinstance(error, ConnectionRefusedError):
        return "it refused the connection"
    return f"connecting failed ({getattr(error, 'strerror', None) or type(error).__name__})"
