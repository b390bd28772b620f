"""Replays a workload through capq on a fleet whose first replicas prefill for the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from capq.sim.broker_router import BrokerRouter
from capq.sim.engine import EngineModel, Job
from capq.sim.hardware import Hardware
from capq.sim.replay import HOP_S, Replay
from capq.sim.score import Score, SimulatedRequest, Target, at_quantile, score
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


def score_split(prefillers: int, workload: Workload, fleet: Sequence[Hardware], target: Target) -> SplitScore:
    replay = _SplitReplay(BrokerRouter(fleet, prefillers), fleet)
    return SplitScore(score(replay.run(workload), target), sorted(replay.gaps_s))


class _SplitEngine(EngineModel):
    """An engine that need not compute the prompts in `fetched`, and measures the pauses of its answers."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__(hardware)
        self.fetched: set[Job] = set()
        self.gaps_s: dict[Job, float] = {}
        self.last_token_at: dict[Job, float] = {}

    def _plan(self, now: float) -> None:
        if ended := self.run:
            for job in ended.decoding:
                gap_s = ended.start + ended.step_s - self.last_token_at[job]
                self.gaps_s[job], self.last_token_at[job] = max(self.gaps_s.get(job, 0.0), gap_s), now
            for job, _ in ended.chunks:
                if not job.to_compute:
                    self.last_token_at.setdefault(job, now)
        super()._plan(now)

    def _look_up(self, job: Job) -> None:
        super()._look_up(job)
        if job in self.fetched:
            self.fetched.remove(job)
            job.to_compute = 1


class _SplitReplay(Replay):
    """Hands prompts over as vLLM does. A transfer costs `load_s` for each token, and stalls nobody."""

    def __init__(self, router: BrokerRouter, fleet: Sequence[Hardware]) -> None:
        super().__init__(router, fleet)
        self.gaps_s: list[float] = []
        self._pairing = router
        self._engines = router.engines = self._split_engines = [_SplitEngine(each) for each in fleet]

    def _submit(self, request: SimulatedRequest, now: float) -> None:
        if request.prefiller < 0:
            return super()._submit(request, now)
        engine, job = self._engines[request.prefiller], self._job_of(request)
        job.output, job.on_first = 1, lambda _: None
        job.on_done = lambda at: self._at(at + HOP_S, partial(self._prefilled, request, job))
        engine.submit(job, now)
        return self._watch(engine)

    def _prefilled(self, request: SimulatedRequest, prefill: Job, now: float) -> None:
        request.cached, turn, engine = prefill.cached, request.turn, self._engines[request.replica]
        self._pairing.prefilled(request, now)
        transfer_s = (turn.prompt - engine.hits(turn.blocks)[0]) * engine.hardware.load_s
        self._at(now + HOP_S + transfer_s, partial(self._decode, request))

    def _decode(self, request: SimulatedRequest, now: float) -> None:
        engine, job = self._split_engines[request.replica], self._job_of(request)
        engine.fetched.add(job)
        engine.submit(job, now)
        self._watch(engine)

    def _done(self, request: SimulatedRequest, job: Job, now: float) -> None:
        self.gaps_s.append(self._split_engines[request.replica].gaps_s.pop(job, 0.0))
        if request.prefiller >= 0:
            job.cached = request.cached
        super()._done(request, job, now)
