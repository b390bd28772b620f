"""Opens the store, brings it to today's format, and runs transactions on it. Every call here blocks."""

from __future__ import annotations

import os
import re
import sqlite3
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import sqlalchemy as sql
from sqlalchemy import Connection, Table

from capq.broker.changes.storage import StoreError
from capq.broker.store import tables
from capq.broker.store.sqlite_file import SqliteFile
from capq.config.broker import is_postgres

OPEN_WAIT_S = 10
MAX_NAME_BYTES = 600  # PostgreSQL's index takes 2,704 bytes for a row, which has four names.
CREATION_LOCK = 0x63617071

# A server that vanishes, or a broker that freezes in a transaction, must not hold up the others for long.
_POSTGRES_DEFAULTS = {"tcp_user_timeout": "10000", "keepalives_idle": "5", "keepalives_interval": "2"}
_POSTGRES_TIMERS = {"lock_timeout": "5s", "idle_in_transaction_session_timeout": "10s"}
_CONNECT_TIMEOUT_S = "3"
_NEWER_FORMAT = f"it is in a format after {tables.VERSION}, which only a newer capq knows"

_TAKE_LOCK = tables.state.update().values(id=1)

T = TypeVar("T")


class Database:
    """An SQLite file or a PostgreSQL database. Its methods raise StoreError."""

    def __init__(self, place: str) -> None:
        self.file = None if is_postgres(place) else Path(place).expanduser().absolute()
        self.shown = str(self.file) if self.file else shown_url(place)
        self._place = place
        self._engine: sql.Engine | None = None
        self._sqlite: SqliteFile | None = None
        self._opening = threading.Lock()

    def read(self, work: Callable[[Connection], T]) -> T:
        """Runs work that sees the store at one moment."""
        with _errors(), self._opened()[0].connect() as connection:
            if not self.file:
                connection.execution_options(isolation_level="REPEATABLE READ")
            _check_format(connection)
            return work(connection)

    def write(self, work: Callable[[Connection], T]) -> T:
        """Runs work in a transaction that no other writer overlaps."""
        with _errors():
            engine, sqlite = self._opened()
            with engine.begin() as connection:
                connection.execute(_TAKE_LOCK)
                _check_format(connection)
                result = work(connection)
            if sqlite and not sqlite.is_in_place():  # A reader may have put it back without this write.
                raise StoreError("its file was deleted during a write")
            return result

    def close(self) -> None:
        engine, sqlite, self._engine, self._sqlite = self._engine, self._sqlite, None, None
        if engine:
            engine.dispose()
        if sqlite:
            sqlite.close()

    def _opened(self) -> tuple[sql.Engine, SqliteFile | None]:
        if not self._opening.acquire(timeout=OPEN_WAIT_S):  # Else threads would pile up behind a stuck one.
            raise StoreError("it is still being opened")
        try:
            if self._sqlite and not self._sqlite.is_in_place():
                self._sqlite.put_back()
                self.close()
            return self._engine or self._open(), self._sqlite
        finally:
            self._opening.release()

    def _open(self) -> sql.Engine:
        self._sqlite = SqliteFile(self.file) if self.file else None
        engine = self._engine = self._sqlite.engine() if self._sqlite else _postgres_engine(self._place)
        try:
            with engine.begin() as connection:
                _prepare(connection)
        except BaseException:
            self.close()
            raise
        return engine


def shown_url(place: str) -> str:
    """Gives a PostgreSQL URL that the settings have checked, without the password or the query."""
    return re.sub(r"(//[^:@/]*):[^@]*@", r"\1:***@", place).partition("?")[0]


def upsert(
    connection: Connection,
    table: Table,
    rows: Sequence[Mapping[str, Any]],
    if_there: Literal["replace", "add", "keep"] = "replace",
) -> None:
    """Inserts rows. `if_there` says what to do with the values of a row that has the same key already."""
    if rows:
        connection.execute(_upsert_statement(connection.dialect.name, table, if_there), rows)


