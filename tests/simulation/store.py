"""A store of usage, the part of a broker's shell that uses it, and what can go wrong between them."""

from collections import Counter
from functools import partial

from capq.broker.core import Spent, StoreContents, unstored_lines
from capq.limits.budgets import PERIODS
from capq.limits.periods import start_of
from tests.simulation import faults
from tests.simulation.timeline import EXPIRY_S

USUAL_DELAY_S = 0.02
LOOK_S = 0.2
PATIENCE_S = 1.0
SUMS = ("requests", "prompt_tokens", "cached_tokens", "output_tokens", "spend")


class UsageStore:
    """Each call is one transaction. It lands whatever has become of its caller."""

    def __init__(self, timeline):
        self.sums = Counter()  # by tenant, key, model, pool, and the name of the sum
        self.away_until = self.slow_until = self.mute_until = 0.0
        self.repeats = 0  # of reports that it had already
        self._timeline = timeline
        self._marks = {}

    def call(self, transaction, answered):
        """`answered` gets the result, or None for a failure."""
        self._timeline.after(self._delay_s(), self._land, transaction, answered)

    def add(self, reports):
        for line in unstored_lines(reports, self._marks):
            for name in SUMS:
                self.sums[line.tenant, line.key, line.model, line.pool, name] += getattr(line, name)
        for session, own in reports.items():
            self._timeline.note("the store takes", [each.serial for each in own], "of", session[:6])
            self.repeats += own[0].serial <= self._marks.get(session, 0)
            self._marks[session] = max(self._marks.get(session, 0), own[-1].serial)
        return True

    def read(self):
        self._timeline.note("the store is read")
        spent = [
            Spent(tenant, period, start_of(period, self._timeline.unix_time), *self.spent(tenant))
            for tenant in sorted({place[0] for place in self.sums})
            for period in PERIODS
        ]
        return StoreContents(spent, dict(self._marks), [])

    def spent(self, tenant):
        """Gives its tokens and its spend."""
        return [
            sum(amount for place, amount in self.sums.items() if place[0] == tenant and place[-1] in names)
            for names in (("prompt_tokens", "output_tokens"), ("spend",))
        ]

    def _land(self, transaction, answered):
        now = self._timeline.now
        result = None if now < self.away_until else transaction()
        self._timeline.after(self._delay_s(), answered, None if now < self.mute_until else result)

    def _delay_s(self):
        is_slow = self._timeline.now < self.slow_until
        return self._timeline.random.random() * (2 * EXPIRY_S if is_slow else USUAL_DELAY_S)


class Keeper:
    """Calls as the real one does: one call at a time, which it gives up on in the end."""

    def __init__(self, broker, store):
        self._broker, self._core, self._store = broker, broker.core, store
        self._write = self._call = None
        self._is_pausing = False

    def catch_up(self, write):
        self._write = write or self._write
        if self._call or self._is_pausing:
            return
        if self._core.lacks_store and not self._core.is_standby:
            self._begin(self._store.read, partial(self._read, self._core.term))
        elif self._write:
            self._begin(partial(self._store.add, self._write.reports), self._written)

    def _read(self, term, contents):
        if not contents:
            self._core.store_failed(self._broker.clock)
        elif term == self._core.term:
            self._core.store_read(contents, self._broker.clock)

    def _written(self, has_landed):
        if has_landed:
            self._write = None
            self._core.stored(self._broker.clock)

    def _begin(self, transaction, then):
        call = self._call = [then]
        self._store.call(transaction, partial(self._broker.step, self._end, call))
        self._broker.later(PATIENCE_S, self._end, call, None)

    def _end(self, call, result):
        if call is self._call:
            self._call, self._is_pausing = None, not result
            call[0](result)
            if not result:
                self._broker.later(LOOK_S, setattr, self, "_is_pausing", False)


def take_store_away(world, _):
    world.timeline.note("the store of usage is away")
    world.usage_store.away_until = world.timeline.now + faults.a_while(world)


def slow_store(world, _):
    world.timeline.note("the store of usage is slow")
    world.usage_store.slow_until = world.timeline.now + (slow_for_s := faults.a_while(world))
    world.disturb_for(slow_for_s + 3 * EXPIRY_S)


def fail_after_landing(world, _):
    world.timeline.note("the answers of the store of usage are lost")
    world.usage_store.mute_until = world.timeline.now + faults.a_while(world)


def kill_all(world, worker):
    """As under `capq serve`, or with a host."""
    faults.restart_broker(world, worker)
    faults.kill_worker(world, worker)


def cut_off_and_kill(world, worker):
    def kill():
        if worker.alive:
            faults.kill_worker(world, worker)

    world.timeline.note(worker, "is cut off for good")
    worker.is_cut_off = True
    if worker.stream:
        worker.stream.reset(noticed_within_s=0)
    world.timeline.after(faults.a_while(world), kill)


FAULTS = (take_store_away, slow_store, fail_after_landing, kill_all, cut_off_and_kill)
