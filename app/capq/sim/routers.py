"""Other routers' published rules, as baselines. Each chooses when the request arrives.

These are the rules, not the products. Each has one exact view of the fleet's load, and all but
SGLang's know the size of each cache, with its host memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from capq.sim.block_cache import BlockCache
from capq.sim.hardware import Hardware
from capq.sim.replay import Router
from capq.sim.score import SimulatedRequest
from capq.sim.workload import Turn


@dataclass(eq=False)
class KnownReplica:
    """What a router knows of one replica."""

    number: int
    hardware: Hardware
    cache: BlockCache
    prefilling: dict[SimulatedRequest, int] = field(default_factory=dict)  # The uncached tokens of each.
    running: int = 0
    context: int = 0

    @property
    def pending(self) -> int:
        return sum(self.prefilling.values())

    def cached(self, turn: Turn) -> int:
        return self.cache.hits(turn.blocks) * self.hardware.block_tokens

    def uncached(self, turn: Turn) -> int:
        return turn.prompt - self.cached(turn)


class Baseline(Router):
    """A router that tracks what it has sent to each replica, and never queues. Subclasses add `choose`."""

    def __init__(self, fleet: Sequence[Hardware]) -> None:
        super().__init__(fleet)
        self._views = [
            KnownReplica(n, each, BlockCache(self.cache_blocks(each))) for n, each in enumerate(fleet)
        ]

    def cache_blocks(self, hardware: Hardware) -> float:
        return max(hardware.kv_tokens, hardware.host_tokens) // hardware.block_tokens

    def choose(self, turn: Turn, views: list[KnownReplica]) -> KnownReplica:
        raise NotImplementedError

    def arrived(self, request: SimulatedRequest, now: float) -> None:
        turn, first = request.turn, request.number % len(self._views)
        view = self.choose(turn, self._views[first:] + self._views[:first])  # Rotating the list spreads ties.
        view.prefilling[request] = view.uncached(turn)
        view.running += 1
        view.context += turn.prompt
        view.cache.store(turn.blocks)
        request.replica = view.number
        self.placed.append(request)

    def first_token(self, request: SimulatedRequest, now: float) -> None:
        del self._views[request.replica].prefilling[request]

    def done(self, request: SimulatedRequest, now: float) -> None:
        view = self._views[request.replica]
        view.prefilling.pop(request, None)
        view.running -= 1
        view.context -= request.turn.prompt


class RoundRobin(Baseline):
    def choose(self, turn: Turn, views: list[KnownReplica]) -> KnownReplica:
        return views[0]


class LeastLoaded(Baseline):
    def choose(self, turn: Turn, views: list[KnownReplica]) -> KnownReplica:
        return min(views, key=lambda view: view.running)


class SGLang(Baseline):
    """Picks the longest match if it is over 30% of the prompt, unless loads differ by 64 and 1.5 times."""

    def cache_blocks(self, hardware: Hardware) -> float:
        return math.inf

    def choose(self, turn: Turn, views: list[KnownReplica]) -> KnownReplica:
        idlest = min(views, key=lambda view: view.running)
        most = max(view.running for view in views)
        if most - idlest.running > 64 and most > 1.5 * idlest.running:
            return idlest
        warmest = max(views, key=lambda view: view.cached(turn))
        return warmest if warmest.cached(turn) > 0.3 * turn.prompt else idlest


class Dynamo(Baseline):
    """Picks the smallest sum of pending prefill, this request's uncached part and the running context."""

    def choose(self, turn: Turn, views: list[KnownReplica]) -> KnownReplica:
        return min(views, key=lambda view: view.pending + view.uncached(turn) + view.context)


class LMetric(Baseline):
    """Picks the smallest product of prefill tokens and running requests (arXiv 2603.15202)."""

    def choose(self, turn: Turn, views: list[KnownReplica]) -> KnownReplica:
        return min(views, key=lambda view: (view.pending + view.uncached(turn)) * (view.running + 1))


class LlmD(Baseline):
    """Picks an 80% match unless it waits 18 s longer, and otherwise the fewest uncached tokens in flight."""

    def choose(self, turn: Turn, views: list[KnownReplica]) -> KnownReplica:
        idlest = min(views, key=lambda view: view.pending + view.uncached(turn))
        warm = [view for view in views if view.cached(turn) >= 0.8 * turn.prompt]
        best = min(warm, key=lambda view: view.pending, default=idlest)
        return best if (best.pending - idlest.pending) * best.hardware.prefill_s <= 18 else idlest


BASELINES: dict[str, type[Baseline]] = {
    "round-robin": RoundRobin,
    "least-loaded": LeastLoaded,
    "sglang": SGLang,
    "dynamo": Dynamo,
    "lmetric": LMetric,
    "llm-d": LlmD,
}
