"""The number of replicas that a pool wants."""

from statistics import median

import pytest

from capq.broker.core import Probe
from capq.broker.observe.autoscaling import SAMPLES, sample_demand, wanted_replicas
from capq.config.pools import PoolConfig
from capq.protocol.messages import Acquire
from capq.sim.broker_router import BrokerRouter
from capq.sim.engine import Hardware
from capq.sim.replay import Replay
from capq.sim.synthetic import chats
from tests.core.stage import MARGIN, POOL, A, B, BrokerStage, T, running


def wanted(stage, *, after_s=SAMPLES, pool=POOL):
    for _ in range(after_s):
        sample_demand(stage.core, stage.now)
    return wanted_replicas(stage.core._fleet.pools[pool])


@pytest.mark.parametrize(
    ("capacities", "target_use", "requests", "expected"),
    [
        ({A: 10, B: 10}, 0.8, 0, 0),
        ({A: 10, B: 10}, 0.8, 1, 1),
        ({A: 10, B: 10}, 0.8, 16, 2),
        ({A: 10, B: 10}, 0.8, 17, 3),
        ({A: 10, B: 10}, 0.8, 48, 6),
        ({A: 10, B: 10}, 0.7, 21, 3),
        ({A: 10, B: 10}, 1, 20, 2),
        ({A: 2, B: 30}, 0.5, 16, 2),
        ({A: 2, B: 30}, 0.5, 40, 5),
    ],
)
def test_it_is_enough_for_what_runs_and_waits(capacities, target_use, requests, expected):
    stage = BrokerStage(capacities, target_use=target_use)

    stage.hello("worker").asks(*range(requests))

    assert wanted(stage) == expected


def test_a_spike_counts_for_as_long_as_it_lasts():
    stage = BrokerStage({A: 10, B: 10})
    peer = stage.hello("worker")
    peer.asks(*range(8))
    assert wanted(stage) == 1

    peer.asks(*range(8, 160))

    assert wanted(stage, after_s=1) == 2
    assert wanted(stage) == 20


def test_waiters_beside_free_slots_show_that_the_engines_are_full():
    stage = BrokerStage({A: 64, B: 64}, target_use=1)
    peer = stage.hello("worker")
    peer.asks(*range(8))
    stage.core._placement.choose = lambda *_: None  # as when no engine has KV memory left

    peer.asks(*range(8, 24))

    assert len(peer.grants()) == 8
    assert wanted(stage) == 6


def test_one_held_request_shows_only_one_engine_to_be_full():
    stage = BrokerStage({f"http://r{number}": 64 for number in range(10)}, target_use=1)
    peer = stage.hello("worker")
    peer.asks(*range(40))
    stage.core._placement.choose = lambda *_: None

    peer.asks(40)

    assert wanted(stage) == 2


def test_pools_that_share_replicas_count_each_other():
    stage = BrokerStage({A: 10, B: 10})
    both = PoolConfig(replicas=[A, B], capacity=10, target_use=0.5)
    stage.core.configure({POOL: both, "other": both}, stage.now)
    peer = stage.hello("worker")

    peer.asks(*range(5))
    peer.says(*(Acquire(lease, "other") for lease in range(5, 15)))

    assert (wanted(stage), wanted(stage, pool="other")) == (3, 3)


def test_a_refusal_wakes_a_pool_without_replicas_for_a_while():
    stage = BrokerStage({})
    assert wanted(stage) == 0
    peer = stage.hello("worker")

    peer.asks(1)

    assert peer.refusals()
    assert wanted(stage) == 1
    assert wanted(stage, after_s=1) == 0


def test_a_refusal_does_not_wake_a_drained_pool():
    stage = BrokerStage({}, drained=True)

    stage.hello("worker").asks(1)

    assert wanted(stage) == 0


def test_waiters_for_an_empty_pool_count_by_its_capacity():
    stage = BrokerStage({}, capacity=5, when_down="wait")

    stage.hello("worker").asks(*range(12))

    assert wanted(stage) == 3


def test_the_capacity_of_replicas_that_are_gone_is_remembered():
    stage = BrokerStage({A: 5}, when_down="wait")
    assert wanted(stage) == 0
    stage.probe(A, Probe.FAILED, times=3)

    stage.hello("worker").asks(*range(12))

    assert wanted(stage) == 3


def test_the_queue_of_a_recovery_window_is_not_counted():
    stage = BrokerStage({A: 10, B: 10}, recover=True)
    peer = stage.hello("worker", running=(running(0),))
    peer.asks(*range(1, 16))
    for _ in range(SAMPLES):
        sample_demand(stage.core, stage.now)

    stage.wait(T + MARGIN + 0.2)

    assert wanted(stage, after_s=1) == 2


class SamplingRouter(BrokerRouter):
    """Samples at an arrival in each second. Arrivals come at random, so they see what a timer would."""

    def __init__(self, fleet):
        super().__init__(fleet)
        self.wanted = []

    def arrived(self, request, now):
        while len(self.wanted) < now:
            sample_demand(self.broker, now)
            self.wanted += map(wanted_replicas, self.broker._fleet.pools.values())
        super().arrived(request, now)


@pytest.mark.parametrize("replicas", [3, 12])
def test_long_prompts_want_the_replicas_that_their_prefill_needs_whatever_the_fleet_has(replicas):
    """They would fit in the slots of one replica, and their prefill takes about two."""
    fleet = [Hardware()] * replicas
    router = SamplingRouter(fleet)

    Replay(router, fleet).run(chats(300, per_second=3, turns=1.3, opening_tokens=10_000))

    assert 3 <= median(router.wanted[SAMPLES : 3 * SAMPLES]) <= 5
