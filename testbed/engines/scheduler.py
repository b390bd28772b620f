"""The inside of a mock engine: slots, a queue, a prefix cache, and text that counts to five over and over."""

import asyncio
import hashlib
from dataclasses import dataclass, field
from typing import NamedTuple

from testbed.canned import CHARS_PER_TOKEN, WORDS


def text_of(tokens):
    """What every answer of that length says."""
    return "".join(WORDS[number % len(WORDS)] for number in range(tokens))


class Step(NamedTuple):
    """A token of one choice. The last has a finish reason, and has no text if the choice was aborted."""

    index: int
    text: str
    finish_reason: str | None


@dataclass(eq=False)
class Job:
    """A request as the engine saw it, and how far its answer has come."""

    method: str
    path: str
    query: dict
    headers: dict  # with names in lower case
    body: bytes = field(repr=False)
    json: dict | None = None
    prompt: str = field(default="", repr=False)
    model: str = ""
    stream: bool = False
    choices: int = 1
    prompt_tokens: int = 0
    cached_tokens: int = 0
    answer_tokens: int = 0
    finish_reason: str = "stop"
    rank: int | str | None = None
    generated: list = field(default_factory=list)  # how many tokens each choice has
    released: bool = False
    abandoned: bool = False  # its connection closed before the answer ended
    steps: asyncio.Queue = field(default_factory=asyncio.Queue, repr=False)


@dataclass(eq=False)
class Sequence:
    job: Job
    index: int
    task: asyncio.Task | None = None


@dataclass
class Rank:
    """Slots with a queue and a cache of their own: a data-parallel rank, or one of Ollama's models."""

    running: list = field(default_factory=list)
    waiting: list = field(default_factory=list)
    finished: list = field(default_factory=list)  # of sequences
    blocks: set = field(default_factory=set)
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    @property
    def load(self):
        return len(self.running) + len(self.waiting)

    @property
    def used_tokens(self):
        return sum(each.job.prompt_tokens + each.job.generated[each.index] for each in self.running)


class Scheduler:
    """Each of a request's choices is a sequence, which waits its turn and then holds a slot until it ends."""

    block_tokens = 1

    def __init__(self, slots, ranks, token_s):
        self.slots = slots  # of each rank
        self.token_s = token_s
        self.ranks = {rank: Rank() for rank in range(ranks)}
        self.most_running = self.most_waiting = 0
        self._sequences = []
        self._held_after = None
        self._stalled = False
        self._changed = asyncio.Event()

    @property
    def running(self):
        return sum(len(rank.running) for rank in self.ranks.values())

    @property
    def waiting(self):
        return sum(len(rank.waiting) for rank in self.ranks.values())

    def hold(self, after=0):
        """Closes the gate: each answer keeps its slot and stops once it has that many tokens."""
        self._held_after = after
        self._advance()

    def release(self, job=None):
        """Opens the gate for one of `requests`, or else for all, now and later."""
        if job:
            job.released = True
        else:
            self._held_after = None
        self._advance()

    def stall(self):
        """The engine hangs behind a live HTTP server. No tokens come, and new requests show in no gauge."""
        self._stalled = True

    def resume(self):
        self._stalled = False
        self._advance()

    def abort(self, rank=None):
        """Ends the answers of one rank, or of all, with the finish reason "abort"."""
        for sequence in [each for each in self._sequences if rank in (None, each.job.rank)]:
            sequence.job.finish_reason = "abort"
            sequence.job.steps.put_nowait(Step(sequence.index, "", "abort"))
            self._remove(sequence)
        self._advance()

    def forget_prefixes(self):
        for rank in self.ranks.values():
            rank.blocks.clear()

    def _submit(self, job):
        if job.rank is None:
            job.rank = min(self.ranks, key=lambda rank: self.ranks[rank].load)
        self.ranks.setdefault(job.rank, Rank())
        job.generated = [0] * job.choices
        self._sequences += [Sequence(job, index) for index in range(job.choices)]
        self._advance()

    def _withdraw(self, job):
        for sequence in [each for each in self._sequences if each.job is job]:
            self._remove(sequence)
        self._advance()

    def _remove(self, sequence):
        self._sequences.remove(sequence)
        rank = self.ranks[sequence.job.rank]
        for place in (rank.running, rank.waiting):
            if sequence in place:
                place.remove(sequence)
        if sequence.task:
            sequence.task.cancel()

    def _advance(self):
        """Fills the free slots, and has every sequence look at the gate again."""
        if self._stalled:
            return
        for key, rank in self.ranks.items():
            rank.waiting = [each for each in self._sequences if each.job.rank == key and not each.task]
            while rank.waiting and len(rank.running) < self.slots:
                sequence = rank.waiting.pop(0)
                rank.running.append(sequence)
                sequence.task = asyncio.create_task(self._generate(sequence, rank))
        self.most_running = max(self.most_running, self.running)
        self.most_waiting = max(self.most_waiting, self.waiting)
        self._changed.set()
        self._changed.clear()

    async def _generate(self, sequence, rank):
        job = sequence.job
        if sequence.index == 0:
            self._prefill(job, rank)
        for number in range(job.answer_tokens):
            await asyncio.sleep(self.token_s)
            while self._stalled or self._is_held(job, number):
                await self._changed.wait()
            job.generated[sequence.index] += 1
            rank.generated_tokens += 1
            finish_reason = job.finish_reason if number == job.answer_tokens - 1 else None
            job.steps.put_nowait(Step(sequence.index, WORDS[number % len(WORDS)], finish_reason))
        rank.finished.append(sequence)
        self._remove(sequence)
        self._advance()

    def _is_held(self, job, tokens):
        return self._held_after is not None and tokens >= self._held_after and not job.released

    def _salt(self, job):
        """Prompts match only under one salt. With None, the job reuses nothing."""
        return str(job.json.get("cache_salt"))

    def _prefill(self, job, rank):
        """Only whole blocks are cached, and the last token of a prompt is always computed."""
        salt = self._salt(job)
        chain = hashlib.sha1((salt or "").encode(errors="replace"))
        size = self.block_tokens * CHARS_PER_TOKEN
        for block in range((job.prompt_tokens - 1) // self.block_tokens):
            chain.update(job.prompt[block * size : (block + 1) * size].encode(errors="replace"))
            job.cached_tokens += self.block_tokens * (salt is not None and chain.digest() in rank.blocks)
            rank.blocks.add(chain.digest())
        rank.prompt_tokens += job.prompt_tokens
        rank.cached_tokens += job.cached_tokens
