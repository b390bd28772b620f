"""A report of usage as a table, JSON or CSV."""

from __future__ import annotations

import csv
import io
import json
import math
import re
from collections.abc import Sequence
from functools import cache
from operator import attrgetter
from typing import Any

from capq.cli import moments, plain_text
from capq.v1.usage_pb2 import UsageRow, UsageTable

COUNTS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens")
SUMS = (*COUNTS, "estimated_requests", "spend")

_PERIOD_FORMS = {"hour": "%Y-%m-%dT%H:%MZ", "day": "%Y-%m-%d", "month": "%Y-%m"}
_MONTHS = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?"
    "|nov(ember)?|dec(ember)?"
)
# A spreadsheet converts these although they begin with a letter.
_CONVERTED = re.compile(rf"(true|false|({_MONTHS})\W*\d[\d\W]*)\s*", re.IGNORECASE)
_sums = attrgetter(*SUMS)


def as_json(table: UsageTable, groups: Sequence[str]) -> str:
    """Writes JSON. Every row has `tenant` and `model`, which are empty unless it is grouped by them."""
    fields, always = (*groups, *SUMS), {"tenant": "", "model": ""}
    rows = [always | dict(zip(fields, row, strict=True)) for row in _rows(table, groups)]
    return json.dumps({"rows": rows})


def as_csv(table: UsageTable, groups: Sequence[str]) -> str:
    rows, as_text = _rows(table, groups), cache(_as_text)
    for index in (index for index, group in enumerate(groups) if group not in _PERIOD_FORMS):
        for row in rows:
            row[index] = as_text(row[index])
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(rows)
    return "\n".join([",".join([*groups, *SUMS]), text.getvalue()]).removesuffix("\n")


def as_table(table: UsageTable, groups: Sequence[str]) -> str:
    if not (rows := _rows(table, groups)):
        return f"There is no usage {span(table)}."
    *counts, spends = [*zip(*rows, strict=True)][len(groups) :]
    total = [*map(sum, counts), math.fsum(spends)]
    money, estimated = plain_text.money_form(spends), total[SUMS.index("estimated_requests")]

    def figures(sums: Sequence[float]) -> list[str]:
        requests, *tokens, estimates, spend = sums
        mark = "~" if estimates else ""
        return [f"{requests:,}", *[f"{mark}{count:,}" for count in tokens], f"{mark}{spend:{money}}"]

    cells = [[*map(str.capitalize, groups), "Requests", "Prompt", "Cached", "Output", "Spend"]]
    cells += [[*[name or "-" for name in row[: len(groups)]], *figures(row[len(groups) :])] for row in rows]
    if groups:
        cells.append(["Total", *[""] * (len(groups) - 1), *figures(total)])
    parts = [f"Usage {span(table)}", plain_text.table(cells, numbers_from=len(groups))]
    if estimated:
        parts.append(f"~ includes estimates: no engine gave the tokens of {estimated:,} of the requests.")
    return "\n\n".join(parts)


def span(table: UsageTable) -> str:
    start = f"from {moments.shown(table.start)} " if table.start else ""
    return f"{start}until {moments.shown(table.end)} UTC"


def _rows(table: UsageTable, groups: Sequence[str]) -> list[list[Any]]:
    """Gives each row's groups and sums, in the order in which the groups were asked for."""
    shown = cache(moments.shown)

    def name(row: UsageRow, group: str) -> Any:
        return shown(row.start, _PERIOD_FORMS[group]) if group in _PERIOD_FORMS else getattr(row, group)

    return sorted([*[name(row, group) for group in groups], *_sums(row)] for row in table.rows)


def _as_text(name: str) -> str:
    """Puts an apostrophe before a name unless a spreadsheet is sure to leave it alone.

    A name that begins with one gets another, so a script can always strip the first.
    """
    name = plain_text.printable(name, but="\n")
    is_safe = not name or ((name[0].isalpha() or name[0] in "_/") and not _CONVERTED.fullmatch(name))
    return name if is_safe else f"'{name}"
