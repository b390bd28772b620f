"""The figures that each request leaves for the metrics."""

from __future__ import annotations


class Samples:
    """One pool's figures since they were last counted. Sorting many costs far less than counting each."""

    def __init__(self) -> None:
        self.statuses: list[int] = []
        self.queue_waits_s: list[float] = []
        self.first_tokens_s: list[float] = []
        self.durations_s: list[float] = []
