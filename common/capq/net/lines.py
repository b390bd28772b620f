"""Appends lines to a file or a pipe, and leaves no half line in a file whose disk is full."""

from __future__ import annotations

import os
import select
from contextlib import suppress
from pathlib import Path


def write_lines(descriptor: int, lines: bytes) -> None:
    """Writes all the lines, or raises OSError. It blocks."""
    written = 0
    while written < len(lines):
        try:
            written += os.write(descriptor, memoryview(lines)[written:])
        except BlockingIOError:  # Any process that shares a pipe can make it non-blocking.
            poll = select.poll()
            poll.register(descriptor, select.POLLOUT)
            poll.poll()
        except OSError:
            _take_back(descriptor, written - (lines.rfind(b"\n", 0, written) + 1))
            raise


def end_torn_line(path: Path) -> None:
    """Ends the half line that a crash may have left at the end of a file, so that the next one is whole."""
    with suppress(OSError):
        if path.is_file() and (size := path.stat().st_size):
            with path.open("a+b", buffering=0) as file:
                if os.pread(file.fileno(), 1, size - 1) != b"\n":
                    file.write(b"\n")


def _take_back(descriptor: int, size: int) -> None:
    """Cuts off the last bytes that were written, unless it is a pipe or another process has written since."""
    with suppress(OSError):
        if size and os.lseek(descriptor, 0, os.SEEK_CUR) == os.fstat(descriptor).st_size:
            os.ftruncate(descriptor, os.lseek(descriptor, -size, os.SEEK_CUR))
