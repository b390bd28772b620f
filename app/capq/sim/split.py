"""Replays a workload through capq on a fleet whose first replicas prefill for the rest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from capq.protocol.messages import (
    DECODE,
    PREFILL,
    Acquire,
    FirstToken,
    FrontendMessage,
    Grant,
    Outcome,
    Release,
)
from capq.sim.broker_router import POOL, BrokerRouter
from capq.sim.engine import EngineModel, Job
from capq.sim.hardware import Hardware, Reports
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
    replay = _SplitReplay(_SplitRouter(fleet, prefillers), fleet)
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


class _SplitRouter(BrokerRouter):
    def __init__(self, fleet: Sequence[Hardware], prefillers: int) -> None:
        self.prefiller_of: dict[SimulatedRequest, int] = {}
        self._splits = prefillers > 0
        super().__init__(fleet)
        if prefillers:
            pool = self.broker.views.pool_settings()[POOL]
            roles = [PREFILL] * prefillers + [DECODE] * (len(fleet) - prefillers)
            replicas = [
                each.model_copy(update={"role": role})
                for each, role in zip(pool.replicas, roles, strict=True)
            ]
            self.broker.configure({POOL: pool.model_copy(update={"replicas": tuple(replicas)})}, 0.0)

    def arrived(self, request: SimulatedRequest, now: float) -> None:
        request.number *= 2  # The next number names the lease of its prefill.
        super().arrived(request, now)

    def prefilled(self, request: SimulatedRequest, now: float) -> None:
        reports, lease = self.engines[self.prefiller_of[request]].hardware.reports, request.number + 1
        cached = request.cached if reports is Reports.USAGE else 0
        self._send(FirstToken(lease, now - self._granted_at[request]), now)
        self._send(Release(lease, Outcome.SERVED, request.turn.prompt, cached, 1), now)

    def _send(self, message: FrontendMessage, now: float) -> None:
        super()._send(replace(message, splits=self._splits) if type(message) is Acquire else message, now)

    def _granted(self, request: SimulatedRequest, grant: Grant, now: float) -> None:
        super()._granted(request, grant, now)
        if grant.prefill_replica:
            self.prefiller_of[request] = self._numbers[grant.prefill_replica]


class _SplitReplay(Replay):
    """Hands prompts over as vLLM does. A transfer costs `load_s` for each token, and stalls nobody."""

    def __init__(self, router: _SplitRouter, fleet: Sequence[Hardware]) -> None:
        super().__init__(router, fleet)
        self.gaps_s: list[float] = []
        self._pairing = router
        self._split_engines = router.engines = [_SplitEngine(hardware) for hardware in fleet]
        self._engines = list(self._split_engines)

    def _submit(self, request: SimulatedRequest, now: float) -> None:
        if request not in self._pairing.prefiller_of:
            return super()._submit(request, now)
        engine = self._split_engines[self._pairing.prefiller_of[request]]
        job: Job = Job(
            request.turn.blocks,
            request.turn.prompt,
            1,
            on_first=lambda _: None,
            on_done=lambda at: self._at(at + HOP_S, partial(self._prefilled, request, job)),
        )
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
        if request in self._pairing.prefiller_of:
            job.cached = request.cached
        super()._done(request, job, now)
