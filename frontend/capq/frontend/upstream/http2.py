"""HTTP/2 to a gRPC replica.

A connection carries one call at a time, like an HTTP/1.1 one. So calls never share a window or a
server's stream limit, and closing the socket cancels exactly one.
"""

from __future__ import annotations

from time import monotonic
from typing import Final

from h2.errors import ErrorCodes
from h2.events import (
    ConnectionTerminated,
    DataReceived,
    Event,
    ResponseReceived,
    StreamEnded,
    StreamReset,
    TrailersReceived,
)
from h2.exceptions import H2Error

from capq.apis.http import Headers, Request
from capq.frontend.upstream.connection import IdleConnections, Listener, Upstream
from capq.frontend.upstream.dialing import ReplicaAddress
from capq.frontend.writes import WriteCoalescer
from capq.net.http2_machine import Machine

WINDOW: Final = 1 << 20


class Http2Upstream(Upstream):
    def __init__(self, address: ReplicaAddress, writes: WriteCoalescer, idle: IdleConnections) -> None:
        super().__init__(address, writes, idle)
        self._machine = Machine(client_side=True, stream_window=WINDOW, connection_window=WINDOW)
        self._stream = 0
        self._unsent = bytearray()
        self._must_end = self._is_sent = False
        self._is_paused = self._is_socket_full = self._is_busy = False
        self._unacknowledged_bytes = 0

    def begin(self, request: Request, headers: Headers, length: int | None, data: bytes, end: bool) -> None:
        address, self._sent_at = self._address, monotonic()
        headers = [
            (b":method", request.method),
            (b":scheme", address.scheme.encode()),
            (b":authority", address.authority),
            (b":path", address.base_path + request.target),
            (b"te", b"trailers"),
            *address.own_headers,
            *headers,
        ]
        try:
            self._stream = self._machine.get_next_available_stream_id()
            self._machine.send_headers(self._stream, headers)
        except H2Error:
            return self.transport.abort()
        return self.write(data, end)

    def write(self, data: bytes, end: bool) -> None:
        self._unsent += data
        self._must_end, self._is_sent = end, False
        self._pump()

    def pause_answer(self, paused: bool) -> None:
        """Withholds the window. The socket is still read, since it carries the upload's window too."""
        self._is_paused = paused
        if self.is_connected and not paused:
            self._pump()

    # asyncio.Protocol

    def data_received(self, data: bytes) -> None:
        try:
            happened = self._machine.receive_data(data)
        except H2Error:
            return self._lose("it sent an answer that is not valid HTTP/2")
        if self.listener:
            self._relay(self.listener, happened)
        elif self._machine.is_going_away or any(isinstance(e, ConnectionTerminated) for e in happened):
            self._idle.discard(self)
            self.close()
        return self._pump()

    def pause_writing(self) -> None:
        self._is_socket_full = True

    def resume_writing(self) -> None:
        self._is_socket_full = False
        self._pump()

    def _relay(self, listener: Listener, happened: list[Event]) -> None:
        chunks: list[bytes] = []
        trailers: Headers | None = None
        has_head = ended = broken = False
        for event in happened:
            match event:
                case ResponseReceived():
                    self._has_answered = has_head = True
                    if not self._deliver_head(listener, event.headers):
                        return
                case DataReceived():
                    chunks.append(event.data)
                    self._unacknowledged_bytes += event.flow_controlled_length
                case TrailersReceived():
                    trailers = event.headers
                case StreamEnded():
                    ended = True
                case StreamReset() if event.stream_id == self._stream:
                    broken = True
                    self._is_undelivered = event.error_code == ErrorCodes.REFUSED_STREAM
                case ConnectionTerminated():
                    broken = True
                    self._is_undelivered = (event.last_stream_id or 0) < self._stream
        if ended:
            is_clean = self._is_sent and not broken and not self._machine.is_going_away
            self._is_paused = self._is_busy = False
            (self._put_back if is_clean else self.close)()
            listener.upstream_end(b"".join(chunks), trailers)
            return
        if has_head or chunks:
            listener.upstream_data(b"".join(chunks))
        if broken:
            self._lose("it reset the stream")

    def _deliver_head(self, listener: Listener, block: Headers) -> bool:
        status = dict(block).get(b":status", b"")
        if not (status.isdigit() and len(status) == 3):
            self._lose("it sent an answer with no status")
            return False
        headers = [(name, value) for name, value in block if not name.startswith(b":")]
        fields = dict(headers)
        listener.upstream_head(int(status), headers, fields, b"content-length" in fields)
        return True

    def _pump(self) -> None:
        machine = self._machine
        try:
            if self._unacknowledged_bytes and not self._is_paused:
                machine.acknowledge_received_data(self._unacknowledged_bytes, self._stream)
                self._unacknowledged_bytes = 0
            if self.listener and not self._is_socket_full:
                machine.send_within_window(self._stream, self._unsent, end=self._must_end)
                if self._must_end and not self._unsent:
                    self._must_end, self._is_sent = False, True
        except H2Error:
            return self.transport.abort()
        self._send(machine.data_to_send())
        if self.listener and self._is_busy != bool(self._unsent):
            self._is_busy = bool(self._unsent)
            self.listener.upstream_busy(self._is_busy)
        return None
