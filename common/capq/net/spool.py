"""Writes to a file or pipe from a thread, so that an event loop never waits for a disk or a reader."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from queue import SimpleQueue

from capq.net.lines import write_lines

MAX_WAITING = 10_000
LAST_WRITE_S = 2.0


class Spool:
    """Queues writes to a descriptor that it owns. If data has to be dropped, `on_loss` is told why."""

    def __init__(self, descriptor: int, on_loss: Callable[[str], None] = lambda _: None) -> None:
        self._descriptor = descriptor
        self._on_loss = on_loss
        self._waiting: SimpleQueue[bytes | None] = SimpleQueue()
        self._writer = threading.Thread(target=self._keep_writing, name="spool", daemon=True)
        self._writer.start()

    def write(self, data: bytes) -> None:
        if self._waiting.qsize() < MAX_WAITING:
            self._waiting.put(data)
        else:
            self._on_loss("it is not read fast enough")

    def close(self) -> None:
        """Waits a short while for the rest to be written."""
        self._waiting.put(None)
        self._writer.join(LAST_WRITE_S)

    def _keep_writing(self) -> None:
        is_open = True
        while is_open:
            # All that waits goes in one write, since this thread gets few turns beside a busy event loop.
            batch = [self._waiting.get(), *(self._waiting.get() for _ in range(self._waiting.qsize()))]
            is_open = None not in batch
            try:
                write_lines(self._descriptor, b"".join(filter(None, batch)))
            except OSError as error:
                self._on_loss(str(error.strerror))
        os.close(self._descriptor)
