"""Names, money, times and tables as plain text, for lists that are too long for rich to lay out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

MAX_COLUMN_WIDTH = 64  # A longer name pushes its own row aside, and does not widen all the others.
MONEY_DIGITS = range(2, 10)


def printable(text: str, but: str = "") -> str:
    """Spells out the characters with which a name could drive the terminal, or pass for another row."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each in but else ascii(each)[1:-1] for each in text)


def money_form(amounts: Iterable[float]) -> str:
    """Gives a format that shows two digits of even the smallest amount."""
    smallest = min(filter(None, amounts), default=1)
    digits = 1 - math.floor(math.log10(abs(smallest)))
    return f",.{min(max(digits, MONEY_DIGITS[0]), MONEY_DIGITS[-1])}f"


def rough_duration(seconds: float) -> str:
    """Words an estimate, with no more digits than it deserves."""
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:,.1f} h"


def table(rows: Iterable[Sequence[str]], numbers_from: int | None = None) -> str:
    """Aligns rows, of which the first is the header. The columns from `numbers_from` on are right-aligned."""
    columns = []
    for index, column in enumerate(zip(*rows, strict=True)):
        cells = [printable(cell) for cell in column]
        widths = [len(cell) if cell.isascii() else cell_len(cell) for cell in cells]
        widest = min(max(widths), MAX_COLUMN_WIDTH)
        align = str.rjust if numbers_from is not None and index >= numbers_from else str.ljust
        columns.append(
            [align(cell, len(cell) + widest - width) for cell, width in zip(cells, widths, strict=True)]
        )
    return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))
