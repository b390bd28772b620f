"""An HTTP/2 client connection: by ALPN, or in cleartext with prior knowledge."""

from __future__ import annotations

import asyncio
import math
from time import monotonic
from typing import Final

from h2.errors import ErrorCodes
from h2.events import (
    ConnectionTerminated,
    DataReceived,
    Event,
    RemoteSettingsChanged,
    RequestReceived,
    StreamEnded,
    StreamReset,
    WindowUpdated,
)
from h2.exceptions import H2Error

from capq.frontend.downstream.connection import Connection, ServerState
from capq.frontend.downstream.http2_stream import Http2Stream
from capq.frontend.writes import undelivered_bytes
from capq.net.http2_machine import Machine

READ_STEP_BYTES: Final = 32 << 10
PREFACE: Final = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
CONNECTION_WINDOW: Final = 16 << 20
UNREAD_BYTES_PER_STREAM: Final = 1 << 20
# More than the streamed events that are on their way to a client that keeps up.
BACKLOG_BYTES: Final = 16 << 10
MAX_UNREAD_BYTES: Final = 8 << 20  # of our answers to pings and the like, which no flow control holds back


class Http2Connection(Connection):
    def __init__(self, server: ServerState) -> None:
        super().__init__(server)
        limits = server.settings.limits
        self._window = max(CONNECTION_WINDOW, limits.stream_window)
        self.machine = Machine(
            client_side=False,
            stream_window=limits.stream_window,
            connection_window=self._window,
            streams=limits.streams,
            head_size=limits.head_size,
        )
        self._streams: dict[int, Http2Stream] = {}
        self._last_stream = math.inf  # the last that will be served, once we have said GOAWAY
        self._unacknowledged_bytes = 0
        self._resets_left = float(limits.reset_burst)
        self._reset_at = monotonic()
        self._flush_is_due = self._is_lingering = False

    @property
    def is_busy(self) -> bool:
        return bool(self._streams or self._flush_is_due or undelivered_bytes(self.transport))

    def drain(self) -> None:
        if self._last_stream == math.inf:
            self._last_stream, was_busy = self.machine.highest_inbound_stream_id, self.is_busy
            self.write(self.machine.graceful_goaway())
            (self.flush_soon if was_busy else self.close)()

    def deadline_passed(self) -> None:
        (self.close if self._is_lingering else self.drain)()

    def check_timers(self, now: float) -> None:
        super().check_timers(now)
        for stream in self._stalled_streams():
            if self._has_stopped_reading(stream.stalled_since, now):
                stream.reset(ErrorCodes.CANCEL)

    def _is_waiting_for_client(self) -> bool:
        return super()._is_waiting_for_client() or bool(self._stalled_streams())

    def _client_has_read(self, now: float) -> None:
        """A client cannot open a stream's window before it has read through what was sent earlier."""
        super()._client_has_read(now)
        if self._undelivered_bytes > BACKLOG_BYTES:
            for stream in self._stalled_streams():
                stream.stalled_since = now

    def _stalled_streams(self) -> list[Http2Stream]:
        return [each for each in self._streams.values() if each.stalled_since < math.inf]

    def send_event(self, stream_id: int, data: bytes) -> bool:
        """Sends a piece in the middle of an answer if nothing holds it back, and says whether it did."""
        if (
            self._flush_is_due
            or self.stalled_since < math.inf
            or not (frame := self.machine.data_frame(stream_id, data))
        ):
            return False
        self._writes.write_event(self.transport, frame)
        return True

    def flush_soon(self) -> None:
        """Sends all that this iteration of the event loop has for the client in one write."""
        if not self._flush_is_due:
            self._flush_is_due = True
            asyncio.get_running_loop().call_soon(self._flush)

    def forget(self, stream_id: int) -> None:
        self._streams.pop(stream_id, None)
        self.flush_soon()

    def _flush(self) -> None:
        self._flush_is_due = False
        if self.transport.is_closing() or self._is_lingering:
            return
        self.write(self.machine.data_to_send())
        if self._streams:
            self.deadline = math.inf
        elif self._last_stream < math.inf:
            self._is_lingering = True  # a client that still reads also sends, to open its windows
            self.linger(self.server.settings.timeouts.write)
        elif self.deadline == math.inf:
            self.deadline = monotonic() + self.server.settings.timeouts.keep_alive

    # asyncio.Protocol

    def data_received(self, data: bytes) -> None:
        """Reads a large piece in steps, since thousands of small frames would stall other connections."""
        if len(data) > READ_STEP_BYTES and not self.transport.is_closing():
            self.transport.pause_reading()
            asyncio.get_running_loop().call_soon(self._read_rest, data[READ_STEP_BYTES:])
        self._read(data[:READ_STEP_BYTES])

    def _read_rest(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self.data_received(data)

    def _read(self, data: bytes) -> None:
        if self._is_lingering:
            return
        try:
            happened = self.machine.receive_data(data)
        except H2Error:
            self._end()
            return
        # All events are taken in before any work starts: a stream may be opened and reset in one read.
        touched = {stream: None for event in happened if (stream := self._take_in(event))}
        if self._resets_left < 0:
            self.machine.close_connection(ErrorCodes.ENHANCE_YOUR_CALM)
            self._end()
        for stream in touched:
            stream.advance()
        self._acknowledge()
        self.flush_soon()
        if (
            self.stalled_since < math.inf
            and self.transport.get_write_buffer_size() > self._max_unread_bytes()
        ):
            self.transport.abort()

    def connection_lost(self, error: Exception | None) -> None:
        self.leave()
        self._drop_streams()

    def pause_writing(self) -> None:
        self.stalled_since = monotonic()

    def resume_writing(self) -> None:
        if not self.transport.is_closing():
            self.stalled_since = math.inf
            self._pump_all()

    def _take_in(self, event: Event) -> Http2Stream | None:
        """Notes an event, and returns its stream if that has something new for its handler."""
        stream = self._streams.get(getattr(event, "stream_id", 0))
        match event:
            case RequestReceived():
                return self._open(event)
            case DataReceived():
                self._unacknowledged_bytes += event.flow_controlled_length
                if stream:
                    stream.received(event.data, event.flow_controlled_length)
                return stream
            case StreamEnded() if stream:
                stream.is_uploaded = True
                return stream
            case StreamReset():
                self._count_reset()
                if stream:
                    stream.drop()
            case WindowUpdated() if event.stream_id:
                return stream
            case WindowUpdated() | RemoteSettingsChanged():
                asyncio.get_running_loop().call_soon(self._pump_all)
            case ConnectionTerminated():
                self._end()
        return None

    def _open(self, event: RequestReceived) -> Http2Stream | None:
        stream = Http2Stream(self, event.stream_id, event.headers)
        if event.stream_id > self._last_stream or len(self._streams) >= self.server.settings.limits.streams:
            stream.reset(ErrorCodes.REFUSED_STREAM)
            return None
        self._streams[event.stream_id] = stream
        if self.refusal or self.server.closes_connections:
            self.drain()
        return stream

    def _acknowledge(self) -> None:
        """Refills the connection's window at once, so that a paused upload cannot block other streams."""
        if self._unacknowledged_bytes > self._window // 4 and not self.transport.is_closing():
            self._unacknowledged_bytes = 0
            if (room := self._window - self.machine.inbound_flow_control_window) > 0:
                self.machine.increment_flow_control_window(room)

    def _count_reset(self) -> None:
        limits, now = self.server.settings.limits, monotonic()
        refilled = self._resets_left + (now - self._reset_at) * limits.resets_per_second
        self._resets_left, self._reset_at = min(refilled, limits.reset_burst) - 1, now

    def _max_unread_bytes(self) -> int:
        return MAX_UNREAD_BYTES + len(self._streams) * UNREAD_BYTES_PER_STREAM

    def _pump_all(self) -> None:
        """Begins with the stream that has waited longest, or the first would take every window."""
        for stream in sorted(self._stalled_streams(), key=lambda each: each.stalled_since):
            stream.pump()

    def _end(self) -> None:
        self.write(self.machine.data_to_send())
        self.close()
        self._drop_streams()

    def _drop_streams(self) -> None:
        for stream in list(self._streams.values()):
            stream.drop()
