"""How a capacity finds itself, where nobody tells it. test_limit_properties.py has any engine and traffic."""

import pytest

from capq.engines.engine import EngineLoad
from capq.sim.hardware import Hardware
from testbed.core.stage import A
from tests.core.traffic_stage import KINDS, Kind, TrafficStage

STREAMS, WHOLE = KINDS["streams"], KINDS["whole answers"]
SHORT = Kind((10, 30), (20, 100), streams=True)


def hardware(slots, **others):
    return Hardware(max_seqs=slots, step_s=0.03, **others)


def flooded(name, slots, kinds=(SHORT,), *, users=None, **options):
    stage = TrafficStage(hardware(slots), name, has_metrics=name == "vllm", **options)
    stage.change(users or 3 * slots + 8, kinds)
    return stage


def assert_full_with_few_inside(stage, *, inside=None):
    slots, got = stage.engine.hardware.max_seqs, stage.run(15)
    assert got.running >= 0.97 * slots
    assert got.inside <= (inside or 2.5 + slots / 10)


@pytest.mark.parametrize("kind", [STREAMS, WHOLE])
@pytest.mark.parametrize("slots", [1, 2, 4, 17, 128, 300])
def test_vllm_is_kept_full_and_its_queue_stays_outside(slots, kind):
    stage = flooded("vllm", slots, [kind])
    stage.run(45)

    assert_full_with_few_inside(stage)
    assert stage.replica().capacity_source == "learned from /metrics"


@pytest.mark.parametrize("slots", [1, 2, 4, 8])
@pytest.mark.parametrize(
    "kinds", [[STREAMS], [STREAMS, WHOLE], [WHOLE], [KINDS["whole answers of one length"]]]
)
def test_so_is_ollama_though_it_has_no_metrics(slots, kinds):
    stage = flooded("ollama", slots, kinds, users=5 * slots + 8)
    stage.run(60)

    assert_full_with_few_inside(stage, inside=1.5 + slots * (0.5 if kinds == [STREAMS] else 1.3))


def test_a_large_vllm_is_not_starved_while_it_is_learned():
    stage = flooded("vllm", 1024)

    assert stage.run(1).most_running >= 256
    stage.run(1.5)
    assert stage.run(1).running >= 1000


def test_it_grows_though_its_spare_requests_are_always_in_transit():
    stage = flooded("vllm", 512, delay_s=0.1)
    stage.run(10)

    assert stage.run(10).running >= 0.97 * 512


def test_a_light_load_teaches_nothing():
    stage = flooded("vllm", 256, users=3)
    usual = stage.replica().capacity
    stage.run(60)

    assert (stage.replica().capacity, stage.replica().learned_slots) == (usual, 0)


def test_it_follows_what_fits_in_kv_memory():
    stage = TrafficStage(hardware(256, kv_tokens=20_000), "vllm", has_metrics=True)

    for prompt, fit in ((900, 20), (3900, 5), (400, 40)):
        stage.change(120, [Kind((prompt, prompt), (20, 100))])
        stage.run(60)
        got = stage.run(10)
        assert got.running >= 0.95 * fit and got.inside <= 3 + fit / 10


def after_long_prompts(name):
    """A slow engine has had prompts of which each step takes one, and that are over as that step ends."""
    slow = hardware(256, step_tokens=700, prefill_s=2e-3)
    stage = TrafficStage(slow, name, has_metrics=name == "vllm")
    stage.change(6, [Kind((620, 620), (1, 1))])
    stage.run(60)
    assert stage.replica().capacity < 6
    return stage


@pytest.mark.parametrize("name", ["vllm", ""])
@pytest.mark.parametrize("streams", [True, False])
def test_long_prompts_leave_no_low_capacity_behind(name, streams):
    stage = after_long_prompts(name)

    stage.change(30, [Kind((10, 20), (20, 60), streams)])
    stage.run(8)
    assert stage.run(5).running >= 27


@pytest.mark.parametrize("shown", [None, EngineLoad("/metrics", (0,), (5,), progress=7)])
def test_it_climbs_back_also_when_the_metrics_have_gone_or_stand_still(shown):
    stage = after_long_prompts("vllm")

    stage.gauges = lambda: shown
    stage.change(30, [SHORT])
    stage.run(10)
    assert stage.run(5).running >= 27


def test_it_tries_more_while_nothing_at_all_is_heard():
    stage = after_long_prompts("")

    stage.change(30, [Kind((10, 20), (5000, 5000))])
    stage.run(30)
    assert stage.run(1).running == 30


def test_a_long_step_raises_nothing():
    stage = TrafficStage(hardware(4, prefill_s=0.2), "vllm", has_metrics=True, learned_slots=4)
    stage.change(100, [SHORT])

    for _ in range(60):
        stage.run(1)
        assert stage.replica().capacity <= 7


def test_a_rank_with_nothing_waiting_keeps_the_limit_up():
    stage = flooded("vllm", 256, users=100)
    usual = stage.replica().capacity

    for step in range(40):
        stage.wait(0.25)
        stage.core.load_read(A, EngineLoad("/metrics", (4, 2), (94, 0), progress=step), stage.now)
    assert stage.replica().capacity == usual


@pytest.mark.parametrize("kind", [STREAMS, WHOLE])
@pytest.mark.parametrize(
    ("name", "before", "after"), [("vllm", 4, 200), ("vllm", 40, 4), ("ollama", 1, 3), ("ollama", 4, 1)]
)
def test_it_follows_a_restart_with_other_flags(name, before, after, kind):
    stage = flooded(name, before, [kind])
    stage.run(60)

    stage.restart(hardware(after))
    stage.change(3 * after + 8, [kind])
    stage.run(90)
    assert_full_with_few_inside(stage, inside=1.5 * after + 1 if name == "ollama" else None)


@pytest.mark.parametrize(("name", "slots"), [("vllm", 4), ("vllm", 600), ("ollama", 3)])
def test_a_new_broker_starts_from_what_the_last_one_had_learned(name, slots):
    old = flooded(name, slots)
    old.run(30)

    new = flooded(name, slots, learned_slots=old.replica().learned_slots)
    assert slots < new.replica().capacity <= old.replica().capacity <= 1.2 * slots + 3


@pytest.mark.parametrize("slots", [2, 100])
def test_a_configured_capacity_stays_as_it_is(slots):
    stage = flooded("vllm", slots, capacity=8)

    for _ in range(100):
        stage.run(0.2)
        assert stage.in_flight() <= stage.replica().limit == 8
