"""An SQLite store's file, which may be deleted or replaced while it is open. Every call here blocks."""

from __future__ import annotations

import logging
import sqlite3
from contextlib import closing
from pathlib import Path

import sqlalchemy as sql

from capq.broker.changes.storage import StoreError

LOCK_WAIT_S = 2

log = logging.getLogger(__name__)


class SqliteFile:
    """Holds the file open, so that what it has is not lost with its name."""

    def __init__(self, path: Path) -> None:
        self._path = path
        _create(path)
        self._inode = path.stat().st_ino
        self._held = sqlite3.connect(path, LOCK_WAIT_S, isolation_level=None, check_same_thread=False)
        try:
            self._held.execute("PRAGMA journal_mode=WAL").close()
            self._held.execute("SELECT count(*) FROM sqlite_master").close()  # This opens the log too.
        except sqlite3.Error:
            self._held.close()
            raise

    def engine(self) -> sql.Engine:
        url = sql.URL.create("sqlite", database=str(self._path))
        engine = sql.create_engine(url, connect_args={"timeout": LOCK_WAIT_S, "isolation_level": None})
        # Python's driver would begin no transaction for reads, or for new tables.
        sql.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
        return engine

    def is_in_place(self) -> bool:
        """If it is not, SQLite goes on writing to a file that no restart will find."""
        try:
            return self._path.stat().st_ino == self._inode
        except FileNotFoundError:
            return False

    def put_back(self) -> None:
        """Writes a deleted file again, as a new one that has yet to be opened."""
        path = self._path
        if path.exists():
            raise StoreError("its file has been replaced while it was open; restart the broker")
        (draft := path.with_name(f"{path.name}.new")).unlink(missing_ok=True)
        _create(draft)
        with closing(sqlite3.connect(draft)) as copy:
            self._held.backup(copy)
        for suffix in ("-wal", "-shm"):  # They belong to the deleted file, and would damage the copy.
            path.with_name(path.name + suffix).unlink(missing_ok=True)
        draft.replace(path)
        log.warning("The store %s had been deleted, and is written again with all that it had", path)

    def close(self) -> None:
        self._held.close()


def _create(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not path.exists():  # To open and close a file would drop this process's locks on it.
        path.touch(mode=0o600)
