"""A timing model of one vLLM-style engine. It has no clock: callers pass the time.

It has continuous batching, chunked prefill, a first-come waiting line, and a paged KV cache whose
unused blocks are evicted least recently used, tail first. A request reserves room for its prompt
and its whole output, so nothing is ever preempted.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from capq.sim.workload import BLOCK_TOKENS


@dataclass(frozen=True)
class Hardware:
    """An engine's size and speed. The defaults are computed, not measured: an 8B model in bf16 on an H100."""

    kv_tokens: int = 450_000
    max_seqs: int = 128
    step_tokens: int = 8192
    step_s: float = 0.006  # reading the weights
    prefill_s: float = 4e-5  # for each new token
    attention_s: float = 1.3e-9  # for each new token and context token
    kv_read_s: float = 5e-8  # for each context token of a decoding request
    block_tokens: int = BLOCK_TOKENS  # of its cache, and of the workload's block ids


@dataclass(eq=False, slots=True)
class Job:
    blocks: list[int]
    prompt: int
    output: int
    on_first: Callable[[float], object]
    on_done: Callable[[float], object]
    cached: int = 0
    computed: int = 0
    produced: int = 0

    def private_blocks(self, block_tokens: int) -> int:
        return math.ceil((self.prompt + self.output) / block_tokens) - len(self.blocks)


@dataclass(slots=True)
class Run:
    """Identical steps taken as one, so that a long decode costs one event."""

    start: float
    step_s: float
    steps: int
    decoding: list[Job]
    chunks: list[tuple[Job, int]] = field(default_factory=list)

    @property
    def end(self) -> float:
        return self.start + self.step_s * self.steps


class Engine:
    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware
        self.size = hardware.kv_tokens // hardware.block_tokens
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self.run: Run | None = None  # The caller must call `advance` when this run ends.
        self._pinned: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._private = 0

    @property
    def blocks_in_use(self) -> int:
        return len(self._pinned) + self._private

    def submit(self, job: Job, now: float) -> None:
        self.advance(now)
        self.waiting.append(job)
        self._replan(now)

    def abort(self, job: Job, now: float) -> None:
        self.advance(now)
        if job in self.waiting:
            self.waiting.remove(job)
        elif job in self.running:
            self._retire(job)
            self._replan(now)

    def advance(self, now: float) -> None:
        while (run := self.run) and (end := run.end) <= now:
            for job in run.decoding:
                job.produced += run.steps
            for job, tokens in run.chunks:
                job.computed += tokens
                if job.computed == job.prompt and job in self.running:
                    job.produced = 1
                    job.on_first(end)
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
        decoding = [job for job in self.running if job.produced]
        prefilling = deque(job for job in self.running if not job.produced)
        seconds = hardware.step_s + hardware.kv_read_s * sum(job.prompt + job.produced for job in decoding)
        budget, chunks = hardware.step_tokens - len(decoding), []
        while budget > 0 and (job := prefilling.popleft() if prefilling else self._admit()):
            tokens = min(budget, job.prompt - job.computed)
            seconds += tokens * (hardware.prefill_s + hardware.attention_s * (job.computed + tokens / 2))
            budget -= tokens
            chunks.append((job, tokens))
        if chunks:
            self.run = Run(now, seconds, 1, decoding, chunks)
        elif decoding:
            self.run = Run(now, seconds, min(job.output - job.produced for job in decoding), decoding)
        else:
            self.run = None

    def _admit(self) -> Job | None:
        if not self.waiting or len(self.running) >= self.hardware.max_seqs:
            return None
        job, pinned, idle = self.waiting[0], self._pinned, self._idle
        private = job.private_blocks(self.hardware.block_tokens)
        needed = private + len(job.blocks) - sum(map(pinned.__contains__, job.blocks))
        if self.running and self.blocks_in_use + needed > self.size:
            return None
        hits = 0
        for block in job.blocks:
            if block not in idle and block not in pinned:
                break
            hits += 1
        job.cached = job.computed = min(hits * self.hardware.block_tokens, job.prompt - 1)
        for block in job.blocks:
            idle.pop(block, None)
            pinned[block] = pinned.get(block, 0) + 1
        self._private += private
        for _ in range(min(len(idle), self.blocks_in_use + len(idle) - self.size)):
            idle.popitem(last=False)
        self.running.append(self.waiting.popleft())
        return job

    def _retire(self, job: Job) -> None:
        self.running.remove(job)
        self._private -= job.private_blocks(self.hardware.block_tokens)
        for block in reversed(job.blocks):
            if users := self._pinned.pop(block) - 1:
                self._pinned[block] = users
            else:
                self._idle[block] = None
