"""Requests, while discovery changes the pools of a running broker."""

import asyncio
import signal
import ssl
from types import SimpleNamespace

import grpc
import pytest
import trustme

from testbed.prompts import chat
from testbed.waiting import eventually
from tests.discovery.dnsmasq import Dnsmasq

pytestmark = pytest.mark.anyio

QUICK = {"interval": "20ms", "grace": "1h"}
SETTINGS = {"defaults.health.interval": "50ms", "defaults.health.slow_start": 0}


def publish(path, *replicas):
    path.with_suffix(".new").write_text("".join(f"{replica.url}\n" for replica in replicas))
    path.with_suffix(".new").rename(path)


async def until_pool_is(broker, pool, *urls):
    async def listed():
        return sorted(each.url for each in (await broker.pool(pool)).replicas)

    await eventually(listed, equals=sorted(urls))


async def until_trouble(broker, pool, text):
    async def has_it():
        return text in (await broker.pool(pool)).discovery_trouble

    await eventually(has_it)


@pytest.fixture(scope="module")
async def site(shared_lab):
    """One `capq serve` with a pool for each test, under the path of its name."""
    lab, authority = shared_lab, trustme.CA()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("replica.test").configure_cert(tls)
    authority.cert_pem.write_to_path(lab.directory / "ca.pem")
    one, two, three, four, five = await lab.replicas(5)
    secure = await lab.replica(tls=tls)
    services = [("_llm._tcp.test", "three.test", three.port), ("_llm._tcp.test", "four.test", four.port)]
    async with Dnsmasq(lab.directory, services) as dns:
        file, asked = lab.directory / "replicas", {"nameservers": dns.address}
        sources = {
            "file": {"file": str(file)},
            "srv": {"srv": "_llm._tcp.test"} | asked,
            "https": {"dns": f"https://replica.test:{secure.port}"} | asked,
            "split": {"dns": "decode.test:8000", "prefill": "prefill.test:8000"} | asked,
            "registered": {"registration": True},
            "brief": {"dns": "brief.test:8000", "grace": 0} | asked,
        }
        pools = {
            name: {"route_prefix": name, "discovery": QUICK | source} for name, source in sources.items()
        }
        pools["https"]["tls"] = {"ca": str(lab.directory / "ca.pem")}
        pools["brief"]["protocol"] = pools["split"]["protocol"] = "none"
        lab.configure(pools=pools)
        broker, frontend = await lab.serve("--config", lab.config_file, settings=SETTINGS)
        client = lab.client(frontend.url)
        yield SimpleNamespace(**locals())
        await lab.audit()


async def test_a_file_adds_replicas_and_drains_them(site):
    broker, client, one, two = site.broker, site.client, site.one, site.two
    await until_trouble(broker, "file", "No such file")
    one.hold()
    early = await client.send(chat(stream=True), path="/file/v1/chat/completions")
    await broker.until(waiting=1)

    publish(site.file, one)
    call = await one.next_call()
    publish(site.file, two)
    await broker.until_state(one, "DRAINING")

    assert (await client.post(path="/file")).replica == two.url
    call.answer()
    assert (await early).status == 200
    await until_pool_is(broker, "file", two.url)

    site.file.write_text("")
    await until_trouble(broker, "file", "names no replica")
    site.file.write_text("http:/")
    await until_trouble(broker, "file", "replicas:1")
    assert (await client.post(path="/file")).replica == two.url
    assert broker.process.log.count("No such file") == broker.process.log.count("replicas:1") == 1


async def test_changing_records_move_requests_and_a_real_zero_is_believed(site):
    broker, client = site.broker, site.client
    await site.dns.set("three.test", "127.0.0.1")
    assert (await client.post(path="/srv")).replica == site.three.url

    await site.dns.set("four.test", "127.0.0.1")
    await site.dns.set("three.test")
    await until_pool_is(broker, "srv", site.four.url)
    await site.dns.set("four.test")
    await until_trouble(broker, "srv", "names no replica")
    assert (await client.post(path="/srv")).replica == site.four.url

    await site.four.stop()
    await until_pool_is(broker, "srv")
    assert (await client.post(path="/srv")).status == 503
    assert not (await broker.pool("srv")).discovery_trouble


