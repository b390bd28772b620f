"""Lets a busy event loop keep up with gRPC.

gRPC's poller thread writes a byte to a socket for each event, and the loop reads one byte in each turn.
With more events than turns, the socket fills after a few hundred and the poller blocks. From then on a
turn gets about one event. A broker with a hundred sessions then answered beats after four seconds.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

_GRPC_READER = "_handle_events"  # it takes all events that are ready, however many bytes announced them
MOST_BYTES = 4096


def keep_up_with_grpc(loop: asyncio.AbstractEventLoop) -> None:
    """Call it before the loop's first use of gRPC. It does nothing if gRPC wakes the loop in another way."""
    add_reader = loop.add_reader

    def add_reader_that_skips(source: Any, callback: Callable[..., object], *arguments: object) -> None:
        is_grpcs = isinstance(callback, partial) and getattr(callback.func, "__name__", "") == _GRPC_READER
        if is_grpcs and isinstance(source, socket.socket):
            callback = partial(_skip_to_last_byte, source, callback)
        add_reader(source, callback, *arguments)

    loop.add_reader = add_reader_that_skips  # type: ignore[method-assign,assignment]


def _skip_to_last_byte(wakeups: socket.socket, read_one_byte: Callable[[], object]) -> None:
    with suppress(BlockingIOError):  # a loop in another thread may have read them
        if extra := len(wakeups.recv(MOST_BYTES, socket.MSG_PEEK)[1:]):
            wakeups.recv(extra)
    read_one_byte()
