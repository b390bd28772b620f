"""What client connections have in common, whichever HTTP they speak."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import cast

from capq.apis.errors import HttpError, over_limit
from capq.config.frontend import FrontendConfig
from capq.frontend.downstream.interface import OpenHandler
from capq.frontend.writes import WriteCoalescer

# Connections past the limit stay only to be told so.
MAX_SURPLUS = 1000
SURPLUS_S = 2.0


@dataclass
class ServerState:
    """What the client connections of one worker share."""

    settings: FrontendConfig
    writes: WriteCoalescer
    open_handler: OpenHandler
    count_error: Callable[[str], None]  # For an error that comes before there is a handler.
    connections: set[Connection] = field(default_factory=set)
    closes_connections: bool = False  # Each connection is closed after its next answer.


class Connection(asyncio.Protocol):
    transport: asyncio.Transport
    peer: str

    def __init__(self, server: ServerState) -> None:
        self.server = server
        self._writes = server.writes
        self.refusal: HttpError | None = None  # It waits for the first request, which tells its dialect.
        self.deadline = math.inf
        self.stalled_since = math.inf  # When the client stopped reading.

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
        self.server.connections.add(self)
        self.deadline = monotonic() + self.server.settings.timeouts.keep_alive
        if len(self.server.connections) > (most := self.server.settings.limits.connections):
            self.refusal = over_limit(503, "connections", "too many connections are open", most)
            self.deadline = monotonic() + SURPLUS_S
            if len(self.server.connections) > most + MAX_SURPLUS:
                self.transport.abort()

    def write(self, data: bytes) -> None:
        self._writes.write_now(self.transport, data)

    def close(self) -> None:
        """Sends what is buffered first, unless the client does not read it."""
        self.deadline = math.inf
        self.stalled_since = min(self.stalled_since, monotonic())
        self.write(b"")
        self.transport.close()

    def linger(self, seconds: float) -> None:
        """Lets the client close first. Bytes to a closed socket draw a reset, which cuts the answer."""
        self.deadline = monotonic() + seconds
        self.write(b"")
        if self.transport.can_write_eof():  # TLS cannot
            self.transport.write_eof()

    def check_timers(self, now: float) -> None:
        if now - self.stalled_since >= self.server.settings.timeouts.write:
            self.transport.abort()
        elif now >= self.deadline:
            self.deadline_passed()
