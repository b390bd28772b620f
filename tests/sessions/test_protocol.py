"""The number of the protocol: whom the broker refuses, and how they hear of it."""

import anyio
import grpc
import pytest

from capq.broker import runtime
from capq.broker.core.versions import ProtocolNeed
from capq.broker.overlay import Overlay
from capq.broker.rpc.server import grpc_server
from capq.config.schema import Config
from capq.protocol.messages import PROTOCOL, Ack
from capq.session import machine
from capq.session.driver import SessionDriver
from capq.session.grpc_transport import GrpcTransport
from capq.v1 import broker_pb2_grpc, session_pb2
from testbed.core.stage import MARGIN, A, BrokerStage, T, running
from testbed.waiting import PATIENCE_S, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("one_loop")]

NEED = ProtocolNeed(2, "`novelty`")


@pytest.mark.parametrize(
    ("need", "protocol", "frontend", "fix"),
    [
        *((ProtocolNeed(), protocol, True, "") for protocol in range(PROTOCOL + 1)),
        (ProtocolNeed(), PROTOCOL + 1, True, "upgrade the brokers first"),
        (ProtocolNeed(), PROTOCOL + 1, False, "upgrade the brokers first"),
        (NEED, 0, True, "upgrade the frontend, or remove that setting"),
        (NEED, 1, True, "upgrade the frontend, or remove that setting"),
        (NEED, 2, True, ""),
        (NEED, 1, False, ""),
    ],
)
def test_a_hello_is_answered_or_refused(need, protocol, frontend, fix):
    broker = BrokerStage({A: 1})
    broker.core.require_protocol(need, broker.now)

    peer = broker.hello("ann", protocol=protocol, frontend=frontend, running=(running(1),))

    assert peer.link.refusal.partition("; ")[2] == fix
    assert (peer.link.closed, len(peer.hears(Ack)), broker.in_flight()) == (
        (True, 0, 0) if fix else (False, 1, 1)
    )


def test_a_frontend_that_becomes_too_old_loses_its_waiters_and_keeps_its_slots_until_it_expires():
    broker = BrokerStage({A: 1})
    old, new = (broker.hello(f"speaks {number}", protocol=number, frontend=True) for number in (1, 2))
    old.asks(1, 2)
    new.asks(1)

    broker.core.require_protocol(NEED, broker.now)
    broker.wait(T)
    assert (old.link.closed, new.link.closed, broker.pool().waiting, new.grants()) == (True, False, 1, {})

    broker.wait(MARGIN + 0.2)
    assert new.grants() == {1: A}


@pytest.mark.plain
async def test_both_logs_tell_of_a_reload_that_needs_more_until_the_setting_is_removed(monkeypatch, caplog):
    def logged(logger):
        return [each.getMessage() for each in caplog.records if each.name == logger]

    plain, novel = Config(broker={"port": 0}), Config(pools={"novelty": {}})
    monkeypatch.setattr(
        runtime, "protocol_needed", lambda _, pools, **_options: NEED if pools else ProtocolNeed()
    )
    monkeypatch.setattr(machine, "PROTOCOL", 1)
    broker = runtime.Runtime(plain.broker, Overlay(plain), recover=False)
    serving = grpc_server(broker, plain.broker, "127.0.0.1", admits_frontends=True, own_socket=None)
    async with serving as port, anyio.create_task_group() as tasks:
        driver = SessionDriver(GrpcTransport([f"127.0.0.1:{port}"], None), "wait", frontend=True)
        tasks.start_soon(driver.connector.run)
        await eventually(lambda: driver.session.in_touch)

        broker.overlay.config = novel
        broker.reload()
        await eventually(lambda: driver.connector.is_turned_away)
        assert driver.session.routes.pools == {}
        await eventually(lambda: broker._warn_once.cache_info().hits)  # It has tried again.

        broker.overlay.config = plain
        broker.reload()
        await eventually(lambda: driver.session.in_touch)
        tasks.cancel_scope.cancel()

    cause = "the frontend speaks protocol 1, and `novelty` needs 2; upgrade the frontend"
    assert [cause in line for line in logged("capq.broker.runtime")] == [True]
    assert any("The broker refuses us" in line and cause in line for line in logged("capq.session.connector"))


@pytest.mark.plain
async def test_a_newer_frontend_is_told_to_upgrade_the_brokers_first(lab, monkeypatch, caplog):
    broker = await lab.broker((await lab.replica()).url)
    monkeypatch.setattr(machine, "PROTOCOL", PROTOCOL + 1)
    driver = SessionDriver(GrpcTransport([broker.address], None), "wait", frontend=True)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(driver.connector.run)
        await eventually(lambda: driver.connector.is_turned_away)
        tasks.cancel_scope.cancel()

    assert "upgrade the brokers first" in caplog.text
    await broker.process.until_logged("upgrade the brokers first")
    assert (await broker.status()).sessions == 0


async def test_a_client_that_knows_only_protobuf_gets_its_grant(lab):
    stack = await lab.stack()

    async with grpc.aio.insecure_channel(stack.broker.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = broker_pb2_grpc.BrokerServiceStub(channel).Session(timeout=PATIENCE_S)

        async def ask(kind, **message):
            await call.write(session_pb2.SessionRequest(messages=[message]))
            while not (found := [each for each in (await call.read()).messages if each.HasField(kind)]):
                pass
            return getattr(found[0], kind)

        await ask("routes", hello={"session": "mine", "generation": 1})
        assert (await ask("grant", acquire={"lease": 1, "pool": "default"})).replica == stack.replica.url
        await call.write(session_pb2.SessionRequest(messages=[{"goodbye": {}}]))
        await call.code()
