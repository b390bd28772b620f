"""What `capq serve` has acknowledged outlives it, and its restart finds that again."""

import json
import shutil
import signal
import threading
from contextlib import ExitStack
from pathlib import Path

import click
import pytest

from capq.config.schema import Config
from capq.net.locks import try_lock
from capq.process.state_folder import state_folder
from testbed.engine_stacks import ask, until_told
from testbed.engines import MockVllm
from testbed.prompts import RESPONSES, chat
from testbed.replica import MODEL
from testbed.tenants import signed, with_keys
from testbed.waiting import eventually
from tests.store.support import again, end, new_key, rows, send, serve, status_of, until_stored

pytestmark = pytest.mark.anyio

SUMS = ("prompt_tokens", "cached_tokens", "output_tokens")


async def place_of(stack):
    return Path((await stack.broker.status()).store.place)


async def test_with_default_settings_all_outlives_a_kill(lab):
    drained, *others = await lab.replicas(3)
    stack = await serve(lab, *lab.fleet.urls, env={"HOME": str(lab.directory), "XDG_STATE_HOME": ""})
    place = await place_of(stack)
    await stack.broker.call("SetReplica", url=drained.url, drained=True)
    owner, stranger = await new_key(stack.broker, "owner"), await new_key(stack.broker, "stranger")
    body = {"model": MODEL, "input": "Hello."}
    answers = [await stack.client().post(body, path=RESPONSES, headers=owner) for _ in range(4)]
    await until_stored(stack.broker, 4)
    revoked = await new_key(stack.broker, "revoked")
    (key,) = (await stack.broker.call("ListKeys", tenant="revoked")).keys
    await stack.broker.call("SetKey", id=key.id, revoke=True)

    stack = await again(stack)

    assert place.is_relative_to(lab.directory / ".local/state/capq")
    await eventually(lambda: str(place) in stack.broker.process.output)
    assert [
        each for each in place.parent.glob("store.db*") if each.stat().st_mode & 0o077 and each.stat().st_size
    ] == []
    assert await stack.broker.state_of(drained) == "DRAINED"
    assert [(row.tenant, row.requests) for row in await rows(stack.broker, "tenant")] == [("owner", 4)]
    await stack.until_serving(*others)
    client = stack.client()
    assert [await status_of(client, each) for each in (owner, revoked, None)] == [200, 401, 401]
    for answer in answers:
        path = f"{RESPONSES}/{answer.json['id']}"
        fetched = await client.get(path, headers=owner)
        assert (fetched.status, fetched.replica) == (200, answer.replica)
        assert (await client.get(path, headers=stranger)).status == 404


async def test_what_was_learned_of_an_engine_outlives_a_kill(lab):
    async with MockVllm(slots=2) as vllm:
        stack = await serve(lab, vllm.url)
        vllm.hold(after=1)
        held = await stack.client().send_many(5, ask(stream=True))
        await until_told(stack, vllm, lambda each: each.capacity, 3)
        vllm.release()
        for answer in held:
            await answer
        await until_stored(stack.broker, 5)
        learned = (await stack.broker.replica(vllm)).capacity

        stack = await again(stack)

        await until_told(stack, vllm, lambda each: each.capacity, learned)
        assert learned < 10


async def test_a_restart_finds_its_own_folder_and_no_unrelated_capq_does(lab):
    own, added, unrelated = await lab.replicas(3)
    usual = {"port": lab.port(), "env": {"XDG_STATE_HOME": str(lab.directory)}}
    first = await serve(lab, own.url, **usual)
    key, place = await new_key(first.broker, "team"), await place_of(first)
    beside = await serve(lab, own.url, env=usual["env"])
    twice = lab.spawn(*first.broker.process.arguments, env=usual["env"])
    assert await twice.exit_code() != 0
    assert "--broker-port" in twice.log
    await end(first.broker.process)

    later = await serve(lab, unrelated.url, **usual)
    assert len({place, await place_of(beside), await place_of(later)}) == 3
    assert await status_of(later.client()) == 200
    await end(later.broker.process)
    grown = await serve(lab, own.url, added.url, **usual)

    assert await place_of(grown) == place
    assert [await status_of(grown.client(), each) for each in (key, None)] == [200, 401]


@pytest.fixture
def claim(lab, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(lab.directory))
    port = lab.port().number

    def claim(*replicas, file=None):
        pools = {"main": {"replicas": [f"http://{each}" for each in replicas]}}
        config = Config(broker={"port": port}, pools=pools)
        with state_folder(config, file, has_broker=True, port_flag="--port") as folder:
            return folder

    return claim


