"""A connection to a replica, whichever HTTP it speaks. It carries one request at a time."""

from __future__ import annotations

import asyncio
import socket
from contextlib import suppress
from time import monotonic
from typing import Final, Protocol, cast

from capq.apis.errors import HttpError
from capq.apis.http import Headers, Request
from capq.frontend.retry import Failure
from capq.frontend.upstream.dialing import ReplicaAddress, dial, dial_failure
from capq.frontend.writes import WriteCoalescer, undelivered_bytes
from capq.net.descriptors import is_local_shortage

ROUND_TRIP_SLACK_S: Final = 0.05  # For the event loops at both ends to get to the socket.


class Listener(Protocol):
    def upstream_ready(self) -> None: ...

    def upstream_head(self, status: int, headers: Headers, fields: dict[bytes, bytes], sized: bool) -> None:
        """One of the next two calls follows at once."""

    def upstream_data(self, data: bytes) -> None:
        """Takes all of the body that came in one read."""

    def upstream_end(self, data: bytes, trailers: Headers | None = None) -> None:
        """Takes the last read. The connection is no longer the listener's."""

    def upstream_lost(self, failure: Failure, cause: str) -> None: ...

    def upstream_not_tried(self, error: HttpError) -> None:
        """This worker could not make a connection, which says nothing of the replica."""

    def upstream_busy(self, busy: bool) -> None:
        """The replica has stopped reading the request, or reads again."""


class Upstream:
    """An asyncio protocol that connects, and judges how it failed. Each subclass speaks one HTTP."""

    transport: asyncio.Transport

    def __init__(self, address: ReplicaAddress, writes: WriteCoalescer, idle: IdleConnections) -> None:
        self.listener: Listener | None = None
        self.is_connected = False
        self.may_be_reused = True
        self._address = address
        self._writes = writes
        self._idle = idle
        self._connecting: asyncio.Task[None] | None = None
        self._is_reused = False
        self._has_answered = False  # A byte of this request's answer has come.
        self._is_undelivered = False  # The replica closed it before all of this request had arrived.
        self._round_trip_s = 0.0
        self._sent_at = 0.0  # Of the request. Until there is one, of the attempt to connect.

    def begin(self, request: Request, headers: Headers, length: int | None, data: bytes, end: bool) -> None:
        """Sends a request's head and the start of its body. `length` is None if only the end will tell."""
        raise NotImplementedError

    def write(self, data: bytes, end: bool) -> None:
        raise NotImplementedError

    def pause_answer(self, paused: bool) -> None:
        raise NotImplementedError

    def connect(self, *, is_opaque: bool) -> None:
        """Starts to connect. With `is_opaque` a forward proxy must tunnel it, since it could not read it."""
        self._sent_at = monotonic()
        protocol = cast(asyncio.Protocol, self)
        self._connecting = asyncio.create_task(dial(self._address, protocol, is_opaque=is_opaque))
        self._connecting.add_done_callback(self._connect_ended)

    def close(self) -> None:
        """Closes the socket, which is what tells an engine to stop."""
        self.listener = None
        if self.is_connected:
            self.transport.abort()
        elif self._connecting:
            self._connecting.cancel()

    def expect_events(self) -> None:
        """Has Linux acknowledge only every other event, which saves a tenth of their cost.

        If the replica waits for each acknowledgement, one event is 40 ms late, and Linux then stops this.
        """
        with suppress(OSError, ValueError, AttributeError):  # This is no Linux, or the socket has gone.
            self.transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.is_connected = cast(asyncio.Transport, transport), True
        self._round_trip_s = monotonic() - self._sent_at
        if self.listener:
            self.listener.upstream_ready()
        else:
            self.close()

    def eof_received(self) -> None:
        self._is_undelivered = self.transport in self._writes.pending or undelivered_bytes(self.transport) > 0

    def connection_lost(self, error: Exception | None) -> None:
        self._idle.discard(self)
        self._lose("it closed the connection", was_reset=isinstance(error, ConnectionError))

    def _send(self, data: bytes) -> None:
        self._writes.write(self.transport, data)

    def _lose(self, cause: str, *, was_reset: bool = False) -> None:
        listener = self.listener
        self.close()
        if listener:
            listener.upstream_lost(self._failure(was_reset), cause)

    def _failure(self, was_reset: bool) -> Failure:
        """Tells a replica that died from one that closed an idle connection just as it was reused."""
        if not self.is_connected:
            return Failure.UNREACHABLE
        if self._has_answered or not self._is_reused:
            return Failure.DIED
        if self._is_undelivered:
            return Failure.STALE
        if monotonic() - self._sent_at > 2 * self._round_trip_s + ROUND_TRIP_SLACK_S:
            return Failure.DIED
        return Failure.RESET_AT_ONCE if was_reset else Failure.CLOSED_AT_ONCE

    def _put_back(self) -> None:
        self.listener, self._is_reused, self._has_answered = None, True, False
        self._idle.add(self)

    def _connect_ended(self, task: asyncio.Task[None]) -> None:
        self._connecting = None
        if task.cancelled() or not (error := task.exception()):
            return
        cause, listener = dial_failure(error), self.listener
        if listener and not isinstance(error, ConnectionError) and is_local_shortage(str(error)):
            self.close()
            listener.upstream_not_tried(HttpError(503, "open_files", "this frontend is out of open files"))
        else:
            self._lose(cause)


class IdleConnections:
    """The connections to one replica that wait for their next request."""

    def __init__(self) -> None:
        self._idle_since: dict[Upstream, float] = {}
        self._is_retired = False

    def add(self, upstream: Upstream) -> None:
        if self._is_retired or not upstream.may_be_reused:
            upstream.close()
        else:
            self._idle_since[upstream] = monotonic()

    def take(self) -> Upstream | None:
        """Takes the most recently used, so that a surplus ages and is closed."""
        while self._idle_since:
            if not (upstream := self._idle_since.popitem()[0]).transport.is_closing():
                return upstream
        return None

    def discard(self, upstream: Upstream) -> None:
        self._idle_since.pop(upstream, None)

    def close_idle_by(self, time: float) -> None:
        while self._idle_since and self._idle_since[oldest := next(iter(self._idle_since))] <= time:
            del self._idle_since[oldest]
            oldest.close()

    def retire(self) -> None:
        """Closes them all, and each that is added later."""
        self._is_retired = True
        self.close_idle_by(monotonic())
