"""The number of replicas that a pool wants."""

import math
from statistics import median

import pytest

from capq.broker.core import Probe
from capq.broker.core.placement.plan import Hold, HoldReason
from capq.broker.observe.autoscaling import SAMPLES
from capq.broker.observe.observer import Observer
from capq.config.pools import PoolConfig
from capq.protocol.messages import Acquire
from capq.sim.broker_router import BrokerRouter
from capq.sim.hardware import Hardware
from capq.sim.replay import Replay
from capq.sim.synthetic import chats
from testbed.core.stage import MARGIN, POOL, A, B, BrokerStage, T, running


class ObservedStage(BrokerStage):
    def __init__(self, capacities, **settings):
        super().__init__(capacities, **settings)
        self.observer = Observer(self.core, lambda: self.now)

    def fill_the_engines(self):
        """Has every request held, as when no engine has KV memory left."""
        self.core._placement.choose = lambda *_: Hold(HoldReason.MEMORY, math.inf)


def wanted(stage, *, after_s=SAMPLES, pool=POOL):
    for _ in range(after_s):
        stage.observer.sample_demand(stage.observer.fleet())
    return stage.observer.wanted_replicas(stage.pool(pool))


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
    stage = ObservedStage(capacities, target_use=target_use)

    stage.hello("worker").asks(*range(requests))

    assert wanted(stage) == expected


def test_a_spike_counts_for_as_long_as_it_lasts():
    stage = ObservedStage({A: 10, B: 10})
    peer = stage.hello("worker")
    peer.asks(*range(8))
    assert wanted(stage) == 1

    peer.asks(*range(8, 160))

    assert wanted(stage, after_s=1) == 2
    assert wanted(stage) == 20


@pytest.mark.plain
def test_waiters_beside_free_slots_show_that_the_engines_are_full():
    stage = ObservedStage({A: 64, B: 64}, target_use=1)
    peer = stage.hello("worker")
    peer.asks(*range(8))
    stage.fill_the_engines()

    peer.asks(*range(8, 24))

    assert len(peer.grants()) == 8
    assert wanted(stage) == 6


@pytest.mark.plain
def test_one_held_request_shows_only_one_engine_to_be_full():
    stage = ObservedStage({f"http://r{number}": 64 for number in range(10)}, target_use=1)
    peer = stage.hello("worker")
    peer.asks(*range(40))
    stage.fill_the_engines()

    peer.asks(40)

    assert wanted(stage) == 2


def test_pools_that_share_replicas_count_each_other():
    stage = ObservedStage({A: 10, B: 10})
    both = PoolConfig(replicas=[A, B], capacity=10, target_use=0.5)
    stage.core.configure({POOL: both, "other": both}, stage.now)
    peer = stage.hello("worker")

    peer.asks(*range(5))
    peer.says(*(Acquire(lease, "other") for lease in range(5, 15)))

    assert (wanted(stage), wanted(stage, pool="other")) == (3, 3)


def test_a_refusal_wakes_a_pool_without_replicas_for_a_while():
    stage = ObservedStage({})
    assert wanted(stage) == 0
    peer = stage.hello("worker")

    peer.asks(1)

    assert peer.refusals()
    assert wanted(stage) == 1
    assert wanted(stage, after_s=1) == 0


def test_a_refusal_does_not_wake_a_drained_pool():
    stage = ObservedStage({}, drained=True)

    stage.hello("worker").asks(1)

    assert wanted(stage) == 0


def test_waiters_for_an_empty_pool_count_by_its_capacity():
    stage = ObservedStage({}, capacity=5, when_down="wait")

    stage.hello("worker").asks(*range(12))

    assert wanted(stage) == 3


def test_the_capacity_of_replicas_that_are_gone_is_remembered():
    stage = ObservedStage({A: 5}, when_down="wait")
    assert wanted(stage) == 0
    stage.probe(A, Probe.FAILED, times=3)

    stage.hello("worker").asks(*range(12))

    assert wanted(stage) == 3


def test_the_queue_of_a_recovery_window_is_not_counted():
    stage = ObservedStage({A: 10, B: 10}, recover=True)
    peer = stage.hello("worker", running=(running(0),))
    peer.asks(*range(1, 16))
    for _ in range(SAMPLES):
        stage.observer.sample_demand(stage.observer.fleet())

    stage.wait(T + MARGIN + 0.2)

    assert wanted(stage, after_s=1) == 2


class SamplingRouter(BrokerRouter):
    """Samples at an arrival in each second. Arrivals come at random, so they see what a timer would."""

    def __init__(self, fleet):
        super().__init__(fleet)
        self.wanted, self._now = [], 0.0
        self._observer = Observer(self.driver.core, lambda: self._now)

    def arrived(self, request, now):
        self._now = now
        while len(self.wanted) < now:
            self._observer.sample_demand(self._observer.fleet())
            self.wanted += map(self._observer.wanted_replicas, self._observer.fleet().pools)
        super().arrived(request, now)


@pytest.mark.parametrize("replicas", [3, 12])
def test_long_prompts_want_the_replicas_that_their_prefill_needs_whatever_the_fleet_has(replicas):
    """They would fit in the slots of one replica, and their prefill takes about two."""
    fleet = [Hardware(prefill_s=4e-5, attention_s=1.3e-9)] * replicas
    router = SamplingRouter(fleet)

    Replay(router, fleet).run(chats(300, per_second=3, turns=1.3, opening_tokens=10_000))

    assert 3 <= median(router.wanted[SAMPLES : 3 * SAMPLES]) <= 5