async def test_a_folder_belongs_to_a_file_of_settings_or_to_most_of_its_replicas(lab, claim):
    (one := lab.directory / "one.yaml").touch()
    (other := lab.directory / "other.yaml").touch()
    small, large = claim("a"), claim("b", "c")

    assert small == claim("a", file=one) == claim("z", file=one) != claim("z", file=other)
    assert claim("z") != small
    assert claim("a", "b", "c") == large


async def test_a_restart_waits_for_the_folder_of_a_predecessor_that_is_exiting(claim):
    folder = claim("a")
    with ExitStack() as predecessor:
        assert try_lock(folder, predecessor)
        (exiting := threading.Timer(0.3, predecessor.close)).start()

        assert claim("a") == folder
        exiting.join()


async def test_a_folder_that_cannot_be_written_is_still_found(claim):
    folder = claim("a")
    (folder / "started-with.new").mkdir()

    assert claim("a", "b") == folder


async def test_without_a_writable_home_it_serves_and_says_that_nothing_is_kept(lab):
    (home := lab.directory / "home").touch()  # Root could write to a folder whatever its mode.
    replica = await lab.replica()

    stack = await serve(lab, replica.url, env={"HOME": str(home), "XDG_STATE_HOME": ""})

    await send(stack.client(), 2)
    assert "Nothing will be kept" in stack.broker.process.log
    await eventually(lambda: "usage is not kept" in stack.broker.process.output)
    assert await end(stack.broker.process, signal.SIGTERM) == 0


async def test_a_run_dir_of_the_first_release_opens_and_gets_a_store(lab, folder):
    shutil.copy(Path(__file__).parents[1] / "process/changes-0.1.0.json", folder / "changes.json")
    replica = await lab.replica()
    chat_pool = {"protocol": "none", "capacity": 4, "replicas": ["mock://a", "mock://b"]}
    lab.configure(pools={"main": {"replicas": [replica]}, "chat": chat_pool})

    broker = await lab.broker("--config", lab.config_file, "--run-dir", folder)

    assert (await broker.replicas())["mock://a"].capacity == 8
    assert ((await broker.status()).store.place, await rows(broker)) == (str(folder / "store.db"), [])


async def test_usage_equals_the_access_log_with_cuts_and_estimates(lab):
    replica, log = await lab.replica(), lab.directory / "access.jsonl"
    lab.configure(
        pools={"main": {"replicas": [replica]}},
        tenants=with_keys(a={}, b={}),
        frontend={"access_log": str(log)},
    )
    stack = await serve(lab, "--config", lab.config_file)
    client = stack.client()
    await send(client, 3, signed("a"))
    await client.post(chat(stream=True), headers=signed("b"))
    await client.post()
    replica.hold()
    left, call = await stack.open_stream(client, headers=signed("a"))
    left.connection.close()
    await call.until_abandoned()
    endings = [lambda call: call.reply(200, {"choices": []}), lambda call: call.reply(400, {"error": "No."})]
    for ending in endings:
        answer = await client.send(headers=signed("b"))
        ending(await replica.next_call())
        await answer
    cut, call = await stack.open_stream(client, headers=signed("b"))
    replica.script = lambda call: call.die()
    call.die()
    await cut.until_over()
    await eventually(lambda: log.exists() and len(log.read_text().splitlines()) >= 9)
    lines = [json.loads(line) for line in log.read_text().splitlines()]

    def logged(tenant):
        paid = [line for line in lines if line.get("tenant") == tenant and line.get("prompt_tokens")]
        return tenant, len(paid), *(sum(line.get(name, 0) for line in paid) for name in (*SUMS, "estimated"))

    async def stored():
        names = "tenant", "requests", *SUMS, "estimated_requests"
        return [tuple(getattr(row, name) for name in names) for row in await rows(stack.broker, "tenant")]

    await eventually(stored, equals=[logged("a"), logged("b")])
    assert min(logged("a")[-1], logged("b")[-1]) > 0


async def test_a_moved_file_of_settings_opens_no_door(lab, claim):
    (one := lab.directory / "one.yaml").touch()
    (moved := lab.directory / "moved.yaml").touch()
    ((folder := claim("a", file=one)) / "store.db-needs-keys").touch()

    for file in (moved, None):
        with pytest.raises(click.ClickException, match=f"kept them in {folder}. Name that as --run-dir"):
            claim("a", file=file)
    assert claim("b", file=moved) != folder
