"""The quick set. `python -m tests.worker_simulation` runs as many seeds as you like."""

import itertools

import pytest

from testbed.author import CHAT, COMPLETIONS, MESSAGES, OLLAMA_CHAT, RESPONSES
from tests.worker_simulation.census import WAYS, Census
from tests.worker_simulation.checker import Violation
from tests.worker_simulation.mutants import MUTANTS
from tests.worker_simulation.targets import themes_of
from tests.worker_simulation.world import World

SEEDS = 600
SEEDS_THAT_FOUND_FAULTS = (
    *(1015, 1233, 2585, 2781, 3317, 3511, 3656, 4030, 4428, 12756, 15345, 17093),
    *(2179, 4819, 10412, 13924, 16822, 13002, 29094),
)
SEEDS_WITH_RARE_CROSSINGS = (924,)
MAX_SEEDS_FOR_A_MUTANT = 3000


def broken_rule(seed):
    try:
        World(seed).run()
    except Violation as violation:
        return violation.rule
    return None


def test_the_promises_hold_and_the_seeds_cross_the_features():
    census = Census()
    for seed in (*range(SEEDS), *SEEDS_THAT_FOUND_FAULTS, *SEEDS_WITH_RARE_CROSSINGS):
        world = World(seed)
        try:
            census.add(world, world.run())
        except Violation as violation:
            violation.add_note(f"Replay it with `python -m tests.worker_simulation --seed {seed}`.")
            raise

    resumed = {row for (row, column), count in census.counts.items() if column in WAYS}
    assert all(census.counts["all", way] for way in WAYS)
    assert {f"api: {route}" for route in (CHAT, COMPLETIONS, MESSAGES, RESPONSES, OLLAMA_CHAT)} < resumed
    assert {"handover: vllm", "handover: sglang"} < resumed
    assert {"with: tenant", "with: alias", "with: drain --move"} < resumed
    assert {"with: tenant with a budget", "with: tenant with a tight budget"} < resumed
    assert census.counts["with: fallback", "whole"] and census.counts["with: second pool", "whole"]

    whole = {row for row, column in census.counts if column == "whole"}
    assert {f"translated for: {kind}" for kind in ("an old engine", "provider", "unknown")} < resumed
    assert {f"translated: {each}" for each in ("drain --move", "slow client", "tight memory")} < resumed
    assert {"translated for: tgi", "translated: keep-alive"} < whole
    assert {f"targets: {each}" for each in ("overflow", "wildcard", "canary in turns", "provider")} < resumed
    assert {"targets: provider forbidden", "targets: second round", "targets: tenant with models"} < whole
    assert {"fault: 429", "fault: 401", "fault: no credit"} < whole
    assert {f"preempted: {each}" for each in ("targets", "tenant with a budget", "translation")} < whole
    assert census.counts["preempted: client left", "requests"]


@pytest.mark.plain
@pytest.mark.parametrize("name", MUTANTS)
def test_the_checker_catches(name):
    rule, planted, theme = MUTANTS[name]
    seeds = (seed for seed in itertools.count() if not theme or theme in themes_of(seed))
    with planted():
        assert rule in map(broken_rule, itertools.islice(seeds, MAX_SEEDS_FOR_A_MUTANT))


def test_a_seed_replays_exactly():
    def trace(seed):
        world = World(seed)
        world.run()
        return world.trace()

    traces = [trace(seed) for seed in range(40)]

    assert [trace(seed) for seed in range(40)] == traces
    assert all(one != other for one, other in itertools.pairwise(traces))
