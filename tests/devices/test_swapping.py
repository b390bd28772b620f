"""Models take turns on a device, and every ending is clean."""

import asyncio
import signal

import pytest

from testbed.engine_stacks import QUICK_PROBES, ask, serve
from testbed.engines import MockOllama, MockSglang, MockVllm
from testbed.lab import Stack
from testbed.prompts import MESSAGES
from testbed.replica import Fleet
from testbed.users import Users
from testbed.waiting import eventually
from tests.devices.conftest import sharing

pytestmark = pytest.mark.anyio


async def shared(lab, engines, **config):
    return await serve(lab, engines, settings=QUICK_PROBES, **{"pools": {"main": sharing(*engines)}} | config)


async def served_by(stack, model):
    answer = await stack.client().post(ask(model=model))
    assert answer.status == 200, answer.body
    return answer.headers["x-capq-replica"]


async def give_device_to(stack, engine):
    assert await served_by(stack, engine.models[0]) == engine.url
    await eventually(lambda: engine.device.awake, equals=[engine])


async def test_vllm_and_sglang_take_turns_under_the_sdk(lab, engines):
    a, b = pair = await engines(MockVllm, MockSglang)
    a.token_s = b.token_s = a.wake_s = b.wake_s = 0.01
    stack = await shared(lab, pair, pools={"main": sharing(a, b, health={"path": "/health"})})
    for engine in (a, b, a, b):  # Until both are timed, turns are as long as on a GPU.
        await give_device_to(stack, engine)

    async with (
        Users(stack.frontend.url, 2, model="a") as of_a,
        Users(stack.frontend.url, 2, model="b") as of_b,
    ):
        for _ in range(2):
            await of_b.until_served_by(b)
            await of_a.until_served_by(a)

    assert of_a.failed == of_b.failed == []
    assert not b.is_garbled
    assert {job.query["mode"] for job in a.probes if job.path == "/sleep"} == {"wait"}
    assert "/health" not in {job.path for job in b.probes}


async def test_a_sleeper_in_another_pool_is_listed_counts_tokens_and_cannot_be_woken_by_a_client(
    lab, engines
):
    a, b = pair = await engines(MockVllm, MockVllm)
    stack = await shared(lab, pair, pools={"one": sharing(a), "two": sharing(b)})
    client = stack.client()
    await give_device_to(stack, a)

    assert {card["id"] for card in (await client.get("/v1/models")).json["data"]} == {"a", "b"}
    for path in ("/sleep", "/wake_up", "/release_memory_occupation", "/resume_memory_occupation"):
        assert (await client.post(ask(model="b"), path=path)).status == 403
    assert a.device.awake == [a]
    assert (await client.post(ask(model="b"), path=f"{MESSAGES}/count_tokens")).status == 200
    await give_device_to(stack, b)


async def test_a_failed_wake_is_tried_twice_and_the_last_model_comes_back(lab, engines):
    a, b = pair = await engines(MockVllm, MockVllm)
    stack = await shared(lab, pair)
    await give_device_to(stack, a)

    b.failing_wakes = 1
    await give_device_to(stack, b)

    a.failing_wakes, earlier = 100, a.orders.count("wake")
    answer = await stack.client().post(ask(model="a"))
    assert (answer.status, a.orders.count("wake") - earlier) == (503, 2)
    assert b"did not wake" in answer.body
    await eventually(lambda: a.device.awake, equals=[b])
    await give_device_to(stack, b)


async def test_an_engine_that_restarts_awake_is_put_to_sleep_again(lab, engines):
    a, *others = every = await engines(MockVllm, MockVllm, MockSglang)
    stack = await shared(lab, every)
    await give_device_to(stack, a)

    await asyncio.gather(*(engine.restart() for engine in others))

    await eventually(lambda: a.device.awake, equals=[a])
    await a.stop()
    await give_device_to(stack, others[0])


async def test_an_engine_that_would_wake_to_garbage_is_never_put_to_sleep(lab, engines):
    a, b = pair = await engines(MockSglang, MockVllm)
    a.cpu_backup = False
    b.sleep()
    stack = await shared(lab, pair)

    answer = await stack.client().post(ask(model="b"))

    assert answer.status == 503
    assert b"--enable-weights-cpu-backup" in answer.body
    assert await served_by(stack, "a") == a.url
    assert a.orders == b.orders == []


