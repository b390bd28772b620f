"""One life of a frontend worker: the real session, a driver for it, and the requests of its clients."""

import math
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import BATCH_PRIORITY, NO_USAGE, Acquire, Release, Remarks
from capq.session.leases import OwnLease
from capq.session.machine import Session
from tests.simulation.bookkeeper import CAPPED, USAGE, Work
from tests.simulation.checker import Violation, WorkerWatch
from tests.simulation.network import Direction, Stream
from tests.simulation.timeline import TIMERS, Process

TICK_S = TIMERS.beat * 0.6
RETRY_S = 0.25
SAVE_S, OVERDUE_S = 0.2, 0.4  # those of the spool, scaled down


@dataclass(eq=False)
class Request:
    """Its client tries until it is served or gives up."""

    acquire: Acquire
    takes_s: float  # infinite: until it is cancelled
    outcome: Outcome = Outcome.SERVED  # of its next attempt
    lease: OwnLease | None = None
    is_open: bool = False
    prefill: OwnLease | None = None  # while it is open
    work: Work | None = None


class WorkerHost(Process):
    def __init__(self, world, name, on_broker_loss):
        super().__init__(world.timeline, name, TICK_S)
        self.session = Session(name, on_broker_loss, Random(world.random.random()), frontend=True)
        self.up, self.down = Direction(), Direction()
        self.stream = None
        self.requests = {}  # an ordered set
        self._world = world
        self._watch = self._start_watch(on_broker_loss)
        self.is_cut_off = False
        self.stalls_before_sending_s = 0.0
        self.session.usage.max_numbered = world.max_numbered or self.session.usage.max_numbered
        self._spooled, self._saved_at = [], self.timeline.now
        if world.usage_store:
            self.later(SAVE_S, self._save)
        self.timeline.note(self, "has on_broker_loss:", on_broker_loss)
        self.later(world.random.random() * RETRY_S, self._connect)

    def _start_watch(self, on_broker_loss):
        return self._world.checker.watch(self, on_broker_loss)

    def set_clock(self):
        self.session.limits.unix_offset = self.timeline.unix_time - self.clock

    # Requests.

    def submit(self, request):
        self.requests[request] = None
        self.step(self._ask, request)

    def cancel(self, request):
        if request in self.requests:
            del self.requests[request]
            self._release(request, Outcome.UNSPECIFIED)

    def _ask(self, request, to_fallback=False):
        if request in self.requests:
            acquire = replace(request.acquire)
            if to_fallback or acquire.to_fallback:
                kept = ("pool", "model", "tenant", "key", "generates", "max_tokens")
                acquire = Acquire(to_fallback=True, **{name: getattr(acquire, name) for name in kept})
            request.lease = self.session.acquire(
                acquire, lambda lease: self._lease_changed(request, lease), self.clock
            )
            if acquire.to_fallback and acquire.tenant != CAPPED:
                self._watch.asked_for_fallback(request.lease)

    def _lease_changed(self, request, lease):
        may_fall_back = self._world.fallback and request.acquire.tenant
        if lease.aborted:
            self.cancel(request)
        elif lease.refusal and lease.refusal.reason is RefusalReason.INSUFFICIENT_QUOTA:
            self._world.bookkeeper.refused(self)
            self.cancel(request)
        elif lease.refusal and lease.refusal.reason is RefusalReason.NO_REPLICA and may_fall_back:
            self._ask(request, to_fallback=True)
        elif lease.refusal and lease.refusal.reason is RefusalReason.OVERFLOW:
            self._watch.overflowed(lease, self.clock)
            if self._world.random.random() < 0.5:  # Its next target is full too, and so it comes back.
                self.later(RETRY_S, self._ask, request)
            else:
                self.cancel(request)
        elif lease.refusal:
            self.later(RETRY_S, self._ask, request)
        elif lease.is_preempted:
            self._give_back(request, lease)
        else:
            self._open(request, lease)

    def _give_back(self, request, lease):
        """Its run is thrown away, and costs nothing. One whose answer has begun goes on."""
        if not lease.acquire.is_preemptible:
            raise Violation("not repeatable", f"{self} cannot repeat {lease.acquire}")
        if request.is_open and request.takes_s < 1 and self._world.random.random() < 0.1:
            return
        if request.is_open:
            self._close(request)
        self.session.release(lease, Outcome.UNSPECIFIED, NO_USAGE, self.clock, Remarks(continues=True))
        self._ask(request)

    def _open(self, request, lease):
        self.timeline.note(self, "opens lease", lease.acquire.lease, "on", lease.replica)
        request.is_open = True
        is_granted = self._watch.was_just_granted(lease.acquire.lease, lease.replica)
        request.work = self._world.bookkeeper.started(self, lease.acquire, is_granted=is_granted)
        if lease.acquire.priority == BATCH_PRIORITY and not is_granted:
            raise Violation("batch started alone", f"{self} cannot know what others leave")
        if lease.acquire.to_fallback:
            self._watch.opened_on_fallback(lease.acquire.lease, lease.replica)
        else:
            self._watch.opened(lease.acquire.lease, lease.acquire.pool, lease.replica)
        if lease.prefill:
            self._open_prefill(request, lease.prefill)
        if engine := self._world.engines.get(lease.replica):
            if engine.replica.device and not is_granted:
                raise Violation("started alone", f"{self} cannot know that {engine} is awake")
            self.later(0.001, self._send, request, lease, engine)
            if self.stalls_before_sending_s:
                self.stall(self._world.disturb_for(self.stalls_before_sending_s))
                self.stalls_before_sending_s = 0.0
        else:
            self._run(request, lease, lease.acquire.to_fallback or self._world.replicas[lease.replica].is_up)

    def _send(self, request, lease, engine):
        def started(is_reached):
            self._run(request, lease, is_reached)

        def is_covered():
            return self.alive and lease.acquire.lease in self._watch.covered_on(lease.replica)

        if not lease.released:
            engine.take(lease, request.takes_s, started, is_covered)

    def _run(self, request, lease, is_reached):
        if not is_reached:
            self.later(0.01, self._end_attempt, request, lease, Outcome.UNREACHABLE)
        elif request.takes_s < math.inf:
            if request.acquire.streaming:
                self.later(request.takes_s / 4, self._first_token, lease)
            self.later(request.takes_s, self._end_attempt, request, lease, request.outcome)

    def _open_prefill(self, request, prefill):
        """Its decode leg may end first."""
        self.timeline.note(self, "opens lease", prefill.acquire.lease, "on", prefill.replica)
        request.prefill = prefill
        self._watch.opened(prefill.acquire.lease, prefill.acquire.pool, prefill.replica)
        outcome = request.outcome if self._world.replicas[prefill.replica].is_up else Outcome.UNREACHABLE
        self.later(
            request.takes_s * self._world.random.random() * 1.2, self._end_prefill, request, prefill, outcome
        )

    def _end_prefill(self, request, prefill, outcome):
        if request.prefill is prefill:
            self._close_prefill(request)
            self.session.release(prefill, outcome, USAGE, self.clock)

    def _close_prefill(self, request):
        self.timeline.note(self, "closes lease", request.prefill.acquire.lease)
        self._watch.closed(request.prefill.acquire.lease)
        request.prefill = None

    def _first_token(self, lease):
        if not lease.released:
            self.session.first_token(lease, self.clock)

    def _end_attempt(self, request, lease, outcome):
        if lease.is_preempted and lease.released:
            return
        self._release(request, outcome)
        if outcome is Outcome.SERVED:
            self.requests.pop(request, None)
        else:
            request.outcome = Outcome.SERVED
            self.later(RETRY_S, self._ask, request)

    def _release(self, request, outcome):
        usage = USAGE if request.is_open else NO_USAGE
        if request.prefill:
            self._close_prefill(request)  # The session releases it with the other.
        if request.is_open:
            self._close(request)
            if request.acquire.tenant and outcome not in (Outcome.UNREACHABLE, Outcome.REFUSED):
                self._world.checker.output_tokens += usage.output_tokens
                if outcome is Outcome.FAILED:  # A stream was cut, and no lease is found for its rest.
                    self.session.release(request.lease, outcome, usage, self.clock, Remarks(continues=True))
                    self.session.report_usage(request.lease.acquire, usage, self.clock)
                    request.work.absence = None
                self._end_work(request, outcome)
        if lease := request.lease:  # It may have started, and its listener not yet have been called.
            remarks = Remarks(is_untaken=bool(lease.replica) and usage is NO_USAGE)
            self.session.release(lease, outcome, usage, self.clock, remarks)

    def _close(self, request):
        self.timeline.note(self, "closes lease", request.lease.acquire.lease)
        request.is_open = False
        if engine := self._world.engines.get(request.lease.replica):
            engine.closed(request.lease)
        if not request.lease.acquire.to_fallback:
            self._watch.closed(request.lease.acquire.lease)

    def _end_work(self, request, outcome):
        outbox, sent = self.session.outbox, len(self.session.outbox)
        self.session.release(request.lease, outcome, USAGE, self.clock)
        serials = [each.serial for each in outbox[sent:] if type(each) is Release]
        self._world.bookkeeper.ended(request.work, max(serials, default=0))

    def _save(self):
        """As the spool does, it writes nothing while the broker confirms in time."""
        usage, self._saved_at = self.session.usage, self.timeline.now
        is_caught_up = usage.is_empty or self.timeline.unix_time - usage.oldest_at <= OVERDUE_S
        self._spooled = [] if is_caught_up else usage.all()
        self.later(SAVE_S, self._save)

    # The stream.

    def _connect(self):
        broker = self._world.broker
        if not broker.alive or broker.core.is_standby or self.is_cut_off:
            self._connect_later()
            return
        self.stream = Stream(self.timeline, self, broker, self.session.connect(self.clock))
        self.timeline.note(self, "opens stream", self.stream, "to", broker)
        broker.accept(self.stream)
        self._watch.stream_changed(self.stream)

    def _connect_later(self):
        self.later(self._world.random.random() ** 2 * RETRY_S, self._connect)

    def receive(self, stream, messages):
        self.timeline.note(self, "hears on", stream, messages)
        self._watch.heard(messages, stream)
        is_current = self.session.stream == stream.generation
        self.session.receive(stream.generation, messages, self.clock)
        if is_current:
            has_taken_all = self.session.stream == stream.generation
            self._world.bookkeeper.worker_heard(self, stream, messages, has_taken_all=has_taken_all)

    def stream_ended(self, stream):
        self.session.disconnected(stream.generation, self.clock)

    def tick(self):
        self.session.tick(self.clock)
        self.flush()
        self._watch.had_its_turn()

    def flush(self):
        session = self.session
        if self.stream and session.stream != self.stream.generation:
            self.timeline.note(self, "drops stream", self.stream)
            self.stream.close_at_worker()
            self.stream = None
            self._watch.stream_changed(None)
            self._connect_later()
        while session.changed or (self.stream and session.outbox):
            if self.stream and session.outbox:
                messages, session.outbox = session.outbox, []
                self._watch.said(messages)
                self.stream.to_broker(messages)
            leases, session.changed = session.changed, []
            for lease in leases:
                if not lease.released:
                    lease.listener(lease)

    # The end.

    def leave(self):
        for request in list(self.requests):
            self.cancel(request)
        self.session.goodbye()
        self.flush()
        self._spooled, self._saved_at = self.session.usage.all(), math.inf
        self.kill(silently=False)

    def kill(self, *, silently):
        self.timeline.note(self, "vanishes" if silently else "exits")
        self.alive = False
        self._watch.died()
        if self.stream and not silently:
            self.stream.close_at_worker()
        self._world.bookkeeper.killed(self, safe_before=self._saved_at - OVERDUE_S - 0.001)
        if self._spooled and self._world.usage_store:
            self._world.stand_ins.append(StandIn(self._world, self, self._spooled))


class StandIn(WorkerHost):
    """The session in which the next worker sends what it has found in the spool."""

    def __init__(self, world, ended, reports):
        super().__init__(world, f"{ended}'s stand-in", "wait")
        self.session = Session(self.name, "wait", Random(0), frontend=False)
        self.session.stand_in_for(ended.session.id, reports, generation=1_000_000)

    def _start_watch(self, on_broker_loss):
        return WorkerWatch(self._world.checker, self, on_broker_loss)

    def tick(self):
        super().tick()
        if self.session.usage.is_empty:
            self.session.goodbye()
            self.flush()
            self.alive = False
