"""A named deadline. The worker's sweep checks it, so it is cheap to set."""

from __future__ import annotations

import math
from time import monotonic


class Timer:
    def __init__(self) -> None:
        self.name = ""
        self.seconds = math.inf
        self.started_at = 0.0

    def set(self, name: str, seconds: float) -> None:
        self.name, self.seconds, self.started_at = name, seconds, monotonic()

    def has_run_out(self, now: float) -> bool:
        return now - self.started_at >= self.seconds
