"""Real engines that share a device. On a CPU a sleep frees nothing, so this tests the protocol alone."""

import asyncio
import signal

import pytest

from capq.engines import engine_named
from testbed.check_command import check
from testbed.engine_stacks import ask, serve
from testbed.engines import MODEL
from testbed.outside.llama import LlamaRouter
from testbed.replica import Fleet
from testbed.users import PATIENCE_S, Users
from testbed.waiting import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(900)]


def on_one_device(*servers):
    return {f"pool-{n}": {"replicas": [{"url": each.url, "device": "cpu"}]} for n, each in enumerate(servers)}


async def sleeps(vllm):
    return (await vllm.get("/is_sleeping")).json()["is_sleeping"]


async def watch_for_two_awake(first, second):
    """Returns if it sees that. The first is asked twice, since a swap may come between two questions."""
    while await sleeps(first) or await sleeps(second) or await sleeps(first):
        await asyncio.sleep(0.05)


async def test_two_vllms_fail_no_request_though_the_broker_is_killed_in_a_swap(lab, real_engines):
    second = real_engines.vllm(1, ["--served-model-name", "other"], {})
    (first,) = real_engines.vllms(1)
    await second.until_loaded()
    lab.configure(pools=on_one_device(first, second))
    stack = await lab.stack_before(Fleet([first, second]), "--config", lab.config_file, frontends=1)
    of_first, of_second = (Users(stack.frontend.url, 2, (2, 4), model) for model in (MODEL, "other"))

    try:
        for users in (of_second, of_first, of_second):  # Until both are timed, turns are as long as on a GPU.
            await users.ask(streams=True)
        async with of_first:
            await of_first.until_served_by(first)
            second.signal_engine_core(signal.SIGSTOP)  # This holds the next swap at its wake.
            async with of_second:
                await eventually(lambda: sleeps(first), timeout=PATIENCE_S)
                watch = asyncio.create_task(watch_for_two_awake(first, second))
                await lab.restart(stack.broker, signal.SIGKILL)
                second.signal_engine_core(signal.SIGCONT)
                for users, server in [(of_second, second), (of_first, first)] * 2:
                    await users.until_served_by(server)
                await asyncio.gather(of_first.until_open_ones_end(), of_second.until_open_ones_end())
        assert watch.cancel(), "two were awake at once"
        assert of_first.failed == of_second.failed == []
        print(f"{len(of_first.chats)} and {len(of_second.chats)} chats")
    finally:
        stack.broker.process.kill()
        second.kill()
        await first.post("/wake_up")


async def test_ollama_and_a_llama_cpp_router_unload_for_one_another(lab, ollama):
    with LlamaRouter(lab.port(), lab.directory / "router.log", ["routed"]) as router:
        await router.until_loaded()
        stack = await serve(lab, [ollama, router], pools=on_one_device(ollama, router))

        for model in (MODEL, "routed", MODEL):
            assert (await stack.client().post(ask(model=model))).status == 200
            loaded = bool((await ollama.get("/api/ps")).json()["models"]), bool(await router.loaded_models())
            assert loaded == (model == MODEL, model != MODEL)


async def test_sglang_tells_that_it_lacks_its_flags_and_takes_each_order_twice(lab, sglang):
    """It cannot have the flags without a GPU. Without them, the orders only empty its cache."""
    lab.configure(pools=on_one_device(sglang))
    result = await check("--config", lab.config_file)
    assert "start it with --enable-memory-saver and --enable-weights-cpu-backup" in result.output
    info = (await sglang.get("/server_info")).json()
    assert info["enable_memory_saver"] is info["enable_weights_cpu_backup"] is False

    sleeping = engine_named("sglang").sleeping
    for path, body in [*await sleeping.sleep_orders(None)] * 2 + [sleeping.wake_order] * 2:
        await sglang.control(path, **body)
        assert (await sglang.get("/ready")).status_code == 200
    assert (await sglang.post("/v1/chat/completions", ask())).status_code == 200
