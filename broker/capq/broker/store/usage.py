"""Adds usage to the store exactly once, folds what is old, and reads what budgets need."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sql
from sqlalchemy import Connection

from capq.broker.core import MAX_SESSIONS_REMEMBERED, Reports, Spent, unstored_lines
from capq.broker.store import tables
from capq.broker.store.database import storable, upsert
from capq.limits.periods import DAY_S, start_of

NAMES = ("tenant", "key", "model", "pool")
SUMS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "estimated_requests", "spend")
STORED_PERIODS = ("hour", "day", "month")
KEPT_DAYS = {"hour": 14, "day": 400}
MARKS_KEPT_DAYS = 400
MAX_SUM = 1 << 48  # Of one line. No real count comes near it, and a database's integer must not overflow.

_usage, _marks, _keys = tables.usage.c, tables.marks.c, tables.keys.c
# These run with each write, so they are built once.
_MARKS_OF = sql.select(_marks.session, _marks.serial).where(_marks.session.in_(sql.bindparam("sessions")))
_NOTE_USE = (
    tables.keys.update()
    .where(_keys.id == sql.bindparam("used"), _keys.last_used_at < sql.bindparam("at"))
    .values(last_used_at=sql.bindparam("at"))
)


def add(connection: Connection, reports: Reports, at: int) -> None:
    """Adds the reports that are above their sessions' marks, and raises the marks."""
    if not reports:
        return
    sessions = {storable(session): own for session, own in reports.items()}
    found = connection.execute(_MARKS_OF, {"sessions": list(sessions)})
    marks = {row.session: row.serial for row in found}
    rows: dict[tuple[object, ...], dict[str, Any]] = {}
    last_uses: dict[str, int] = {}
    for line in unstored_lines(sessions, marks):
        names = {name: storable(getattr(line, name)) for name in NAMES}
        last_uses[names["key"]] = max(last_uses.get(names["key"], 0), int(line.ended_at))
        for period in STORED_PERIODS:
            place = {"period": period, "start": start_of(period, line.ended_at), **names}
            row = rows.setdefault(tuple(place.values()), place | dict.fromkeys(SUMS, 0))
            for name in SUMS:
                row[name] += min(getattr(line, name), MAX_SUM)
    upsert(connection, tables.usage, list(rows.values()), "add")
    raised = [
        {"session": session, "serial": max(own[-1].serial, marks.get(session, 0)), "written_at": at}
        for session, own in sessions.items()
    ]
    upsert(connection, tables.marks, raised)
    if uses := [{"used": key, "at": used_at} for key, used_at in last_uses.items() if key]:
        connection.execute(_NOTE_USE, uses)


def latest_marks(connection: Connection) -> dict[str, int]:
    latest = sql.select(_marks.session, _marks.serial).order_by(_marks.written_at.desc())
    return dict(reversed([tuple(row) for row in connection.execute(latest.limit(MAX_SESSIONS_REMEMBERED))]))


def spent(connection: Connection, at: int) -> list[Spent]:
    """Gives what each tenant has used in this day, week and month."""
    tokens, found = sql.func.sum(_usage.prompt_tokens + _usage.output_tokens), []
    for period, stored_as in (("day", "day"), ("week", "day"), ("month", "month")):
        start = start_of(period, at)
        sums = sql.select(_usage.tenant, tokens, sql.func.sum(_usage.spend)).group_by(_usage.tenant)
        rows = connection.execute(sums.where(_usage.period == stored_as, _usage.start.between(start, at)))
        found += [Spent(tenant, period, start, int(count), spend) for tenant, count, spend in rows]
    return found


def kept_since(period: str, at: int) -> int:
    """Gives the time before which usage is kept only by longer periods."""
    longer = STORED_PERIODS[STORED_PERIODS.index(period) + 1]
    return start_of(longer, at - KEPT_DAYS[period] * DAY_S)


def fold_some(connection: Connection, at: int) -> bool:
    """Deletes the oldest hour and day that are past their time, and says whether there was none."""
    is_done = True
    for period in KEPT_DAYS:
        oldest = connection.scalar(sql.select(sql.func.min(_usage.start)).where(_usage.period == period))
        if oldest is not None and oldest < kept_since(period, at):
            connection.execute(tables.usage.delete().where(_usage.period == period, _usage.start == oldest))
            is_done = False
    connection.execute(tables.marks.delete().where(_marks.written_at < at - MARKS_KEPT_DAYS * DAY_S))
    return is_done
