"""What probes and outcomes do to a replica's slots."""

from dataclasses import replace

import pytest

from capq.broker.core import Probe
from capq.broker.core.fleet.limiter import FULL_FOR_S
from capq.config.pools import Health
from capq.engines.engine import EngineFacts
from capq.protocol.enums import Outcome, RefusalReason, ReplicaState
from capq.protocol.messages import ReplicaInfo
from testbed.core.stage import A, B, BrokerStage

HEALTH = Health()


def fail_requests(peer, url, count):
    for lease in range(100, 100 + count):
        peer.asks(lease, replica=url)
        assert peer.grants() == {lease: url}
        peer.releases(lease, Outcome.FAILED)


def test_probes_take_a_replica_down_and_up_only_when_they_agree_in_a_row():
    broker = BrokerStage({A: 1})

    broker.probe(A, Probe.FAILED, HEALTH.fall - 1)
    broker.probe(A, Probe.PASSED)
    broker.probe(A, Probe.FAILED, HEALTH.fall - 1)
    assert broker.state() is ReplicaState.UP
    broker.probe(A, Probe.FAILED)
    broker.probe(A, Probe.PASSED, HEALTH.rise - 1)
    assert broker.state() is ReplicaState.DOWN
    broker.probe(A, Probe.PASSED)
    assert broker.state() is ReplicaState.UP


def test_a_replica_that_is_still_up_shows_that_its_last_probe_failed():
    broker = BrokerStage({A: 1})

    broker.core.probed(A, Probe.FAILED, "it refuses connections", broker.now)
    assert broker.state() is ReplicaState.UP
    assert broker.replica().detail == "its last probe failed: it refuses connections"
    broker.probe(A, Probe.PASSED)
    assert broker.replica().detail == ""


def test_going_down_refuses_the_waiters_and_zeroes_no_count():
    broker = BrokerStage({A: 1})
    ann = broker.hello("ann")
    ann.asks(1, 2)

    broker.probe(A, Probe.FAILED, HEALTH.fall)
    assert (ann.refusals(), broker.in_flight()) == ({2: RefusalReason.NO_REPLICA}, 1)
    broker.probe(A, Probe.PASSED, HEALTH.rise)
    ann.asks(3)
    assert ann.grants() == {1: A}


def test_slow_probes_do_not_take_down_a_replica_that_is_serving():
    broker = BrokerStage({A: 1, B: 1})
    ann = broker.hello("ann")
    ann.asks(1, replica=A)
    ann.releases(1)

    broker.probe(A, Probe.TIMED_OUT, HEALTH.fall)
    broker.probe(B, Probe.TIMED_OUT, HEALTH.fall)
    assert (broker.state(A), broker.state(B)) == (ReplicaState.UP, ReplicaState.DOWN)


def test_one_frontend_that_cannot_connect_needs_a_probe_to_agree():
    broker = BrokerStage({A: 1})
    ann = broker.hello("ann")

    ann.asks(1)
    ann.releases(1, Outcome.UNREACHABLE)
    assert broker.state() is ReplicaState.UP
    broker.probe(A, Probe.FAILED)
    assert broker.state() is ReplicaState.DOWN


def test_failures_eject_a_replica_until_one_trial_request_is_served():
    broker = BrokerStage({A: 4, B: 1})
    ann = broker.hello("ann")
    fail_requests(ann, A, HEALTH.eject_after)
    broker.probe(A, Probe.PASSED, HEALTH.rise)
    assert broker.state() is ReplicaState.EJECTED

    ann.asks(1, 2, 3)
    assert ann.grants() == {1: B}
    broker.wait(HEALTH.eject_for + 0.1)
    assert ann.grants() == {2: A}
    ann.releases(2)
    assert (broker.state(), ann.grants()) == (ReplicaState.UP, {3: A})