async def test_a_replica_found_by_address_shows_a_certificate_for_the_name(site):
    await site.dns.set("replica.test", "127.0.0.1")

    assert (await site.client.post(path="/https")).replica == site.secure.url
    assert site.secure.arrivals[0].headers["host"] == f"replica.test:{site.secure.port}"


async def test_a_drain_is_not_left_for_the_next_holder_of_an_address_and_a_reload_is_followed(site):
    broker, url = site.broker, "http://127.0.1.1:8000"
    await site.dns.set("brief.test", "127.0.1.1")
    await until_pool_is(broker, "brief", url)
    await broker.call("SetReplica", url=url, drained=True, must_exist=True)
    await site.dns.set("brief.test")
    await until_pool_is(broker, "brief")

    await site.dns.set("other.test", "127.0.1.1")
    site.pools["brief"]["discovery"]["dns"] = "other.test:8000"
    site.lab.configure(pools=site.pools)
    broker.process.signal(signal.SIGHUP)

    await broker.until_state(SimpleNamespace(url=url), "UP")


async def test_a_registration_lasts_for_its_ttl(site):
    broker, url = site.broker, site.five.url
    assert (await broker.call("RegisterReplica", url=url, capacity=3, zone="west")).ttl_s == 30
    (replica,) = (await broker.pool("registered")).replicas
    assert (replica.url, replica.capacity, replica.zone) == (url, 3, "west")
    assert (await site.client.post(path="/registered")).replica == url

    await broker.call("RegisterReplica", url=url, ttl_s=0.1)

    await until_pool_is(broker, "registered")
    await broker.call("DeregisterReplica", url=url)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"pool": "file"}, "those that take them are: registered"),
        ({"url": "tcp://127.0.0.1:1"}, "must start with http"),
        ({"url": ""}, "no valid host"),
        ({"capacity": 0}, "capacity"),
        ({"ttl_s": float("nan")}, "ttl_s"),
        ({"zone": "z" * 300}, "zone"),
    ],
)
async def test_a_bad_registration_is_refused(site, fields, message):
    with pytest.raises(grpc.RpcError, match=message):
        await site.broker.call("RegisterReplica", **{"url": site.five.url} | fields)


async def test_a_sidecar_and_the_frontends_outlast_a_broker(lab):
    replica, port = await lab.replica(), lab.port()
    sidecar = lab.spawn("replica", "register", replica.url, "--ttl", "1h", "--wait", "--broker", port.address)
    broker, frontend = await asyncio.gather(
        lab.broker(port=port, settings={"pools.chat.discovery": "{registration: true, grace: 1h}"}),
        lab.frontend(port.address),
    )
    client = lab.client(frontend.url)
    await client.until_body_has("/health", f"{replica.url} UP")

    sidecar.signal(signal.SIGSTOP)
    await lab.restart(broker, signal.SIGKILL)
    await broker.until(sessions=1, recovering=False)
    replica.hold()
    answer = await client.send()
    assert f"{replica.url} UP" in (await client.get("/health")).text
    sidecar.signal(signal.SIGCONT)
    call = await replica.next_call()
    await sidecar.until_logged("Registered")
    await broker.until_state(replica, "UP")
    await broker.until(in_flight=1)

    sidecar.signal(signal.SIGTERM)
    await broker.until_state(replica, "DRAINING")
    assert sidecar.running
    call.answer()
    assert (await answer).status == 200
    assert await sidecar.exit_code() == 0
    await until_pool_is(broker, "chat")


async def test_a_second_name_finds_the_prefill_replicas(site):
    async def roles():
        return {each.url: each.role for each in (await site.broker.pool("split")).replicas}

    await site.dns.set("decode.test", "127.0.0.2", "127.0.0.3")
    await site.dns.set("prefill.test", "127.0.0.3", "127.0.0.4")

    await eventually(
        roles,
        equals={
            "http://127.0.0.2:8000": "decode",
            "http://127.0.0.3:8000": "prefill",
            "http://127.0.0.4:8000": "prefill",
        },
    )
