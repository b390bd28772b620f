"""`capq simulate --splits`."""

import json

from click.testing import CliRunner

from capq.cli.simulate import simulate
from capq.sim.contest import contest
from capq.sim.hardware import Hardware
from capq.sim.score import LatencyTarget
from capq.sim.split import score_split, splits_of
from capq.sim.workload import Turn, chain

FLEET = [Hardware()] * 2
WORKLOAD = [[Turn(2.0 * user, chain(range(32), user + 1), 16_400, 600)] for user in range(20)]


def test_a_split_takes_the_pauses_out_of_answers_and_adds_a_transfer_to_the_first_token():
    mixed, split = (score_split(count, WORKLOAD, FLEET, LatencyTarget()) for count in (0, 1))

    assert mixed.score == contest("capq", WORKLOAD, FLEET)
    assert (mixed.score.failed, split.score.failed, split.score.cached) == (0, 0, 0)
    assert split.gap_s(0.99) < 0.02 < 0.2 < mixed.gap_s(0.99)
    assert split.score.mean_first_token_s > mixed.score.mean_first_token_s


def test_a_large_fleet_is_divided_in_a_few_steps():
    assert [splits_of(count) for count in (1, 3, 64)] == [[0], [0, 1, 2], [*range(0, 64, 8)]]


def test_the_command_compares_mixed_with_each_split():
    arguments = ["--splits", "--replicas", "3", "--requests", "30"]

    figures = json.loads(CliRunner().invoke(simulate, [*arguments, "--json"]).output)

    assert list(figures) == ["mixed", "1+2", "2+1"]
    assert all(each["longest_gap_p99_s"] and not each["failed"] for each in figures.values())
    assert "longest gap" in CliRunner().invoke(simulate, arguments).output
    assert CliRunner().invoke(simulate, [*arguments, "--size-for", "90"]).exit_code == 2
