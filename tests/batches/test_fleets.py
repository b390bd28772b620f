"""Batches on several frontends, several stores and several kinds of pool."""

import os
import signal

import openai
import pytest

from capq.protocol import key_shards
from capq.session.keys import KeyTable
from testbed.batches import Batches, line
from testbed.engine_stacks import ask, serve
from testbed.engines import MockVllm
from testbed.outside.minio import BUCKET, Minio
from testbed.prompts import chat
from testbed.replica import MODEL
from testbed.tenants import key, reload, start, with_keys

pytestmark = pytest.mark.anyio

ALWAYS = {"frontend.batches.serve": "always"}


def holder_and_other(stack, batch):
    for frontend, other in (stack.frontends, stack.frontends[::-1]):
        if f"Starting batch {batch.id}" in frontend.process.log:
            return frontend, other
    raise AssertionError("no frontend has started the batch")


async def test_an_engine_needs_no_flag_and_a_restart_goes_on_with_the_batch(lab):
    async with MockVllm(slots=2) as engine:
        flags = ("--run-dir", lab.directory / "run")
        stack = await serve(lab, [engine], *flags)
        assert not (lab.directory / "run/batches").exists()
        engine.hold()
        async with Batches(stack.frontend) as sdk:
            batch = await sdk.submit([line(n, ask()) for n in range(40)])
            await sdk.until(batch, lambda _: engine.requests)
        stack.frontend.process.signal(signal.SIGTERM)
        await stack.frontend.process.until_logged("Draining")
        engine.release()
        assert await stack.frontend.process.exit_code() == 0

        stack = await serve(lab, [engine], *flags, "--workers", 2)

        async with Batches(stack.frontend) as sdk:
            await sdk.assert_all_served(batch, 40)
        assert len(engine.requests) == 40


async def test_a_plain_service_keeps_its_own_files(lab):
    stack = await lab.stack()
    stack.replica.script = lambda call: call.reply(200, {"id": "its-own"})

    async with Batches(stack.frontend) as sdk:
        assert (await sdk.upload(b"a")).id == "its-own"


async def test_an_unknown_engine_that_lacks_the_api_needs_no_flag(lab):
    stack = await lab.stack()
    serve_chat = stack.replica.script
    stack.replica.script = lambda call: call.reply(404) if call.method == "GET" else serve_chat(call)

    async with Batches(stack.frontend) as sdk:
        await sdk.assert_all_served(await sdk.submit([line(n) for n in range(3)]), 3)


async def test_in_object_storage_a_paused_frontend_is_taken_over_and_does_no_harm(lab):
    with Minio(lab.port(), lab.directory) as minio:
        await minio.until_loaded()
        settings = ALWAYS | {"frontend.batches.store": f"s3://{BUCKET}/capq"}
        stack = await lab.stack(capacity=8, link="remote", frontends=2, settings=settings, env=minio.env)
        stack.replica.hold()
        async with Batches(stack.frontends[0]) as sdk:
            batch = await sdk.submit([line(n) for n in range(60)])
            for _ in range(5):
                (await stack.replica.next_call()).answer()
            await sdk.until_completed(batch, 5)
        holder, other = holder_and_other(stack, batch)

        holder.process.signal(signal.SIGSTOP)
        stack.replica.release()  # Its answers wait in its sockets, so it will save them a second time.
        async with Batches(other) as sdk:
            await sdk.until_completed(batch, 6)
            holder.process.signal(signal.SIGCONT)
            results = await sdk.assert_all_served(batch, 60)

        async with Batches(holder) as sdk:
            assert await sdk.assert_all_served(batch, 60) == results
            assert len((await sdk.files.list(purpose="batch_output")).data) == 1


async def test_a_line_that_cuts_its_replica_off_fails_alone(lab):
    stack = await lab.stack(capacity=4, settings=ALWAYS)
    stack.replica.script = lambda call: call.die() if "poison" in str(call.json) else call.answer()

    async with Batches(stack.frontend) as sdk:
        batch = await sdk.ended(await sdk.submit([line("poison", chat("poison")), *map(line, range(9))]))

        assert (list(await sdk.results(batch.error_file_id)), batch.request_counts.completed) == (
            ["poison"],
            9,
        )


async def test_a_replica_that_is_down_is_waited_for_and_a_tenant_or_a_key_that_is_gone_is_not(lab):
    replica = await lab.replica()
    pools, tenants = {"gpus": {"replicas": [replica]}}, with_keys(team={}, gone={})
    tenants["team"]["keys"].append(key("leaked"))
    stack = await start(lab, pools=pools, tenants=tenants, settings=ALWAYS)
    await replica.stop()
    async with Batches(stack.frontend, key("team")) as sdk, Batches(stack.frontend, key("gone")) as gone:
        batch, orphan = await sdk.submit([line(0)]), await gone.submit([line(0)])
        async with Batches(stack.frontend, key("leaked")) as thief:
            stolen = await thief.submit([line(0)])
        await gone.until(orphan, lambda now: now.status == "in_progress")
        lab.configure(pools=pools, tenants=with_keys(team={}))
        await reload(stack.frontend.process)
        await stack.frontend.process.until_logged(f"Batch {orphan.id} has ended")
        stolen = await sdk.ended(stolen)
        assert (stolen.status, stolen.errors.data[0].code) == ("cancelled", "key_revoked")

        await replica.start()

        await sdk.assert_all_served(batch, 1)
    assert len(replica.arrivals) == 1


