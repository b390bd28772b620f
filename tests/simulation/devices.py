"""Engines that share devices, the shell's actions on them, their own faults, and the promises about them."""

import math
from collections import deque
from dataclasses import dataclass

from capq.broker.core import ActionKind, SleepState
from capq.engines.engine import EngineFacts, EngineLoad
from capq.protocol.messages import Grant
from tests.simulation import faults
from tests.simulation.checker import Violation
from tests.simulation.network import USUAL_DELAY_S

TIMEOUT_S = 1.0  # of an action, scaled down
POLL_S = 0.05


@dataclass
class Change:
    """A sleep or a wake that an engine has taken."""

    is_wake: bool
    answer: object  # It is called with what the change has brought about.
    asked_at: float
    confirmed_at: dict  # For a wake: when its broker last found each of the others out of the way.


class Engine:
    """It starts awake. It takes changes in order, and goes on with them whoever has died."""

    def __init__(self, world, replica, kind):
        self.replica = replica
        self.kind = kind
        self.serves = self.holds_memory = True  # In mid-change, it only holds memory.
        self.started_at = 0.0
        self.troubled_until = self.unlisted_at = -math.inf
        self._world, self._timeline = world, world.timeline
        self._takes_s = world.random.choice((0.03, 0.2, 0.5))
        self._changes = deque()
        self._held = {}  # by lease: its length, and what to call when it starts or fails
        self._running = {}  # by lease: when it ends, and what says whether it is covered

    def __str__(self):
        return self.replica.url

    @property
    def neighbours(self):
        device = self.replica.device
        return [e for e in self._world.engines.values() if e is not self and e.replica.device == device]

    def switch(self, is_up):
        self.serves = self.holds_memory = is_up
        self.started_at = self._timeline.now if is_up else self.started_at
        changes, held, self._changes, self._held, self._running = self._changes, self._held, deque(), {}, {}
        for change in changes:
            change.answer(SleepState.UNKNOWN)
        for _, started, _ in held.values():
            started(False)

    def look(self):
        if self.kind == "sglang":
            return SleepState.UNSURE
        return SleepState.AWAKE if self.serves else SleepState.ASLEEP

    # Requests.

    def take(self, lease, takes_s, started, is_covered):
        """A request to a sleeper hangs until somebody wakes it."""
        if not self.replica.is_up:
            started(False)
        elif self.serves:
            self._running[lease] = self._timeline.now + takes_s, is_covered
            started(True)
        elif is_covered():
            raise Violation("sent to a sleeper", f"{self} got {lease}")
        else:
            self._timeline.note(self, "holds lease", lease.acquire.lease)
            self._held[lease] = takes_s, started, is_covered

    def closed(self, lease):
        self._held.pop(lease, None)
        self._running.pop(lease, None)

    def _work(self):
        return [is_covered for ends_at, is_covered in self._running.values() if ends_at > self._timeline.now]

    # Sleeps and wakes.

    def change(self, change):
        self._changes.append(change)
        if len(self._changes) == 1:
            self._begin(change)

    def _begin(self, change):
        random = self._world.random
        is_troubled = self._timeline.now < self.troubled_until
        fate = random.choice(("refuses", "hangs", "breaks off", "is mute")) if is_troubled else "works"
        self._timeline.note(self, "begins to", "wake" if change.is_wake else "sleep", "and", fate)
        is_needless = self.serves if change.is_wake else not self.holds_memory
        takes_s = 0 if is_needless or fate == "refuses" else self._takes_s * random.uniform(0.5, 1)
        if takes_s and change.is_wake:
            self._check_room(change)
            self.holds_memory = True
        elif takes_s:
            if any(is_covered() for is_covered in self._work()):
                raise Violation("aborted", f"{self} was told to sleep while it ran a covered request")
            self.serves = False
        if fate == "hangs":
            takes_s += self._world.disturb_for(random.uniform(0.5, 3) * TIMEOUT_S)
        self._timeline.after(takes_s, self._end, change, fate)

    def _end(self, change, fate):
        if not self._changes or self._changes[0] is not change:
            return
        if not (change.is_wake or self.serves) and self._work():
            self._timeline.after(POLL_S, self._end, change, fate)
            return
        if fate not in ("refuses", "breaks off"):
            self.serves = self.holds_memory = change.is_wake
            self._timeline.note(self, "is awake" if self.serves else "is asleep")
        found = SleepState.AWAKE if change.is_wake else SleepState.ASLEEP
        self._changes.popleft().answer(found if fate in ("works", "hangs") else SleepState.UNKNOWN)
        while self.serves and self._held:
            self.take(lease := next(iter(self._held)), *self._held.pop(lease))
        if self._changes:
            self._begin(self._changes[0])

    def _check_room(self, wake):
        """A broker can answer only for the replicas that it lists."""
        for other, confirmed_at in wake.confirmed_at.items() if self.unlisted_at < wake.asked_at else ():
            if other.holds_memory and other.started_at < confirmed_at and other in self.neighbours:
                raise Violation("two awake", f"{self} began to wake while {other} held the device")


