"""Streams as TCP gives them: each direction keeps its order, and loss shows as delay or as a break."""

from dataclasses import dataclass

USUAL_DELAY_S = 0.02


@dataclass
class Direction:
    """One way between a worker's host and the broker's."""

    cut_until: float = 0.0
    slow_until: float = 0.0
    slow_by_s: float = 0.0
    next_stream_held_until: float = 0.0


class Pipe:
    """One way of one stream."""

    def __init__(self, timeline, direction, receiver):
        self.held_until, direction.next_stream_held_until = direction.next_stream_held_until, 0.0
        self.is_lost = False
        self._timeline = timeline
        self._direction = direction
        self._receiver = receiver

    def send(self, action, *arguments):
        timeline, direction = self._timeline, self._direction
        most_s = direction.slow_by_s if timeline.now < direction.slow_until else USUAL_DELAY_S
        arrival = max(timeline.now, direction.cut_until) + most_s * timeline.random.random()
        self.held_until = max(self.held_until, arrival)
        timeline.at(self.held_until, self._arrive, action, arguments)

    def _arrive(self, action, arguments):
        if not self.is_lost:
            self._receiver.step(action, *arguments)


class Stream:
    def __init__(self, timeline, worker, broker, generation):
        self.worker = worker
        self.broker = broker
        self.generation = generation
        self.up = Pipe(timeline, worker.up, broker)
        self.down = Pipe(timeline, worker.down, worker)
        self._timeline = timeline

    def __str__(self):
        return f"{self.worker}/{self.generation}"

    def to_broker(self, messages):
        """Now and then in two batches, so that a break can fall in the middle of a Hello."""
        random = self._timeline.random
        if len(messages) > 1 and random.random() < 0.2:
            cut = random.randrange(1, len(messages))
            self.up.send(self.broker.receive, self, messages[:cut])
            messages = messages[cut:]
        self.up.send(self.broker.receive, self, messages)

    def to_worker(self, messages):
        self.down.send(self.worker.receive, self, messages)

    def close_at_worker(self):
        self.up.send(self.broker.stream_ended, self)

    def close_at_broker(self):
        self.down.send(self.worker.stream_ended, self)

    def reset(self, noticed_within_s):
        """Each end finds out by itself, and what is under way may still arrive after that."""
        timeline, random = self._timeline, self._timeline.random
        timeline.note("stream", self, "breaks")
        for pipe, end in ((self.up, self.broker), (self.down, self.worker)):
            pipe.is_lost |= random.random() < 0.3
            end.later(random.choice((0, random.random() * noticed_within_s)), end.stream_ended, self)
