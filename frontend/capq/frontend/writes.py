"""Gathers small writes, and makes them together.

Of writes that come back to back, only the first has to wake the process at the other end, which saves about
a third of the time in the kernel. An answer's head and its first event never wait.
"""

from __future__ import annotations

import asyncio
import fcntl
import socket
import sys
import termios
from collections.abc import Sized
from contextlib import suppress
from typing import Final

MAX_PENDING_BYTES: Final = 16 << 10  # More goes out at once, so that backpressure is not late.
BUSY_REQUESTS: Final = 8  # With fewer open, waiting would cost more than it saves.
CROWDED_REQUESTS: Final = 128
CROWDED_WAIT_S: Final = 0.002


class WriteCoalescer:
    def __init__(self, open_requests: Sized) -> None:
        self.pending: dict[asyncio.Transport, bytes] = {}
        self._open_requests = open_requests
        self._loop = asyncio.get_running_loop()
        self._flushes_soon = self._flushes_later = False

    def write_now(self, transport: asyncio.Transport, data: bytes) -> None:
        if transport in self.pending:
            data = self.pending.pop(transport) + data
        if data and not transport.is_closing():  # uvloop raises after the other side has gone.
            transport.write(data)

    def write(self, transport: asyncio.Transport, data: bytes) -> None:
        """Writes by the end of this iteration of the event loop."""
        pending = self.pending
        if len(data) > MAX_PENDING_BYTES or len(self._open_requests) < BUSY_REQUESTS or transport in pending:
            self.write_now(transport, data)
            return
        if not self._flushes_soon:
            self._flushes_soon = True
            self._loop.call_soon(self._flush)
        pending[transport] = data

    def write_event(self, transport: asyncio.Transport, data: bytes) -> None:
        """Writes within `CROWDED_WAIT_S`, since streamed events rarely share an iteration of the loop."""
        pending = self.pending
        if transport in pending:
            data = pending.pop(transport) + data
        if not self._flushes_later and len(self._open_requests) >= CROWDED_REQUESTS:
            self._flushes_later = True
            self._loop.call_later(CROWDED_WAIT_S, self._flush)
        if self._flushes_later and len(data) <= MAX_PENDING_BYTES:
            pending[transport] = data
        elif data and not transport.is_closing():
            transport.write(data)

    def _flush(self) -> None:
        pending, self._flushes_soon, self._flushes_later = self.pending, False, False
        for transport in list(pending):
            if (data := pending.pop(transport, None)) and not transport.is_closing():
                transport.write(data)


def delivered_bytes(transport: asyncio.Transport) -> int:
    """Counts all the bytes that the peer has acknowledged. Only Linux tells, in `tcpi_bytes_acked`."""
    with suppress(OSError, ValueError, AttributeError):
        info = transport.get_extra_info("socket").getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 128)
        return int.from_bytes(info[120:128], sys.byteorder)
    return 0


def undelivered_bytes(transport: asyncio.Transport) -> int:
    """Counts the written bytes that the peer has not acknowledged. Only Linux tells the kernel's part."""
    unsent = transport.get_write_buffer_size()
    with suppress(OSError, ValueError, AttributeError):  # The socket has gone.
        count = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        return unsent + int.from_bytes(count, sys.byteorder)
    return unsent
