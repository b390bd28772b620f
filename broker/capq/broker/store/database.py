"""Opens the store, brings it to today's format, and runs transactions on it. Every call here blocks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar

import sqlalchemy as sql
from sqlalchemy import Connection, Table

from capq.broker.changes.storage import StoreError
from capq.broker.store import tables
from capq.config.broker import is_postgres

LOCK_WAIT_S = 2
MAX_NAME_BYTES = 600  # PostgreSQL's index takes 2,704 bytes for a row, which has four names.
CREATION_LOCK = 0x63617071

# A server that vanishes, or a broker that freezes in a transaction, must not hold up the others for long.
_POSTGRES_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "10000", "keepalives_idle": "5"}
_POSTGRES_TIMERS = {"lock_timeout": "5s", "idle_in_transaction_session_timeout": "10s"}

T = TypeVar("T")


class Database:
    """An SQLite file or a PostgreSQL database. Its methods raise StoreError."""

    def __init__(self, place: str) -> None:
        self.file = None if is_postgres(place) else Path(place).expanduser().absolute()
        self.shown = str(self.file) if self.file else shown_url(place)
        self._place = place
        self._engine: sql.Engine | None = None
        self._opening = threading.Lock()

    def read(self, work: Callable[[Connection], T]) -> T:
        """Runs work that sees the store at one moment."""
        with self._errors(), self._opened().connect() as connection:
            if not self.file:
                connection.execution_options(isolation_level="REPEATABLE READ")
            return work(connection)

    def write(self, work: Callable[[Connection], T]) -> T:
        """Runs work in a transaction that no other writer overlaps."""
        with self._errors(), self._opened().begin() as connection:
            connection.execute(tables.state.update().values(id=1))
            return work(connection)

    def close(self) -> None:
        if self._engine:
            self._engine.dispose()

    def _opened(self) -> sql.Engine:
        with self._opening:
            if self._engine is None:
                engine = _sqlite_engine(self.file) if self.file else _postgres_engine(self._place)
                try:
                    with engine.begin() as connection:
                        _prepare(connection)
                except BaseException:
                    engine.dispose()
                    raise
                self._engine = engine
            elif self.file and not self.file.exists():  # SQLite would go on writing to what is unlinked.
                raise StoreError("its file has been deleted; restore it, or restart the broker for a new one")
            return self._engine

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Keeps only the database's first line, since the rest quotes the statement and its values."""
        try:
            yield
        except sql.exc.SQLAlchemyError as error:
            raise StoreError(str(getattr(error, "orig", None) or error).partition("\n")[0]) from None
        except OSError as error:
            raise StoreError(str(error.strerror)) from None


def shown_url(place: str) -> str:
    """Gives a PostgreSQL URL without its password, which may also be in the query."""
    return sql.make_url(place).set(query={}).render_as_string(hide_password=True)


def upsert(
    connection: Connection,
    table: Table,
    rows: Sequence[Mapping[str, Any]],
    if_there: Literal["replace", "add", "keep"] = "replace",
) -> None:
    """Inserts rows. `if_there` says what to do with the values of a row that has the same key already."""
    if not rows:
        return
    statement = getattr(sql.dialects, connection.dialect.name).insert(table)
    if if_there == "keep":
        connection.execute(statement.on_conflict_do_nothing(), rows)
        return
    given = {each.name: statement.excluded[each.name] for each in table.columns if not each.primary_key}
    values = {name: table.c[name] + value for name, value in given.items()} if if_there == "add" else given
    connection.execute(statement.on_conflict_do_update(index_elements=table.primary_key, set_=values), rows)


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
        cause = f"it is in a format after {tables.VERSION}, which only a newer capq knows"
        raise StoreError(cause) from None


def _prepare(connection: Connection) -> None:
    if connection.dialect.name == "postgresql":  # Brokers may start at once.
        connection.execute(sql.select(sql.func.pg_advisory_xact_lock(CREATION_LOCK)))
    if not sql.inspect(connection).has_table(tables.version.name):
        tables.metadata.create_all(connection)
        connection.execute(tables.state.insert().values(id=1, roster_changes=0))
        connection.execute(tables.version.insert().values(version_num=tables.VERSION))
    elif connection.scalar(sql.select(tables.version)) != tables.VERSION:
        migrate(connection)


def _sqlite_engine(file: Path) -> sql.Engine:
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not file.exists():  # To open and close a file would drop this process's locks on it.
        file.touch(mode=0o600)
    arguments = {"timeout": LOCK_WAIT_S, "isolation_level": None}
    engine = sql.create_engine(sql.URL.create("sqlite", database=str(file)), connect_args=arguments)
    # Python's driver would begin no transaction for reads, or for new tables.
    sql.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    sql.event.listen(engine, "connect", lambda driver, _: driver.execute("PRAGMA journal_mode=WAL").close())
    return engine


def _postgres_engine(place: str) -> sql.Engine:
    url = sql.make_url(place).set(drivername="postgresql+psycopg")
    engine = sql.create_engine(url.set(query=_POSTGRES_DEFAULTS | dict(url.query)), pool_pre_ping=True)
    timers = "; ".join(f"SET LOCAL {name} = '{value}'" for name, value in _POSTGRES_TIMERS.items())
    sql.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql(timers))
    return engine