@cache  # To build one takes longer than to run it.
def _upsert_statement(dialect: str, table: Table, if_there: str) -> sql.Insert:
    insert = getattr(sql.dialects, dialect).insert(table)
    given = {each.name: insert.excluded[each.name] for each in table.columns if not each.primary_key}
    values = {name: table.c[name] + value for name, value in given.items()} if if_there == "add" else given
    statement: sql.Insert = (
        insert.on_conflict_do_nothing()
        if if_there == "keep"
        else insert.on_conflict_do_update(index_elements=table.primary_key, set_=values)
    )
    return statement


def storable(name: str) -> str:
    """Makes a name one that both databases take. A write that failed for a name would fail for ever."""
    return name.replace("\0", "\ufffd").encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")


def migrate(connection: Connection) -> None:
    """Takes every step from the store's format to today's."""
    from alembic import command, config, util  # It takes 10 MB, which most starts can save.

    settings = config.Config(attributes={"connection": connection})
    settings.set_main_option(
        "script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%")
    )
    try:
        command.upgrade(settings, tables.VERSION)
    except util.CommandError:
        raise StoreError(_NEWER_FORMAT) from None


@contextmanager
def _errors() -> Iterator[None]:
    """Keeps only the database's first line, since the rest quotes the statement and its values."""
    try:
        yield
    except (sql.exc.SQLAlchemyError, sqlite3.Error) as error:
        raise StoreError(str(getattr(error, "orig", None) or error).partition("\n")[0]) from None
    except OSError as error:
        raise StoreError(str(error.strerror)) from None
    except ValueError:  # Its text would quote the value.
        raise StoreError("a value in it is damaged") from None


def _prepare(connection: Connection) -> None:
    if connection.dialect.name == "postgresql":
        encoding = connection.exec_driver_sql("SHOW server_encoding").scalar()
        if encoding not in ("UTF8", "SQL_ASCII"):  # One name that it cannot hold would stop all writes.
            raise StoreError(f"its encoding is {encoding}; create the database with ENCODING 'UTF8'")
        # Brokers may start at once.
        connection.execute(sql.select(sql.func.pg_advisory_xact_lock(CREATION_LOCK)))
    if not sql.inspect(connection).has_table(tables.version.name):
        tables.metadata.create_all(connection)
        connection.execute(tables.state.insert().values(id=1, roster_changes=0))
        connection.execute(tables.version.insert().values(version_num=tables.VERSION))
    elif connection.scalar(sql.select(tables.version)) != tables.VERSION:
        migrate(connection)


def _check_format(connection: Connection) -> None:
    """A newer broker of the same election may have migrated the store since it was opened."""
    if connection.scalar(sql.select(tables.version)) != tables.VERSION:
        raise StoreError(_NEWER_FORMAT)


def _postgres_engine(place: str) -> sql.Engine:
    """Has libpq read the URL, so that it means what it does to psql, with several hosts too."""
    from psycopg import Error, conninfo

    try:
        given = conninfo.conninfo_to_dict(place)
    except (Error, ValueError):  # Its text may quote the password.
        raise StoreError("libpq cannot read its URL; check the parameters after the `?`") from None
    patience = {"connect_timeout": os.environ.get("PGCONNECT_TIMEOUT", _CONNECT_TIMEOUT_S)}
    # A pooler such as PgBouncer may lose prepared statements.
    fixed = {"client_encoding": "utf8", "prepare_threshold": None}
    arguments = {**_POSTGRES_DEFAULTS, **patience, **given, **fixed}
    engine = sql.create_engine("postgresql+psycopg://", connect_args=arguments, pool_pre_ping=True)
    timers = "; ".join(f"SET LOCAL {name} = '{value}'" for name, value in _POSTGRES_TIMERS.items())
    sql.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(timers))
    return engine