def test_a_failed_trial_doubles_the_wait():
    broker = BrokerStage({A: 1, B: 1})
    ann = broker.hello("ann")
    fail_requests(ann, A, HEALTH.eject_after)
    broker.wait(HEALTH.eject_for + 0.1)
    fail_requests(ann, A, 1)

    ann.asks(1, 2)
    broker.wait(2 * HEALTH.eject_for - 0.1)
    assert ann.grants() == {1: B}
    broker.wait(0.2)
    assert ann.grants() == {2: A}


def test_the_last_replica_is_not_ejected():
    broker = BrokerStage({A: 1})

    fail_requests(broker.hello("ann"), A, 2 * HEALTH.eject_after)
    assert broker.state() is ReplicaState.UP


def test_a_replica_that_refuses_is_taken_for_full_for_a_while():
    broker = BrokerStage({A: 3})
    ann = broker.hello("ann")
    ann.asks(1, 2, 3, 4)
    assert list(ann.grants()) == [1, 2, 3]

    ann.releases(3, Outcome.REFUSED)
    assert ann.grants() == {}
    broker.wait(FULL_FOR_S + 0.1)
    assert ann.grants() == {4: A}


def test_a_replica_that_joins_a_busy_pool_starts_slowly():
    broker = BrokerStage({A: 1})
    ann = broker.hello("ann")
    ann.asks(*range(20))

    broker.configure({A: 1, B: 10})
    broker.probe(B, Probe.PASSED)
    assert broker.in_flight(B) == 1
    broker.wait(HEALTH.slow_start / 2 - 0.1)
    assert broker.in_flight(B) == 5
    broker.wait(HEALTH.slow_start)
    assert broker.in_flight(B) == 10


def test_a_removed_replica_keeps_its_count_until_its_requests_end():
    broker = BrokerStage({A: 1, B: 1})
    ann = broker.hello("ann")
    ann.asks(1, replica=A)

    broker.configure({B: 1})
    assert (broker.state(A), broker.in_flight(A)) == (ReplicaState.DRAINING, 1)
    ann.releases(1)
    assert broker.replica(A) is None


def test_answers_stand_in_for_probes_only_while_they_are_recent_and_nothing_failed():
    broker = BrokerStage({A: 1})
    peer = broker.hello("worker")
    assert not broker.replica().is_answering

    peer.asks(1)
    peer.releases(1, Outcome.SERVED)
    assert broker.replica().is_answering
    assert not broker.core.views.replica(A, broker.now + HEALTH.interval).is_answering
    broker.probe(A, Probe.FAILED)
    assert not broker.replica().is_answering
    broker.probe(A, Probe.PASSED)
    peer.asks(2)
    peer.releases(2, Outcome.FAILED)
    assert not broker.replica().is_answering


def test_a_request_that_comes_right_behind_a_good_probe_is_granted():
    broker = BrokerStage({A: 1})
    peer = broker.hello("worker")
    broker.probe(A, Probe.FAILED, HEALTH.fall)
    peer.asks(1)
    broker.probe(A, Probe.PASSED, HEALTH.rise - 1)

    broker.core.probed(A, Probe.PASSED, "", broker.now)  # the shell flushes only at the end of its turn
    peer.asks(2)

    assert (peer.refusals(), peer.grants()) == ({1: RefusalReason.NO_REPLICA}, {2: A})


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ({"caches_nothing": False}, {"caches_nothing": False}),
        ({"unsalted_routes": ("/v1/messages",)}, {"unsalted_routes": ("/v1/messages",)}),
        ({"capacity": 2}, {"told_capacity": 2}),
    ],
)
def test_frontends_hear_of_a_change_in_what_keeps_tenants_caches_apart(change, told):
    broker, facts = BrokerStage({A: 1}), EngineFacts("vllm", capacity=8, caches_nothing=True)
    broker.core.described(A, facts, broker.now)
    peer = broker.hello("worker")
    peer.hears(ReplicaInfo)

    broker.core.described(A, replace(facts, **change), broker.now)
    broker.flush()

    assert [{name: getattr(info, name) for name in told} for info in peer.hears(ReplicaInfo)] == [told]
