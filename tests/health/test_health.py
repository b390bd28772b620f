"""A replica is judged by its probes and by its real answers, and busy is not taken for dead."""

import asyncio

import pytest

from testbed.canned import chat_event
from testbed.client import statuses
from testbed.prompts import Conversation, chat
from testbed.replica import Call, replying, stay_silent
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

QUICK_PROBES = {"defaults.health.interval": "50ms"}
IMPATIENT_PROBES = {
    "defaults.health.interval": "500ms",
    "defaults.health.timeout": "750ms",
    "defaults.health.fall": 2,
}


async def stream_steadily(call):
    call.stream()
    while call.is_open:
        call.write(chat_event("and"))
        await asyncio.sleep(0.05)


async def send_until_ejected(stack, replica):
    async def is_ejected():
        await stack.client().post()
        return await stack.broker.state_of(replica) == "EJECTED"

    await eventually(is_ejected)


async def test_health_has_a_line_for_each_replica_and_fails_only_when_all_are_down(lab, link):
    stack = await lab.stack(2, link=link, settings=QUICK_PROBES)
    (first, second), client = stack.fleet, stack.client()

    await first.stop()
    await client.until_body_has("/health", f"{first.url} DOWN")
    health = await client.get("/health")
    assert health.status == 200
    assert sorted(health.text.splitlines()) == sorted([f"{first.url} DOWN", f"{second.url} UP"])

    second.routes["/health"] = replying(503)
    await client.until_status("/health", 503)
    refusal = await client.post()
    assert (refusal.status, "retry-after" in refusal.headers) == (503, True)

    await first.start()
    await client.until_status("/health", 200)
    assert (await client.post()).replica == first.url


async def test_capq_may_start_before_its_replicas(lab):
    replica = await lab.replica()
    await replica.stop()
    broker, frontend = await lab.serve(replica.url, settings=QUICK_PROBES)
    client = lab.client(frontend.url)
    await broker.until_state(replica, "DOWN")
    assert [await client.status_of(path) for path in ("/-/live", "/-/healthz", "/health")] == [200, 503, 503]

    await replica.start()

    await client.until_status("/-/healthz", 200)
    assert (await client.post()).status == 200


async def test_it_takes_several_probes_in_a_row_to_change_a_verdict(lab):
    stack = await lab.stack(2, settings=QUICK_PROBES | {"defaults.health.fall": 3, "defaults.health.rise": 2})
    replica, probes = stack.fleet[0], asyncio.Queue()
    replica.routes["/health"] = probes.put_nowait
    probe, states = await probes.get(), []

    for status in (503, 503, 200, 503, 503, 503, 200, 503, 200, 200):
        probe.reply(status)
        probe = await probes.get()
        states.append(await stack.broker.state_of(replica))

    assert states == ["UP"] * 5 + ["DOWN"] * 4 + ["UP"]


async def test_a_replica_that_streams_is_up_though_its_probe_hangs(lab):
    stack = await lab.stack(3, settings=IMPATIENT_PROBES)
    stack.fleet.follow(stream_steadily)
    answer = await (await stack.client().send(chat(stream=True))).until_head()
    busy = stack.fleet.that_served(answer)
    idle = next(replica for replica in stack.fleet if replica is not busy)

    busy.routes["/health"] = idle.routes["/health"] = stay_silent
    await asyncio.gather(stack.broker.until_state(idle, "DOWN"), busy.until_probed(4))

    assert await stack.broker.state_of(busy) == "UP"
    busy.release()
    assert (await answer).is_whole_chat_stream


async def test_hanging_probes_neither_overlap_nor_empty_the_pool_nor_cut_a_stream(lab):
    stack = await lab.stack(2, settings=IMPATIENT_PROBES | {"defaults.health.interval": "100ms"})
    stack.fleet.hold()
    answer, _ = await stack.open_stream(stack.client())
    open_at_each_probe = []

    def hang(call):
        open_at_each_probe.append(sum(p.is_open and p.path == "/health" for p in call.replica.probes))

    for replica in stack.fleet:
        replica.routes["/health"] = hang
    await asyncio.gather(*(replica.until_probed(5) for replica in stack.fleet))
    stack.fleet.release()

    assert (await answer).is_whole_chat_stream
    assert (await stack.client().post()).status == 200
    assert max(open_at_each_probe) == 1


