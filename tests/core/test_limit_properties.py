"""The learned limit on the engine model, with seeded engines and traffic. CAPQ_LIMIT_SEEDS runs more."""

import os
from dataclasses import replace
from random import Random

import pytest

from capq.sim.hardware import Hardware
from tests.core.traffic_stage import KINDS, TrafficStage

SEEDS = range(int(os.environ.get("CAPQ_LIMIT_SEEDS", 12)))
HEALS_IN_S = 10
NO_LIMIT = 100_000


class Scenario:
    """An engine of 1 to 1,024 slots, a network, and traffic. Every other engine has metrics."""

    def __init__(self, seed):
        random = self._random = Random(seed)
        self.slots = (1, 1, 1024, 1024)[seed] if seed < 4 else round(2 ** random.uniform(0, 10))
        h100, slower = Hardware(), random.choice([1, 1, 2, 4])
        self.hardware = replace(
            h100,
            max_seqs=self.slots,
            kv_tokens=random.choice([60_000, 450_000]),
            step_tokens=random.choice([2048, 8192]),
            **{cost: slower * getattr(h100, cost) for cost in ("step_s", "prefill_s", "kv_read_s")},
        )
        self.has_metrics, self._delay_s = seed % 2 == 0, random.choice([0.001, 0.004, 0.02])
        self._name = "vllm" if self.has_metrics else "ollama" if self.slots <= 16 else ""

    def stage(self, **options):
        return TrafficStage(
            self.hardware, self._name, has_metrics=self.has_metrics, delay_s=self._delay_s, **options
        )

    def traffic(self):
        users = self._random.choice([3, self.slots // 2 + 1, 2 * self.slots + 20, 3 * self.slots + 60])
        return users, self._random.sample(list(KINDS.values()), self._random.choice([1, 1, 2, 4]))

    def heals_in_s(self, kinds):
        """Without metrics, nothing shows of whole answers until some have ended."""
        whole = [max(kind.output) for kind in kinds if not (kind.streams or self.has_metrics)]
        return max(HEALS_IN_S, max(whole, default=0) * self.hardware.step_s * 2)


@pytest.mark.parametrize("seed", SEEDS)
def test_soon_after_any_change_the_engine_works_as_it_does_with_no_limit(seed):
    scenario = Scenario(seed)
    limited, unlimited = scenario.stage(), scenario.stage(capacity=NO_LIMIT)

    for users, kinds in [scenario.traffic() for _ in range(4)]:
        for stage in limited, unlimited:
            stage.change(users, kinds)
            stage.run(scenario.heals_in_s(kinds))
        got, wanted = limited.run(10), unlimited.run(10)
        # An engine that always leaves a request waiting does all that it can. Its work may still differ for
        # a while, since the two engines are at different points of the traffic.
        assert got.work >= 0.9 * wanted.work or got.saturation >= 0.9, (users, kinds, got, wanted)


@pytest.mark.parametrize("seed", SEEDS)
def test_in_a_steady_state_the_queue_is_in_capq(seed):
    scenario = Scenario(seed)
    stage, (_, kinds) = scenario.stage(), scenario.traffic()
    stage.change(users := 5 * scenario.slots + 300, kinds)
    stage.run(HEALS_IN_S)
    stage.run_for_answers(users)
    got = stage.run(20)

    # Requests that arrive during a step wait for the next, and so may be those of half a second.
    for_a_moment = got.answers_per_s / 2
    spares = 3 + got.most_running / 4 if scenario.has_metrics else 6 + 2.5 * got.most_running
    assert got.inside <= for_a_moment + spares, (kinds, got)
    assert got.inside <= users / 4
