"""Sends a workload through a router to engine models, in virtual time."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from capq.sim.engine import EngineModel, Job
from capq.sim.hardware import Hardware
from capq.sim.score import SimulatedRequest
from capq.sim.workload import Turn, Workload

HOP_S = 0.001  # between the router and an engine, each way


class Router:
    """The base class of routers. One places a request by setting its `replica` and adding it to `placed`."""

    def __init__(self, fleet: Sequence[Hardware]) -> None:
        self.placed: list[SimulatedRequest] = []
        self.wake_at = math.inf
        self.engines: Sequence[EngineModel] = ()  # The replay sets them, so that their metrics can be read.

    def arrived(self, request: SimulatedRequest, now: float) -> None:
        raise NotImplementedError

    def first_token(self, request: SimulatedRequest, now: float) -> None:
        """Called when a streamed answer begins."""

    def done(self, request: SimulatedRequest, now: float) -> None:
        """Called when an answer has ended."""

    def wake(self, now: float) -> None:
        """Called at `wake_at`."""


class Replay:
    def __init__(
        self, router: Router, fleet: Sequence[Hardware], on_done: Callable[[], object] = lambda: None
    ) -> None:
        self._router, self._on_done = router, on_done
        self._engines: Sequence[EngineModel] = [EngineModel(hardware) for hardware in fleet]
        router.engines = self._engines
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._order = itertools.count()
        self._requests: list[SimulatedRequest] = []
        self._users: dict[SimulatedRequest, Iterator[Turn]] = {}

    def run(self, workload: Workload) -> list[SimulatedRequest]:
        router, events = self._router, self._events
        for turns in workload:
            self._next_turn(iter(turns), 0.0)
        while events or router.wake_at < math.inf:
            if events and events[0][0] <= router.wake_at:
                now, _, action = heapq.heappop(events)
                action(now)
            else:
                router.wake(now := router.wake_at)
            for request in router.placed:
                self._at(now + HOP_S, partial(self._submit, request))
            router.placed.clear()
        return self._requests

    def _at(self, when: float, action: Callable[[float], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), action))

    def _next_turn(self, user: Iterator[Turn], now: float) -> None:
        if turn := next(user, None):
            self._at(now + turn.delay_s, partial(self._send, turn, user))

    def _send(self, turn: Turn, user: Iterator[Turn], now: float) -> None:
        request = SimulatedRequest(turn, len(self._requests), now)
        self._requests.append(request)
        self._users[request] = user
        self._router.arrived(request, now)

    def _submit(self, request: SimulatedRequest, now: float) -> None:
        engine = self._engines[request.replica]
        engine.submit(self._job_of(request), now)
        self._watch(engine)

    def _job_of(self, request: SimulatedRequest) -> Job:
        turn = request.turn
        job: Job = Job(
            turn.blocks,
            turn.prompt,
            turn.output,
            on_first=lambda at: self._at(at + HOP_S, partial(self._first_token, request)),
            on_done=lambda at: self._at(at + HOP_S, partial(self._done, request, job)),
        )
        return job

    def _watch(self, engine: EngineModel) -> None:
        if engine.run:
            self._at(engine.run.end, partial(self._advance, engine))

    def _advance(self, engine: EngineModel, now: float) -> None:
        if engine.run and engine.run.end <= now:  # Otherwise this event is for a run that was cut short.
            engine.advance(now)
            self._watch(engine)

    def _first_token(self, request: SimulatedRequest, now: float) -> None:
        request.first_token_at = now
        if request.turn.streaming:
            self._router.first_token(request, now)

    def _done(self, request: SimulatedRequest, job: Job, now: float) -> None:
        request.done_at, request.cached = now, job.cached
        self._router.done(request, now)
        self._next_turn(self._users.pop(request), now)
        self._on_done()
