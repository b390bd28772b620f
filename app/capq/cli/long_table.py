"""A table that stays quick with a thousand rows."""

from __future__ import annotations

from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

INDENT = 2  # Before each column.
MANY_ROWS = 100


class LongTable(Table):
    """Lays out many rows by itself if no cell needs folding, since rich takes a millisecond for each row."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        columns = self._texts() if self.row_count >= MANY_ROWS else []
        widths = [max(cell.cell_len for cell in cells) for cells in columns]
        if not columns or sum(widths) + INDENT * len(widths) > options.max_width:
            yield from super().__rich_console__(console, options)
            return
        for row in zip(*columns, strict=True):
            for cell, column, width in zip(row, self.columns, widths, strict=True):
                spare = width - cell.cell_len
                before = spare if column.justify == "right" else 0
                yield Segment(" " * (INDENT + before))
                if cell.spans:
                    yield from cell.render(console)
                else:
                    yield Segment(cell.plain, console.get_style(cell.style) if cell.style else None)
                yield Segment(" " * (spare - before))
            yield Segment.line()

    def _texts(self) -> list[list[Text]]:
        """Gives each column's header and cells, or nothing unless each is one line of text."""
        columns = []
        for column in self.columns:
            texts = [Text(str(column.header), self.header_style or "")]
            for cell in column.cells:
                text = Text(cell) if isinstance(cell, str) else cell
                if not isinstance(text, Text) or not text.plain.isprintable():
                    return []
                texts.append(text)
            columns.append(texts)
        return columns
