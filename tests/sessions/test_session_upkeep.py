"""A session keeps nothing of a replica that is gone, and one faulty listener does not silence the others."""

import asyncio
from time import monotonic
from unittest.mock import patch

import pytest

from capq.protocol.enums import Outcome, ReplicaState
from capq.protocol.messages import PoolRoute, ReplicaInfo, Routes
from capq.session.driver import SessionDriver
from testbed.core.stage import POOL, A, B, BrokerStage, Peer, SessionStage, acquire
from testbed.waiting import eventually


def routes_to(*urls):
    return Routes((PoolRoute(POOL, "/", urls, max_waiting=4, queue_timeout_s=60),))


def test_a_replica_that_could_not_be_reached_is_avoided():
    stage = SessionStage()
    stage.releases(stage.runs(A), Outcome.UNREACHABLE)

    assert stage.asks().acquire.exclude == (A,)


@pytest.mark.plain
@pytest.mark.parametrize("fails_first", [True, False], ids=["before its removal", "after its removal"])
def test_a_removed_replica_that_could_not_be_reached_is_forgotten(fails_first):
    stage = SessionStage()
    lease, routes = stage.runs(A), stage.session.routes
    steps = [lambda: stage.releases(lease, Outcome.UNREACHABLE), lambda: stage.hears(routes_to(B))]

    for step in steps if fails_first else reversed(steps):
        step()

    with patch.object(routes, "up", wraps=routes.up) as scan_of_pool:
        stage.asks()
    assert (scan_of_pool.called, dict(stage.session.shares.in_use)) == (False, {})
    stage.hears(ReplicaInfo(A, ReplicaState.UP), routes_to(A, B))
    assert stage.asks().acquire.exclude == ()


def fail(*_):
    raise RuntimeError("a listener's own fault")


@pytest.mark.anyio
async def test_a_listener_that_raises_costs_the_others_in_its_batch_nothing(caplog):
    broker, granted = BrokerStage({A: 3}), []

    async def carry_session(opened):
        peer = Peer(broker)

        def send(messages):
            peer.says(*messages)
            receive(peer.hears(object))

        receive = opened(send)
        await asyncio.Event().wait()

    driver = SessionDriver(carry_session, "wait", frontend=True)
    driver.on_routes = fail
    running = asyncio.create_task(driver.connector.run())
    await eventually(lambda: driver.session.in_touch)

    leases = [driver.acquire(acquire(), each, monotonic()) for each in (granted.append, fail, granted.append)]

    await eventually(lambda: granted, equals=[leases[0], leases[2]])
    assert "a listener's own fault" in caplog.text
    for lease in leases:
        driver.release(lease)
    await eventually(broker.in_flight, equals=0)
    assert not running.done()
    running.cancel()
    await asyncio.wait([running])
