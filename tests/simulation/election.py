"""A store that holds an election lease, brokers that claim it, and what can go wrong between them."""

import math

from capq.broker.election.elector import RENEW_EVERY
from tests.simulation import faults
from tests.simulation.broker_host import SETTINGS, BrokerHost
from tests.simulation.network import Direction, Pipe
from tests.simulation.timeline import EXPIRY_S, Process

LEASE_S = EXPIRY_S  # as by default
POLL_S = LEASE_S / 16
ELECTED = SETTINGS.model_copy(update={"elect": "etcd://store/name"})


class Store(Process):
    """It never fails to keep its word, but it has its own clock, and can be slow or away."""

    def __init__(self, world):
        super().__init__(world.timeline, "the store", math.inf)
        self._checker = world.checker
        self._holder, self._ends_at = None, -math.inf

    def claim(self, broker, call):
        if self._holder is broker or self.clock >= self._ends_at:
            self._holder, self._ends_at = broker, self.clock + LEASE_S
            self._checker.elected(broker)
        Pipe(self.timeline, broker.from_store, broker).send(broker.answered, call, self._holder is broker)

    def resign(self, broker):
        if self._holder is broker:
            self._holder, self._ends_at = None, -math.inf

    def flush(self):
        pass


class Candidate(BrokerHost):
    """Claims as the real elector does: one call at a time, which it gives up on in the end."""

    def __init__(self, world, name, seat):
        super().__init__(world, name, recover=True, settings=ELECTED, seat=seat)
        self.to_store, self.from_store = Direction(), Direction()
        self._store = world.store
        self._call = None
        self.later(0, self._claim)

    def answered(self, call, is_ours):
        if call is self._call:
            if is_ours:
                self.core.election_renewed(call["sent_at"], LEASE_S, self.clock)
            else:
                self.core.stand_by(self.clock)
            self._end_call(call)

    def resign(self):
        self.timeline.note(self, "resigns")
        self.core.stand_by(self.clock)
        Pipe(self.timeline, self.to_store, self._store).send(self._store.resign, self)
        self.kill(silently=False)

    def _claim(self):
        call = self._call = {"sent_at": self.clock}
        Pipe(self.timeline, self.to_store, self._store).send(self._store.claim, self, call)
        self.later(LEASE_S, self._end_call, call)

    def _end_call(self, call):
        if call is self._call:
            self._call = None
            every_s = POLL_S if self.core.is_standby else LEASE_S * RENEW_EVERY
            self.later(max(0, call["sent_at"] + every_s - self.clock), self._claim)


def cut_from_store(world, _):
    broker, until = world.broker, world.timeline.now + faults.a_while(world)
    world.timeline.note(broker, "is cut from the store until", until)
    for direction in faults.some_ways(world, broker.to_store, broker.from_store):
        direction.cut_until = max(direction.cut_until, until)


def answer_late_and_cut(world, _):
    """The answer to a renewal is held up, and no later one gets through."""
    broker, now = world.broker, world.timeline.now
    world.timeline.note(broker, "will hear late from the store, and is then cut from it")
    broker.from_store.cut_until = now + world.random.random() * LEASE_S

    def cut():
        broker.to_store.cut_until = world.timeline.now + world.disturb_for(2 * LEASE_S)

    world.timeline.after(world.disturb_for(LEASE_S * RENEW_EVERY), cut)


def stall_store(world, _):
    world.store.stall(faults.a_while(world))


def stop_leader(world, _):
    if (broker := world.broker).alive and not broker.stalled:
        broker.resign()
        world.timeline.after(faults.a_while(world), world.replace_broker, broker)


FAULTS = (cut_from_store, answer_late_and_cut, stall_store, stop_leader)
