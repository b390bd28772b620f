"""One gRPC call that streams in both directions, on a connection of its own, with h2.

grpcio passes each message through two threads, which takes longer than all else that a grant does.
"""

from __future__ import annotations

import asyncio
import struct
from collections.abc import Callable, Sequence
from urllib.parse import unquote_to_bytes

from h2.events import (
    ConnectionTerminated,
    DataReceived,
    ResponseReceived,
    StreamEnded,
    StreamReset,
    TrailersReceived,
)
from h2.exceptions import H2Error

from capq.net.channels import MAX_MESSAGE_BYTES, BrokerAddress
from capq.net.http2_machine import Machine
from capq.net.tls import TlsFiles, client_context

WINDOW = 4 << 20
_STREAM = 1
_PREFIX = struct.Struct(">?I")  # Whether a message is compressed, and its length.


class CallFailed(Exception):
    """The call has ended badly. `status` is gRPC's number, or None if the server gave none."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class GrpcCall(asyncio.Protocol):
    """Gives each message that comes to `on_message`. `ended` has None after a good end, else the failure."""

    _transport: asyncio.Transport

    def __init__(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.on_message: Callable[[bytes], None] = lambda _: None
        self.ended: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self._machine = Machine(client_side=True, stream_window=WINDOW, connection_window=WINDOW)
        self._machine.send_headers(_STREAM, headers)
        self._unsent, self._unread = bytearray(), bytearray()
        self._unacknowledged_bytes = 0
        self._fields: dict[bytes, bytes] = {}  # Of the answer's head and its trailers.

    def send(self, message: bytes) -> None:
        """Sends a message. What the server does not read piles up, so the caller must time the call."""
        data = _PREFIX.pack(False, len(message)) + message
        if self.ended.done() or self._transport.is_closing():
            return
        if not self._unsent and (frame := self._machine.data_frame(_STREAM, data)):
            self._transport.write(frame)
        else:
            self._unsent += data
            self._pump()

    def close(self) -> None:
        self._end(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        self._pump()

    def connection_lost(self, error: Exception | None) -> None:
        self._end(CallFailed("the connection was closed"))

    def data_received(self, data: bytes) -> None:
        try:
            for event in () if self.ended.done() else self._machine.receive_data(data):
                match event:
                    case DataReceived():
                        self._unacknowledged_bytes += event.flow_controlled_length
                        self._read(event.data)
                    case ResponseReceived() | TrailersReceived():
                        self._fields.update(event.headers)
                    case StreamEnded():
                        self._end(self._failure())
                    case StreamReset() | ConnectionTerminated():
                        self._end(CallFailed("the call was reset"))
            self._pump()
        except H2Error as error:
            self._end(CallFailed(f"the answer is not valid HTTP/2 ({error})"))
        except Exception as error:  # Else the event loop would only log it.
            self._end(error)

    def _read(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _PREFIX.size and not self.ended.done():
            is_compressed, size = _PREFIX.unpack_from(unread)
            if is_compressed or size > MAX_MESSAGE_BYTES:
                raise CallFailed("a message is compressed, or too large")
            if len(unread) < (end := _PREFIX.size + size):
                return
            message = bytes(unread[_PREFIX.size : end])
            del unread[:end]
            self.on_message(message)

    def _pump(self) -> None:
        if self.ended.done() or self._transport.is_closing():
            return
        if self._unacknowledged_bytes > WINDOW // 4:
            self._machine.increment_flow_control_window(self._unacknowledged_bytes)
            self._machine.increment_flow_control_window(self._unacknowledged_bytes, _STREAM)
            self._unacknowledged_bytes = 0
        self._machine.send_within_window(_STREAM, self._unsent, end=False)
        if data := self._machine.data_to_send():
            self._transport.write(data)

    def _failure(self) -> CallFailed | None:
        status, message = self._fields.get(b"grpc-status", b""), self._fields.get(b"grpc-message", b"")
        if not status.isdigit():
            return CallFailed("the answer has no gRPC status")
        cause = unquote_to_bytes(message).decode(errors="replace")
        return CallFailed(cause, int(status)) if int(status) else None

    def _end(self, failure: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)
        self._transport.abort()


async def call(
    broker: BrokerAddress, tls: TlsFiles, method: str, metadata: Sequence[tuple[str, str]]
) -> GrpcCall:
    """Connects and starts a call, with TLS if any file is named. Raises OSError."""
    loop, (kind, _, place) = asyncio.get_running_loop(), broker.target.partition(":")
    context = client_context(tls, "h2") if any(tls) and kind != "unix" else None
    headers = [
        (":method", "POST"),
        (":scheme", "https" if context else "http"),
        (":authority", "localhost" if kind == "unix" else broker.name),
        (":path", method),
        ("content-type", "application/grpc"),
        ("te", "trailers"),
        *metadata,
    ]
    started = GrpcCall([(name.encode(), value.encode()) for name, value in headers])
    if kind == "unix":
        await loop.create_unix_connection(lambda: started, place.removeprefix("//"))
    else:
        name = _host(broker.name) if context else None
        port = int(place.rpartition(":")[2])
        await loop.create_connection(lambda: started, _host(place), port, ssl=context, server_hostname=name)
    return started


def _host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")
