"""An engine that has stopped working is told from one that is busy. Its probes pass either way."""

import math
from dataclasses import replace

import pytest

from capq.broker.core import Probe
from capq.protocol.messages import ReplicaState
from testbed.core.stage import A
from tests.core.engine_stage import Engine, EngineStage

UP, DOWN = ReplicaState.UP, ReplicaState.DOWN


def busy(slots=4, users=2, **options):
    stage = EngineStage(Engine("vllm", slots, **options))
    stage.users = users
    return stage


@pytest.mark.parametrize("streamed_part", [1, 0])
@pytest.mark.parametrize("patience_s", [math.inf, 8, 1.5])
@pytest.mark.parametrize(("slots", "users"), [(1, 1), (4, 40), (1024, 100)])
def test_a_stalled_engine_is_out_until_it_works_though_clients_come_and_go(
    slots, users, patience_s, streamed_part
):
    stage = busy(slots, users)
    stage.streamed_part, stage.output_tokens = streamed_part, (5, 20)
    stage.run(3)

    stage.engine.is_stalled, stage.patience_s = True, patience_s
    assert stage.run_until(DOWN, 15) < 15
    gauges = stage.engine.gauges  # Real vLLM shows one more step as its requests are taken away.
    stage.engine.gauges = replace(gauges, progress=gauges.progress + 1, running=(0,))
    assert stage.run_until(UP, 15) == math.inf
    stage.engine.is_stalled = False
    assert stage.run_until(UP, 3) < 3


def test_an_engine_that_stalled_while_idle_is_found_by_its_next_request():
    stage = busy(users=0)
    stage.engine.is_stalled = True
    assert stage.run_until(DOWN, 60) == math.inf

    stage.users = 1
    assert stage.run_until(DOWN, 15) < 15


def test_a_long_unstreamed_answer_is_no_stall():
    stage = busy()
    stage.streamed_part, stage.output_tokens = 0, (5000, 5000)

    assert (stage.run_until(DOWN, 120), stage.tests) == (math.inf, 0)


@pytest.mark.parametrize("streamed_part", [1, 0])
@pytest.mark.parametrize("prompt_tokens", [500, 4000])
def test_a_long_prefill_on_a_slow_engine_is_no_stall(prompt_tokens, streamed_part):
    stage = busy(prefill_per_s=120)
    stage.prompt_tokens, stage.streamed_part = prompt_tokens, streamed_part

    assert stage.run_until(DOWN, 200) == math.inf


def test_a_slot_that_is_held_for_no_work_is_no_stall():
    """The engine has finished an answer that its client is slow to read."""
    stage = busy(users=0)
    stage.peer.asks(1)
    assert stage.peer.grants()

    assert stage.run_until(DOWN, 60) == math.inf
    assert 0 < stage.tests <= 15


def test_a_frozen_server_is_out_however_long_its_prompts_are():
    stage = busy()
    stage.prompt_tokens, stage.streamed_part = 4000, 0
    stage.run(1)

    for _ in range(3):
        stage.wait(5)
        stage.probe(A, Probe.TIMED_OUT)
        stage.core.load_read(A, None, stage.now)
    assert stage.state() is DOWN


def test_a_sleeping_engine_is_out_at_once_and_gets_no_test_request():
    stage = busy()
    stage.run(1)
    engine, awake = stage.engine, stage.engine.gauges

    engine.is_stalled, engine.gauges = True, replace(awake, is_asleep=True)
    assert stage.run_until(DOWN, 2) < 2
    stage.run(30)
    assert (stage.replica().detail, stage.tests) == ("its engine is asleep", 0)
    engine.is_stalled, engine.gauges = False, awake
    assert stage.run_until(UP, 3) < 3
