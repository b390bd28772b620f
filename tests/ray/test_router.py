"""The router against a real broker, without a cluster."""

import asyncio
import dataclasses
import gc
import json
import signal

import pytest
from pydantic import BaseModel

from testbed.broker import Broker
from testbed.certificates import Authority
from testbed.lab import Lab
from testbed.prompts import Conversation, prose
from testbed.waiting import PATIENCE_S, eventually
from tests.ray import require_ray

require_ray()

from tests.ray.doubles import Handle, Replica  # noqa: E402

pytestmark = pytest.mark.anyio

NEVER_FALL_BACK = 1000  # or a slow start of the session would count as faults


@dataclasses.dataclass
class Rig:
    """A test's own pool at the module's broker."""

    lab: Lab
    broker: Broker
    pool: str
    handles: list = dataclasses.field(default_factory=list)

    def handle(self, *replicas, **kwargs):
        defaults = {"broker": self.broker.address, "pool": self.pool, "max_fault_retries": NEVER_FALL_BACK}
        self.handles.append(Handle(list(replicas), **defaults | kwargs))
        return self.handles[-1]

    def replicas(self, count, slots=1):
        return [self.replica(str(number), slots) for number in range(count)]

    def replica(self, name, slots=1, **options):
        return Replica(f"{self.pool}-{name}", slots, **options)

    async def status(self):
        return next((pool for pool in (await self.broker.status()).pools if pool.name == self.pool), None)

    async def until(self, **wanted):
        __tracebackhide__ = True

        async def seen():
            status = await self.status()
            return status and {name: getattr(status, name) for name in wanted}

        await eventually(seen, equals=wanted)

    async def until_replicas(self, *replicas):
        async def seen():
            status = await self.status()
            return status and {each.url: each.capacity for each in status.replicas}

        await eventually(seen, equals={each.url: each.max_ongoing_requests for each in replicas})


@pytest.fixture(scope="module")
async def broker(shared_lab):
    return await shared_lab.broker()


@pytest.fixture
async def rig(request, shared_lab, broker):
    rig = Rig(shared_lab, broker, request.node.name)
    yield rig
    sessions = [handle.router._broker for handle in rig.handles]
    for session in sessions:
        session.close()
    try:
        async with asyncio.timeout(PATIENCE_S):
            await asyncio.gather(*(each._task for each in sessions))  # They end once every slot is back.
        await shared_lab.audit()
    finally:
        await shared_lab.tidy()


async def end_all(*tasks):
    for task in asyncio.as_completed(tasks):
        (await task).end()


async def test_routers_share_one_queue_and_one_cap(rig):
    replicas = rig.replicas(2, slots=2)
    handles = [rig.handle(*replicas) for _ in range(3)]
    tasks = [handle.start() for handle in handles for _ in range(3)]
    await rig.until(capacity=4, in_flight=4, waiting=5)

    await end_all(*tasks)
    await rig.until(in_flight=0, waiting=0, grants=9, releases=9, timeouts=0, most_waiting=5)
    assert [replica.rejections for replica in replicas] == [0, 0]


async def test_a_router_takes_its_tls_files_from_the_environment(rig, tmp_path, monkeypatch):
    lab = Lab(tmp_path)  # the module's would audit this broker without TLS
    authority = Authority(lab.directory)
    files = {"ca": authority.file, **authority.issue("capq.test")}
    for part, file in files.items():
        monkeypatch.setenv(f"CAPQ_BROKER_{part.upper()}", file)
    try:
        broker = await lab.broker(settings={f"broker.tls.{part}": file for part, file in files.items()})

        await end_all(rig.handle(rig.replica("only"), broker=broker.address).start())

        assert f"pool {rig.pool!r} was set" in broker.process.log
    finally:
        await lab.close()


async def test_a_call_that_fails_or_is_cancelled_releases_its_slot(rig):
    handle = rig.handle(*rig.replicas(1))
    (await handle.call()).end(RuntimeError())
    running = await handle.call()
    waiter = handle.start()
    await rig.until(in_flight=1, waiting=1)

    waiter.cancel()
    await rig.until(in_flight=1, waiting=0)
    running.end(asyncio.CancelledError())
    await rig.until(in_flight=0, grants=2, releases=2)


async def test_a_cancel_that_crosses_the_grant_releases_the_slot(rig):
    relay = await rig.lab.relay(rig.broker.address)
    (replica,) = rig.replicas(1)
    handle = rig.handle(replica, broker=relay.address)
    (await handle.call()).end()
    relay.replies.hold()
    waiter = handle.start()
    await rig.until(grants=2, in_flight=1)

    waiter.cancel()
    relay.resume()
    await rig.until(in_flight=0)
    assert replica.open == []


