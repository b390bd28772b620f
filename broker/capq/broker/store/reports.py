"""Adds up stored usage over a span, from the longest periods that fit into it."""

from __future__ import annotations

from collections.abc import Sequence

import sqlalchemy as sql
from sqlalchemy import Connection

from capq.broker.store import tables
from capq.broker.store.database import storable
from capq.broker.store.usage import NAMES, STORED_PERIODS, SUMS, kept_since
from capq.limits.periods import LAST_TIME, date_of, end_of, start_of
from capq.protocol.messages import UsageQuery, UsageRow, UsageTable

MAX_ROWS = 200_000
MAX_NAMED = 1000
SPEND_DIGITS = 12  # Sums of binary fractions would else show noise.


class BadQuery(Exception):
    """A query cannot be answered as it is. The message says how to change it."""


def report(connection: Connection, query: UsageQuery, at: int) -> UsageTable:
    """Adds up the usage that a query asks for, by default that of the month of `at`. Raises BadQuery."""
    bucket = _checked_bucket(query)
    start = query.start if query.start or query.end else start_of("month", at)
    end = query.end or max(at, start) + 1
    if not 0 <= start < end <= LAST_TIME:
        raise BadQuery("the span must end after it starts, and lie between 1970 and 9999")
    if bucket and STORED_PERIODS.index(bucket) < STORED_PERIODS.index(_shortest_kept(start, at)):
        cause = f"usage is kept by the {bucket} only since {date_of(kept_since(bucket, at))}"
        raise BadQuery(f"{cause}; start later, or group by a longer period")
    start, end = start_of(_shortest_kept(start, at), start), end_of(_shortest_kept(end - 1, at), end - 1)
    if not (parts := _parts(start, end, at, bucket or "month")):
        return UsageTable(start, end)

    named = [name for name in NAMES if name in query.group_by]
    source = sql.union_all(*[_rows_of(query, bucket, *part) for part in parts]).subquery()
    groups = [source.c[name] for name in ["start"] * bool(bucket) + named]
    sums = [sql.cast(sql.func.sum(source.c[name]), tables.usage.c[name].type) for name in SUMS]
    names = [source.c[name] if name in named else sql.literal("") for name in NAMES]
    statement = sql.select(source.c.start if bucket else sql.literal(0), *names, *sums).group_by(*groups)
    found = connection.execute(statement.having(sql.func.count() > 0).order_by(*groups).limit(MAX_ROWS + 1))
    rows = tuple(UsageRow(*row) for row in found)
    if len(rows) > MAX_ROWS:
        raise BadQuery(f"that would be over {MAX_ROWS:,} rows; ask for a shorter span, or for fewer groups")
    for row in rows:
        row.spend = round(row.spend, SPEND_DIGITS)
    return UsageTable(start, end, rows)


def _checked_bucket(query: UsageQuery) -> str:
    if unknown := [each for each in query.group_by if each not in (*NAMES, *STORED_PERIODS)]:
        raise BadQuery(
            f"cannot group by {unknown[0][:80]!r}; choose from {', '.join(NAMES + STORED_PERIODS)}"
        )
    if len(buckets := {each for each in query.group_by if each in STORED_PERIODS}) > 1:
        raise BadQuery("group by only one of hour, day and month")
    if max(map(len, _filters(query))) > MAX_NAMED:
        raise BadQuery(f"a filter may name at most {MAX_NAMED:,}")
    return next(iter(buckets), "")


def _filters(query: UsageQuery) -> list[Sequence[str]]:
    return [query.tenants, query.keys, query.models, query.pools]


def _shortest_kept(moment: int, at: int) -> str:
    return next((each for each in STORED_PERIODS[:-1] if moment >= kept_since(each, at)), STORED_PERIODS[-1])


def _parts(start: int, end: int, at: int, longest: str) -> list[tuple[str, list[int]]]:
    """Covers a span with runs of periods, each within one of `longest` or made of those.

    Nothing is stored after now, so a period that reaches past now fits a span that does.
    """
    fitting, parts = STORED_PERIODS[STORED_PERIODS.index(longest) :: -1], list[tuple[str, list[int]]]()
    while start < end and start <= at:
        period = next(
            p for p in fitting if start_of(p, start) == start and (end_of(p, start) <= end or end > at)
        )
        is_same_run = (
            parts and parts[-1][0] == period and (period == longest or start_of(longest, start) < start)
        )
        if not is_same_run:
            parts.append((period, []))
        parts[-1][1].append(start)
        start = end_of(period, start)
    return parts


def _rows_of(
    query: UsageQuery, bucket: str, period: str, starts: list[int]
) -> sql.Select[*tuple[object, ...]]:
    """Selects a run of periods. With their starts in a list, the key finds one tenant's rows at once."""
    usage = tables.usage.c
    start = (
        usage.start if bucket in ("", period) else sql.literal(start_of(bucket, starts[0]), sql.BigInteger)
    )
    rows = sql.select(start.label("start"), *[usage[name] for name in NAMES + SUMS])
    filters = zip(NAMES, _filters(query), strict=True)
    narrowed = [usage[name].in_([storable(each) for each in wanted]) for name, wanted in filters if wanted]
    return rows.where(usage.period == period, usage.start.in_(starts), *narrowed)
