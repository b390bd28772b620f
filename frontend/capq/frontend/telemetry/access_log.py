"""A line of JSON for each request. A thread writes them, so that a slow disk or pipe stalls no stream."""

from __future__ import annotations

import logging
import os
import select
import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import anyio
import msgspec

from capq.frontend.telemetry.summary import Summary
from capq.net.lines import end_torn_line, write_lines

STANDARD_OUTPUT = "-"
WRITE_EVERY_S = 0.25
MAX_WAITING_LINES = 100_000
LAST_WRITE_S = 2.0

log = logging.getLogger(__name__)


class AccessLog:
    def __init__(self, path: str) -> None:
        self._path = path
        self._waiting: deque[Summary] = deque()
        self._is_failing = False
        self._closing = threading.Event()
        self._writer = threading.Thread(target=self._keep_writing, name="access-log", daemon=True)
        self._writer.start()

    def add(self, summary: Summary) -> None:
        if len(self._waiting) < MAX_WAITING_LINES:
            self._waiting.append(summary)
        else:
            self._lose("it is not read fast enough")

    async def close(self) -> None:
        self._closing.set()
        await anyio.to_thread.run_sync(self._writer.join, LAST_WRITE_S)

    def _keep_writing(self) -> None:
        if self._path != STANDARD_OUTPUT:
            end_torn_line(Path(self._path).expanduser())
        while not self._closing.wait(WRITE_EVERY_S):
            self._write()
        self._write()

    def _write(self) -> None:
        if count := len(self._waiting):
            lines = [msgspec.json.encode(self._waiting.popleft()) + b"\n" for _ in range(count)]
            try:
                # Opened anew each time, so that logrotate needs no signal.
                with open(_open_for_appending(self._path), "wb") as file:
                    for piece in _pieces(lines):
                        write_lines(file.fileno(), piece)
                self._is_failing = False
            except OSError as error:
                self._lose(str(error.strerror))

    def _lose(self, cause: str) -> None:
        if not self._is_failing:
            self._is_failing = True
            log.warning("Lines of the access log %s are being lost: %s", self._path, cause)


def why_unwritable(path: str) -> str:
    """Says why the log cannot be written, if so. It creates no file, since `capq check` asks too."""
    if path == STANDARD_OUTPUT:
        return ""
    file = Path(path).expanduser()
    try:
        if file.is_dir():
            return "it is a folder"
        if not file.parent.is_dir():
            return f"there is no folder {file.parent}"
        return "" if os.access(file if file.exists() else file.parent, os.W_OK) else "permission is denied"
    except OSError as error:
        return str(error.strerror)


def _open_for_appending(path: str) -> int:
    """Returns a descriptor of its own. Raises OSError."""
    if path == STANDARD_OUTPUT:
        return os.dup(1)
    return os.open(Path(path).expanduser(), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o640)


def _pieces(lines: list[bytes]) -> Iterator[bytes]:
    """Joins whole lines into pieces so small that a pipe never mixes them with another worker's."""
    piece = b""
    for line in lines:
        if len(piece) + len(line) > select.PIPE_BUF:
            yield piece
            piece = b""
        piece += line
    yield piece
