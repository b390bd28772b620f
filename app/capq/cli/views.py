"""What the views for a terminal share: the console, tables, and the forms of names and figures."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.measure import Measurement
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from capq.cli.long_table import INDENT, LongTable
from capq.v1 import broker_pb2 as pb

PIPED_WIDTH = 200
WIDE = 120  # From this width on, there is room for models, trouble and usage.

_NO_CONTROLS = dict.fromkeys(code for code in (*range(0x20), *range(0x7F, 0xA0)) if code != ord("\n"))


def console() -> Console:
    """Makes a console that reads no markup, since the names that it prints come from users."""
    width = None if Console().is_terminal else PIPED_WIDTH
    return Console(markup=False, emoji=False, highlight=False, width=width)


class Sanitized:
    """Strips control characters, with which text from callers or replicas could drive the terminal."""

    def __init__(self, *parts: RenderableType) -> None:
        self._inner = Group(*parts)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        for text, style, _ in console.render(self._inner, options):
            yield Segment(text.translate(_NO_CONTROLS), style)


class Shortened:
    """A name on one line. If it is cut to fit, the place where it differs from other names stays in view."""

    def __init__(self, name: str, differs_at: int) -> None:
        self._name, self._differs_at = name, differs_at

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, len(self._name))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        name, width = self._name, options.max_width
        start = min(len(name) - width, self._differs_at - width // 2)
        yield Text(f"…{name[start + 1 :]}" if start > 0 else name, no_wrap=True, overflow="ellipsis")


def table(*columns: str, numbers_from: int | None) -> Table:
    """Makes a borderless table whose columns from index `numbers_from` on are right-aligned."""
    rows = LongTable(box=None, header_style="dim", padding=(0, 0, 0, INDENT))
    for index, column in enumerate(columns):
        is_number = numbers_from is not None and index >= numbers_from
        rows.add_column(column, justify="right" if is_number else "left", overflow="fold")
    return rows


def seconds(value: float) -> str:
    return f"{value * 1000:.0f} ms" if value < 1 else f"{value:.1f} s"


def shared_length(names: list[str]) -> int:
    """Counts the characters with which several names all begin."""
    columns = zip(*names, strict=False) if len(names) > 1 else ()
    return len(list(takewhile(lambda column: len(set(column)) == 1, columns)))


def figure(value: float | None, form: str = ",") -> str:
    return "-" if value is None else format(value, form)


def hits(recent: pb.Activity) -> str:
    """Gives the recent share of cache hits."""
    return f"{recent.cache_hits:.0%}" if recent.HasField("cache_hits") else "-"


def rate(count: int, recent: pb.Activity) -> str:
    """Gives a recent count as so many a second."""
    return f"{count / max(1.0, recent.span_s):,.1f}"
