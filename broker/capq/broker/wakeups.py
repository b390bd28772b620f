"""Lets a busy event loop keep up with gRPC.

gRPC's poller thread writes a byte to a socket for each event, and the loop reads one byte in each iteration.
With more events than iterations, the socket fills after a few hundred and the poller blocks. From then on an
iteration gets about one event, and a broker with a hundred sessions takes seconds to answer a heartbeat.

This hooks a private callback of grpcio, so pyproject.toml has an upper bound on it.
"""

from __future__ import annotations

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

MAX_BYTES = 4096

log = logging.getLogger(__name__)

_GRPC_READER = "_handle_events"  # It takes all events that are ready, however many bytes announced them.
_attached: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


def keep_up_with_grpc(loop: asyncio.AbstractEventLoop) -> None:
    """Installs the hook. Call it before the loop's first use of gRPC."""
    add_reader = loop.add_reader

    def add_reader_that_skips(source: Any, callback: Callable[..., object], *arguments: object) -> None:
        is_grpcs = isinstance(callback, partial) and getattr(callback.func, "__name__", "") == _GRPC_READER
        if is_grpcs and isinstance(source, socket.socket):
            callback = partial(_skip_to_last_byte, source, callback)
            _attached.add(loop)
        add_reader(source, callback, *arguments)

    loop.add_reader = add_reader_that_skips  # type: ignore[method-assign,assignment]


def warn_unless_attached(loop: asyncio.AbstractEventLoop) -> None:
    """Logs a warning if the hook has not found gRPC. Call it after the loop's first use of gRPC."""
    if loop not in _attached:
        log.warning(
            "This version of grpcio wakes the event loop in a new way; many busy frontends may stall it"
        )


def _skip_to_last_byte(wakeups: socket.socket, read_one_byte: Callable[[], object]) -> None:
    with suppress(BlockingIOError):  # A loop in another thread may have read the bytes.
        if extra := len(wakeups.recv(MAX_BYTES, socket.MSG_PEEK)[1:]):
            wakeups.recv(extra)
    read_one_byte()
