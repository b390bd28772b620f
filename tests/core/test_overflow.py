"""Which requests the broker sends on to their next target, and what a provider's limits do to its queue."""

import struct

import pytest

from capq.broker.core.queue.overflow import AWAY_S, CALM_PREFILLS, OVERDUE_AT_ONCE
from capq.broker.observe.autoscaling import SAMPLES
from capq.broker.observe.observer import Observer
from capq.config.pools import Health
from capq.engines.engine import EngineFacts
from capq.protocol.enums import Outcome, RefusalReason, ReplicaState
from capq.protocol.messages import FirstToken, ProviderLimits
from capq.sim.broker_router import BrokerRouter
from capq.sim.hardware import Hardware
from capq.sim.provider import ProviderModel
from capq.sim.replay import Replay
from capq.sim.score import LatencyTarget, score
from capq.sim.spill import FixedCountRouter
from capq.sim.synthetic import chats
from capq.sim.workload import Turn
from testbed.core.stage import A
from testbed.core.tenant_stage import TenantStage

OVERFLOW = RefusalReason.OVERFLOW
BLOCK_BYTES = 4000
BLOCK_S = 0.1  # of prefill


class Stage(TenantStage):
    def __init__(self, slots=1, tenants=(), **settings):
        super().__init__({name: {} for name in tenants}, {A: slots}, **settings)
        self._tenant = next(iter(tenants), "")

    def wants(self, max_wait_s=0.0, priority="normal", *, tenant=None, **fields):
        fields = {"max_wait_s": max_wait_s, "has_next_target": max_wait_s > 0, **fields}
        return self.ask(tenant or self._tenant, priority, **fields)

    def fate(self, lease):
        if lease in self.refused:
            return self.refused[lease].reason
        return "granted" if lease in self.granted else "waits"

    def time_answers(self, seconds, count=3):
        for _ in range(count):
            lease = self.wants()
            self.wait(seconds)
            self.end(lease)


def busy(answer_s, **settings):
    """Gives a plain service whose one slot has just been taken."""
    stage = Stage(**settings)
    stage.time_answers(answer_s)
    stage.wants()
    return stage


def prompt(conversation, blocks):
    numbers = range(1, blocks + 1)
    return {
        "block_hashes": struct.pack(f"<{blocks}Q", *(conversation << 16 | each for each in numbers)),
        "block_ends": struct.pack(f"<{blocks}I", *(BLOCK_BYTES * each for each in numbers)),
        "streaming": True,
        "generates": True,
    }


def engine(kv_tokens=1_000_000, *, streams=True):
    """Gives an idle engine with many slots, whose prefill has been timed if it `streams`."""
    stage = Stage(slots=16)
    stage.core.described(A, EngineFacts(engine="vllm", kv_tokens=kv_tokens), stage.now)
    for number in range(40):
        lease = stage.wants(**prompt(1000 + number, blocks := 1 + number % 4))
        stage.wait(blocks * BLOCK_S)
        if streams:
            stage.peer.says(FirstToken(lease, blocks * BLOCK_S))
        stage.end(lease)
    return stage


# The expected wait.


def test_a_request_whose_wait_is_short_is_served_at_home():
    stage = busy(1)
    lease = stage.wants(2)
    stage.wait(1)

    assert stage.serve(1) == [lease]
    stage.wait(5)
    assert stage.refused == {}


def test_a_request_whose_wait_is_clearly_too_long_goes_on_at_once():
    stage = busy(10)

    assert stage.fate(stage.wants(2)) is OVERFLOW
    assert (stage.pool().waiting, stage.pool().overflows, stage.pool().refusals) == (0, 1, 0)


@pytest.mark.parametrize(("slots", "waiting"), [(1, 3), (4, 13)])
def test_the_queue_takes_as_many_as_it_can_serve_in_time(slots, waiting):
    stage = Stage(slots)
    stage.time_answers(1)
    for _ in range(slots + 20):
        stage.wants(3.4)

    assert stage.pool().waiting == waiting


def test_with_no_answer_timed_a_request_goes_on_when_its_wait_has_been_too_long():
    stage = Stage()
    stage.wants()
    lease = stage.wants(2)
    stage.wait(1.9)
    assert stage.fate(lease) == "waits"
    stage.wait(0.25)

    assert stage.fate(lease) is OVERFLOW
    assert stage.fate(stage.wants(2)) is OVERFLOW, "the queue has stood still"


def test_a_wait_at_earlier_targets_counts():
    stage = busy(1)

    assert stage.fate(stage.wants(2, waited_s=1.5)) is OVERFLOW


def test_a_wait_at_an_earlier_target_is_not_shown_as_this_pools():
    stage = Stage()

    assert stage.fate(stage.wants(waited_s=1.5, target=7)) == "granted"
    assert stage.pool().queue_waits.sum_s == 0


def test_a_request_that_stays_goes_on_only_when_its_time_is_up():
    stage = busy(10)
    lease = stage.wants(2, stays=True)
    assert stage.fate(lease) == "waits"
    stage.wait(2.2)

    assert stage.fate(lease) is OVERFLOW


