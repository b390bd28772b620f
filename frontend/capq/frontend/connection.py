"""What client connections have in common, whichever HTTP they speak."""

from __future__ import annotations

import asyncio
import math
from time import monotonic
from typing import TYPE_CHECKING, cast

from capq.frontend.errors import HttpError, over_limit

if TYPE_CHECKING:
    from capq.frontend.worker import Worker

# Connections past the limit stay only to be told so.
MOST_SURPLUS = 1000
SURPLUS_S = 2.0


class Connection(asyncio.Protocol):
    transport: asyncio.Transport
    peer: str

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self._writes = worker.writes
        self.refusal: HttpError | None = None  # for its first request, which tells what shape to give it
        self.deadline = math.inf
        self.stalled_since = math.inf  # when the client stopped reading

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
        self.worker.connections.add(self)
        self.deadline = monotonic() + self.worker.settings.timeouts.keep_alive
        if len(self.worker.connections) > (most := self.worker.settings.limits.connections):
            self.refusal = over_limit(503, "connections", "too many connections are open", most)
            self.deadline = monotonic() + SURPLUS_S
            if len(self.worker.connections) > most + MOST_SURPLUS:
                self.transport.abort()

    def write(self, data: bytes) -> None:
        self._writes.now(self.transport, data)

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
        if now - self.stalled_since >= self.worker.settings.timeouts.write:
            self.transport.abort()
        elif now >= self.deadline:
            self.deadline_passed()