async def test_a_broker_that_is_killed_in_a_wake_fails_no_request(lab, engines):
    a, b = pair = await engines(MockVllm, MockSglang)
    lab.configure(pools={"main": sharing(a, b)})
    stack = await lab.stack_before(Fleet(pair), "--config", lab.config_file, frontends=1)
    await give_device_to(stack, a)
    b.may_wake.clear()
    asked = [asyncio.create_task(served_by(stack, "b"))]
    await eventually(lambda: b.holds_memory)
    asked.append(asyncio.create_task(served_by(stack, "a")))

    await lab.restart(stack.broker, signal.SIGKILL)
    earlier = len(b.orders)
    await eventually(lambda: len(b.orders) > earlier)
    b.may_wake.set()

    assert await asyncio.gather(*asked) == [b.url, a.url]


async def test_a_frontend_out_of_touch_keeps_its_stream_and_sends_nothing_to_a_sleeper(lab, engines):
    a, b = pair = await engines(MockSglang, MockVllm)
    lab.configure(pools={"main": sharing(a, b)})
    broker = await lab.broker("--config", lab.config_file)
    relay = await lab.relay(broker.address)
    frontends = await asyncio.gather(lab.frontend(relay.address), lab.frontend(broker.address))
    cut_off, in_touch = (Stack(lab, broker, [each], Fleet(pair)) for each in frontends)
    await asyncio.gather(lab.until_ready(cut_off), lab.until_ready(in_touch))
    await give_device_to(cut_off, a)
    a.hold(after=1)
    stream = await cut_off.client().send(ask(model="a", stream=True))
    await a.until(running=1)

    relay.drop(and_refuse=True)
    for_b = asyncio.create_task(served_by(in_touch, "b"))
    await broker.until(sessions=1, in_flight=0)
    assert a.device.awake == [a]
    a.release()
    assert b"[DONE]" in (await stream).body
    assert await for_b == b.url

    for_a = asyncio.create_task(served_by(cut_off, "a"))
    await asyncio.sleep(0.3)
    relay.resume()
    assert await for_a == a.url


async def test_a_request_overflows_in_a_long_wake_and_its_model_is_woken_all_the_same(lab, engines):
    a, b = pair = await engines(MockVllm, MockVllm)
    (spare,) = await engines(MockVllm)
    spare.models = ["spare"]
    targets = [{"pool": "main", "model": "b", "max_wait": 0.1}, {"pool": "spare", "model": "spare"}]
    pools = {"main": sharing(a, b), "spare": {"replicas": [spare.url]}}
    stack = await shared(lab, [*pair, spare], pools=pools, models={"chat": {"targets": targets}})
    await give_device_to(stack, a)
    b.may_wake.clear()

    assert await served_by(stack, "chat") == spare.url

    await eventually(lambda: b.holds_memory)
    b.may_wake.set()
    await eventually(lambda: served_by(stack, "chat"), equals=b.url)


async def test_a_sleeper_is_woken_only_while_it_names_a_device(lab, engines):
    a, b = await engines(MockVllm, MockVllm)
    b.sleep()
    plain = {"main": {"replicas": [a.url, b.url]}}
    stack = await shared(lab, [a], pools=plain)

    def reload(pools):
        lab.configure(pools=pools)
        stack.broker.process.signal(signal.SIGHUP)

    await stack.broker.until_state(b, "DOWN")
    assert (await stack.client().post(ask(model="b"))).status == 503
    assert b.orders == []

    reload({"main": sharing(a, b)})
    await stack.until_serving(b)
    await give_device_to(stack, b)

    reload(plain)
    await stack.broker.until_state(a, "DOWN")
    assert await served_by(stack, "b") == b.url
    assert a.orders == ["sleep"]


async def test_ollama_unloads_its_models_to_leave_a_device(lab, engines):
    a, b = pair = await engines(MockVllm, MockOllama)
    stack = await shared(lab, pair)
    await give_device_to(stack, a)

    assert await served_by(stack, "b") == b.url
    assert (a.device.awake, len(b.loaded)) == ([], 1)

    await give_device_to(stack, a)
    assert b.loaded == []
