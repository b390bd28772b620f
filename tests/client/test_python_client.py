"""`capq.client.Client`, against a real broker."""

import asyncio
import os
import signal
import sys
import uuid

import anyio
import pytest

from capq.client import Client, Refused
from testbed.lab import Stack
from testbed.prompts import Conversation
from testbed.replica import MODEL
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio

TOKEN = "a secret"


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    lab = shared_lab
    chat, single = await lab.replicas(2), await lab.replica(models=["other"])
    pools = {
        "chat": {"capacity": 2, "replicas": chat},
        "single": {"capacity": 1, "replicas": [single], "api_key": "key", "max_waiting": 2},
    }
    lab.configure(pools=pools)
    broker = await lab.broker("--config", lab.config_file, settings={"broker.token": TOKEN})
    stack = Stack(lab, broker, [], lab.fleet)
    await lab.until_ready(stack)
    return stack


def client_of(stack):
    return Client(stack.broker.address, token=TOKEN, connect_timeout_s=30)


async def url_for(client, **options):
    async with client.acquire(**options) as lease:
        return lease.url


async def test_a_lease_names_a_replica_of_the_models_pool_and_brings_its_key(stack):
    async with client_of(stack) as client:
        async with client.acquire(model="other") as lease:
            assert (lease.url, lease.headers) == (stack.fleet[2].url, {"authorization": "Bearer key"})
            await stack.broker.until(in_flight=1)
        await stack.broker.until(in_flight=0)
        assert (
            await url_for(client, body={"model": MODEL}, exclude=[stack.fleet[0].url]) == stack.fleet[1].url
        )


async def test_clients_share_one_cap_and_one_queue(stack):
    order = []

    async def take_turn(client, name):
        async with client.acquire(pool="single"):
            order.append(name)

    async with (
        client_of(stack) as one,
        client_of(stack) as other,
        asyncio.TaskGroup() as tasks,
        one.acquire(pool="single"),
    ):
        for place, client in enumerate((other, one), start=1):
            tasks.create_task(take_turn(client, place))
            await stack.broker.until(in_flight=1, waiting=place)
        with pytest.raises(Refused) as refused:
            await url_for(other, pool="single")
        assert (refused.value.reason, order) == ("queue_full", [])

    assert order == [1, 2]


async def test_an_exception_frees_the_slot_and_a_cancel_frees_the_place(stack):
    async with client_of(stack) as client:
        with pytest.raises(KeyError):
            async with client.acquire(pool="single"):
                waiter = asyncio.create_task(url_for(client, pool="single"))
                await stack.broker.until(waiting=1)
                waiter.cancel()
                await stack.broker.until(in_flight=1, waiting=0)
                raise KeyError
        await stack.broker.until(in_flight=0, waiting=0)


async def test_a_conversation_stays_on_its_replica(stack):
    conversations = [Conversation() for _ in range(5)]

    async with client_of(stack) as client:
        homes = [await url_for(client, body=each.next_turn()) for each in conversations]
        later = [await url_for(client, body=each.next_turn()) for each in conversations[1:]]

    assert (len(set(homes)), later) == (2, homes[1:])


@pytest.mark.parametrize("options", [{"pool": "nope"}, {"model": "nope"}])
async def test_an_unknown_pool_or_model_is_refused_with_the_names_that_exist(stack, options):
    async with client_of(stack) as client:
        with pytest.raises(Refused, match=r"'nope'.*chat, single") as refused:
            await url_for(client, **options)

    assert refused.value.reason == "unknown_pool"


async def test_closing_wakes_a_waiter_and_ends_the_session(stack):
    async with client_of(stack) as holder, holder.acquire(pool="single"):
        async with client_of(stack) as client:
            waiter = asyncio.create_task(url_for(client, pool="single"))
            await stack.broker.until(waiting=1, sessions=2)

        with pytest.raises(RuntimeError, match="closed"):
            await waiter
        with pytest.raises(RuntimeError, match="async with"):
            await url_for(client, pool="single")
        await stack.broker.until(in_flight=1, waiting=0, sessions=1)


async def test_a_wrong_secret_is_named_as_the_cause(stack):
    async def cause():
        with pytest.raises(ConnectionError) as error:
            async with Client(stack.broker.address, token="wrong", connect_timeout_s=0.5):
                pass
        return "secret is wrong" in str(error.value)

    await eventually(cause)  # on a busy machine the broker may not answer in that time


async def test_no_broker_is_a_connection_error(lab):
    with pytest.raises(ConnectionError, match="no capq broker"):
        async with Client(lab.port().address, connect_timeout_s=0.2):
            pass


