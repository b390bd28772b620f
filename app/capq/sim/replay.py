"""Sends a workload through a router to engine models, in virtual time."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from capq.sim.engine import EngineModel, Job
from capq.sim.hardware import Hardware
from capq.sim.provider import ProviderModel
from capq.sim.score import SimulatedRequest
from capq.sim.workload import Turn, Workload

HOP_S = 0.001  # between the router and an engine, each way


class Router:
    """The base class of routers. One places a request by setting its `replica` and adding it to `placed`."""

    def __init__(self, fleet: Sequence[Hardware]) -> None:
        self.placed: list[SimulatedRequest] = []
        self.spilled: list[SimulatedRequest] = []  # These go to the provider, and it hears no more of them.
        self.preempted: list[SimulatedRequest] = []  # These are stopped, unless they end first.
        self.wake_at = math.inf
        self.engines: Sequence[EngineModel] = ()  # The replay sets them, so that their metrics can be read.

    def arrived(self, request: SimulatedRequest, now: float) -> None:
        raise NotImplementedError

    def prefilled(self, request: SimulatedRequest, now: float) -> None:
        """Called when a request's `prefiller`, if it was given one, has computed the prompt."""

    def first_token(self, request: SimulatedRequest, now: float) -> None:
        """Called when a streamed answer begins."""

    def done(self, request: SimulatedRequest, now: float) -> None:
        """Called when an answer has ended."""

    def stopped(self, request: SimulatedRequest, now: float) -> None:
        """Called when a request that it has preempted has left its engine."""

    def wake(self, now: float) -> None:
        """Called at `wake_at`."""


class Replay:
    def __init__(
        self,
        router: Router,
        fleet: Sequence[Hardware],
        on_done: Callable[[], object] = lambda: None,
        provider: ProviderModel | None = None,
    ) -> None:
        self._router, self._on_done, self._provider = router, on_done, provider or ProviderModel()
        self._engines = router.engines = [EngineModel(hardware) for hardware in fleet]
        self._events: list[tuple[float, int, Callable[[float], None]]] = []
        self._order = itertools.count()
        self._requests: list[SimulatedRequest] = []
        self._active: dict[Iterator[Turn], None] = {}  # The workload's users that have not finished.
        self._jobs: dict[SimulatedRequest, Job] = {}  # Those that may be preempted.
        self._users: dict[SimulatedRequest, Iterator[Turn]] = {}

    def run(
        self, workload: Workload, until: float = math.inf, background: Iterable[Iterator[Turn]] = ()
    ) -> list[SimulatedRequest]:
        """Returns every request that was sent. Those that are open at `until` stay unfinished.

        The `background` users may go on without end, and stop when the workload's have.
        """
        router, events = self._router, self._events
        self._active = {iter(turns): None for turns in workload}
        for user in (*self._active, *background):
            self._next_turn(user, 0.0)
        while min(events[0][0] if events else math.inf, router.wake_at) < until:
            if workload and not self._active:
                break
            if events and events[0][0] <= router.wake_at:
                now, _, action = heapq.heappop(events)
                action(now)
            else:
                router.wake(now := router.wake_at)
            for request in router.placed:
                first_leg = self._prefill if request.prefiller >= 0 else self._answer
                self._at(now + HOP_S, partial(first_leg, request))
            router.placed.clear()
            while router.spilled:
                self._spill(router.spilled.pop(), now)
            while router.preempted:
                self._at(now + 2 * HOP_S, partial(self._stop, router.preempted.pop()))
        return self._requests

    def _at(self, when: float, action: Callable[[float], None]) -> None:
        heapq.heappush(self._events, (when, next(self._order), action))

    def _next_turn(self, user: Iterator[Turn], now: float) -> None:
        if turn := next(user, None):
            self._at(now + turn.delay_s, partial(self._send, turn, user))
        else:
            self._active.pop(user, None)

    def _stop(self, request: SimulatedRequest, now: float) -> None:
        engine, job = self._engines[request.replica], self._jobs.get(request)
        engine.advance(now)
        if job and job.produced < job.output:
            engine.abort(job, now)
            self._router.stopped(request, now)
        self._watch(engine)

    def _send(self, turn: Turn, user: Iterator[Turn], now: float) -> None:
        request = SimulatedRequest(turn, len(self._requests), now)
        self._requests.append(request)
        self._users[request] = user
        self._router.arrived(request, now)

    def _spill(self, request: SimulatedRequest, now: float) -> None:
        provider, turn = self._provider, request.turn
        request.is_spilled, request.granted_at, request.cached = True, now, provider.read(turn, now)
        request.first_token_at = now + provider.first_token_s
        self._at(request.first_token_at + provider.next_token_s * turn.output, partial(self._end, request))

    def _prefill(self, request: SimulatedRequest, now: float) -> None:
        """Has the prefill replica compute the prompt and one token, as vLLM's handover does."""
        job: Job = Job(
            request.turn.blocks,
            request.turn.prompt,
            output=1,
            on_first=lambda _: None,
            on_done=lambda at: self._at(at + HOP_S, partial(self._transfer, request, job)),
        )
        self._submit(job, self._engines[request.prefiller], now)

    def _transfer(self, request: SimulatedRequest, prefill: Job, now: float) -> None:
        """Moves what the decode replica lacks. That costs `load_s` for each token, and stalls nobody."""
        request.cached, turn, engine = prefill.cached, request.turn, self._engines[request.replica]
        self._router.prefilled(request, now)
        transfer_s = (turn.prompt - engine.hits(turn.blocks)[0]) * engine.hardware.load_s
        self._at(now + HOP_S + transfer_s, partial(self._answer, request))

    def _answer(self, request: SimulatedRequest, now: float) -> None:
        turn = request.turn
        job: Job = Job(
            turn.blocks,
            turn.prompt,
            turn.output,
            on_first=lambda at: self._at(at + HOP_S, partial(self._first_token, request)),
            on_done=lambda at: self._at(at + HOP_S, partial(self._done, request, job)),
            is_fetched=request.prefiller >= 0,
        )
        if not turn.streaming:
            self._jobs[request] = job
        self._submit(job, self._engines[request.replica], now)

    def _submit(self, job: Job, engine: EngineModel, now: float) -> None:
        engine.submit(job, now)
        self._watch(engine)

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
        request.longest_gap_s = job.longest_gap_s
        self._jobs.pop(request, None)
        if not job.is_fetched:
            request.cached = job.cached
        self._router.done(request, now)
        self._end(request, now)

    def _end(self, request: SimulatedRequest, now: float) -> None:
        request.done_at = now
        self._next_turn(self._users.pop(request), now)
        self._on_done()
