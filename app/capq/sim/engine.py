"""A timing model of one vLLM-style engine. It has no clock: callers pass the time.

It has continuous batching, chunked prefill, a first-come waiting line, and a KV cache whose unused blocks
are evicted least recently used, tail first. A request starts once its prompt fits. When the answers outgrow
the memory, the newest request is preempted, and later computes again whatever it has lost.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from capq.sim.block_cache import BlockCache
from capq.sim.hardware import Hardware


@dataclass(eq=False, slots=True)
class Job:
    blocks: list[int]
    prompt: int
    output: int
    on_first: Callable[[float], object]
    on_done: Callable[[float], object]
    is_fetched: bool = False  # Another replica has computed its prompt.
    cached: int = 0  # What it found in either cache when it first started.
    to_compute: int = 0  # The rest of its prefill.
    produced: int = 0
    last_token_at: float = 0.0
    longest_gap_s: float = 0.0  # Between two of its tokens.

    @property
    def length(self) -> int:
        return self.prompt + self.produced


@dataclass(slots=True)
class StepRun:
    """Identical steps taken as one, so that a long decode costs one event."""

    start: float
    step_s: float
    steps: int
    decoding: list[Job]
    chunks: list[tuple[Job, int]] = field(default_factory=list)

    @property
    def end(self) -> float:
        return self.start + self.step_s * self.steps


@dataclass(slots=True)
class Counters:
    """Totals, as an engine's metrics show them."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    offloaded_tokens: int = 0
    preemptions: int = 0


class EngineModel:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.run: StepRun | None = None  # The caller must call `advance` when this run ends.
        self.counters = Counters()
        self._pinned: dict[int, int] = {}  # How many running jobs use each block.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._host = BlockCache(hardware.host_tokens // hardware.block_tokens)
        self._private_tokens = 0  # Those of running jobs that come after their last whole block.
        self._preempted: set[Job] = set()
        self._loading_s = 0.0  # What the next step spends on loading from host memory.

    @property
    def free_tokens(self) -> int:
        """The KV memory that no running job uses."""
        hardware = self.hardware
        return hardware.kv_tokens - len(self._pinned) * hardware.block_tokens - self._private_tokens

    def hits(self, blocks: list[int]) -> tuple[int, int]:
        """Counts a prompt's tokens that are in KV memory, and those that are there or in host memory."""
        in_kv = bisect_left(blocks, True, key=lambda each: not (each in self._idle or each in self._pinned))
        size = self.hardware.block_tokens
        return in_kv * size, max(in_kv, self._host.hits(blocks)) * size

    def submit(self, job: Job, now: float) -> None:
        self.advance(now)
        self.waiting.append(job)
        self._replan(now)

    def abort(self, job: Job, now: float) -> None:
        self.advance(now)
        self._preempted.discard(job)
        if job in self.waiting:
            self.waiting.remove(job)
        elif job in self.running:
            assert self.run
            self.run.decoding = [each for each in self.run.decoding if each is not job]
            self.run.chunks = [chunk for chunk in self.run.chunks if chunk[0] is not job]
            self._retire(job)
            self._replan(now)

    def sleep(self) -> None:
        """Empties its KV cache. Raises AssertionError if that would abort a request."""
        assert not (self.running or self.waiting)
        self._idle.clear()

    def advance(self, now: float) -> None:
        while (run := self.run) and (end := run.end) <= now:
            for job in run.decoding:
                job.produced += run.steps
                job.longest_gap_s = max(job.longest_gap_s, run.start + run.step_s - job.last_token_at)
                job.last_token_at = end
            self._private_tokens += run.steps * len(run.decoding)
            for job, tokens in run.chunks:
                job.to_compute -= tokens
                if not job.to_compute:
                    job.produced += 1
                    self._private_tokens += 1
                    if job.produced == 1:
                        job.last_token_at = end
                        job.on_first(end)
            self._evict()
            for job in [job for job in self.running if job.produced >= job.output]:
                self._retire(job)
                job.on_done(end)
            self._plan(end)

    def _replan(self, now: float) -> None:
        if run := self.run:
            run.steps = min(run.steps, int((now - run.start) / run.step_s) + 1)
        else:
            self._plan(now)

    def _plan(self, now: float) -> None:
        hardware = self.hardware
        while 1 < len(self.running) > self.free_tokens:
            self._preempt(self.running[-1])
        decoding = [job for job in self.running if not job.to_compute]
        prefilling = deque(job for job in self.running if job.to_compute)
        seconds = hardware.step_s + hardware.kv_read_s * sum(job.prompt + job.produced for job in decoding)
        budget, chunks = hardware.step_tokens - len(decoding), []
        while budget > 0 and (job := prefilling.popleft() if prefilling else self._admit()):
            tokens = min(budget, job.to_compute)
            seconds += hardware.compute_s(job.length - job.to_compute, tokens)
            budget -= tokens
            chunks.append((job, tokens))
        if chunks:
            self.run, self._loading_s = StepRun(now, seconds + self._loading_s, 1, decoding, chunks), 0.0
        elif decoding:
            steps = min(job.output - job.produced for job in decoding)
            if len(decoding) > 1:
                steps = min(steps, self.free_tokens // len(decoding))
            self.run = StepRun(now, seconds, steps, decoding)
        else:
            self.run = None

    def _admit(self) -> Job | None:
        if not self.waiting or len(self.running) >= self.hardware.max_seqs:
            return None
        job, pinned, size = self.waiting[0], self._pinned, self.hardware.block_tokens
        needed = job.length - size * bisect_left(job.blocks, True, key=lambda block: block not in pinned)
        if self.running and needed + len(self.running) >= self.free_tokens:
            return None
        self._look_up(job)
        for block in job.blocks:
            self._idle.pop(block, None)
            pinned[block] = pinned.get(block, 0) + 1
        self._private_tokens += job.length - size * len(job.blocks)
        self._evict()
        self._host.store(job.blocks)
        self.running.append(self.waiting.popleft())
        return job

    def _look_up(self, job: Job) -> None:
        """Finds what a job need not compute. Its last token is always computed."""
        in_kv, found = (min(tokens, job.length - 1) for tokens in self.hits(job.blocks))
        job.to_compute = job.length - found
        self._loading_s += (found - in_kv) * self.hardware.load_s
        if job in self._preempted:
            self._preempted.remove(job)
        else:
            job.cached = found
            if job.is_fetched:
                job.to_compute = 1
            self.counters.prompt_tokens += job.prompt
            self.counters.cached_tokens += in_kv
            self.counters.offloaded_tokens += found - in_kv

    def _evict(self) -> None:
        for _ in range(len(self._idle) - max(0, self.free_tokens) // self.hardware.block_tokens):
            self._idle.popitem(last=False)

    def _preempt(self, job: Job) -> None:
        self._retire(job)
        self._preempted.add(job)
        self.waiting.appendleft(job)
        self.counters.preemptions += 1

    def _retire(self, job: Job) -> None:
        """Frees a job's memory. The blocks that it has computed stay cached."""
        size = self.hardware.block_tokens
        self.running.remove(job)
        self._private_tokens -= job.length - size * len(job.blocks)
        for block in reversed(job.blocks):
            if users := self._pinned.pop(block) - 1:
                self._pinned[block] = users
            else:
                self._idle[block] = None
        for block in job.blocks[(job.length - job.to_compute) // size :]:
            self._idle.pop(block, None)
