"""The broker's core before the engine model, with users whose kind of request changes, in virtual time."""

import heapq
import itertools
from dataclasses import dataclass
from random import Random
from statistics import fmean

from capq.broker.core import Probe
from capq.broker.probes.loads import ROUND_S, USUAL_S
from capq.engines.engine import EngineFacts, EngineLoad
from capq.protocol.enums import Outcome
from capq.protocol.messages import FirstToken, Release
from capq.sim.engine import EngineModel, Job
from testbed.core.stage import A, BrokerStage

TICK_S = 0.05


@dataclass(frozen=True)
class Kind:
    prompt: tuple[int, int]
    output: tuple[int, int]  # An embedding has none.
    streams: bool = False


KINDS = {
    "streams": Kind((100, 400), (40, 200), streams=True),
    "streams of one length": Kind((200, 200), (100, 100), streams=True),
    "streams with long prompts": Kind((2000, 6000), (20, 60), streams=True),
    "whole answers": Kind((100, 400), (40, 200)),
    "whole answers of one length": Kind((200, 200), (100, 100)),
    "long streams": Kind((200, 800), (400, 1200), streams=True),
    "long whole answers": Kind((200, 800), (400, 1200)),
    "embeddings": Kind((100, 500), (0, 0)),
    "long embeddings": Kind((3000, 8000), (0, 0)),
    "one token": Kind((300, 900), (1, 1)),
    "one streamed token": Kind((300, 900), (1, 1), streams=True),
}


class ReportingEngine(EngineModel):
    """Sets its gauges as vLLM does: when a step ends, and without the requests that came during that step."""

    def __init__(self, hardware):
        super().__init__(hardware)
        self._steps = self.left_waiting = 0
        self._at_last_end = 0, 0

    def gauges(self, now):
        steps = int((now - self.run.start) / self.run.step_s) if self.run else 0
        running, waiting = (len(self.running), self.left_waiting) if steps else self._at_last_end
        return EngineLoad("/metrics", (running,), (waiting,), progress=self._steps + steps)

    def _plan(self, now):
        self._steps += self.run.steps if self.run else 0
        self._at_last_end = len(self.running), self.left_waiting
        super()._plan(now)
        self.left_waiting = len(self.waiting)


@dataclass
class Period:
    work: float  # In the seconds that a full engine needs for it, for each second.
    inside: float  # The mean number of requests that waited in the engine.
    running: float
    most_running: int
    answers_per_s: float
    saturation: float  # The part of the time in which the engine had more than it could take.


class TrafficStage(BrokerStage):
    """Each user asks again as soon as its answer has ended. Messages take `delay_s`, give or take a half."""

    def __init__(self, hardware, name, *, has_metrics, capacity=None, delay_s=0.004, learned_slots=0):
        super().__init__({A: capacity}, max_waiting=100_000, timeouts={"queue": 1e6})
        self.engine, self.has_metrics = ReportingEngine(hardware), has_metrics
        self.peer = self.hello("worker", learned_slots={A: learned_slots})
        self._delay_s, self._network, self._asking = delay_s, Random(0), Random(0)
        self._numbers, self._events, self._open, self._kinds = itertools.count(1), [], {}, []
        self._read_at = self._ended_work = self.answers = 0
        self.core.described(A, EngineFacts(name, models={"m": "{}"}), self.now)
        if has_metrics:
            self.core.load_read(A, self.engine.gauges(0), self.now)

    def change(self, users, kinds):
        """Has all users leave, and others come, each of whose requests is of any of those kinds."""
        for lease, (job, _) in reversed(self._open.items()):
            self.engine.abort(job, self.now)
            self._ended_work += self._work(job)
            self.peer.says(Release(lease, Outcome.UNSPECIFIED))
        self._open, self._events, self._kinds, self._asking = {}, [], kinds, Random(users)
        for _ in range(users):
            self._ask()

    def restart(self, hardware):
        self.change(0, [])
        self.engine = ReportingEngine(hardware)
        self.probe(A, Probe.FAILED)
        self.probe(A, Probe.PASSED)

    def run(self, seconds):
        work, answers, looks = self._all_work(), self.answers, []
        for _ in range(round(seconds / TICK_S)):
            self._run_to(self.now + TICK_S)
            self._read()
            self.tick([self.peer.link])
            self._send_granted()
            looks.append((len(self.engine.waiting), len(self.engine.running), self.engine.left_waiting > 0))
        inside, running, saturation = map(fmean, zip(*looks, strict=True))
        work, answers = self._all_work() - work, self.answers - answers
        return Period(
            work / seconds, inside, running, max(each[1] for each in looks), answers / seconds, saturation
        )

    def run_for_answers(self, count):
        wanted = self.answers + count
        while self.answers < wanted:
            self.run(1)

    def _run_to(self, end):
        while True:
            step_at = self.engine.run.end if self.engine.run else end
            self.now = min(end, step_at, self._events[0][0] if self._events else end)
            self.engine.advance(self.now)
            while self._events and self._events[0][0] <= self.now:
                heapq.heappop(self._events)[2]()
            self._send_granted()
            if self.now >= end:
                return

    def _soon(self, action):
        at = self.now + self._delay_s * self._network.uniform(0.5, 1.5)
        heapq.heappush(self._events, (at, next(self._numbers), action))

    def _ask(self):
        lease, kind = next(self._numbers), self._asking.choice(self._kinds)
        prompt, output = self._asking.randint(*kind.prompt), self._asking.randint(*kind.output)

        def first(_):
            if kind.streams:
                self._soon(lambda: self.peer.says(FirstToken(lease, self.now - self._open[lease][1])))

        job = Job([], prompt, output or 1, first, lambda _: self._soon_after_first(lease, output))
        self._open[lease] = job, 0.0
        self.peer.asks(
            lease, model="m", streaming=kind.streams, generates=output > 0, prompt_bytes=4 * prompt
        )

    def _soon_after_first(self, lease, output):
        def end():
            job, _ = self._open.pop(lease)
            self._ended_work += self._work(job)
            self.answers += 1
            self.peer.says(Release(lease, Outcome.SERVED, job.prompt, 0, output))
            self._ask()

        heapq.heappush(self._events, (self.now + 1.5 * self._delay_s, next(self._numbers), end))

    def _send_granted(self):
        for lease in self.peer.grants() if self.peer.inbox else ():
            if lease in self._open:
                job, _ = self._open[lease] = self._open[lease][0], self.now
                self._soon(lambda job=job: self.engine.submit(job, self.now))
        self.peer.inbox.clear()

    def gauges(self):
        return self.engine.gauges(self.now) if self.has_metrics else None

    def _read(self):
        is_urgent = self.core.views.to_read().get(A)
        if is_urgent is not None and self.now - self._read_at >= (ROUND_S if is_urgent else USUAL_S):
            self._read_at = self.now
            self.core.load_read(A, self.gauges(), self.now)

    def _all_work(self):
        return self._ended_work + sum(self._work(job) for job, _ in self._open.values())

    def _work(self, job):
        hardware, run = self.engine.hardware, self.engine.run
        if not (job.produced or job.to_compute):
            return 0.0
        steps = int((self.now - run.start) / run.step_s) if run and job in run.decoding else 0
        token_s = hardware.step_s / hardware.max_seqs + hardware.kv_read_s * job.prompt
        computed = job.prompt if job.produced else job.prompt - job.to_compute
        return hardware.compute_s(0, computed) + (job.produced + steps) * token_s
