"""Scores a replay: latencies, cache hits, and the share of requests that met the latency target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from capq.sim.workload import Turn

MIN_ANSWER_S = 1.0  # Even a very short answer may take this long and be on target.


@dataclass(eq=False, slots=True)
class SimulatedRequest:
    turn: Turn
    number: int
    sent_at: float
    replica: int = -1
    prefiller: int = -1  # The replica that computes its prompt, if that is another.
    is_spilled: bool = False  # The provider served it, and `cached` is of the provider's cache.
    granted_at: float = math.inf
    first_token_at: float = math.inf
    done_at: float = math.inf
    cached: int = 0
    longest_gap_s: float = 0.0


@dataclass(frozen=True)
class LatencyTarget:
    first_token_s: float = 2.0
    next_token_s: float = 0.1

    def is_met(self, request: SimulatedRequest) -> bool:
        answer_s = max(self.next_token_s * request.turn.output, MIN_ANSWER_S)
        return (
            request.first_token_at - request.sent_at <= self.first_token_s
            and request.done_at - request.first_token_at <= answer_s
        )


@dataclass(frozen=True)
class Score:
    failed: int
    on_target: float  # This is a share of all requests. The other figures count only the served ones.
    cached: float
    first_tokens_s: list[float]  # sorted
    mean_finish_s: float

    @property
    def mean_first_token_s(self) -> float:
        return fmean(self.first_tokens_s)

    def first_token_s(self, quantile: float) -> float:
        return at_quantile(self.first_tokens_s, quantile)

    def figures(self) -> dict[str, float]:
        figures = {
            "failed": self.failed,
            "on_target": self.on_target,
            "cached": self.cached,
            "first_token_mean_s": self.mean_first_token_s,
            **{f"first_token_p{p}_s": self.first_token_s(p / 100) for p in (50, 90, 99)},
            "finish_mean_s": self.mean_finish_s,
        }
        return {name: round(value, 4) for name, value in figures.items()}


def at_quantile(ordered: Sequence[float], quantile: float) -> float:
    return ordered[min(int(len(ordered) * quantile), len(ordered) - 1)]


def score(requests: Sequence[SimulatedRequest], target: LatencyTarget) -> Score:
    served = [request for request in requests if request.done_at < math.inf]
    return Score(
        failed=len(requests) - len(served),
        on_target=sum(map(target.is_met, served)) / len(requests),
        cached=sum(request.cached for request in served) / sum(request.turn.prompt for request in served),
        first_tokens_s=sorted(request.first_token_at - request.sent_at for request in served),
        mean_finish_s=fmean(request.done_at - request.sent_at for request in served),
    )
