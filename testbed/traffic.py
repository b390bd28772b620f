"""Chats and the engines that answer them, as the messages that frontends would send.

A fixed number of requests is open: each that ends is replaced by a chat's next turn, or by a new chat.
"""

import heapq
import itertools
import random
import struct
from collections import defaultdict, deque
from dataclasses import dataclass

from capq.protocol.acquires import BYTES_PER_TOKEN
from capq.protocol.enums import Outcome
from capq.protocol.messages import HASH_BYTES, PROTOCOL, Acquire, Beat, FirstToken, Hello, Release, Running

POOL, MODEL = "chat", "model"
CAPACITY = 8
BLOCK_BYTES = 2048
SYSTEM_PROMPTS, SYSTEM_BYTES = 20, 8000
OPENING_BYTES, MESSAGE_BYTES, ANSWER_TOKENS, TURNS = 8000, 1600, 250, 4  # means
PREFILL_BYTE_S, TOKEN_S = 1e-5, 0.02


@dataclass(frozen=True)
class Size:
    replicas: int
    frontends: int
    waiters: int
    tenants: int = 0
    zones: int = 0

    @property
    def open_requests(self):
        return self.replicas * CAPACITY + self.waiters

    def zone(self, number):
        return f"zone-{number % self.zones}" if self.zones else ""


@dataclass
class Chat:
    tenant: str
    hashes: bytes = b""
    ends: tuple[int, ...] = ()
    frontend: int = 0
    replica: str = ""  # which has `cached` bytes of it
    cached: int = SYSTEM_BYTES


class Traffic:
    def __init__(self, size, slowdown=1.0):
        self.size, self.slowdown = size, slowdown
        self.waiting = [{} for _ in range(size.frontends)]  # by lease: its acquire and its chat
        self.running = [{} for _ in range(size.frontends)]  # by lease: its declaration
        self.grants = self.prompt_bytes = self.cached_bytes = 0
        self._random = random.Random(0)
        self._numbers = itertools.count(1)
        self._systems = [self._extend(Chat(""), SYSTEM_BYTES) for _ in range(SYSTEM_PROMPTS)]
        self._thinking = deque()
        self._prefilled_at = defaultdict(float)
        self._events = []

    @property
    def next_at(self):
        return self._events[0][0] if self._events else float("inf")

    def hello(self, frontend, generation=1):
        return Hello(
            session=f"frontend-{frontend}",
            generation=generation,
            frontend=True,
            wants_shares=True,
            protocol=PROTOCOL,
            zone=self.size.zone(frontend),
            running=tuple(self.running[frontend].values()),
            waiting=tuple(acquire for acquire, _ in self.waiting[frontend].values()),
        )

    def beat(self, frontend):
        return Beat(active_replicas=tuple({each.replica for each in self.running[frontend].values()}))

    def new_chat(self):
        system = self._random.choice(self._systems)
        tenant = f"tenant-{self._random.randrange(self.size.tenants)}" if self.size.tenants else ""
        opening = OPENING_BYTES * min(self._random.lognormvariate(-0.72, 1.2), 15)
        return self._extend(Chat(tenant, system.hashes, system.ends), opening)

    def acquire(self, chat):
        lease = next(self._numbers)
        return Acquire(
            lease,
            POOL,
            MODEL,
            request_id=f"{lease:032x}",
            block_hashes=chat.hashes,
            block_ends=struct.pack(f"<{len(chat.ends)}I", *chat.ends),
            streaming=True,
            tenant=chat.tenant,
            prompt_bytes=chat.ends[-1],
            generates=True,
        )

    def ask(self):
        """Returns a frontend and its message. A chat's turns go through any frontend of one zone."""
        is_back = len(self._thinking) > self.size.replicas * CAPACITY // 4
        chat = self._thinking.popleft() if is_back else self.new_chat()
        step = self.size.zones or 1
        first = chat.frontend % step if is_back else 0
        chat.frontend = self._random.randrange(first, self.size.frontends, step if is_back else 1)
        acquire, frontend = self.acquire(chat), chat.frontend
        self.waiting[frontend][acquire.lease] = acquire, chat
        return frontend, acquire

    def granted(self, frontend, grant, now):
        """Schedules a request's first token and end. An engine prefills in order, and caches last turns."""
        acquire, chat = self.waiting[frontend].pop(grant.lease)
        self.running[frontend][grant.lease] = Running(acquire, grant.replica, decoding=True)
        size, cached = chat.ends[-1], chat.cached if chat.replica == grant.replica else SYSTEM_BYTES
        chat.replica, chat.cached = grant.replica, size
        self.grants += 1
        self.prompt_bytes += size
        self.cached_bytes += cached
        start = max(now, self._prefilled_at[grant.replica])
        first_at = self._prefilled_at[grant.replica] = (
            start + (size - cached) * PREFILL_BYTE_S * self.slowdown
        )
        output = 1 + int(self._random.expovariate(1 / ANSWER_TOKENS))
        release = Release(
            grant.lease, Outcome.SERVED, size // BYTES_PER_TOKEN, cached // BYTES_PER_TOKEN, output
        )
        self._at(first_at, frontend, FirstToken(grant.lease, first_at - now), chat)
        self._at(first_at + output * TOKEN_S * self.slowdown, frontend, release, chat)

    def due(self, now):
        """Yields frontends and their messages."""
        while self.next_at <= now:
            _, _, frontend, message, chat = heapq.heappop(self._events)
            yield frontend, message
            if type(message) is Release:
                del self.running[frontend][message.lease]
                if self._random.random() > 1 / TURNS:
                    self._extend(chat, message.output_tokens * BYTES_PER_TOKEN)
                    self._thinking.append(self._extend(chat, self._random.expovariate(1 / MESSAGE_BYTES)))
                yield self.ask()

    def _at(self, time, *event):
        heapq.heappush(self._events, (time, next(self._numbers), *event))

    def _extend(self, chat, message_bytes):
        start = chat.ends[-1] if chat.ends else 0
        end = start + 1 + int(message_bytes)
        ends = (*range(start + BLOCK_BYTES, end, BLOCK_BYTES), end)
        chat.hashes += self._random.randbytes(HASH_BYTES * len(ends))
        chat.ends += ends
        return chat
