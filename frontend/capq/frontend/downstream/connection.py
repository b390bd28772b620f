"""What client connections have in common, whichever HTTP they speak."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Final, cast

from capq.apis.errors import HttpError, over_limit
from capq.config.frontend import FrontendConfig
from capq.frontend.downstream.interface import OpenHandler
from capq.frontend.downstream.seats import Seated, Seats
from capq.frontend.writes import WriteCoalescer, delivered_bytes, undelivered_bytes

SURPLUS_S: Final = 2.0  # A connection that has no seat stays only to be told so.
# A client's kernel shows its reading only in steps, of about a sixteenth of a buffer that grows with what it
# has received. So the `write` timer allows time for one step.
RECEIVED_BYTES_PER_EXTRA_S: Final = 400_000
MAX_EXTRA_S: Final = 10.0


@dataclass
class ServerState:
    """What the client connections of one worker share."""

    settings: FrontendConfig
    writes: WriteCoalescer
    open_handler: OpenHandler
    count_error: Callable[[str], None]  # For an error that comes before there is a handler.
    connections: set[Connection] = field(default_factory=set)
    seats: Seats = field(default_factory=Seats)
    surplus: int = 0  # Connections that have no seat.
    closes_connections: bool = False  # Each connection is closed after its next answer.


class Connection:
    """An asyncio protocol. It does not inherit from that class, since a compiled one cannot."""

    transport: asyncio.Transport
    peer: str

    def __init__(self, server: ServerState) -> None:
        self.server = server
        self._writes = server.writes
        self.refusal: HttpError | None = None  # It waits for the first request, which tells its dialect.
        self.deadline = math.inf
        self.stalled_since = math.inf  # When the client last read, while it has fallen behind.
        self.predecessor: Seated | None = None  # It holds the seat until the connection is made.
        self._linger_s = 0.0
        self._undelivered_bytes = 0

    @property
    def is_busy(self) -> bool:
        """Whether closing it now would cut something."""
        raise NotImplementedError

    def drain(self) -> None:
        """Takes no more requests, and closes once those that it has are answered."""
        raise NotImplementedError

    def deadline_passed(self) -> None:
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.peer = (transport.get_extra_info("peername") or ("",))[0]
        server, configured = self.server, self.server.settings.limits.connections
        server.connections.add(self)
        self.deadline = monotonic() + server.settings.timeouts.keep_alive
        if self.predecessor:
            server.seats.free(self.predecessor)
            self.predecessor = None
        if not server.seats.take(self, configured):
            self.refusal, self.deadline = _no_room(configured, server.seats), monotonic() + SURPLUS_S
            server.surplus += 1
            if server.surplus > server.seats.max_surplus:
                self.transport.abort()

    def eof_received(self) -> None:
        """Returns nothing, which makes the event loop close the transport."""

    def as_protocol(self) -> asyncio.Protocol:
        return cast(asyncio.Protocol, self)

    def leave(self) -> None:
        """Gives up its place in the worker."""
        if self in self.server.connections:
            self.server.connections.remove(self)
            self.server.seats.free(self)
            self.server.surplus -= bool(self.refusal)

    def abort_connection(self) -> None:
        self.transport.abort()

    def write(self, data: bytes) -> None:
        self._writes.write_now(self.transport, data)

    def close(self) -> None:
        """Sends what is buffered first, unless the client does not read it."""
        self.deadline, self._linger_s = math.inf, 0.0
        self.stalled_since = min(self.stalled_since, monotonic())
        self.write(b"")
        self.transport.close()

    def linger(self, seconds: float) -> None:
        """Lets the client close first. Bytes to a closed socket draw a reset, which cuts the answer."""
        self.deadline, self._linger_s = monotonic() + seconds, seconds
        self.write(b"")
        if self.transport.can_write_eof():  # TLS cannot
            self.transport.write_eof()

    def check_timers(self, now: float) -> None:
        if self._is_waiting_for_client():
            # The transport resumes only when megabytes have gone, which takes a slow reader a long time.
            before, self._undelivered_bytes = self._undelivered_bytes, undelivered_bytes(self.transport)
            if before != self._undelivered_bytes:
                self._client_has_read(now)
        if self._has_stopped_reading(self.stalled_since, now):
            self.transport.abort()
        elif now >= self.deadline:
            self.deadline_passed()

    def _has_stopped_reading(self, stalled_since: float, now: float) -> bool:
        over_s = now - stalled_since - self.server.settings.timeouts.write
        return over_s >= 0 and over_s >= self._extra_s()

    def _extra_s(self) -> float:
        return min(MAX_EXTRA_S, delivered_bytes(self.transport) / RECEIVED_BYTES_PER_EXTRA_S)

    def _is_waiting_for_client(self) -> bool:
        return self.stalled_since < math.inf or self._linger_s > 0

    def _client_has_read(self, now: float) -> None:
        if self.stalled_since < math.inf:
            self.stalled_since = now
        if self._linger_s:
            self.deadline = now + self._linger_s + self._extra_s()


def _no_room(configured: int, seats: Seats) -> HttpError:
    cause = "too many connections are open"
    if seats.affordable < configured:
        return HttpError(503, "connections", f"{cause} (the limit on open files allows {seats.affordable})")
    return over_limit(503, "connections", cause, configured)