class Actor:
    """The part of one broker's shell that reads engines, and takes its actions."""

    def __init__(self, broker, world):
        self._broker, self._world, self._timeline = broker, world, world.timeline
        self._confirmed_at = {}  # by engine, since the last wake on its device and in this term
        self._term = 0
        self._pending = set()
        self.configured()

    def configured(self):
        engines = self._world.engines.values()
        self._devices = {each: each.replica.device for each in engines if each.replica.is_listed}
        self._note_unlisted()

    def read(self, url, facts):
        """It is slow to learn of a restart that no probe has met."""
        core, now, engine = self._broker.core, self._broker.clock, self._world.engines[url]
        if not facts.started or (engine.replica.is_up and self._world.random.random() < 0.1):
            core.described(url, EngineFacts(engine.kind, started=f"at {engine.started_at}"), now)
        if engine.replica.is_up and engine.kind == "vllm" and self._world.random.random() < 0.3:
            core.load_read(url, EngineLoad("/metrics", is_asleep=not engine.serves), now)

    def flushed(self, ready):
        self._note_unlisted()
        if self._term != self._broker.core.term:
            self._term, self._confirmed_at = self._broker.core.term, {}
        for grant in (each for messages in ready.messages.values() for each in messages):
            engine = self._world.engines.get(grant.replica) if type(grant) is Grant else None
            if engine and engine.replica.is_up and not engine.serves:
                raise Violation("granted on a sleeper", f"{self._broker} sent {grant}")
        for action in ready.actions:
            engine = self._world.engines[action.url]
            self._timeline.note(self._broker, "asks for", action.kind, "of", engine)
            confirmed_at = self._confirmations_for(engine) if action.kind is ActionKind.WAKE else {}
            self._pending.add(action)
            self._broker.later(self._delay_s(), self._act, action, engine, confirmed_at)

    def _note_unlisted(self):
        for engine in self._world.engines.values():
            if engine not in self._devices:
                engine.unlisted_at = self._timeline.now

    def _confirmations_for(self, engine):
        others = [each for each in engine.neighbours if each in self._devices]
        if unconfirmed := [str(each) for each in others if each not in self._confirmed_at]:
            raise Violation("woke unconfirmed", f"{self._broker} woke {engine} beside {unconfirmed}")
        return {each: self._confirmed_at[each] for each in others}

    def _delay_s(self):
        return self._world.random.random() * USUAL_DELAY_S

    def _act(self, action, engine, confirmed_at):
        broker, kind, now = self._broker, action.kind, self._timeline.now

        def answer(found):
            broker.later(self._delay_s(), self._acted, action, engine, found, now, self._timeline.now)

        if not engine.replica.is_up:
            answer(SleepState.GONE)
        elif kind is ActionKind.LOOK:
            fails = now < engine.troubled_until and self._world.random.random() < 0.3
            answer(SleepState.UNKNOWN if fails else engine.look())
        elif kind is ActionKind.CHECK and engine.look() is SleepState.ASLEEP:
            answer(SleepState.ASLEEP)
        elif not broker.core.may_act(action, broker.clock):
            answer(SleepState.UNKNOWN)
        elif self._devices.get(engine) == "":
            raise Violation("needless action", f"{broker} sent {kind} to {engine}, which has no device")
        else:
            engine.change(Change(kind is ActionKind.WAKE, answer, now, confirmed_at))
            broker.later(TIMEOUT_S, self._acted, action, engine, SleepState.UNKNOWN, now, now + TIMEOUT_S)

    def _acted(self, action, engine, found, began_at, found_at):
        if action not in self._pending:
            return
        self._pending.remove(action)
        self._timeline.note(self._broker, "finds by", action.kind, "that", engine, "is", found)
        if found is SleepState.GONE or (found is SleepState.ASLEEP and action.kind is not ActionKind.LOOK):
            self._confirmed_at[engine] = found_at
        elif found is SleepState.AWAKE and action.kind is ActionKind.WAKE and not action.is_outdated:
            for each in (engine, *engine.neighbours):
                self._confirmed_at.pop(each, None)
        self._broker.core.acted(action, found, "it failed", found_at - began_at, self._broker.clock)


def any_engine(world):
    return world.random.choice(list(world.engines.values()))


def trouble_engine(world, _):
    engine = any_engine(world)
    engine.troubled_until = max(engine.troubled_until, world.timeline.now + faults.a_while(world))


def restart_engine_unnoticed(world, _):
    if (engine := any_engine(world)).replica.is_up:
        world.timeline.note(engine, "restarts")
        engine.switch(False)
        engine.switch(True)


def lose_broker_in_mid_swap(world, _):
    """A broker dies or stalls during the next sleep or wake, which may hang."""
    fault, until = world.random.choice((faults.restart_broker, faults.stall_broker)), world.timeline.now + 2

    def watch():
        if any(each.holds_memory and not each.serves for each in world.engines.values()):
            fault(world, None)
        elif world.timeline.now < until:
            world.timeline.after(world.disturb_for(POLL_S), watch)

    trouble_engine(world, None)
    watch()


def stall_before_sending(world, worker):
    """It has taken a grant, and sends the request when its lease may be long gone."""
    worker.stalls_before_sending_s = world.random.uniform(1, 2) * faults.MAX_S


def take_off_device(world, _):
    """The operator removes a replica, and brings it back with a GPU of its own."""
    replica = (engine := any_engine(world)).replica

    def bring_back():
        if any(broker.stalled for broker in world.brokers.values()):  # It would act on its old settings.
            world.timeline.after(world.disturb_for(POLL_S), bring_back)
            return
        replica.device, replica.is_listed = "", True
        engine.switch(replica.is_up)
        world.reload()

    if world.random.random() < 0.7:
        replica.is_listed = False
        world.reload()
    world.timeline.after(faults.a_while(world), bring_back)


FAULTS = (
    *(trouble_engine, trouble_engine, restart_engine_unnoticed, faults.crash_replica),
    *(lose_broker_in_mid_swap, lose_broker_in_mid_swap, stall_before_sending, take_off_device),
)