async def test_a_replica_that_fails_its_work_is_ejected_until_one_trial_succeeds(lab):
    settings = {"defaults.health.eject_after": 3, "defaults.health.eject_for": "500ms"}
    stack = await lab.stack(2, capacity=2, settings=QUICK_PROBES | settings)
    broken, _ = stack.fleet
    broken.script = replying(500)

    await send_until_ejected(stack, broken)
    assert len(broken.arrivals) == 3
    await broken.until_probed(15)
    assert await stack.broker.state_of(broken) == "EJECTED"

    stack.fleet.hold()
    answers = await stack.client().send_many(6)
    trial = await broken.next_call()
    await stack.broker.until(in_flight=3, waiting=3)
    trial.answer()
    await stack.broker.until_state(broken, "UP")

    stack.fleet.release()
    assert await statuses(answers) == [200] * 6


async def test_a_replica_whose_work_hangs_is_ejected_though_its_probe_passes(lab):
    settings = {
        "defaults.timeouts.first_byte": "1s",
        "defaults.health.eject_after": 2,
        "defaults.health.eject_for": "1h",
    }
    stack = await lab.stack(2, settings=settings)
    hung, working = stack.fleet
    hung.hold()

    await send_until_ejected(stack, hung)

    assert {(await stack.client().post()).replica for _ in range(6)} == {working.url}


async def test_the_last_replica_is_never_ejected(lab):
    stack = await lab.stack(2, settings={"defaults.health.eject_after": 1, "defaults.health.eject_for": "1h"})
    stack.fleet.follow(replying(500))
    assert {(await stack.client().post()).status for _ in range(10)} == {500}

    stack.fleet.follow(Call.answer)

    assert (await stack.client().post()).status == 200


async def test_clients_mistakes_and_cancels_count_against_no_replica(lab, link):
    settings = {"defaults.health.eject_after": 1, "defaults.health.eject_for": "1h"}
    stack = await lab.stack(2, link=link, settings=settings)

    stack.fleet.follow(replying(500))  # as llama.cpp does
    for body in (b'{"messages": ', b'{"prompt": "\\ud83d"}', b'{"prompt": "\xf0\x9f"}', b'{"messages": [1]}'):
        assert (await stack.client().post(body)).status == 500
    stack.fleet.follow(replying(400))
    for client in (stack.client("h1"), stack.client("h2")) * 50:
        assert (await client.post()).status == 400
    stack.fleet.hold()
    for client in (stack.client("h1"), stack.client("h2")) * 25:
        unanswered = await client.send()
        await stack.fleet.next_call()
        streaming, _ = await stack.open_stream(client)
        unanswered.leave()
        streaming.leave("rst")
    await stack.broker.until(in_flight=0)
    stack.fleet.release()

    assert len(stack.fleet.arrivals) == 204
    assert [await stack.broker.state_of(replica) for replica in stack.fleet] == ["UP", "UP"]
    assert (await stack.client().post()).status == 200


async def test_a_replica_that_refuses_is_treated_as_fuller_for_a_while(lab):
    stack = await lab.stack(capacity=8)
    stack.replica.hold()
    answers = await stack.client().send_many(3)
    calls = [await stack.replica.next_call() for _ in answers]

    async def limit():
        return (await stack.broker.replica(stack.replica)).limit

    calls[0].reply(503)

    await eventually(limit, equals=2)
    await eventually(limit, equals=8)
    stack.replica.release()
    assert sorted(await statuses(answers)) == [200, 200, 503]


@pytest.mark.parametrize(("slow_start", "reached"), [("1h", 1), ("1s", 8)])
async def test_a_replica_that_joins_a_busy_pool_ramps_up_to_its_capacity(lab, slow_start, reached):
    stack = await lab.stack(3, capacity=8, settings={"defaults.health.slow_start": slow_start})
    newcomer = await lab.replica()
    lab.fleet.hold()
    answers = await stack.client().send_many(60)
    await stack.broker.until(in_flight=24, waiting=36)

    await stack.broker.call("SetReplica", url=newcomer.url)
    await newcomer.until_open(reached)
    await stack.broker.until(in_flight=24 + reached, waiting=36 - reached)
    lab.fleet.release()

    assert await statuses(answers) == [200] * 60
    assert newcomer.peak == reached


async def test_a_restarted_replicas_prefixes_are_forgotten(lab):
    stack = await lab.stack(settings=QUICK_PROBES)
    client, conversations = stack.client(), [Conversation() for _ in range(8)]
    for conversation in conversations:
        await client.post(conversation.next_turn())
    other = await lab.replica()
    await stack.broker.call("SetReplica", url=other.url)
    await stack.broker.until_state(other, "UP")

    await stack.replica.stop()
    await stack.broker.until_state(stack.replica, "DOWN")
    await stack.replica.start()
    await stack.broker.until_state(stack.replica, "UP")

    reached = {(await client.post(conversation.next_turn())).replica for conversation in conversations}
    assert reached == {stack.replica.url, other.url}
