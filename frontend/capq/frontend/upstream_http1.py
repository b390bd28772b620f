"""HTTP/1.1 to a replica, and the WebSocket that it may turn into."""

from __future__ import annotations

from typing import TYPE_CHECKING

import httptools

from capq.frontend.http import Headers, chunk, header_lines
from capq.frontend.upstream import Listener, Outgoing, Upstream

if TYPE_CHECKING:
    from capq.frontend.origins import Origin

MOST_HEAD_BYTES = 256 << 10
_NO_BODY = (204, 304)


class Http1Upstream(Upstream):
    def __init__(self, origin: Origin) -> None:
        super().__init__(origin)
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append  # for httptools, with no Python call for each event
        self._parser = httptools.HttpResponseParser(self)
        self._is_head_request = self._is_chunked = self._is_sent = self._is_paused = False
        self._before_switch: list[bytes] | None = None  # a WebSocket's bytes, until the replica agrees to it
        self._has_switched = False
        self._head_bytes = self._status = 0
        self._headers: Headers = []
        self._is_head_new = False
        self._ends_at_close = self._ended = self._keep_alive = False

    def begin(self, outgoing: Outgoing, data: bytes, end: bool) -> None:
        request, length, origin = outgoing.request, outgoing.length, self.origin
        self._is_head_request = request.method == b"HEAD"
        self._is_chunked = length is None and not request.is_websocket
        prefix, lines = origin.target_prefix, origin.own_lines
        if request.is_websocket:
            prefix, lines = origin.address.base_path, header_lines(origin.own_headers)  # a proxy only tunnels
            lines += b"host: %b\r\nconnection: upgrade\r\nupgrade: websocket\r\n" % origin.address.authority
        elif length is None:
            lines += b"transfer-encoding: chunked\r\n"
        elif length or request.method not in (b"GET", b"HEAD") or b"content-length" in request.fields:
            lines += b"content-length: %d\r\n" % length
        if request.is_websocket:
            self._before_switch, data = [data], b""
        elif self._is_chunked:
            data = chunk(data, end)
        self._is_sent = end
        theirs = header_lines(origin.forwarded(request) + outgoing.extra_headers)
        pieces = request.method, b" ", prefix, request.target, b" HTTP/1.1\r\n", lines, theirs, b"\r\n", data
        origin.writes.soon(self.transport, b"".join(pieces))

    def write(self, data: bytes, end: bool) -> None:
        self._is_sent = end
        if self._before_switch is not None:  # if it does not switch, it would read these as a request
            self._before_switch.append(data)
            if data:
                self.pause_writing()
        else:
            self._send(chunk(data, end) if self._is_chunked else data)

    def pause_answer(self, paused: bool) -> None:
        if paused != self._is_paused and self.is_connected and not self.transport.is_closing():
            self._is_paused = paused
            (self.transport.pause_reading if paused else self.transport.resume_reading)()

    # asyncio.Protocol

    def data_received(self, data: bytes) -> None:
        listener = self.listener
        if listener is None:
            return self.close()  # an idle connection has nothing to say
        if self._has_switched:
            return listener.upstream_data(data, False)
        self.has_answered = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._keep_alive = False
            if isinstance(error, httptools.HttpParserUpgrade) and self._before_switch is not None:
                return self._switch(listener, b"".join(self._before_switch), data[error.args[0] :])
            if not self._ended:
                return self._lose("it sent an answer that is not valid HTTP")
        if not self._status:
            self._head_bytes += len(data)
            return self._lose("its headers are too large") if self._head_bytes > MOST_HEAD_BYTES else None
        if self._is_head_new and not self._deliver_head(listener):
            return None
        chunks, ended = self._chunks, self._ended
        data = b"" if self._is_head_request else b"".join(chunks)
        chunks.clear()
        if ended:
            self._end_request()
        return listener.upstream_data(data, ended)

    def connection_lost(self, error: Exception | None) -> None:
        if (listener := self.listener) and self._ends_at_close and error is None:
            self.listener = None
            listener.upstream_data(b"", True)
        super().connection_lost(error)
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
            self._status, self._is_head_new, self._ended = status, True, self._is_head_request

    def on_message_complete(self) -> None:
        if self._status:  # else it was an interim answer
            self._ended, self._keep_alive = True, self._parser.should_keep_alive()

    def _deliver_head(self, listener: Listener) -> bool:
        self._is_head_new, fields = False, dict(self._headers)
        sized = b"content-length" in fields or self._is_head_request or self._status in _NO_BODY
        self._ends_at_close = not sized and b"chunked" not in fields.get(b"transfer-encoding", b"").lower()
        listener.upstream_head(self._status, self._headers, fields, sized)
        return self.listener is listener

    def _switch(self, listener: Listener, from_client: bytes, from_replica: bytes) -> None:
        self._before_switch, self._has_switched, self._ends_at_close = None, True, True
        listener.upstream_head(101, self._headers, dict(self._headers), True)
        listener.upstream_data(from_replica, False)
        self.resume_writing()
        self._send(from_client)

    def _end_request(self) -> None:
        if not (self._keep_alive and self._is_sent) or self.transport.get_write_buffer_size():
            return self.close()
        if self._is_paused:
            self.pause_answer(False)
        self._ended = self._keep_alive = False
        self._status = self._head_bytes = 0
        return self._put_back()
