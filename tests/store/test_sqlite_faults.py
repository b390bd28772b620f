"""An SQLite store that is full, locked, damaged or deleted."""

import shutil
import signal
import sqlite3
from contextlib import closing, contextmanager

import psutil
import pytest

from testbed.waiting import eventually
from tests.store.support import (
    again,
    end,
    new_key,
    send,
    serve,
    spooled,
    status_of,
    trouble,
    until_healed,
    until_stored,
)

pytestmark = pytest.mark.anyio


@pytest.fixture
async def used(lab, folder):
    """A `capq serve` whose store has a key and three requests, and that key."""
    replica = await lab.replica()
    stack = await serve(lab, replica.url, "--run-dir", folder)
    key = await new_key(stack.broker, "team")
    await send(stack.client(), 3, key)
    await until_stored(stack.broker, 3)
    return stack, key


@contextmanager
def locked(stack, file):
    with closing(sqlite3.connect(file, 30, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def full(stack, file):
    """The limit holds for each file, and of the process's files only the store's log is that large."""
    if not psutil.LINUX:
        pytest.skip("it sets another process's limit")
    process = psutil.Process(stack.broker.process.pid)
    unlimited = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (file.with_name("store.db-wal").stat().st_size, unlimited[1]))
    yield
    process.rlimit(psutil.RLIMIT_FSIZE, unlimited)


@pytest.mark.parametrize("fault", [locked, full])
async def test_a_store_that_takes_no_writes_stops_nothing_and_loses_nothing(used, folder, fault):
    stack, key = used
    with fault(stack, folder / "store.db"):
        await send(stack.client(), 4, key)
        await eventually(lambda: trouble(stack.broker))
        await send(stack.client(), 4, key)
        assert await status_of(stack.client()) == 401
        await eventually(lambda: spooled(folder))

    await until_healed(stack.broker)
    await until_stored(stack.broker, 11)
    await eventually(lambda: spooled(folder), equals=[])


async def test_capq_stops_and_starts_on_a_locked_store(used, folder):
    stack, key = used
    with locked(stack, folder / "store.db"):
        await send(stack.client(), 4, key)
        assert await end(stack.broker.process, signal.SIGTERM) == 0
        stack = await again(stack)
        assert "locked" in await eventually(lambda: trouble(stack.broker))
        await send(stack.client(), 4, key)

    await until_stored(stack.broker, 11)


@pytest.mark.parametrize("start", [0, 4096], ids=["its head", "its tables"])
async def test_a_damaged_store_opens_no_door_and_is_left_alone_until_it_is_restored(used, folder, start):
    stack, key = used
    await end(stack.broker.process, signal.SIGTERM)
    whole = (file := folder / "store.db").read_bytes()
    file.write_bytes(damaged := whole[:start].ljust(len(whole), b"?"))

    stack = await again(stack)

    assert await trouble(stack.broker)
    await eventually(lambda: "cannot be used" in stack.broker.process.output)
    for headers in (key, None):
        answer = await stack.client().post(headers=headers)
        assert (answer.status, answer.json["error"]["code"]) == (503, "store_away")
    assert file.read_bytes() == damaged
    (draft := folder / "restored").write_bytes(whole)
    draft.replace(file)
    await until_healed(stack.broker)
    await eventually(lambda: status_of(stack.client(), key), equals=200)
    await until_stored(stack.broker, 4)


async def test_a_damaged_store_stops_no_capq_that_never_had_tenants(lab, folder):
    (folder / "store.db").write_bytes(b"?" * 8192)
    replica = await lab.replica()
    stack = await serve(lab, replica.url, "--run-dir", folder)

    await send(stack.client(), 3)
    assert "not a database" in await trouble(stack.broker)
    (folder / "store.db").unlink()

    await until_healed(stack.broker)
    await until_stored(stack.broker, 3)


@pytest.mark.parametrize("what", ["its file", "its folder"])
async def test_a_store_that_is_deleted_while_it_is_open_is_written_again(used, folder, what):
    stack, key = used

    shutil.rmtree(folder, ignore_errors=True) if what == "its folder" else (folder / "store.db").unlink()
    await send(stack.client(), 4, key)

    await stack.broker.process.until_logged("is written again")
    await until_stored(stack.broker, 7)
    await eventually((folder / "store.db-needs-keys").exists)
    stack = await again(stack)
    assert [await status_of(stack.client(), each) for each in (key, None)] == [200, 401]
    await until_stored(stack.broker, 8)


async def test_a_store_that_is_replaced_while_it_is_open_is_not_written(used, folder):
    stack, key = used
    (other := folder / "other").write_bytes(b"other")

    other.replace(folder / "store.db")

    assert "replaced" in await eventually(lambda: trouble(stack.broker))
    await send(stack.client(), 2, key)
    assert await end(stack.broker.process, signal.SIGTERM) == 0
    assert ((folder / "store.db").read_bytes(), len(spooled(folder))) == (b"other", 1)


async def test_a_lost_store_opens_no_door_until_its_last_tenant_is_removed(used, folder):
    stack, key = used
    await end(stack.broker.process, signal.SIGTERM)
    (folder / "store.db").unlink()

    stack = await again(stack)

    assert [await status_of(stack.client(), each) for each in (key, None)] == [503, 503]
    assert "store.db-needs-keys" in await trouble(stack.broker)
    await send(stack.client(), 1, await new_key(stack.broker, "team"))
    assert (await trouble(stack.broker), await status_of(stack.client())) == ("", 401)
    await stack.broker.call("RemoveTenant", name="team", allow_anyone=True)
    await send(stack.client(), 1)
    await send((await again(stack)).client(), 1)
