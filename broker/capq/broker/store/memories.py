"""Stores what a broker would else forget: who owns each stored response, and the slots learned of engines."""

from __future__ import annotations

from collections.abc import Mapping

import sqlalchemy as sql
from sqlalchemy import Connection

from capq.broker.store import tables
from capq.broker.store.database import storable, upsert
from capq.limits.periods import DAY_S
from capq.protocol.messages import Pin

KEPT_DAYS = 400

_pins, _replicas = tables.pins.c, tables.replicas.c


def write_pins(connection: Connection, pins: Mapping[int, Pin | None], at: int) -> None:
    """Adds and removes pins. One that is there already stays with its owner."""
    if dropped := [{"dropped": f"{key:x}"} for key, pin in pins.items() if pin is None]:
        connection.execute(tables.pins.delete().where(_pins.key == sql.bindparam("dropped")), dropped)
    rows = [
        {"key": f"{key:x}", "replica": pin.replica, "tenant": storable(pin.tenant), "written_at": at}
        for key, pin in pins.items()
        if pin
    ]
    upsert(connection, tables.pins, rows, "keep")


def latest_pins(connection: Connection, most: int) -> list[Pin]:
    latest = sql.select(_pins.key, _pins.replica, _pins.tenant).order_by(_pins.written_at.desc()).limit(most)
    return [Pin(int(key, 16), replica, tenant) for key, replica, tenant in connection.execute(latest)][::-1]


def write_slots(connection: Connection, slots: Mapping[str, int], at: int) -> None:
    rows = [{"url": storable(url), "learned_slots": each, "written_at": at} for url, each in slots.items()]
    upsert(connection, tables.replicas, rows)


def learned_slots(connection: Connection) -> dict[str, int]:
    return {
        row.url: row.learned_slots
        for row in connection.execute(sql.select(_replicas.url, _replicas.learned_slots))
    }


def forget_old(connection: Connection, at: int) -> None:
    for table in (tables.pins, tables.replicas):
        connection.execute(table.delete().where(table.c.written_at < at - KEPT_DAYS * DAY_S))
