"""How a capacity finds itself, where nobody tells it."""

import pytest

from testbed.core.stage import A
from tests.core.engine_stage import Engine, EngineStage

VARIED = (20, 100)


def flooded(engine, *, users=None, streamed_part=1.0, **options):
    stage = EngineStage(engine, **options)
    stage.users, stage.streamed_part = users or 2 * engine.slots + 8, streamed_part
    return stage


def assert_full_with_few_inside(stage, *, most_inside=None):
    slots = stage.engine.slots
    running, waiting = stage.run(6)
    assert running >= 0.97 * slots
    assert waiting <= (most_inside or 2 + slots // 20)


@pytest.mark.parametrize("streamed_part", [1, 0])
@pytest.mark.parametrize("slots", [1, 2, 4, 17, 128, 256, 300, 1024])
def test_vllm_is_kept_full_and_its_queue_stays_outside(slots, streamed_part):
    stage = flooded(Engine("vllm", slots), streamed_part=streamed_part)
    stage.run(45 if slots < 100 else 10)

    assert_full_with_few_inside(stage)
    assert stage.replica().capacity_source == "learned from /metrics"


@pytest.mark.parametrize("streamed_part", [1, 0.5, 0])
@pytest.mark.parametrize(("slots", "output_tokens"), [(1, VARIED), (2, VARIED), (4, VARIED), (8, (60, 60))])
def test_so_is_ollama_though_it_has_no_metrics(slots, output_tokens, streamed_part):
    stage = flooded(Engine("ollama", slots), streamed_part=streamed_part)
    stage.output_tokens = output_tokens
    stage.run(60 if slots > 2 else 30)

    assert_full_with_few_inside(stage, most_inside=2 + slots // 8)


def test_a_large_vllm_is_not_starved_while_it_is_learned():
    stage = flooded(Engine("vllm", 1024))

    assert stage.run(1)[0] >= 256
    stage.run(1)
    assert stage.run(1)[0] >= 1000


def test_it_grows_though_its_spare_requests_are_always_in_transit():
    stage = EngineStage(Engine("vllm", 512, transit_s=0.1))
    stage.output_tokens = (10, 30)
    for stage.users in range(10, 700, 10):
        stage.run(0.1)
    stage.run(8)

    assert_full_with_few_inside(stage)


def test_a_light_load_teaches_nothing():
    stage = flooded(Engine("vllm", 256), users=3)
    usual = stage.replica().capacity
    stage.run(60)

    assert (stage.replica().capacity, stage.replica().learned_slots) == (usual, 0)


def test_it_follows_what_fits_in_kv_memory():
    stage = flooded(Engine("vllm", 256, kv_tokens=20_000), users=60)

    for stage.prompt_tokens, fit in ((1000, 20), (4000, 5), (500, 40)):
        stage.run(70)
        running, waiting = stage.run(10)
        assert running >= 0.95 * fit and waiting <= 2


def test_long_prefills_leave_no_low_capacity_behind():
    stage = flooded(Engine("vllm", 64, prefill_per_s=2000), users=8)
    stage.prompt_tokens = 6000
    stage.run(60)

    stage.prompt_tokens, stage.users = 20, 140
    stage.run(45)
    assert_full_with_few_inside(stage)


@pytest.mark.parametrize(
    ("name", "before", "after", "streamed_part"),
    [
        *(("vllm", before, after, 0.5) for before, after in ((4, 200), (40, 4))),
        *(("ollama", before, after, part) for before, after in ((1, 3), (4, 1)) for part in (1, 0)),
    ],
)
def test_it_follows_a_restart_with_other_flags(name, before, after, streamed_part):
    stage = flooded(Engine(name, before), streamed_part=streamed_part)
    stage.run(60 if name == "ollama" else 10)

    stage.restart(Engine(name, after))
    stage.users = 2 * after + 8
    stage.run(20 if after > 100 else 60)
    assert_full_with_few_inside(stage)


@pytest.mark.parametrize(("name", "slots"), [("vllm", 4), ("vllm", 600), ("ollama", 3)])
def test_a_new_broker_starts_from_what_the_last_one_had_learned(name, slots):
    old = flooded(Engine(name, slots))
    old.run(8)

    new = flooded(Engine(name, slots), learned_slots={A: old.announced_slots})
    assert new.replica().capacity == old.replica().capacity
    new.run(0.5)
    assert_full_with_few_inside(new)


@pytest.mark.parametrize("slots", [2, 100])
def test_a_configured_capacity_stays_as_it_is(slots):
    stage = flooded(Engine("vllm", slots), capacity=8)

    for _ in range(100):
        stage.run(0.2)
        assert stage.in_flight() <= stage.replica().limit == 8
