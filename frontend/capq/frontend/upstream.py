"""A connection to a replica, whichever HTTP it speaks. It carries one request at a time."""

from __future__ import annotations

import asyncio
from time import monotonic
from typing import TYPE_CHECKING, Protocol, cast

from capq.frontend.dialing import dial, dial_failure
from capq.frontend.http import Headers, Request
from capq.frontend.writes import undelivered_bytes

if TYPE_CHECKING:
    from capq.frontend.origins import Origin

ROUND_TRIP_SLACK_S = 0.05  # for the two event loops to get to the socket


class Listener(Protocol):
    def upstream_ready(self) -> None: ...

    def upstream_head(self, status: int, headers: Headers, fields: dict[bytes, bytes], sized: bool) -> None:
        """One of the next two follows at once, unless the listener has closed the connection."""

    def upstream_data(self, data: bytes) -> None:
        """All that came in one read."""

    def upstream_end(self, data: bytes, trailers: Headers | None = None) -> None:
        """The same for the last read. The connection is no longer the listener's."""

    def upstream_lost(self, cause: str) -> None: ...

    def upstream_busy(self, busy: bool) -> None:
        """The replica has stopped reading the request, or reads again."""


class Upstream(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.listener: Listener | None = None
        self.is_connected = False
        self.is_reused = False
        self.has_answered = False  # any byte of this request's answer has come
        self.idle_since = 0.0
        self.is_undelivered = False  # it was closed before all of the request had arrived
        self.was_reset_at_once = False  # within about a round trip of the request
        self._round_trip_s = self._dialed_at = self._sent_at = 0.0
        self._connecting: asyncio.Task[None] | None = None

    def begin(self, request: Request, headers: Headers, length: int | None, data: bytes, end: bool) -> None:
        """`length` is that of the body, or None if only its end will tell."""
        raise NotImplementedError

    def write(self, data: bytes, end: bool) -> None:
        raise NotImplementedError

    def pause_answer(self, paused: bool) -> None:
        raise NotImplementedError

    def connect(self, *, is_opaque: bool) -> None:
        """`is_opaque`: a forward proxy must tunnel the connection, since it could not read it."""
        self._dialed_at = monotonic()
        self._connecting = asyncio.create_task(dial(self.origin.address, self, is_opaque=is_opaque))
        self._connecting.add_done_callback(self._connect_ended)

    def close(self) -> None:
        """Closing the socket is what tells an engine to stop."""
        self.listener = None
        if self.is_connected:
            self.transport.abort()
        elif self._connecting:
            self._connecting.cancel()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.is_connected = cast(asyncio.Transport, transport), True
        self._round_trip_s = monotonic() - self._dialed_at
        if self.listener:
            self.listener.upstream_ready()
        else:
            self.close()

    def eof_received(self) -> None:
        is_unwritten = self.transport in self.origin.writes.pending
        self.is_undelivered = is_unwritten or undelivered_bytes(self.transport) > 0

    def connection_lost(self, error: Exception | None) -> None:
        is_prompt = monotonic() - self._sent_at < 2 * self._round_trip_s + ROUND_TRIP_SLACK_S
        self.was_reset_at_once = is_prompt and isinstance(error, ConnectionError)
        self.origin.discard(self)
        self._lose("it closed the connection")

    def _send(self, data: bytes) -> None:
        self.origin.writes.soon(self.transport, data)

    def _lose(self, cause: str) -> None:
        listener = self.listener
        self.close()
        if listener:
            listener.upstream_lost(cause)

    def _put_back(self) -> None:
        self.listener, self.is_reused, self.has_answered = None, True, False
        self.origin.put_back(self)

    def _connect_ended(self, task: asyncio.Task[None]) -> None:
        self._connecting = None
        if not task.cancelled() and (error := task.exception()):
            self._lose(dial_failure(error))
