"""Gives an observed core a real store, with usage of the test's choice in it."""

from contextlib import contextmanager, suppress
from time import time
from uuid import uuid4

from capq.broker.changes.storage import StoreError
from capq.broker.store import usage
from capq.broker.store.keeper import Keeper
from capq.protocol.messages import UsageReport


@contextmanager
def store_of(observer, folder):
    keeper = Keeper(str(folder / "store.db"), folder, observer.core, lambda: None, lambda: None)
    observer.keeper = keeper
    try:
        yield keeper
    finally:
        keeper.database.close()


async def break_store(keeper):
    """Has the store fail from now on, as when its server goes away."""

    def refuse(_):
        raise StoreError("connection refused")

    keeper.database.read = keeper.database.write = refuse
    with suppress(StoreError):
        await keeper.change_roster(lambda _: None)


def add_usage(keeper, *lines):
    """Each line has fields of a UsageReport. By default it is one request that has just ended."""
    usual = {"requests": 1, "ended_at": time(), "model": "smol", "pool": "main"}
    reports = [UsageReport(serial, **usual | line) for serial, line in enumerate(lines, 1)]
    keeper.database.write(lambda connection: usage.add(connection, {uuid4().hex: reports}, int(time())))
