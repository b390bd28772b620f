"""A connection to a broker that carries one gRPC call at a time, with h2.

grpcio passes each message through two threads, which takes longer than all else that a grant does. It would
also add 9 MB to each worker.
"""

from __future__ import annotations

import asyncio
import struct
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import closing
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

from capq.net.brokers import MAX_MESSAGE_BYTES, SERVICE, BrokerAddress
from capq.net.http2_machine import Machine
from capq.net.tls import TlsFiles, client_context

WINDOW = 4 << 20
# gRPC's numbers for the statuses that callers tell apart.
CANCELLED, PERMISSION_DENIED, FAILED_PRECONDITION = 1, 7, 9
UNIMPLEMENTED, UNAVAILABLE, UNAUTHENTICATED = 12, 14, 16

_GRPC_HEADERS = (("content-type", "application/grpc"), ("te", "trailers"))
_PREFIX = struct.Struct(">?I")  # Whether a message is compressed, and its length.

Metadata = Sequence[tuple[str, str]]


class CallFailed(Exception):
    """The call has ended badly. `status` is gRPC's number, or None if the server gave none."""

    def __init__(self, cause: str, status: int | None = None) -> None:
        super().__init__(cause)
        self.status = status


class GrpcConnection(asyncio.Protocol):
    """Gives each message that comes to `on_message`. A call that fails closes the connection."""

    _transport: asyncio.Transport

    def __init__(self, scheme: str, authority: str) -> None:
        self.on_message: Callable[[bytes], None] = lambda _: None
        # These three are of its present call. `ended` has None after a good end, else the failure.
        self.ended: asyncio.Future[Exception | None] = asyncio.get_running_loop().create_future()
        self.fields: dict[bytes, bytes] = {}  # Of the answer's head and its trailers.
        self._stream = 0
        self._origin = [(":method", "POST"), (":scheme", scheme), (":authority", authority)]
        self._machine = Machine(client_side=True, stream_window=WINDOW, connection_window=WINDOW)
        self._unsent, self._unread = bytearray(), bytearray()
        self._must_end = False  # What is unsent is the last of its request.
        self._unacknowledged_bytes = 0

    def start(self, method: str, metadata: Metadata = ()) -> None:
        """Starts a call. The one before it must have ended."""
        headers = [*self._origin, (":path", method), *_GRPC_HEADERS, *metadata]
        self.ended, self.fields = asyncio.get_running_loop().create_future(), {}
        self._unsent, self._must_end = bytearray(), False
        if self._transport.is_closing():
            return self._end(CallFailed("the connection was closed"))
        try:
            self._stream = self._machine.get_next_available_stream_id()
            self._machine.send_headers(self._stream, [(key.encode(), text.encode()) for key, text in headers])
        except H2Error as error:
            return self._end(CallFailed(f"the server takes no call ({error})"))
        return self._pump()

    async def answers(
        self, method: str, request: bytes, metadata: Metadata = (), patience_s: float | None = None
    ) -> AsyncIterator[bytes]:
        """Makes a call with one request. Raises CallFailed, or TimeoutError if it is silent for too long."""
        heard: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.on_message = heard.put_nowait
        self.start(method, metadata)
        self.ended.add_done_callback(lambda _: heard.put_nowait(None))
        self._unsent, self._must_end = bytearray(_framed(request)), True
        self._pump()
        while True:
            async with asyncio.timeout(patience_s):
                answer = await heard.get()
            if answer is None:
                break
            yield answer
        if failure := self.ended.result():
            raise failure

    async def ask(self, method: str, request: bytes) -> bytes:
        """Makes a call with one message each way. Raises CallFailed."""
        return b"".join([each async for each in self.answers(method, request)])

    def send(self, message: bytes) -> None:
        """Sends a message. What the server does not read piles up, so the caller must time the call."""
        data = _framed(message)
        if self.ended.done() or self._transport.is_closing():
            return
        if not self._unsent and (frame := self._machine.data_frame(self._stream, data)):
            self._transport.write(frame)
        else:
            self._unsent += data
            self._pump()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def connection_lost(self, error: Exception | None) -> None:
        self._end(CallFailed(f"the connection was closed{f' ({error})' if error else ''}"))

    def data_received(self, data: bytes) -> None:
        try:
            for event in self._machine.receive_data(data):
                match event:
                    case DataReceived():
                        self._unacknowledged_bytes += event.flow_controlled_length
                        self._read(event.data)
                    case ResponseReceived() | TrailersReceived():
                        self.fields.update(event.headers)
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
        if self._transport.is_closing():
            return
        if not self.ended.done():
            if self._unacknowledged_bytes > WINDOW // 4:
                self._machine.increment_flow_control_window(self._unacknowledged_bytes)
                self._machine.increment_flow_control_window(self._unacknowledged_bytes, self._stream)
                self._unacknowledged_bytes = 0
            self._machine.send_within_window(self._stream, self._unsent, end=self._must_end)
            if not self._unsent:
                self._must_end = False
        if data := self._machine.data_to_send():
            self._transport.write(data)

    def _failure(self) -> CallFailed | None:
        status, message = self.fields.get(b"grpc-status", b""), self.fields.get(b"grpc-message", b"")
        if not status.isdigit():
            return CallFailed("the answer has no gRPC status")
        cause = unquote_to_bytes(message).decode(errors="replace")
        return CallFailed(cause, int(status)) if int(status) else None

    def _end(self, failure: Exception | None) -> None:
        if not self.ended.done():
            self.ended.set_result(failure)
        if failure:
            self.close()


async def connect(broker: BrokerAddress, tls: TlsFiles) -> GrpcConnection:
    """Connects, with TLS if any file is named. Raises OSError."""
    loop, (kind, _, place) = asyncio.get_running_loop(), broker.target.partition(":")
    context = client_context(tls, "h2") if any(tls) and kind != "unix" else None
    made = GrpcConnection("https" if context else "http", "localhost" if kind == "unix" else broker.name)
    if kind == "unix":
        await loop.create_unix_connection(lambda: made, place.removeprefix("//"))
    else:
        name = _host(broker.name).removesuffix(".") if context else None  # Certificates have no final dot.
        port = int(place.rpartition(":")[2])
        await loop.create_connection(lambda: made, _host(place), port, ssl=context, server_hostname=name)
    return made


async def call(
    broker: BrokerAddress, tls: TlsFiles, method: str, request: bytes, metadata: Metadata, patience_s: float
) -> AsyncIterator[bytes]:
    """Calls a method of the broker on a new connection, and yields its answers. Raises CallFailed."""
    try:
        async with asyncio.timeout(patience_s):
            connection = await connect(broker, tls)
        with closing(connection):
            async for answer in connection.answers(f"/{SERVICE}/{method}", request, metadata, patience_s):
                yield answer
    except TimeoutError:
        raise CallFailed(f"{broker.name} has not answered in {patience_s:g} s") from None
    except OSError as error:
        raise CallFailed(f"cannot connect to {broker.name} ({error})") from None


def _framed(message: bytes) -> bytes:
    return _PREFIX.pack(False, len(message)) + message


def _host(address: str) -> str:
    return address.rpartition(":")[0].strip("[]")