async def test_a_frontend_with_another_store_says_so(lab):
    stack = await lab.stack(link="remote", frontends=2, settings=ALWAYS)

    async with Batches(stack.frontends[0]) as first, Batches(stack.frontends[1]) as second:
        with pytest.raises(openai.NotFoundError, match=r"frontend\.batches\.store"):
            await second.files.retrieve((await first.upload(b"a")).id)


async def test_a_provider_gets_only_the_lines_that_no_replica_could_serve(lab):
    own, hosted = await lab.replica(), await lab.replica()
    lab.fleet.remove(hosted)  # A provider is not probed, so nothing should wait for it.
    pools = {
        "gpus": {"replicas": [own], "capacity": 1},
        "cloud": {"provider": True, "replicas": [f"{hosted.url}/v1"], "models": ["hosted"]},
    }
    targets = [{"pool": "gpus", "max_wait": "10ms"}, {"pool": "cloud", "model": "hosted"}]
    try:
        stack = await start(lab, pools=pools, models={MODEL: {"targets": targets}}, settings=ALWAYS)
        own.hold()
        async with Batches(stack.frontend) as sdk:
            batch = await sdk.submit([line(0, chat(model="hosted")), *map(line, range(1, 5))])
            await sdk.until_completed(batch, 1)
            own.release()
            await sdk.assert_all_served(batch, 5)
        assert (len(hosted.arrivals), len(own.arrivals)) == (1, 4)
    finally:
        await hosted.close()


def test_a_key_that_was_made_at_run_time_is_revoked_once_its_shard_lacks_it():
    keys, digest = KeyTable(), bytes(32)
    keys.set_shard(key_shards.pack(0, {digest: key_shards.KeyInfo("key_1", "team", 0)}))
    assert keys.find(digest) and not keys.was_revoked("key_1", "team")

    keys.set_shard(key_shards.pack(0, {}))

    assert [keys.was_revoked(each, "team") for each in ("key_1", "jwt:me", "")] == [True, False, False]


async def test_lines_wait_for_an_engine_that_starts_later_than_capq(lab):
    early, late = await lab.replica(), await lab.replica()
    early.script = lambda call: call.reply(404)
    await late.stop()
    lab.fleet.remove(late)
    try:
        stack = await start(lab, pools={"gpus": {"replicas": [early, late]}}, settings=ALWAYS)
        async with Batches(stack.frontend) as sdk:
            batch = await sdk.submit([line(0)])
            await sdk.until(batch, lambda _: early.arrivals)
            await early.stop()
            await late.start()

            await sdk.assert_all_served(batch, 1)
    finally:
        await late.close()


async def test_answers_wait_for_a_store_that_fails_and_no_line_runs_twice(lab):
    folder = lab.directory / "kept"
    stack = await lab.stack(settings=ALWAYS | {"frontend.batches.store": str(folder)})
    stack.replica.hold()
    async with Batches(stack.frontend) as sdk:
        batch = await sdk.submit([line(0)])
        call = await stack.replica.next_call()
        (obstacle := next(folder.rglob("plan")).with_name("results")).touch()
        stack.replica.release()
        await stack.frontend.process.until_logged("waits for its store")
        obstacle.unlink()

        await sdk.assert_all_served(batch, 1)
    assert stack.replica.arrivals == [call]


async def test_a_model_that_is_down_holds_up_only_its_own_lines(lab):
    down, up = await lab.replica(models=["a"]), await lab.replica(models=["b"])
    stack = await start(lab, pools={"gpus": {"replicas": [down, up]}}, settings=ALWAYS)
    await down.stop()
    async with Batches(stack.frontend) as sdk:
        batch = await sdk.submit([line(n, chat(model="ab"[n % 2])) for n in range(100)])
        await sdk.until(batch, lambda now: now.request_counts.completed == 50)

        await down.start()

        await sdk.assert_all_served(batch, 100)
    assert (len(down.arrivals), len(up.arrivals)) == (50, 50)


async def test_a_model_that_is_only_busy_keeps_its_turn(lab):
    stack = await lab.stack(capacity=1, settings=ALWAYS)

    async with Batches(stack.frontend) as sdk:
        batch = await sdk.submit([line(n, chat(model="ab"[n % 2])) for n in range(200)])
        await sdk.assert_all_served(batch, 200)

    assert {call.json["model"] for call in stack.replica.arrivals[:50]} == {"a"}


async def test_a_helper_that_fails_is_named_to_the_owner_and_tried_again(lab):
    (obstacle := lab.directory / "obstacle").touch()
    (lab.directory / "sitecustomize.py").write_text(
        f"import os, sys\nif 'capq.batches.helper' in sys.orig_argv and os.path.exists({str(obstacle)!r}):\n"
        "    os._exit(1)\n"
    )
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(lab.directory)]))
    stack = await lab.stack(settings=ALWAYS, env={"PYTHONPATH": path})
    async with Batches(stack.frontend) as sdk:
        batch, unwanted = await sdk.submit([line(0)]), await sdk.submit([line(0)])
        for each in (batch, unwanted):
            now = await sdk.until(each, lambda now: now.errors, timeout=20)
            assert (now.status, now.errors.data[0].code) == ("validating", "helper_failed")
        await sdk.batches.cancel(unwanted.id)

        obstacle.unlink()

        await sdk.assert_all_served(batch, 1)
        batch, unwanted = await sdk.ended(batch), await sdk.ended(unwanted)
        assert (batch.errors, unwanted.errors, unwanted.status) == (None, None, "cancelled")
        assert list(await sdk.results(unwanted.error_file_id)) == ["0"]
