"""Simulated time, and processes that have their own clocks, stall and die."""

import heapq
import itertools
from enum import Enum
from random import Random

from capq.config.broker import SessionTimers
from capq.protocol.messages import Message

# The defaults, scaled down: a run then spends its time on faults rather than on idle ticks.
TIMERS = SessionTimers(beat=0.3, timeout=0.9, margin=0.3)
EXPIRY_S = TIMERS.timeout + TIMERS.margin
MAX_DRIFT = 0.1  # the margin allows for 14%
EPOCH = 1_800_000_600  # no run crosses an hour from here

_DULL = {"block_hashes", "block_ends", "pools", "session", "protocol", "timeout_s", "beat_s", "recall"}


class Timeline:
    def __init__(self, seed):
        self.now = 0.0
        self.random = Random(seed)
        self.notes = []
        self._events = []
        self._order = itertools.count()

    @property
    def unix_time(self):
        return EPOCH + self.now

    def at(self, time, action, *arguments):
        heapq.heappush(self._events, (time, next(self._order), action, arguments))

    def after(self, delay_s, action, *arguments):
        self.at(self.now + delay_s, action, *arguments)

    def run_until(self, time):
        events = self._events
        while events and events[0][0] <= time:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = max(self.now, time)

    def note(self, *words):
        """Only a failed run is ever read, so the words are put together late."""
        self.notes.append((self.now, words))

    def trace(self):
        return "\n".join(f"{time:8.3f}  {' '.join(map(_brief, words))}" for time, words in self.notes)


def _brief(value):
    """Messages without their defaults, and without the bulk of hashes and routes."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_brief, value))}]"
    if isinstance(value, Message):
        shown = [name for name in value.__struct_fields__ if getattr(value, name) and name not in _DULL]
        return (
            f"{type(value).__name__}({' '.join(f'{name}={_brief(getattr(value, name))}' for name in shown)})"
        )
    if isinstance(value, float):
        return f"{value:.3f}"
    return value.name if isinstance(value, Enum) else str(value)


class Process:
    """Subclasses have a `tick`, and a `flush` that runs after each step."""

    def __init__(self, timeline, name, tick_s):
        self.timeline = timeline
        self.name = name
        self.alive = True
        self.clock_rate = 1 + timeline.random.uniform(-MAX_DRIFT, MAX_DRIFT)
        self._clock_offset = timeline.random.uniform(-1e5, 1e5)
        self._tick_s = tick_s
        self._backlog = None
        timeline.note(self, "starts")
        self.later(tick_s, self._keep_ticking)

    def __str__(self):
        return self.name

    @property
    def clock(self):
        return self._clock_offset + self.timeline.now * self.clock_rate

    @property
    def stalled(self):
        return self._backlog is not None

    def step(self, action, *arguments):
        if self._backlog is not None:
            self._backlog.append((action, arguments))
        elif self.alive:
            self.set_clock()
            action(*arguments)
            self.flush()

    def set_clock(self):
        """Tells its state machine the Unix time, which is the same on all hosts."""

    def later(self, delay_s, action, *arguments):
        self.timeline.at(self.timeline.now + delay_s, self.step, action, *arguments)

    def stall(self, seconds):
        if self.alive and not self.stalled:
            self.timeline.note(self, "stalls")
            self._backlog = []
            self.timeline.after(seconds, self._wake)

    def _wake(self):
        self.timeline.note(self, "wakes")
        backlog, self._backlog = self._backlog, None
        # An event loop may run its timers before it reads its sockets, or after.
        timers_first = self.timeline.random.random() < 0.5
        backlog.sort(key=lambda entry: (entry[0] == self._keep_ticking) != timers_first)
        for action, arguments in backlog:
            self.step(action, *arguments)

    def _keep_ticking(self):
        self.tick()
        self.later(self._tick_s * (1 + self.timeline.random.random() / 10), self._keep_ticking)
