"""The three ways in which a worker winds down.

| Cause             | Readiness | New requests                   | Then     |
|-------------------|-----------|--------------------------------|----------|
| SIGTERM           | falls     | refused after `drain_delay`    | it exits |
| a successor       | stays     | served, closing the connection | it exits |
| `capq node drain` | falls     | served until the hard stop     | it stays |
"""

from __future__ import annotations

import time
from contextlib import suppress
from pathlib import Path

from anyio import to_thread

MARKER = "drained"


class Drain:
    def __init__(self, folder: Path | None) -> None:
        self.is_stopping = False
        self.refuses = False
        self._marker = folder / MARKER if folder else None
        self._marked_s: float | None = None

    @property
    def is_on(self) -> bool:
        return self.is_stopping or self._marked_s is not None

    async def check_marker(self, hard_stop_s: float) -> bool:
        """Says whether the marker is past its hard stop. It is a file, so that all workers see it."""
        if self._marker:
            self._marked_s = await to_thread.run_sync(marked_s, self._marker, abandon_on_cancel=True)
        is_over = self._marked_s is not None and self._marked_s >= hard_stop_s
        if not self.is_stopping:
            self.refuses = is_over
        return is_over


def marked_s(marker: Path) -> float | None:
    with suppress(OSError):
        return time.time() - marker.stat().st_mtime
    return None
