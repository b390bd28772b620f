"""`UPSTREAMS=... capq serve` in the place of the vLLM affinity proxy."""

import asyncio

import aiohttp
import psutil
import pytest

from capq.config.sections import GIB
from capq.config.sources import Override, Sources
from capq.process.affinity_proxy import with_presets
from testbed.broker import Broker
from testbed.client import statuses
from testbed.lab import Frontend, Stack
from testbed.prompts import CHAT, Conversation, chat

pytestmark = pytest.mark.anyio


async def start(lab, fleet, **variables):
    port = lab.port()
    variables |= {"UPSTREAMS": ", ".join(fleet.urls), "PORT": str(port.number)}
    process = lab.spawn("serve", "--broker-port", 0, "--admin-port", 0, env=variables)
    broker = Broker(process, await process.announced("Broker"))
    stack = Stack(lab, broker, [Frontend(process, f"http://{port.address}")], fleet)
    await lab.until_ready(stack)
    return stack


@pytest.fixture(scope="module")
async def shared_stack(shared_lab):
    return await start(shared_lab, await shared_lab.replicas(2), HEALTH_TTL="0.1")


def test_the_variable_brings_the_proxys_port_and_limits(monkeypatch):
    monkeypatch.setenv("UPSTREAMS", "http://gpu-1:8000,http://gpu-2:8000")
    monkeypatch.setenv("HEALTH_TTL", "7.5")
    monkeypatch.delenv("PORT", raising=False)

    config = with_presets(Sources(None, [], [])).load()

    (pool,) = config.pools.values()
    assert [each.url for each in pool.replicas] == ["http://gpu-1:8000", "http://gpu-2:8000"]
    assert (config.frontend.port, config.frontend.limits.body_size, pool.health.interval) == (7770, GIB, 7.5)
    assert (pool.timeouts.connect, pool.timeouts.first_byte, pool.timeouts.gap) == (10, 3600, 3600)


def test_capqs_own_settings_win(monkeypatch):
    monkeypatch.setenv("UPSTREAMS", "http://gpu-1:8000")
    monkeypatch.setenv("PORT", "8080")
    flags = [Override(("frontend", "host"), "::1", "--host"), Override(("frontend", "port"), 9090, "--port")]

    frontend = with_presets(Sources(None, [], flags)).load().frontend

    assert (frontend.host, frontend.port) == ("::1", 9090)


def test_the_other_variables_mean_nothing_alone(monkeypatch):
    monkeypatch.delenv("UPSTREAMS", raising=False)
    monkeypatch.setenv("PORT", "8080")

    frontend = with_presets(Sources(None, [], [])).load().frontend

    assert (frontend.host, frontend.port) == ("127.0.0.1", 7770)


async def test_only_http_listens_on_every_address_and_start_up_says_so(stack):
    process = stack.frontend.process

    listening = [each.laddr for each in psutil.Process(process.pid).net_connections() if not each.raddr]

    public = [(host, port) for host, port in listening if not host.endswith("127.0.0.1")]
    assert public == [("0.0.0.0", int(stack.frontend.url.rpartition(":")[2]))]
    assert "every address" in process.output
    assert "UPSTREAMS" in process.output


async def test_first_turns_spread_and_later_ones_follow_them(stack):
    client, conversations = stack.client(), [Conversation() for _ in range(4)]

    firsts = [(await client.post(each.next_turn())).replica for each in conversations]
    seconds = [(await client.post(each.next_turn())).replica for each in reversed(conversations)]

    assert set(firsts) == set(stack.fleet.urls)
    assert seconds == firsts[::-1]


async def test_more_than_a_hundred_requests_are_open_at_once(stack):
    stack.fleet.hold()

    answers = await stack.client().send_many(120)
    await stack.fleet.until_open(120)
    stack.fleet.release()

    assert await statuses(answers) == [200] * 120


async def test_a_cut_stream_is_an_error_to_an_ordinary_client(stack):
    stack.fleet.follow(lambda call: call.stream())

    async with aiohttp.ClientSession() as http:
        answer = await http.post(stack.frontend.url + CHAT, json=chat(stream=True))
        (await stack.fleet.next_call()).die()

        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()


async def test_a_request_passes_any_number_of_dead_replicas_and_demotes_them_between_probes(lab):
    stack = await start(lab, await lab.replicas(6), HEALTH_TTL="3600")
    client, (*dead, survivor) = stack.client(), stack.fleet
    for replica in dead:
        await replica.stop()

    answers = [await client.post() for _ in range(12)]

    assert {(answer.status, answer.replica) for answer in answers} == {(200, survivor.url)}
    for replica in dead:
        await client.until_body_has("/health", f"{replica.url} DOWN")

    await survivor.stop()
    assert (await client.post()).status == 502
    await client.until_status("/health", 503)
    assert (await client.post()).status == 503


async def test_a_pool_may_keep_each_client_address_on_one_replica(stack):
    await stack.broker.call("SetPool", name="default", settings_json='{"affinity": "client-address"}')

    async def replicas_for(address):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(local_addr=(address, 0))) as http:
            answers = [await http.post(stack.frontend.url + CHAT, json=chat()) for _ in range(5)]
            return {answer.headers["x-capq-replica"] for answer in answers}

    stack.fleet.hold()  # so that load spreads them, since any probe reorders a tie of idle replicas
    asking = asyncio.gather(*(replicas_for(f"127.0.0.{number}") for number in range(2, 8)))
    await stack.fleet.until_open(6)
    stack.fleet.release()
    homes = await asking
    await stack.broker.call("SetPool", name="default", settings_json='{"affinity": "prompt"}')

    assert [len(home) for home in homes] == [1] * 6
    assert set.union(*homes) == set(stack.fleet.urls)
