"""Replays a workload through capq on a fleet whose first replicas prefill for the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from capq.sim.broker_router import BrokerRouter
from capq.sim.hardware import Hardware
from capq.sim.replay import Replay
from capq.sim.score import LatencyTarget, Score, at_quantile, score
from capq.sim.workload import Workload

MAX_SPLITS = 7  # A larger fleet is divided in so many even steps.


@dataclass(frozen=True)
class SplitScore:
    score: Score
    gaps_s: list[float]  # The longest pause of each answer, sorted.

    def gap_s(self, quantile: float) -> float:
        return at_quantile(self.gaps_s, quantile)

    def figures(self) -> dict[str, float]:
        return self.score.figures() | {f"longest_gap_p{p}_s": round(self.gap_s(p / 100), 4) for p in (50, 99)}


def splits_of(replicas: int) -> list[int]:
    """Lists the numbers of prefill replicas that are worth a try. The first is 0, for a mixed fleet."""
    return sorted({replicas * step // (MAX_SPLITS + 1) for step in range(MAX_SPLITS + 1)})


def score_split(
    prefillers: int, workload: Workload, fleet: Sequence[Hardware], target: LatencyTarget
) -> SplitScore:
    requests = Replay(BrokerRouter(fleet, prefillers), fleet).run(workload)
    return SplitScore(score(requests, target), sorted(each.longest_gap_s for each in requests))
