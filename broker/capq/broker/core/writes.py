"""What the core asks the shell to store, and what it needs from the store when it begins to lead."""

from __future__ import annotations

import math
from typing import Final, NamedTuple

from capq.broker.core.pins import Pins
from capq.broker.core.tenants.usage import Reports, Spent, UsageBook
from capq.protocol.messages import Pin

WRITE_GAP_S: Final = 0.25  # Each write costs a transaction, however little it has.


class Write(NamedTuple):
    """Usage and pins to store. They land whole or not at all, and storing them again does no harm."""

    reports: Reports
    pins: dict[int, Pin | None]  # By key. None removes one.


class StoreContents(NamedTuple):
    """What the core needs from the store, all read at one moment."""

    spent: list[Spent]
    marks: dict[str, int]  # The last serial that is stored of each session.
    pins: list[Pin]  # The oldest first.


class Writes:
    """Hands out one write at a time. The shell tries it until it is stored."""

    def __init__(self, book: UsageBook, pins: Pins) -> None:
        self.is_due = False
        self._book = book
        self._pins = pins
        self._under_way: Write | None = None
        self._next_at = -math.inf

    def tick(self, now: float) -> None:
        has_news = self._book.has_unwritten or bool(self._pins.unwritten)
        self.is_due = has_news and not self._under_way and now >= self._next_at

    def hurry(self, now: float) -> None:
        self._next_at = -math.inf
        self.tick(now)

    def take(self, now: float) -> Write:
        self.is_due, self._next_at = False, now + WRITE_GAP_S
        self._under_way = Write(self._book.take_unwritten(), self._pins.take_unwritten())
        return self._under_way

    def stored(self, now: float) -> None:
        assert self._under_way
        self._book.stored(self._under_way.reports)
        self._under_way = None
        self.tick(now)

    def read(self, contents: StoreContents) -> None:
        self._book.read(contents.spent, contents.marks, self._under_way.reports if self._under_way else {})
        self._pins.restore(contents.pins)