def test_a_request_without_a_limit_waits_on():
    stage = busy(10)
    stage.wants(2, conversation=7)
    lease = stage.wants(conversation=7, has_next_target=True)
    stage.wait(100)

    assert stage.serve(1) == [lease]


def test_a_wrong_estimate_heals_though_all_waiters_are_sent_on():
    stage, fates = Stage(), []
    stage.time_answers(60)
    for _ in range(50):
        stage.wants(1)
        fates.append(stage.fate(stage.wants(1)))
        while stage.running:
            stage.wait(0.1)
            stage.serve(1)

    assert (fates[0], set(fates[-5:])) == (OVERFLOW, {"waits"})


def test_a_whole_queue_that_is_overdue_goes_on_in_steps():
    stage = Stage(max_waiting=10_000)
    stage.wants()
    stage.peer.asks(*range(10, OVERDUE_AT_ONCE + 20), max_wait_s=1)
    stage.stall(1)
    assert stage.pool().waiting == 10
    stage.wait(0.2)

    assert stage.pool().waiting == 0


@pytest.mark.parametrize(
    ("ahead", "own", "fate"),
    [("normal", "high", "waits"), ("normal", "normal", OVERFLOW), ("high", "normal", OVERFLOW)],
)
def test_only_waiters_of_at_least_its_priority_count(ahead, own, fate):
    stage = busy(1)
    for _ in range(10):
        stage.wants(priority=ahead)

    assert stage.fate(stage.wants(3, own)) == fate


def test_another_tenants_flood_counts_only_for_its_turns():
    stage = busy(1, tenants=("flood", "light"))
    for _ in range(50):
        stage.wants(tenant="flood")

    assert stage.fate(stage.wants(3, tenant="flood")) is OVERFLOW
    assert stage.wants(3, tenant="light") in stage.serve(2)
    assert [stage.fate(stage.wants(3, tenant="light")) for _ in range(2)] == ["waits", OVERFLOW]


# Holds.


@pytest.mark.parametrize(("blocks_ahead", "fate"), [(5, "waits"), (30, OVERFLOW)])
def test_the_prefill_ahead_counts_though_slots_are_free(blocks_ahead, fate):
    stage = engine()
    stage.wants(**prompt(1, blocks_ahead))

    assert stage.fate(stage.wants(1, **prompt(2, 2))) == fate


@pytest.mark.parametrize("streams", [True, False])
def test_a_hold_for_memory_does_not_give_up_before_the_limit(streams):
    stage = engine(kv_tokens=10_000, streams=streams)
    stage.wants(**prompt(1, 9))
    limited, unlimited = stage.wants(60, **prompt(2, 3)), stage.wants(**prompt(3, 3))
    stage.wait(59)
    assert (stage.fate(limited), stage.fate(unlimited)) == ("waits", "granted")
    stage.wait(1.2)

    assert stage.fate(limited) is OVERFLOW


# Conversations.


@pytest.mark.parametrize(
    "turn", [lambda name, _: {"conversation": name}, prompt], ids=["by name", "by its prompt"]
)
def test_a_conversation_stays_away_until_it_would_be_granted_at_once(turn):
    stage = busy(1)
    assert stage.fate(stage.wants(0.5, **turn(7, 1))) is OVERFLOW

    assert stage.fate(stage.wants(5, **turn(7, 2))) is OVERFLOW
    assert stage.fate(stage.wants(5, **turn(8, 2))) == "waits"
    stage.serve(2)
    assert stage.fate(stage.wants(5, **turn(7, 3))) == "granted"
    assert stage.fate(stage.wants(5, **turn(7, 4))) == "waits"


def test_a_conversation_is_no_longer_away_once_its_cache_there_has_expired():
    stage = busy(1)
    stage.wants(0.5, conversation=7)
    stage.serve(1)
    stage.wait(AWAY_S)
    stage.wants()

    assert stage.fate(stage.wants(5, conversation=7)) == "waits"


@pytest.mark.parametrize(
    ("blocks", "calm_s", "fate"), [(5, 0, "granted"), (30, 0, OVERFLOW), (30, 5 * CALM_PREFILLS, "granted")]
)
def test_a_long_prompt_comes_home_only_once_nobody_has_had_to_leave_for_a_while(blocks, calm_s, fate):
    stage = engine()
    ahead = stage.wants(**prompt(1, 30))
    assert stage.fate(stage.wants(1, **prompt(7, blocks))) is OVERFLOW
    stage.end(ahead)
    stage.wait(calm_s)

    assert stage.fate(stage.wants(1, **prompt(7, blocks + 1))) == fate


def test_a_conversation_that_is_kept_away_does_not_keep_itself_away():
    stage = engine()
    ahead = stage.wants(**prompt(1, 30))
    stage.wants(1, **prompt(7, 30))
    stage.end(ahead)
    for blocks in range(31, 40):
        stage.wait(5)
        stage.wants(1, **prompt(7, blocks))

    assert stage.running


# Providers.


def told(outcome=Outcome.SERVED, **limits):
    """Gives a provider that has just said something in an answer for the model `m`."""
    stage = Stage(slots=10, provider=True)
    lease = stage.wants(model="m")
    stage.peer.says(ProviderLimits(lease, **limits))
    stage.end(lease, outcome)
    return stage


