"""Two broker processes and a real etcd. benchmarks/resilience/failover.py does more, and times it."""

import asyncio
import signal
from functools import partial

import click
import grpc
import pytest
from anyio import to_thread

from capq.cli.remote import Remote
from capq.client import Client
from capq.config.schema import Config
from capq.process import serve
from testbed.election import capacities, until_one_leads
from testbed.lab import Stack
from testbed.load import Load, until_in_touch, until_shares_known
from testbed.outside.etcd import Etcd
from testbed.waiting import PATIENCE_S, eventually

pytestmark = pytest.mark.anyio


@pytest.fixture
def etcd(tmp_path):
    with Etcd(tmp_path) as etcd:
        yield etcd


async def refusal(broker, method, **fields):
    with pytest.raises(grpc.RpcError) as raised:
        await broker.call(method, **fields)
    return raised.value.code(), raised.value.details()


async def test_a_standby_is_warm_and_takes_over_with_the_changes_when_the_leader_resigns(lab, etcd):
    first, added, registered = await lab.replicas(3)
    lab.configure(pools={"chat": {"capacity": 1, "replicas": [first], "discovery": {"registration": True}}})
    arguments = "--config", lab.config_file, "--elect", f"etcd://{etcd.address}/capq"
    settings = {"broker.elect_lease": 3600}  # so only a resignation can end it
    brokers = await asyncio.gather(*(lab.broker(*arguments, settings=settings) for _ in range(2)))
    leader = await until_one_leads(brokers)
    (standby,) = set(brokers) - {leader}
    addresses = f"{standby.address},{leader.address}"

    async def told(field):
        return getattr(await standby.status(), field)

    assert await eventually(lambda: told("leader")) == leader.address
    with pytest.raises(click.ClickException, match=f"only standbys answer .*; {leader.address} leads"):
        await to_thread.run_sync(partial(Remote(standby.address).call, "Explain", request_id="any"))
    for method, fields in {
        "Acquire": {},
        "Renew": {"lease_id": "one", "replica": first.url},
        "SetReplica": {"url": added.url},
        "RegisterReplica": {"url": registered.url, "capacity": 3, "ttl_s": 3600},
    }.items():
        code, details = await refusal(standby, method, **fields)
        assert (code, "stands by" in details) == (grpc.StatusCode.UNAVAILABLE, True)
        assert details.endswith(f"; {leader.address} leads")
    await lab.run("replica", "add", added.url, "--capacity", 2, "--broker", addresses)
    await standby.until_state(added, "UP")

    async with Client(addresses, on_broker_loss="wait", connect_timeout_s=PATIENCE_S) as client:
        leader.process.signal(signal.SIGTERM)
        async with client.acquire(exclude=[first.url, registered.url]) as lease:
            assert lease.url == added.url
            await standby.until(in_flight=1)

    assert await leader.process.exit_code() == 0
    assert await capacities(standby) == {first.url: 1, added.url: 2, registered.url: 3}
    assert [standby.process.log.count(news) for news in ("Standing by", "Elected")] == [1, 1]
    assert [leader.process.log.count(news) for news in ("Elected", "Resigning", "is lost")] == [1, 1, 0]

    etcd.stop()
    code, details = await refusal(standby, "RemoveReplica", url=added.url)
    assert (code, "not changed" in details) == (grpc.StatusCode.UNAVAILABLE, True)
    assert added.url in await capacities(standby)


async def test_no_request_fails_when_the_leader_loses_etcd_and_then_etcd_stops(lab, etcd):
    fleet, ports = await lab.replicas(1), [lab.port(), lab.port()]
    relays = [await lab.relay(etcd.address) for _ in ports]
    settings = {"broker.elect_lease": 3, "defaults.capacity": 4}
    *brokers, one, other = await asyncio.gather(
        *(
            lab.broker(*fleet.urls, "--elect", f"etcd://{relay.address}/capq", port=port, settings=settings)
            for relay, port in zip(relays, ports, strict=True)
        ),
        *(lab.frontend(",".join(port.address for port in ports)) for _ in range(2)),
    )
    stack = Stack(lab, None, [one, other], fleet)
    await until_shares_known(stack)

    async def until_standby(broker):
        async def is_standby():
            return (await broker.status()).standby

        await eventually(is_standby)

    async def election_trouble(broker):
        return (await broker.status()).election_trouble

    async def until_exact(candidates):
        await (await until_one_leads(candidates)).until(sessions=2, recovering=False)
        await until_in_touch(stack)
        assert await load.peaks_from_now(at_least=4) == [4]

    async with Load(stack, users=4) as load:
        leader = await until_one_leads(brokers)
        (standby,) = set(brokers) - {leader}
        relays[brokers.index(leader)].go_silent()
        await until_one_leads([standby])
        assert (await leader.status()).standby
        await until_exact([standby])

        etcd.stop()
        await until_standby(standby)
        assert "etcd at" in await eventually(lambda: election_trouble(standby))
        await load.until_turned_over()
        await asyncio.to_thread(etcd.start)
        await until_exact([standby])
        await eventually(lambda: election_trouble(standby), equals="")

    assert load.failures == []


@pytest.mark.parametrize(
    ("role", "fix"), [("serve", "is for `capq broker`"), ("broker", r"pip install '.\[kubernetes]'")]
)
async def test_an_election_that_cannot_work_stops_the_start(role, fix, monkeypatch):
    monkeypatch.setattr("capq.broker.kubernetes.find_spec", lambda _: None)
    config = Config(broker={"elect": "kubernetes://default/capq"})

    with pytest.raises(click.ClickException, match=fix):
        await serve.start(config, role).__aenter__()