async def test_requests_wait_for_the_first_replica(rig):
    handle = rig.handle()
    waiter = handle.start()
    await rig.until(waiting=1, capacity=0)

    handle.router.update_replicas(rig.replicas(1))
    await end_all(waiter)
    await rig.until(grants=1, refusals=0)


async def test_replicas_are_registered_resized_and_unregistered(rig):
    first, second, third = rig.replicas(3, slots=2)
    router = rig.handle(first).router
    await rig.until_replicas(first)

    first.max_ongoing_requests = 5
    router.update_replicas([first, second, third])
    await rig.until_replicas(first, second, third)
    router.update_replicas([second, third])
    await rig.until_replicas(second, third)
    router.on_replica_actor_died(third.replica_id)
    await rig.until_replicas(second)


async def test_a_router_with_work_repairs_a_pool_that_a_stale_one_overwrote(rig):
    (replica,) = rig.replicas(1)
    handle = rig.handle(replica)
    (await handle.call()).end()
    await rig.broker.call("SetPool", name=rig.pool, settings_json=json.dumps({"replicas": []}))

    await end_all(handle.start())
    await rig.until_replicas(replica)


async def test_a_grant_for_an_unknown_replica_is_handed_back(rig):
    known, new = rig.replicas(2)
    handle = rig.handle(known)
    running = await handle.call()
    waiter = handle.start()
    await rig.until(waiting=1)

    async def handed_back():  # again each time, since the router may undo it
        await rig.broker.call("SetReplica", pool=rig.pool, url=new.url)
        return (await rig.status()).releases

    await eventually(handed_back)
    await rig.until(in_flight=1, waiting=1)
    handle.router.update_replicas([known, new])
    assert (await waiter).replica is new
    running.end()
    await end_all(waiter)


async def test_a_rejected_request_goes_elsewhere_and_the_replica_counts_as_fuller(rig):
    near, far = rig.replica("near", 3, node="here"), rig.replica("far", 3)
    handle = rig.handle(near, far)
    calls = [await handle.call()]
    near.taken_by_others = 2

    async def limit_after_a_rejection():  # again if the lower limit has lapsed unseen
        call = await handle.call()
        assert call.replica is far
        call.end()
        return (await rig.broker.replica(near)).limit

    await eventually(limit_after_a_rejection, equals=1)
    assert near.rejections >= 1

    async def limit():
        return (await rig.broker.replica(near)).limit

    near.taken_by_others = 0
    await eventually(limit, equals=3)
    calls.append(await handle.call())
    assert [call.replica for call in calls] == [near, near]
    for call in calls:
        call.end()


async def test_an_ended_call_frees_no_slot_but_its_own(rig):
    """The calls share a request id and a replica, and the rejected ones end too."""
    (replica,) = rig.replicas(1, slots=3)
    handle = rig.handle(replica)
    replica.taken_by_others = 3
    retried = handle.start()
    await eventually(lambda: replica.rejections >= 2)
    replica.taken_by_others = 0
    first, second = await retried, await handle.call()

    first.end()
    handle.router.on_request_completed(replica.replica_id, "id")
    await rig.until(in_flight=1, grants=replica.rejections + 2, releases=replica.rejections + 1)
    second.end()


@pytest.mark.parametrize(
    "settings", [{"max_waiting": 0}, {"timeouts": {"queue": 0.05}}], ids=["full", "late"]
)
async def test_a_full_queue_or_its_timer_is_no_fault(rig, settings):
    (replica,) = rig.replicas(1)
    handle = rig.handle(replica, pool_settings=settings)
    running = await handle.call()
    waiter = handle.start()

    async def refused_often():
        return (await rig.status()).refusals > 3

    await eventually(refused_often)
    assert not waiter.done()
    running.end()
    await end_all(waiter)
    await rig.until(grants=2)
    assert bool((await rig.status()).timeouts) == ("timeouts" in settings)


async def test_the_same_node_then_the_same_zone_are_preferences(rig):
    far, zone, node = rig.replica("far"), rig.replica("zone", zone="here"), rig.replica("node", node="here")
    handle = rig.handle(far, zone, node)
    calls = [await handle.call() for _ in range(3)]
    assert [call.replica for call in calls] == [node, zone, far]
    for call in calls:
        call.end()