def test_a_pause_holds_requests_for_its_model_only():
    stage = told(Outcome.REFUSED, retry_after_s=3)
    paused, other = stage.wants(model="m"), stage.wants(model="other")
    stage.wait(2.9)
    assert (stage.fate(paused), stage.fate(other)) == ("waits", "granted")
    stage.wait(0.2)

    assert stage.fate(paused) == "granted"
    assert stage.state() is ReplicaState.UP


@pytest.mark.parametrize(
    ("fields", "fate"),
    [
        ({"max_wait_s": 30}, "waits"),
        ({"max_wait_s": 2}, OVERFLOW),
        ({"has_next_target": True}, OVERFLOW),
        ({"max_wait_s": 2, "stays": True}, "waits"),
        ({"patience_s": 30}, "waits"),
        ({"patience_s": 2}, RefusalReason.PROVIDER_LIMITED),
    ],
)
def test_a_pause_is_waited_out_only_by_a_request_that_has_the_time(fields, fate):
    stage = told(Outcome.REFUSED, retry_after_s=10)

    assert stage.fate(stage.wants(model="m", **fields)) == fate


def test_a_refusal_for_a_pause_says_how_long_that_lasts():
    stage = told(Outcome.REFUSED, retry_after_s=10)
    stage.wait(4)
    lease = stage.wants(model="m", patience_s=2)

    assert stage.refused[lease].retry_after_s == pytest.approx(6)


@pytest.mark.parametrize(
    "limits", [{"requests_left": 2, "requests_reset_s": 5}, {"tokens_left": 250, "tokens_reset_s": 5}]
)
def test_no_more_is_sent_than_the_rate_headers_have_left(limits):
    stage = told(**limits)
    leases = [stage.wants(model="m", prompt_tokens=100) for _ in range(4)]
    assert list(map(stage.fate, leases)) == ["granted", "granted", "waits", "waits"]
    assert stage.fate(stage.wants(model="other", prompt_tokens=100)) == "granted"
    stage.wait(5.1)

    assert set(map(stage.fate, leases)) == {"granted"}


def test_a_provider_without_credit_gets_only_a_trial_request_until_one_is_served():
    stage, pause_s = told(Outcome.FAILED, has_no_credit=True), Health().eject_for
    assert stage.fate(stage.wants(model="other")) is RefusalReason.INSUFFICIENT_QUOTA

    stage.wait(pause_s + 0.2)
    trial = stage.wants(model="m")
    assert stage.fate(trial) == "granted"
    assert stage.fate(stage.wants(model="m")) is RefusalReason.INSUFFICIENT_QUOTA
    stage.peer.says(ProviderLimits(trial, has_no_credit=True))
    stage.end(trial, Outcome.FAILED)
    stage.wait(pause_s + 0.2)
    assert stage.fate(stage.wants(model="m")) is RefusalReason.INSUFFICIENT_QUOTA

    stage.wait(pause_s)
    stage.end(stage.wants(model="m"))
    assert stage.state() is ReplicaState.UP
    assert stage.fate(stage.wants(model="m")) == "granted"


# Demand.


@pytest.mark.parametrize(("each_second", "wanted"), [(1, 1), (2, 2), (4, 4)])
def test_what_goes_on_counts_as_demand(each_second, wanted):
    stage = Stage(target_use=1)
    observer = Observer(stage.core, lambda: stage.now)
    stage.time_answers(1)
    for _ in range(SAMPLES + 1):
        for _ in range(each_second):
            stage.wants(0.5)
        stage.wait(1)
        observer.sample_demand(observer.fleet())
        stage.serve(1)

    assert observer.wanted_replicas(stage.pool()) == wanted


# The simulator.


def test_the_simulated_provider_has_its_own_pace_and_cache():
    fleet, provider = [Hardware()], ProviderModel(first_token_s=1, next_token_s=0.1, cache_s=60)
    turns = [Turn(0, [1, 2], 1100, 10), Turn(5, [1, 2, 3], 1600, 10), Turn(100, [1, 2, 3], 1700, 10)]
    requests = Replay(FixedCountRouter(fleet, 0), fleet, provider=provider).run([turns])

    assert [(each.done_at, each.cached) for each in requests] == [(2, 0), (9, 1024), (111, 0)]


def test_capq_pays_for_fewer_tokens_than_a_fixed_count_that_keeps_as_many_on_target():
    fleet, workload = [Hardware()] * 2, chats(300, per_second=7, turns=1, seed=1)

    def run(router):
        requests = Replay(router, fleet).run(workload)
        paid = sum(each.turn.prompt + each.turn.output for each in requests if each.is_spilled)
        return score(requests, LatencyTarget()).on_target, paid

    on_target, paid = run(BrokerRouter(fleet, max_wait_s=0.8))
    others = [run(FixedCountRouter(fleet, count)) for count in (8, 12, 18, 27, 40, 60, 90)]

    assert on_target > 0.95
    assert 0 < paid < min(tokens for share, tokens in others if share >= on_target)
