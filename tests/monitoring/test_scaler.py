"""KEDA's external scaler, as a client that knows only KEDA's field numbers sees it."""

import asyncio
import signal
from types import SimpleNamespace

import grpc
import pytest
from grpc import StatusCode

from capq.broker.observe.autoscaling import SAMPLES
from capq.broker.observe.scaler import ScalerMethods
from capq.v1.keda import scaler_pb2
from testbed.broker import Broker
from testbed.core.observed import Observed
from testbed.election import until_one_leads
from testbed.keda import Keda, is_open
from testbed.outside.etcd import Etcd
from testbed.prompts import chat
from testbed.waiting import eventually

pytestmark = pytest.mark.anyio


async def refusal(call):
    with pytest.raises(grpc.RpcError) as raised:
        await call
    return raised.value.code(), raised.value.details()


async def start(lab, **pools):
    port = lab.port()
    lab.configure(pools=pools)
    settings = {"broker.scaler_port": port.number, "broker.token": "the-token"}
    broker, frontend = await lab.serve("--config", lab.config_file, settings=settings)
    return broker, lab.client(frontend.url), port


async def test_the_first_request_scales_its_pool_from_zero_and_is_answered(lab):
    pools = {name: {"models": [name], "when_down": "wait"} for name in ("rare", "other")}
    broker, client, port = await start(lab, **pools)
    await client.until_status("/-/ready", 200)
    with Keda(port, pool="rare") as keda, Keda(port, pool="other") as other:
        pushed = keda.pushes()
        assert (await pushed(), await keda.is_active(), await keda.pods()) == (False, False, 0)

        answer = await client.send(chat(model="rare"))

        assert (await pushed(), await keda.is_active(), await keda.pods()) == (True, True, 1)
        assert await keda.pushes()() is True
        assert not await other.is_active()
        replica = await lab.replica(models=["rare"])
        await broker.call("SetReplica", pool="rare", url=replica.url)
        assert (await answer).status == 200

        broker.process.signal(signal.SIGTERM)
        assert (await pushed(), await broker.process.exit_code()) == (None, 0)


async def test_a_discovered_pool_needs_no_list_of_models_to_scale_from_zero(lab):
    """This is what the Helm chart sets up, with a file in place of the Service."""
    (pods := lab.directory / "pods.json").write_text("[]")
    discovery = {"file": str(pods), "interval": 0.1, "grace": 0}
    _, client, port = await start(lab, default={"discovery": discovery, "when_down": "wait"})
    await client.until_status("/-/ready", 200)
    assert await client.status_of("/-/healthz") == 503
    with Keda(port, pool="default") as keda:
        pushed = keda.pushes()
        assert await pushed() is False

        answer = await client.send(chat(model="rare"))

        assert await pushed() is True
        replica = await lab.replica(models=["rare"])
        pods.write_text(f'["{replica.url}"]')
        assert (await answer).status == 200


async def test_a_request_that_ends_between_two_samples_counts(lab):
    _, client, port = await start(lab, chat={})
    with Keda(port, pool="chat") as keda:
        pushed = keda.pushes()
        assert await pushed() is False

        assert (await client.post()).status == 503

        assert (await pushed(), await keda.is_active()) == (True, True)


async def test_the_stream_tells_each_change_once():
    fleet, written = Observed(), []

    async def write(answer):
        written.append(answer.result)

    async def sample(times):
        for _ in range(times):
            fleet.observer.sample_demand(fleet.observer.fleet())
            for _ in range(3):  # The stream's task takes its turn.
                await asyncio.sleep(0)

    methods = ScalerMethods(fleet.observer)
    trigger = scaler_pb2.ScaledObjectRef(scaler_metadata={"pool": fleet.pool().name, "role": "decode"})
    stream = asyncio.create_task(methods.StreamIsActive(trigger, SimpleNamespace(write=write)))
    await sample(2)
    fleet.answer(1)
    await sample(SAMPLES)
    assert written == [False, True]

    await sample(1)
    methods.end_streams()
    await stream

    assert written == [False, True, False]


async def test_a_wrong_trigger_is_told_why_and_learns_nothing_else(lab):
    broker, _, port = await start(lab, private={})

    for metadata, expected in [
        ({"pool": "privat"}, (StatusCode.NOT_FOUND, "there is no pool 'privat'; see `capq status`")),
        ({}, (StatusCode.INVALID_ARGUMENT, "set `pool` in the trigger's `metadata`")),
        (
            {"pool": "private", "role": "both"},
            (StatusCode.INVALID_ARGUMENT, "`role` is `prefill` or `decode`, or is left out"),
        ),
    ]:
        with Keda(port, **metadata) as keda:
            for call in (keda.is_active, keda.spec, keda.pushes()):
                assert await refusal(call()) == expected
    on_that_port = Broker(broker.process, port.address, "the-token")
    assert (await refusal(on_that_port.status()))[0] is StatusCode.UNIMPLEMENTED


async def test_a_new_broker_gives_no_figure_until_it_has_heard_the_frontends(lab):
    lab.configure(pools={"chat": {}})
    port = lab.port()
    settings = {"broker.scaler_port": port.number, "broker.session.margin": 3600}
    await lab.broker("--config", lab.config_file, settings=settings)

    with Keda(port, pool="chat") as keda:
        assert (await keda.spec()).targetSize == 1
        for call in (keda.is_active, keda.pods):
            assert (await refusal(call()))[0] is StatusCode.UNAVAILABLE


async def test_keda_reaches_only_the_leader_and_follows_an_election(lab, tmp_path):
    lab.configure(pools={"chat": {}})
    ports = lab.port(), lab.port()
    with Etcd(tmp_path) as etcd, Keda(*ports, pool="chat") as keda:
        arguments = "--config", lab.config_file, "--elect", f"etcd://{etcd.address}/capq"
        settings = [{"broker.elect_lease": 3600, "broker.scaler_port": port.number} for port in ports]
        brokers = await asyncio.gather(*(lab.broker(*arguments, settings=each) for each in settings))
        leader = await until_one_leads(brokers)
        pushed = keda.pushes()
        assert await pushed() is False
        assert [await keda.pods() for _ in range(4)] == [0] * 4
        assert [is_open(port) for port in ports] == [broker is leader for broker in brokers]

        leader.process.signal(signal.SIGTERM)

        assert (await pushed(), await leader.process.exit_code()) == (None, 0)
        assert await keda.pushes()() is False


async def test_a_leader_that_loses_its_lease_closes_the_port(lab, tmp_path):
    lab.configure(pools={"chat": {}})
    port = lab.port()
    with Etcd(tmp_path) as etcd:
        arguments = "--config", lab.config_file, "--elect", f"etcd://{etcd.address}/capq"
        await lab.broker(*arguments, settings={"broker.scaler_port": port.number})
        await eventually(lambda: is_open(port))

    await eventually(lambda: is_open(port), equals=False)