async def test_a_model_prefers_its_holder_then_the_replica_with_the_fewest(rig):
    crowded = rig.replica("crowded", models="xy", node="here")
    emptiest, holder = rig.replica("emptiest", models="x"), rig.replica("holder", models="mxy")
    handle = rig.handle(crowded, emptiest, holder)
    calls = [await handle.call(model="m") for _ in range(3)]
    assert [call.replica for call in calls] == [holder, emptiest, crowded]
    for call in calls:
        call.end()


class ChatRequest(BaseModel):
    model: str
    messages: list


@pytest.mark.parametrize("spelling", ["dict", "pydantic", "keywords"])
async def test_a_conversation_returns_to_the_replica_with_its_prefix(rig, spelling):
    handle = rig.handle(*rig.replicas(3, slots=4))
    conversations = [Conversation(turn_size=20_000) for _ in range(3)]

    async def homes(order):
        calls = {}
        for conversation in order:
            body = conversation.next_turn()
            if spelling == "keywords":
                calls[conversation] = await handle.call(messages=body["messages"])
            else:
                calls[conversation] = await handle.call(body if spelling == "dict" else ChatRequest(**body))
        for call in calls.values():
            call.end()
        await rig.until(in_flight=0)
        return {conversation: call.replica for conversation, call in calls.items()}

    first = await homes(conversations)
    assert len(set(first.values())) == 3
    assert await homes(conversations[::-1]) == first
    assert await homes(conversations[1:] + conversations[:1]) == first


async def test_a_session_id_keeps_its_replica(rig):
    handle = rig.handle(*rig.replicas(3, slots=8))
    other = await handle.call()
    first = await handle.call(session="one")
    other.end()
    second = await handle.call(session="one")
    assert second.replica is first.replica
    first.end()
    second.end()


async def test_arguments_that_are_not_json_are_routed_all_the_same(rig):
    handle = rig.handle(*rig.replicas(1))
    await end_all(handle.start({"messages": [object()], "tools": [object()]}), handle.start(prompt=prose(10)))
    await rig.until(grants=2)


async def test_a_long_call_keeps_its_slot_past_the_timers_and_a_broker_restart(rig):
    (replica,) = rig.replicas(1)
    handle = rig.handle(replica)
    running = await handle.call()
    waiter = rig.handle(replica).start()
    await rig.until(in_flight=1, waiting=1)

    await rig.lab.restart(rig.broker, signal.SIGKILL)
    await rig.broker.until(recovering=False)  # as long as a session takes to expire
    await rig.until(capacity=1, in_flight=1, waiting=1, grants=0)
    running.end()
    await end_all(waiter)
    assert replica.rejections == 0


async def test_faults_end_in_power_of_two_choices_until_the_broker_is_found_again(rig):
    relay = await rig.lab.relay(rig.broker.address)
    relay.drop(and_refuse=True)
    replicas = rig.replicas(2)
    handle = rig.handle(*replicas, broker=relay.address, max_fault_retries=3)
    loop = asyncio.get_running_loop()
    started_at = loop.time()
    calls = [await handle.call(), await handle.call()]
    assert loop.time() - started_at >= 0.025 + 0.05 + 0.1
    assert {call.replica for call in calls} == set(replicas)
    waiter = handle.start()
    await eventually(lambda: handle.router.num_pending_requests)

    relay.resume()
    await rig.until(in_flight=2, waiting=1, grants=0)
    for call in calls:
        call.end()
    await end_all(waiter)
    await rig.until(in_flight=0, grants=1)


async def test_a_waiter_falls_back_when_the_broker_goes_silent(rig):
    relay = await rig.lab.relay(rig.broker.address)
    handle = rig.handle(*rig.replicas(1), broker=relay.address, max_fault_retries=3)
    await eventually(
        lambda: handle.router._broker.present.is_set() and handle.router._broker._session.in_touch
    )

    relay.go_silent()
    call = await handle.call()
    assert (await rig.status()).grants == 0
    call.end()
    relay.resume()


async def test_settings_that_the_broker_refuses_are_logged_and_requests_are_served(rig, caplog):
    handle = rig.handle(*rig.replicas(1), pool_settings={"max_waiting": -1}, max_fault_retries=3)
    await end_all(handle.start())
    await eventually(lambda: "max_waiting" in caplog.text)


async def test_a_router_that_is_dropped_ends_its_session(rig):
    await rig.broker.until(sessions=0)
    rig.handle(*rig.replicas(1))
    await rig.broker.until(sessions=1)
    task = rig.handles.pop().router._broker._task
    gc.collect()
    await task
    await rig.broker.until(sessions=0)
