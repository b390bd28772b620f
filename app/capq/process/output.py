"""Spools standard output and error, so that a slow reader of them cannot block the event loop."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from capq.net.spool import Spool


@contextmanager
def spooled_output() -> Iterator[None]:
    with ExitStack() as stack:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            with suppress(OSError, AttributeError):  # The stream is closed, or is no file.
                stack.enter_context(redirect(_spooled(stream, stack)))
        yield


def _spooled(stream: TextIO, stack: ExitStack) -> TextIO:
    spool = Spool(os.dup(stream.fileno()))
    stack.callback(spool.close)
    raw = _SpooledBytes(spool, stream.fileno())
    return io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)


class _SpooledBytes(io.RawIOBase):
    name = "spool"

    def __init__(self, spool: Spool, descriptor: int) -> None:
        self._spool = spool
        self._descriptor = descriptor

    def write(self, data: Any) -> int:
        self._spool.write(bytes(data))
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)
