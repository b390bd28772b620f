"""A large fleet costs little more for each request, and no step does much at once. These count work."""

import gc
import sys
from dataclasses import replace

import pytest

from capq.broker.core import sessions, shares
from capq.broker.core.placement import index
from capq.broker.core.queue import queue
from capq.broker.core.queue.round import GRANTS_AT_ONCE
from capq.protocol import codec
from capq.protocol.messages import Ack, Grant, Refusal, ReplicaInfo, Routes, Shares, SharesHeld
from testbed.core.rig import Rig
from testbed.core.stage import MARGIN, A, BrokerStage, T, acquire, running
from testbed.core.tenant_stage import TenantStage
from testbed.large_fleet import SMALL, Run
from testbed.traffic import Size

LARGE = Size(replicas=120, frontends=12, waiters=600)


def calls_of(action):
    calls = 0

    def count(frame, event, _):
        nonlocal calls
        calls += event == "call" and "capq" in frame.f_globals["__name__"]

    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


def calls_for_grants(size):
    run = Run(size).serve(size.open_requests // 2 + 200)
    return calls_of(lambda: run.serve(200))


def test_the_work_for_a_grant_hardly_grows_with_replicas_waiters_and_tenants():
    small = calls_for_grants(replace(SMALL, tenants=10, zones=3))
    assert calls_for_grants(replace(LARGE, tenants=200, zones=3)) < 2 * small


def test_a_thousand_tenants_cost_no_more_than_twenty_and_take_turns():
    def serve(count):
        stage = TenantStage({str(number): {} for number in range(count)}, max_waiting=2 * count - 1)
        for tenant in list(map(str, range(count))) * 2:
            stage.ask(tenant)
        turns = []

        def overload():
            for number in range(100):
                stage.ask_many(2, str(number % count))
                turns.extend(stage.turns(1))

        calls = calls_of(overload)
        assert len(stage.refused) == 101
        assert len(set(turns[:19])) == 19
        return calls

    assert serve(1000) < 1.5 * serve(20)


def test_a_replica_that_falls_clear_in_a_large_busy_pool_gets_the_next_waiter_at_once():
    rig = Rig([8] * 100).learn()
    leases = [rig.acquire((number, 50_000)) for number in range(110)]
    started = [lease for lease in leases if rig.where(lease) is not None]
    waiters = [lease for lease in leases if lease not in started]
    for lease, waiter in zip(started[::20], waiters, strict=False):
        rig.release(lease)
        assert rig.where(waiter) is not None


def test_a_long_queue_is_granted_in_steps():
    count = 3 * GRANTS_AT_ONCE
    stage = BrokerStage({A: count})
    peer = stage.hello("worker", waiting=tuple(map(acquire, range(count))))
    peer.asks(count)
    steps = [len(peer.hears(Grant))]
    while stage.wake_at <= stage.now:
        stage.tick()
        steps.append(len(peer.hears(Grant)))
    assert steps == [GRANTS_AT_ONCE] * 3 + [0]


@pytest.mark.plain
def test_a_long_queue_times_out_in_steps(monkeypatch):
    monkeypatch.setattr(queue, "TIMEOUTS_AT_ONCE", 10)
    stage = BrokerStage({A: 1}, timeouts={"queue": 0.05})
    peer = stage.hello("worker", waiting=tuple(map(acquire, range(26))))
    steps = []
    for _ in range(4):
        stage.wait(0.1)
        steps.append(len(peer.hears(Refusal)))
    assert steps == [10, 10, 5, 0]


@pytest.mark.plain
def test_many_sessions_expire_in_steps_with_no_pause_between(monkeypatch):
    monkeypatch.setattr(sessions, "LEASES_EXPIRED_AT_ONCE", 20)
    stage = BrokerStage({A: 100})
    peers = [stage.hello(str(number), running=tuple(map(running, range(10)))) for number in range(6)]
    stage.wait(T + MARGIN - 0.1, silent=peers)
    stage.now, left = stage.now + 0.2, []
    while stage.wake_at <= stage.now:
        stage.tick()
        left.append(stage.pool().in_flight)
    assert left == [40, 20, 0]


@pytest.mark.plain
def test_a_large_deal_goes_in_steps_and_never_exceeds_a_capacity(monkeypatch):
    monkeypatch.setattr(shares, "SHARES_AT_ONCE", 25)
    urls = [f"http://{number}" for number in "abcdefghij"]
    stage, held = BrokerStage(dict.fromkeys(urls, 6)), {}
    for step in range(60):
        if step < 12:
            stage.hello(str(step), wants_shares=True)
        stage.wait(0.1)
        deals = {peer: deal for peer in stage.peers for deal in peer.hears(Shares)}
        assert len(deals) <= 3
        for peer, deal in deals.items():
            held[peer] = deal.tokens
            assert all(sum(tokens.get(url, 0) for tokens in held.values()) <= 6 for url in urls)
        for peer, deal in deals.items():
            peer.says(SharesHeld(deal.version))
    assert [sum(tokens.values()) for tokens in held.values()] == [5] * 12


def test_a_second_hello_encodes_no_replica_again():
    stage = BrokerStage({f"http://replica-{number}": 1 for number in range(200)})
    first, second = (stage.hello(name).inbox for name in ("ann", "bob"))
    serialized = []

    class Counting(codec.Codec):
        def _serialize(self, messages):
            messages = list(messages)
            serialized.extend(map(type, messages))
            return super()._serialize(messages)

    counting = Counting(codec.to_frontend._batch_type, (Ack, ReplicaInfo, Routes), ())
    for messages in first, second:
        assert [each for data in counting.encode(messages) for each in counting.decode(data)] == messages
    assert [serialized.count(kind) for kind in (Ack, ReplicaInfo, Routes)] == [2, 200, 1]


@pytest.mark.plain
def test_the_caches_of_removed_replicas_are_freed_in_steps(monkeypatch):
    monkeypatch.setattr(index, "SWEPT_AT_ONCE", 10)
    rig = Rig([4] * 3)
    for number in range(30):
        rig.serve((number, 1000))
    rig.core.configure({}, rig.now)
    memory = [rig.index.tree.memory]
    for _ in range(3):
        rig.core.tick(rig.now)
        memory.append(rig.index.tree.memory)
    assert memory == [memory[0] * left // 3 for left in (3, 2, 1, 0)] != [0] * 4


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="the collector then tracks every dict")
def test_the_collector_does_not_walk_cached_prompts():
    rig = Rig([4])
    for question in range(3):
        rig.serve(("system", 1000), (question, 100))
    (top,) = rig.index.tree._tops.values()
    assert not any(map(gc.is_tracked, [top, top.fork, top.children, top.holder, top.earlier_holders]))
