"""Models that share GPUs: capq's broker, and two plain rules to compare it with."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

from capq.broker.core import Action, ActionKind, SleepState
from capq.config.pools import ReplicaConfig
from capq.engines.engine import EngineFacts, model_card
from capq.sim.broker_router import BrokerRouter
from capq.sim.hardware import Hardware
from capq.sim.replay import Replay, Router
from capq.sim.routers import LeastLoaded
from capq.sim.score import LatencyTarget, Score, SimulatedRequest, score
from capq.sim.sizing import Sizing, fewest_replicas
from capq.sim.workload import Workload


class Sleeper(NamedTuple):
    """One replica. All of them are asleep at the start."""

    model: str
    gpu: int


def models_of(workload: Workload) -> list[str]:
    """Lists a workload's models, the most popular first."""
    return [name for name, _ in Counter(turn.model for user in workload for turn in user).most_common()]


def layout(models: Sequence[str], gpus: int, per_gpu: int) -> list[Sleeper]:
    """Deals replicas to the GPUs until each has about `per_gpu`. Popular models get further ones first."""
    copies = min(gpus, math.ceil(gpus * per_gpu / len(models)))
    sleepers = [
        Sleeper(model, (rank + copy * gpus // copies) % gpus)
        for copy in range(copies)
        for rank, model in enumerate(models)
    ]
    return sleepers[: max(len(models), gpus * per_gpu)]


class SwappingBroker(BrokerRouter):
    """The real broker, with engines that take their hardware's times to sleep and to wake."""

    def __init__(self, fleet: Sequence[Hardware], sleepers: Sequence[Sleeper]) -> None:
        self._sleepers = sleepers
        self._awake: dict[str, None] = {}
        self._under_way: list[tuple[float, int, Action, float]] = []
        self._order = itertools.count()
        super().__init__(fleet)

    def wake(self, now: float) -> None:
        while self._under_way and self._under_way[0][0] <= now:
            _, _, action, took_s = heapq.heappop(self._under_way)
            self.driver.core.acted(action, self._finish(action), "", took_s, now)
        super().wake(now)

    def _finish(self, action: Action) -> SleepState:
        if action.kind is ActionKind.WAKE:
            self._awake[action.url] = None
        return SleepState.AWAKE if action.url in self._awake else SleepState.ASLEEP

    def _place(self) -> None:
        super()._place()
        while self.driver.actions:
            action, took_s = self.driver.actions.pop(), 0.0
            engine = self.engines[self._numbers[action.url]]
            if action.kind is ActionKind.WAKE:
                took_s = engine.hardware.wake_s
            elif action.kind is ActionKind.SLEEP and action.url in self._awake:
                del self._awake[action.url]
                engine.sleep()
                took_s = engine.hardware.sleep_s
            heapq.heappush(self._under_way, (self.driver.now + took_s, next(self._order), action, took_s))
        if self._under_way:
            self.wake_at = min(self.wake_at, self._under_way[0][0])

    def _model_of(self, request: SimulatedRequest) -> str:
        return request.turn.model

    def _to_read(self) -> Iterable[str]:
        return self._awake

    def _replica(self, url: str, hardware: Hardware, role: str) -> ReplicaConfig:
        device = f"gpu-{self._sleepers[self._numbers[url]].gpu}"
        return super()._replica(url, hardware, role).model_copy(update={"device": device})

    def _facts(self, url: str, hardware: Hardware) -> EngineFacts:
        models = model_card(self._sleepers[self._numbers[url]].model, "vllm")
        return replace(super()._facts(url, hardware), models=models, lists_models=True)


@dataclass(eq=False)
class _Gpu:
    awake: int = -1  # The number of a replica.
    next: int = -1
    ready_at: float = math.inf  # It is set once the swap has begun.
    running: int = 0
    used_at: float = -math.inf


class InArrivalOrder(Router):
    """A request whose model sleeps claims a GPU at once: the longest idle, or else the least busy.

    That GPU takes no further request for its old model. A model's whole queue is served when it wakes.
    """

    def __init__(self, fleet: Sequence[Hardware], sleepers: Sequence[Sleeper]) -> None:
        super().__init__(fleet)
        self._fleet = fleet
        self._gpus = {each.gpu: _Gpu() for each in sleepers}
        self._gpu_of = [self._gpus[each.gpu] for each in sleepers]
        self._replicas: dict[str, list[int]] = {}
        for number, each in enumerate(sleepers):
            self._replicas.setdefault(each.model, []).append(number)
        self._queues: dict[str, deque[SimulatedRequest]] = {}

    def may_claim(self, gpu: _Gpu) -> bool:
        return gpu.next < 0

    def arrived(self, request: SimulatedRequest, now: float) -> None:
        self._queues.setdefault(request.turn.model, deque()).append(request)
        self.wake(now)

    def done(self, request: SimulatedRequest, now: float) -> None:
        gpu = self._gpu_of[request.replica]
        gpu.running, gpu.used_at = gpu.running - 1, now
        self.wake(now)

    def wake(self, now: float) -> None:
        for gpu in self._gpus.values():
            if gpu.ready_at <= now:
                gpu.awake, gpu.next, gpu.ready_at = gpu.next, -1, math.inf
        for model in list(self._queues):
            self._serve(model, now)
        for model in sorted(self._queues, key=lambda each: self._queues[each][0].sent_at):
            self._claim(model)
        for gpu in self._gpus.values():
            if gpu.next >= 0 and not gpu.running and gpu.ready_at == math.inf:
                self._swap(gpu, now)
        self.wake_at = min(gpu.ready_at for gpu in self._gpus.values())

    def _serve(self, model: str, now: float) -> None:
        queue = self._queues[model]
        gpus = [gpu for n in self._replicas[model] if (gpu := self._gpu_of[n]).awake == n and gpu.next < 0]
        while queue and gpus:
            gpu = min(gpus, key=lambda each: each.running)
            if gpu.running >= self._fleet[gpu.awake].max_seqs:
                return
            request, gpu.running = queue.popleft(), gpu.running + 1
            request.replica, request.granted_at = gpu.awake, now
            self.placed.append(request)
        if not queue:
            del self._queues[model]

    def _claim(self, model: str) -> None:
        gpus = {number: self._gpu_of[number] for number in self._replicas[model]}
        if not any(gpu.next == number for number, gpu in gpus.items()):
            free = [number for number, gpu in gpus.items() if gpu.awake != number and self.may_claim(gpu)]
            if free:
                number = min(free, key=lambda each: (gpus[each].running, gpus[each].used_at))
                gpus[number].next = number

    def _swap(self, gpu: _Gpu, now: float) -> None:
        gpu.ready_at = now + self._fleet[gpu.next].wake_s
        if gpu.awake >= 0:
            self.engines[gpu.awake].sleep()
            gpu.ready_at += self._fleet[gpu.awake].sleep_s


class LoadedModelFirst(InArrivalOrder):
    """The same, but a model keeps its GPU for as long as it has a request."""

    def may_claim(self, gpu: _Gpu) -> bool:
        return gpu.next < 0 and not gpu.running


SWAPPERS: dict[str, type[SwappingBroker | InArrivalOrder]] = {
    "capq": SwappingBroker,
    "arrival-order": InArrivalOrder,
    "loaded-first": LoadedModelFirst,
}


OWN_GPUS = "gpu-each"


def share_gpus(
    rule: str, workload: Workload, hardware: Hardware, per_gpu: int, target: LatencyTarget, gpus: int
) -> Score:
    """Replays a workload of many models on so many GPUs, and scores it."""
    sleepers = layout(models_of(workload), gpus, per_gpu)
    fleet = [hardware] * len(sleepers)
    return score(Replay(SWAPPERS[rule](fleet, sleepers), fleet).run(workload), target)


def own_gpus(workload: Workload, hardware: Hardware, target: LatencyTarget) -> Score:
    """Scores a fleet in which each model has one GPU to itself, and never sleeps."""
    requests: list[SimulatedRequest] = []
    for model in models_of(workload):
        own = [user for user in workload if user[0].model == model]
        requests += Replay(LeastLoaded([hardware]), [hardware]).run(own)
    return score(requests, target)


class GpuSizing(NamedTuple):
    gpus: int  # The size at which `scores` are: the fewest that capq needs, or the most that were tried.
    scores: dict[str, Score]
    sizings: dict[str, Sizing]


def fewest_gpus(
    workload: Workload, hardware: Hardware, per_gpu: int, target: LatencyTarget, share: float
) -> GpuSizing:
    """Finds the fewest GPUs on which each rule keeps a share of the requests on target."""
    models = len(models_of(workload))
    least, sizings = math.ceil(models / per_gpu), {}
    runs = {rule: cache(partial(share_gpus, rule, workload, hardware, per_gpu, target)) for rule in SWAPPERS}
    for rule, run in runs.items():
        sizings[rule] = fewest_replicas(run, share, guess=max(least, models // 4), least=least)
    gpus = sizings["capq"].replicas or max(sizings["capq"].tried)
    scores = {rule: run(gpus) for rule, run in runs.items()} | {
        OWN_GPUS: own_gpus(workload, hardware, target)
    }
    needed = models if scores[OWN_GPUS].on_target >= share else None
    return GpuSizing(gpus, scores, sizings | {OWN_GPUS: Sizing(needed, {models: scores[OWN_GPUS]})})
