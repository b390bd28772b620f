"""HTTP/1.1 to a replica, and the WebSocket that it may turn into."""

from __future__ import annotations

from time import monotonic
from typing import Final

import httptools

from capq.apis.http import CHUNKED, UPGRADE, Headers, Request, add_header, chunk, message
from capq.frontend.upstream.connection import IdleConnections, Listener, Upstream
from capq.frontend.upstream.dialing import ReplicaAddress
from capq.frontend.writes import WriteCoalescer

MAX_HEAD_BYTES: Final = 256 << 10
_SWITCHED: Final = 101
_NO_BODY: Final = (204, 304)


class Http1Upstream(Upstream):
    __deletable__ = ("_parser",)

    def __init__(self, address: ReplicaAddress, writes: WriteCoalescer, idle: IdleConnections) -> None:
        super().__init__(address, writes, idle)
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append  # For httptools, which calls a list's own method soonest.
        self._parser = httptools.HttpResponseParser(self)
        self._is_head_request = self._is_chunked = self._is_sent = self._is_paused = False
        self._before_switch: list[bytes] | None = None  # a WebSocket's bytes, until the replica agrees to it
        self._head_bytes = self._status = 0
        self._headers: Headers = []
        self._fields: dict[bytes, bytes] = {}
        self._has_told_head = False
        self._ends_at_close = self._ended = self._keep_alive = False

    def begin(self, request: Request, headers: Headers, length: int | None, data: bytes, end: bool) -> None:
        method, address, self._sent_at = request.method, self._address, monotonic()
        self._is_head_request, self._is_chunked, self._is_sent = method == b"HEAD", length is None, end
        if request.is_websocket:
            return self._ask_to_switch(request, headers, data)
        if length is None:
            headers, data = [*headers, CHUNKED], chunk(data, end)
        elif length or method not in (b"GET", b"HEAD") or b"content-length" in request.fields:
            headers = [*headers, (b"content-length", b"%d" % length)]
        line = b"".join((method, b" ", address.before_target, request.target, address.after_target))
        return self._send(message(line, headers, data))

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
        if self._status == _SWITCHED:
            return listener.upstream_data(data)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._has_answered, self._keep_alive = True, False
            if isinstance(error, httptools.HttpParserUpgrade) and self._before_switch is not None:
                return self._switch(listener, b"".join(self._before_switch), data[error.args[0] :])
            if not self._ended:
                return self._lose("it sent an answer that is not valid HTTP")
        if not (self._has_told_head or self._tell_head(listener, data)):
            return None
        data = b"".join(self._chunks)
        self._chunks.clear()
        if not self._ended:
            return listener.upstream_data(data)
        self._end_request()
        return listener.upstream_end(b"" if self._is_head_request else data)

    def connection_lost(self, error: Exception | None) -> None:
        if (listener := self.listener) and self._ends_at_close and error is None:
            self.listener = None
            listener.upstream_end(b"")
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
        self._headers, self._fields = [], {}

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # else it is a trailer
            add_header(self._headers, self._fields, name, value)

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self._status, self._ended = status, self._is_head_request

    def on_message_complete(self) -> None:
        if self._status:  # else it was an interim answer
            self._ended, self._keep_alive = True, self._parser.should_keep_alive()

    def _tell_head(self, listener: Listener, data: bytes) -> bool:
        """Tells the listener of the head if that has come, and says whether it has."""
        self._has_answered = True
        if not (status := self._status):
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._lose("its headers are too large")
            return False
        self._has_told_head, fields = True, self._fields
        sized = b"content-length" in fields or self._is_head_request or status in _NO_BODY
        self._ends_at_close = not sized and b"chunked" not in fields.get(b"transfer-encoding", b"").lower()
        listener.upstream_head(status, self._headers, fields, sized)
        return True

    def _ask_to_switch(self, request: Request, headers: Headers, data: bytes) -> None:
        """Asks for a WebSocket. A forward proxy only tunnels this, so it gets no header of its own."""
        address, self._before_switch, self._is_chunked = self._address, [data], False
        line = b"%b %b%b HTTP/1.1" % (request.method, address.base_path, request.target)
        self._send(message(line, [(b"host", address.authority), *address.own_headers, *UPGRADE, *headers]))

    def _switch(self, listener: Listener, from_client: bytes, from_replica: bytes) -> None:
        self._before_switch, self._status, self._ends_at_close = None, _SWITCHED, True
        listener.upstream_head(_SWITCHED, self._headers, self._fields, True)
        listener.upstream_data(from_replica)
        self.resume_writing()
        self._send(from_client)

    def _end_request(self) -> None:
        if not (self._keep_alive and self._is_sent) or self.transport.get_write_buffer_size():
            return self.close()
        if self._is_paused:
            self.pause_answer(False)
        self._ended = self._keep_alive = self._has_told_head = False
        self._status = self._head_bytes = 0
        return self._put_back()
