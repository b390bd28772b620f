"""The broker's core before one model of an engine, with users who keep asking, in virtual time."""

import itertools
import math
from collections import deque
from dataclasses import dataclass
from random import Random

from capq.broker.core import Probe
from capq.broker.probes.loads import ROUND_S, USUAL_S
from capq.engines.engine import EngineFacts, EngineLoad
from capq.protocol.enums import Outcome
from capq.protocol.messages import Beat, FirstToken, Release, ReplicaInfo
from testbed.core.stage import A, BrokerStage, acquire

STEP_S = 0.05  # The engine makes one token for each request in this time.
TEST = 0  # The lease number that stands for the broker's test request.


@dataclass(eq=False)
class Request:
    lease: int
    streams: bool
    prompt_tokens: int
    output_tokens: int
    granted_at: float = 0.0
    made: int = 0


class Engine:
    """Admits requests in order while slots and KV memory last. Its gauges change only as a step ends."""

    def __init__(self, name, slots, *, kv_tokens=math.inf, prefill_per_s=math.inf, transit_s=0.0):
        self.name, self.slots, self.kv_tokens = name, slots, kv_tokens
        self.prefill_per_s, self.transit_s = prefill_per_s, transit_s
        self.is_stalled = False
        self.arriving, self.waiting, self.running = deque(), deque(), []
        self.gauges = EngineLoad("/metrics", (0,), (0,), kv_use=0.0, progress=0)
        self._step_ends_at = 0.0

    def step(self, now):
        """Gives the requests that have made a token."""
        if self.is_stalled or now < self._step_ends_at:
            return []
        stepped = self.running
        for request in stepped:
            request.made += 1
        self.running = [each for each in stepped if each.made < each.output_tokens]
        while self.arriving and self.arriving[0].granted_at + self.transit_s <= now:
            self.waiting.append(self.arriving.popleft())
        used, prefill_s = sum(each.prompt_tokens for each in self.running), 0.0
        before = len(self.running), len(self.waiting), used
        while self.waiting and len(self.running) < self.slots and prefill_s < STEP_S:
            if used + self.waiting[0].prompt_tokens > self.kv_tokens:
                break
            self.running.append(request := self.waiting.popleft())
            used += request.prompt_tokens
            prefill_s += request.prompt_tokens / self.prefill_per_s
        self._step_ends_at = now + prefill_s
        running, waiting, used = (
            before if prefill_s > STEP_S else (len(self.running), len(self.waiting), used)
        )
        progress = self.gauges.progress + len(stepped)
        self.gauges = EngineLoad(
            "/metrics", (running,), (waiting,), kv_use=used / self.kv_tokens, progress=progress
        )
        return stepped

    def drop(self, request):
        for place in (self.arriving, self.waiting, self.running):
            if request in place:
                place.remove(request)


class EngineStage(BrokerStage):
    """A test sets `users` and what they ask, and then calls `run`."""

    def __init__(self, engine, *, capacity=None, learned_slots=None):
        super().__init__({A: capacity})
        self.engine, self.users, self.patience_s = engine, 0, math.inf
        self.streamed_part, self.prompt_tokens, self.output_tokens = 1.0, 20, (20, 100)
        self.peer = self.hello("worker", learned_slots=learned_slots or {})
        self.tests, self._announced = 0, []
        self._random, self._leases = Random(0), itertools.count(1)
        self._requests, self._test, self._read_at = {}, None, 0.0
        self._describe()

    @property
    def announced_slots(self):
        return self._announced[-1].learned_slots

    def restart(self, engine):
        for lease in [lease for lease, each in self._requests.items() if each.granted_at]:
            self._end(lease, Outcome.UNSPECIFIED)
        self.engine = engine
        self.probe(A, Probe.FAILED)
        self._describe()
        self.probe(A, Probe.PASSED)

    def run(self, seconds):
        """Gives the mean number of requests that ran in the engine, and the most that waited there."""
        running, waiting = [], []
        for _ in range(round(seconds / STEP_S)):
            self.now += STEP_S
            self._ask()
            self._answer()
            self._read()
            self.tick()
            running.append(len(self.engine.running))
            waiting.append(len(self.engine.waiting))
        return sum(running) / len(running), max(waiting)

    def run_until(self, state, most_s):
        """Gives the time that the replica took to reach a state, which is infinite if it did not."""
        started_at = self.now
        while self.state() is not state:
            if self.now - started_at > most_s:
                return math.inf
            self.run(STEP_S)
        return self.now - started_at

    def _describe(self):
        self.core.described(A, EngineFacts(self.engine.name, models={"m": "{}"}), self.now)
        if self.engine.name == "vllm":
            self.core.load_read(A, self.engine.gauges, self.now)
        self.flush()

    def _ask(self):
        random, messages = self._random, [Beat()]
        while len(self._requests) < self.users:
            lease, streams = next(self._leases), random.random() < self.streamed_part
            tokens = random.randint(*self.output_tokens)
            self._requests[lease] = Request(lease, streams, self.prompt_tokens, tokens)
            size = 4 * self.prompt_tokens
            messages.append(acquire(lease, model="m", streaming=streams, generates=True, prompt_bytes=size))
        self.peer.says(*messages)
        self._announced += self.peer.hears(ReplicaInfo)
        for lease in self.peer.refusals():
            del self._requests[lease]
        for lease in self.peer.grants():
            self._requests[lease].granted_at = self.now
            self.engine.arriving.append(self._requests[lease])
        self.peer.inbox.clear()

    def _answer(self):
        for request in self.engine.step(self.now):
            if request.lease == TEST:
                self._test = None
                self.core.tested(A, 0, self.now, was_refused=False)
                continue
            if request.made == 1 and request.streams:
                self.peer.says(FirstToken(request.lease, self.now - request.granted_at))
            if request.made == request.output_tokens:
                self._end(request.lease, Outcome.SERVED)
        for request in list(self._requests.values()) if self.patience_s < math.inf else ():
            if request.granted_at and self.now - request.granted_at > self.patience_s:
                self.engine.drop(request)
                self._end(request.lease, Outcome.UNSPECIFIED)

    def _end(self, lease, outcome):
        request = self._requests.pop(lease)
        self.peer.says(Release(lease, outcome, request.prompt_tokens, 0, request.made))

    def _read(self):
        is_urgent = self.core.views.to_read().get(A)
        if self.engine.name != "vllm" or is_urgent is None:
            return
        if self.now - self._read_at >= (ROUND_S if is_urgent else USUAL_S):
            self._read_at = self.now
            self.core.load_read(A, self.engine.gauges, self.now)
            if self.replica().ranks_to_test and not self._test:
                self._test, self.tests = Request(TEST, False, 1, 1, self.now), self.tests + 1
                self.engine.arriving.append(self._test)
