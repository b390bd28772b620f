"""`capq simulate --devices`, and what swapping achieves in the simulator."""

import json
import math

import pytest
from click.testing import CliRunner

from capq.cli.simulate import simulate
from capq.sim.hardware import Hardware
from capq.sim.score import LatencyTarget
from capq.sim.swapping import layout, share_gpus
from capq.sim.workload import Turn

TARGET = LatencyTarget(10, math.inf)


@pytest.mark.parametrize(("gpus", "per_gpu"), [(3, 8), (5, 8), (7, 4), (4, 100), (24, 1)])
def test_each_model_has_a_replica_and_none_has_two_on_one_gpu(gpus, per_gpu):
    models = [f"model-{n}" for n in range(24)]
    sleepers = layout(models, gpus, per_gpu)
    assert {each.model for each in sleepers} == set(models)
    assert {each.gpu for each in sleepers} == set(range(gpus))
    assert len(set(sleepers)) == len(sleepers) == gpus * min(per_gpu, 24)


def test_a_model_that_never_idles_starves_nobody_and_is_not_swapped_for_each_request():
    busy = [[Turn(0.01 * user, [], 100, 200, model="busy")] * 100 for user in range(8)]
    rare = [[Turn(20.0 + 6 * n, [], 100, 20, model="rare")] for n in range(15)]
    ours, in_order, loaded_first = (
        share_gpus(rule, busy + rare, Hardware(), 2, TARGET, gpus=1)
        for rule in ("capq", "arrival-order", "loaded-first")
    )
    assert ours.first_tokens_s[-1] < 0.5 * loaded_first.first_tokens_s[-1]
    assert ours.mean_first_token_s < 0.8 * in_order.mean_first_token_s


def test_it_finds_the_gpus_for_a_trace_of_several_models(tmp_path):
    rows = [
        {"timestamp": 30_000 * n, "input_length": 100, "output_length": 9, "model": f"model-{n % 4}"}
        for n in range(12)
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))

    figures = json.loads(CliRunner().invoke(simulate, [str(trace), "--devices", "--json"]).stdout)
    assert (figures["capq"]["gpus_needed"], figures["gpu-each"]["gpus_needed"]) == (1, 4)
    assert figures["capq"]["first_token_p50_s"] == pytest.approx(4, abs=0.2)

    slow = CliRunner().invoke(simulate, [str(trace), "--devices", "--hardware", "wake_s=20"])
    assert "out of reach" in slow.stdout


def test_it_says_that_its_own_traffic_is_synthetic():
    assert (
        "synthetic" in CliRunner().invoke(simulate, ["--devices", "--models", "3", "--requests", "40"]).stdout
    )


def test_a_trace_without_models_is_refused(tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text('{"timestamp": 0, "input_length": 9, "output_length": 9}')
    assert "a `model` in each row" in CliRunner().invoke(simulate, [str(trace), "--devices"]).stderr
