"""What every store must do. A test module subclasses `Contract`, and gives it the fixture `open_store`."""

import contextlib

import pytest

from capq.broker.changes.record import Unreadable
from capq.broker.changes.storage import StoreError
from capq.broker.changes.stored import MAX_RECORD_BYTES, StoredChanges, TooLarge
from capq.broker.election.store import Holder
from capq.broker.overlay import Overlay
from capq.config.schema import Config
from testbed.waiting import eventually

LONG_LEASE_S = 600


@contextlib.asynccontextmanager
async def closing_all(make):
    """Yields `make`, and then closes the stores that it made."""
    async with contextlib.AsyncExitStack() as stack:

        def open_store(*arguments, **options):
            store = make(*arguments, **options)
            stack.push_async_callback(store.close)
            return store

        yield open_store


async def until_elected(store):
    async def leads():
        return (await store.claim()).is_us

    await eventually(leads)


async def take_over(store, leads=lambda: True):
    """The changes of a broker that is elected, and its overlay."""
    overlay = Overlay(Config())
    changes = StoredChanges(store, overlay, leads, lambda: None)
    await until_elected(store)
    await changes.take_over()
    return changes, overlay


def adding(pool, **settings):
    return lambda overlay: overlay.set_pool(pool, settings)


class Contract:
    async def test_one_leads_until_it_resigns(self, open_store):
        one, other = open_store("one"), open_store("other")

        assert await one.claim() == Holder("one", is_us=True)
        assert await other.claim() == Holder("one")
        await other.resign()
        assert await one.claim() == Holder("one", is_us=True)

        await one.resign()
        assert await other.claim() == Holder("other", is_us=True)
        assert await one.claim() == Holder("other")

    async def test_a_silent_leader_is_replaced_and_can_store_nothing_more(self, open_store):
        one, other = open_store("one", lease_s=1), open_store("other")
        await until_elected(one)
        old_overlay = Overlay(Config())
        old = StoredChanges(one, old_overlay, lambda: True, lambda: None)  # so only the store stops it

        new, _ = await take_over(other)
        await new.make(adding("kept"))
        with pytest.raises(StoreError, match="lost the election lease"):
            await old.make(adding("refused"))

        assert old_overlay.pools() == {}
        await old.follow()
        assert list(old_overlay.pools()) == ["kept"]

    async def test_taking_over_voids_a_write_that_is_under_way(self, open_store):
        store = open_store("one")
        await take_over(store)
        before = await store.read()

        await take_over(store)

        assert not await store.write(b"late", before.version)

    async def test_a_record_at_the_limit_fits_and_a_larger_one_is_refused(self, open_store):
        store = open_store("one")
        changes, overlay = await take_over(store)

        await changes.make(adding("large", managed_by="x" * (MAX_RECORD_BYTES - 200)))
        with pytest.raises(TooLarge):
            await changes.make(adding("more", managed_by="x" * 200))

        assert list(overlay.pools()) == list((await take_over(store))[1].pools()) == ["large"]

    async def test_a_newer_format_is_never_overwritten(self, open_store, caplog):
        store, newer = open_store("one"), b'{"version": 2}'
        await until_elected(store)
        assert await store.write(newer, (await store.read()).version)

        changes, overlay = await take_over(store)
        for attempt in (changes.make(adding("pool")), changes.repair()):
            with pytest.raises(Unreadable):
                await attempt

        assert ((await store.read()).data, overlay.pools()) == (newer, {})
        assert caplog.text.count("format 2") == 1
        assert await store.write(b"", (await store.read()).version)  # as an operator would clear it
        await changes.make(adding("pool"))
        assert list(overlay.pools()) == ["pool"]
