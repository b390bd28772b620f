"""Catches SIGTERM and SIGINT for commands that have no event loop."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue


@contextmanager
def stop_signals() -> Iterator[Callable[[float], bool]]:
    """Yields a function that waits some seconds for a stop signal, and says whether one came.

    The handler only queues the signal, because an exception raised in a handler can get lost.
    """
    signals: SimpleQueue[bool] = SimpleQueue()  # Unlike an Event, it is safe in a signal handler.

    def wait(seconds: float) -> bool:
        try:
            return signals.get(timeout=seconds)
        except Empty:
            return False

    earlier = {n: signal.signal(n, lambda *_: signals.put(True)) for n in (signal.SIGTERM, signal.SIGINT)}
    yield wait
    for number, handler in earlier.items():
        signal.signal(number, handler)