async def test_reported_failures_eject_a_replica(lab):
    bad, good = fleet = await lab.replicas(2)
    broker = await lab.broker(
        *fleet.urls, settings={"defaults.health.eject_after": 2, "defaults.health.eject_for": "1h"}
    )
    await lab.until_ready(Stack(lab, broker, [], fleet))

    async with Client(broker.address, connect_timeout_s=30) as client:
        for _ in range(2):
            async with client.acquire(exclude=[good.url]) as lease:
                lease.report("failed")
        await broker.until_state(bad, "EJECTED")
        assert {await url_for(client) for _ in range(4)} == {good.url}


async def test_a_lease_outlives_its_broker_and_the_next_one_counts_it(lab):
    replica = await lab.replica()
    broker = await lab.broker(replica.url, "--capacity", 1)

    async with Client(broker.address, connect_timeout_s=30) as client:
        async with client.acquire():
            await lab.restart(broker, signal.SIGKILL)
            await broker.until(recovering=False, in_flight=1)
            waiter = asyncio.create_task(url_for(client))
            await broker.until(in_flight=1, waiting=1)
        assert await waiter == replica.url


@pytest.mark.parametrize(
    "mistake",
    [
        {"tenant": 42},
        {"tenant": b"search"},
        {"request_id": uuid.uuid4()},
        {"model": 7},
        {"pool": ["chat"]},
        {"conversation": 1},
        {"exclude": "http://gpu-1:8000"},
        {"exclude": [8000]},
        {"body": '{"model": "m"}'},
    ],
    ids=lambda mistake: next(iter(mistake)),
)
async def test_an_argument_of_the_wrong_type_fails_its_own_call_alone(stack, mistake):
    async with client_of(stack) as client, client.acquire(pool="single"):
        with pytest.raises(TypeError, match=next(iter(mistake))):
            await url_for(client, **{"pool": "chat"} | mistake)

        async with client.acquire(pool="chat"):
            await stack.broker.until(in_flight=2)


async def test_any_kind_of_text_is_carried(stack):
    class Name(str):
        pass

    async with client_of(stack) as client:
        for text in (Name("search"), "half an emoji \ud83d", None):
            assert await url_for(client, pool="chat", tenant=text, request_id=text, conversation=text)


async def test_other_misuse_is_refused_and_the_session_goes_on(stack):
    async with client_of(stack) as client, client.acquire(pool="single") as lease:
        with pytest.raises(RuntimeError, match="open already"):
            await client.__aenter__()
        with pytest.raises(RuntimeError, match="another event loop"):
            await asyncio.to_thread(asyncio.run, url_for(client, pool="chat"))
        with pytest.raises(ValueError, match="'failed', 'refused' or 'unreachable'"):
            lease.report("timeout")
        await asyncio.to_thread(lease.first_token)

        assert await url_for(client, pool="chat")
        await stack.broker.until(in_flight=1, sessions=1)


PROGRAM_WITH_POOLS = """
import asyncio, multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor

from capq.client import Client

assert "grpc" not in sys.modules  # Its threads do not survive a fork.

async def url_of(pool):
    async with Client(sys.argv[1], connect_timeout_s=30) as client, client.acquire(pool=pool) as lease:
        return lease.url

def with_own_client(pool):
    return asyncio.run(url_of(pool))

async def in_worker(method, *call):
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
        try:
            print(await asyncio.wrap_future(workers.submit(*call)))
        except Exception as error:
            print(type(error).__name__)

async def main():
    async with Client(sys.argv[1], connect_timeout_s=30) as client:
        for _ in range(10):
            async with client.acquire(pool="single"):
                await in_worker("fork", pow, 2, 3)
        await in_worker("fork", with_own_client, "single")
        await in_worker("spawn", with_own_client, "nope")

if __name__ == "__main__":
    asyncio.run(main())
"""


async def test_process_pools_work_beside_a_client(stack, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM_WITH_POOLS)
    env = {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}

    done = await anyio.run_process(
        [sys.executable, program, stack.broker.address], env=env | {"CAPQ_TOKEN": TOKEN}
    )

    *powers, url, refusal = done.stdout.decode().split()
    assert (powers, url.partition(":")[0], refusal) == (["8"] * 10, "http", "Refused")


async def test_tls_files_come_from_the_environment_unless_some_are_given(lab, monkeypatch):
    monkeypatch.setenv("CAPQ_BROKER_CA", "missing.pem")

    for given, named in (({}, "missing"), ({"tls_ca": "absent.pem"}, "absent")):
        with pytest.raises(ConnectionError, match=f"cannot read {named}"):
            async with Client(lab.port().address, connect_timeout_s=1, **given):
                pass
