"""SIGHUP applies the file without cutting a request, and a bad file changes nothing."""

import signal

import pytest

from testbed.client import statuses

pytestmark = pytest.mark.anyio


async def reload(stack, expecting="Reloaded"):
    process = stack.broker.process
    earlier = process.log.count(expecting)
    process.signal(signal.SIGHUP)
    await process.until_logged(expecting, times=earlier + 1)


def chat_pool(*replicas, **settings):
    return {"chat": {"replicas": replicas, **settings}}


async def test_a_replica_is_swapped_while_its_stream_finishes(lab, link):
    old = await lab.replica()
    stack = await lab.stack(pools=chat_pool(old, capacity=1), link=link)
    new, client = await lab.replica(), stack.client()
    old.hold()
    stream, call = await stack.open_stream(client)
    queued = await client.send()
    await stack.broker.until(waiting=1)

    lab.configure(pools=chat_pool(new, capacity=1))
    await reload(stack)

    assert (await queued).replica == new.url
    call.answer()
    assert (await stream).is_whole_chat_stream
    await stack.broker.until_state(old, None)


async def test_a_new_capacity_applies_to_those_that_wait(lab):
    replica = await lab.replica()
    stack = await lab.stack(pools=chat_pool(replica, capacity=1))
    replica.hold()
    answers = await stack.client().send_many(5)
    await stack.broker.until(in_flight=1, waiting=4)

    lab.configure(pools=chat_pool(replica, capacity=3))
    await reload(stack)

    await stack.broker.until(in_flight=3, waiting=2)
    replica.release()
    assert await statuses(answers) == [200] * 5


async def test_a_bad_file_changes_nothing_and_says_why(lab):
    replica = await lab.replica()
    stack = await lab.stack(pools=chat_pool(replica, capacity=2))

    lab.configure(pools=chat_pool(replica, capacity=7, max_wating=1))
    await reload(stack, expecting="Reload failed")
    await stack.broker.process.until_logged("max_wating")
    lab.config_file.write_text("pools: [unclosed")
    await reload(stack, expecting="Reload failed")
    lab.config_file.unlink()
    await reload(stack, expecting="Reload failed")

    assert (await stack.broker.replica(replica)).capacity == 2
    assert (await stack.client().post()).status == 200


async def test_tenants_that_a_reload_added_are_not_lost_by_the_next(lab):
    pools = chat_pool(await lab.replica())
    stack = await lab.stack(pools=pools)
    lab.configure(pools=pools, tenants={"search": {"keys": ["secret"]}})
    await reload(stack)

    lab.configure(pools=pools)
    await reload(stack, expecting="Reload failed")

    assert (await stack.client().post()).status == 401


async def test_pools_that_a_reload_added_are_not_lost_by_the_next(lab):
    replica = await lab.replica()
    lab.configure(pools={})
    broker = await lab.broker("--config", lab.config_file)
    lab.configure(pools=chat_pool(replica))
    broker.process.signal(signal.SIGHUP)
    await broker.process.until_logged("Reloaded")

    lab.configure(pools={})
    broker.process.signal(signal.SIGHUP)
    await broker.process.until_logged("Reload failed")

    assert list(await broker.replicas()) == [replica.url]


async def test_a_new_key_reaches_the_frontend(lab):
    replica = await lab.replica()
    stack = await lab.stack(pools=chat_pool(replica, api_key="old"), link="remote")

    lab.configure(pools=chat_pool(replica, api_key="new"))
    await reload(stack)
    await stack.client().post()

    assert replica.arrivals[-1].headers["authorization"] == "Bearer new"


async def test_a_run_time_change_outlives_a_reload_until_the_files_own_entry_changes(lab):
    listed = await lab.replica()
    stack = await lab.stack(pools=chat_pool({"url": listed, "capacity": 2}))
    added = await lab.replica()

    async def capacities():
        return {url: status.capacity for url, status in (await stack.broker.replicas()).items()}

    await stack.broker.call("SetReplica", url=listed.url, capacity=5)
    await stack.broker.call("SetReplica", url=added.url, capacity=6)
    await reload(stack)
    assert await capacities() == {listed.url: 5, added.url: 6}

    lab.configure(pools=chat_pool({"url": listed, "capacity": 3}))
    await reload(stack)
    assert await capacities() == {listed.url: 3, added.url: 6}


@pytest.mark.parametrize(
    ("flags", "kept"), [((), 2), (("--store", "none"), 1)], ids=["by default", "no store"]
)
async def test_a_run_time_change_outlives_a_restart_unless_nothing_is_kept(lab, flags, kept):
    listed, added = await lab.replicas(2)
    broker = await lab.broker(listed.url, *flags)
    await broker.call("SetReplica", url=added.url)

    await lab.restart(broker)

    assert list(await broker.replicas()) == [listed.url, added.url][:kept]


async def test_sighup_does_not_end_a_frontend(lab):
    stack = await lab.stack(link="remote")
    stack.replica.hold()
    stream, call = await stack.open_stream(stack.client())

    stack.frontend.process.signal(signal.SIGHUP)
    await stack.frontend.process.until_logged("Reloaded")
    call.answer()

    assert (await stream).is_whole_chat_stream


async def test_a_reload_that_drops_the_only_issuer_is_refused(lab):
    pools = {"main": {"replicas": [await lab.replica()]}}
    issuer = {"issuer": "https://login.example.com", "audience": "capq", "tenant_claim": "team"}
    lab.configure(pools=pools, issuers=[issuer])
    broker = await lab.broker("--config", lab.config_file)

    for issuers, cause in ([], "would let anyone in"), ([issuer, issuer], "two have the same `issuer`"):
        lab.configure(pools=pools, issuers=issuers)
        broker.process.signal(signal.SIGHUP)
        await broker.process.until_logged(cause)

    assert "Reloaded" not in broker.process.log
