"""The promise of docs/guarantees.md, judged from the wire and from what is open on the replicas.

It keeps its own timer for each worker, and works out for itself who is in touch and what is covered.
It reads no flag of either state machine, so a machine that is wrong about itself cannot hide that.
Only a learned capacity is taken from the broker, as its status shows it.
"""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import chain

from capq.protocol.messages import Ack, Beat, Grant, Hello, Refusal, Routes, Shares, SharesHeld
from tests.simulation.timeline import EXPIRY_S, MAX_DRIFT, TIMERS

STALL_S = 0.2  # between a broker's ticks


class Violation(AssertionError):
    """`rule` names the part of the promise."""

    def __init__(self, rule, detail):
        super().__init__(f"{rule}: {detail}")
        self.rule = rule


@dataclass(slots=True)
class Open:
    url: str
    covered: bool


class Checker:
    def __init__(self, timeline):
        self.timeline = timeline
        self.watches = {}  # of the living workers
        self.expects_no_faults = False
        self.output_tokens = 0  # that a tenant must pay for
        self.may_have_lost_usage = False
        self.overflows = Counter()  # by who refused: the broker, or a session by itself
        self.always_in = {}  # by pool: the URLs that it has listed throughout
        self._capacities = [(0.0, {})]  # since when, and by URL
        self._issued_at = {}  # of each Grant and Shares, by identity
        self._heard_at = {}
        self._configured = {}  # by seat: the capacities that its broker has, by URL
        self._ticks = {}  # by broker: when it last ticked, and when it last woke
        self._elected = None

    def watch(self, worker, on_broker_loss):
        watch = self.watches[worker] = WorkerWatch(self, worker, on_broker_loss)
        return watch

    def open_on(self, url):
        return sum(each.url == url for watch in self.watches.values() for each in watch.open.values())

    def shares_on(self, url):
        return sum(watch.shares.get(url, 0) for watch in self.watches.values() if watch.holds_live_shares())

    # What the broker does.

    def configured(self, broker, pools):
        known = self._configured.get(broker.seat, {})
        entries = (each for pool in pools.values() for each in pool.replicas)
        self._configured[broker.seat] = {
            each.url: each.capacity or known.get(each.url, 0) for each in entries
        }
        for name, pool in pools.items():
            urls = {replica.url for replica in pool.replicas}
            self.always_in[name] = self.always_in.get(name, urls) & urls
        self._capacities_changed()

    def learned(self, broker, url, capacity):
        if self._configured[broker.seat].get(url, capacity) != capacity:
            self.timeline.note(broker, "takes the capacity of", url, "to be", capacity)
            self._configured[broker.seat][url] = capacity
            self._capacities_changed()

    def capacity_of(self, url):
        """That of the broker which leads."""
        return self._configured[self._elected.seat if self._elected else 0][url]

    def _capacities_changed(self):
        """Where two brokers differ, the higher capacity counts."""
        entries = chain(*(capacities.items() for capacities in self._configured.values()))
        self._capacities.append((self.timeline.now, dict(sorted(entries))))

    def elected(self, broker):
        if broker is not self._elected:
            self.timeline.note("the store elects", broker)
            self._elected = broker

    def broker_said(self, broker, messages):
        for message in messages:
            if self._elected not in (None, broker) and type(message) in (Grant, Ack, Shares):
                raise Violation("two leaders", f"{broker} sent {message}, though {self._elected} was elected")
            if type(message) is Grant or type(message) is Shares:
                # The message is kept, so that its id stays its own.
                self._issued_at[id(message)] = self.timeline.now, message

    def broker_heard(self, messages, stream):
        if any(type(message) is Beat or type(message) is Hello for message in messages):
            self._heard_at[stream.worker.name] = self.timeline.now

    def broker_ticked(self, broker, holders):
        """`holders` are the workers that have a slot in its ledger."""
        now = self.timeline.now
        ticked_at, woke_at = self._ticks.get(broker, (now, now))
        if now - ticked_at > STALL_S:
            woke_at = now
        self._ticks[broker] = now, woke_at
        if now - woke_at > TIMERS.margin / (1 - MAX_DRIFT):
            for name in holders:
                if (silent_s := now - self._heard_at[name]) > EXPIRY_S / (1 - MAX_DRIFT):
                    raise Violation("lost slot", f"{name} holds one after {silent_s:.2f} s of silence")

    # The limits on a replica.

    def check_covered(self, grant, url):
        capacity = self._capacity_since(grant, url)
        covered = [
            f"{watch.worker}#{lease}" for watch in self.watches.values() for lease in watch.covered_on(url)
        ]
        if len(covered) > capacity:
            raise Violation("over capacity", f"{url} takes {capacity}, and these are covered: {covered}")

    def check_shares(self, deal):
        for url in deal.tokens:
            if (total := self.shares_on(url)) > (capacity := self._capacity_since(deal, url)):
                raise Violation("shares over capacity", f"{url} takes {capacity}, and has {total} shares out")

    def _capacity_since(self, message, url):
        """The highest since the broker sent the message: lowering a capacity takes nothing back."""
        issued_at, highest = self._issued_at[id(message)][0], 0
        for since, capacities in reversed(self._capacities):
            highest = max(highest, capacities.get(url, 0))
            if since < issued_at:
                break
        return highest


class WorkerWatch:
    """What one worker is entitled to, by what it has said and heard."""

    def __init__(self, checker, worker, on_broker_loss):
        self.worker = worker
        self.open = {}  # by lease
        self.shares = {}
        self._checker = checker
        self._timeline = checker.timeline
        self._mode = on_broker_loss
        self._stream = None
        self._beats_sent_at = {}
        self._lapses_at = -math.inf
        self._is_running = False  # the timer
        self._has_told_a_ready_broker = False
        self._fresh_grants = {}, -math.inf  # those of the last batch, and when it came
        self._refusals = []  # those of the last batch
        self._deals = {}  # by version
        self._pools = set()  # that it has heard of
        self._was_dealt = self._shares_are_live = False

    def is_in_touch(self):
        return self._timer_runs() and self._has_told_a_ready_broker

    def holds_live_shares(self):
        """A broker may deal the shares of a worker whose timer has lapsed to others."""
        return self._timer_runs() and self._shares_are_live

    def covered_on(self, url):
        self._timer_runs()
        return [lease for lease, each in self.open.items() if each.covered and each.url == url]

    def _timer_runs(self):
        if self._is_running and self._timeline.now >= self._lapses_at:
            self._timeline.note("checker: the timer of", self.worker, "lapsed at", self._lapses_at)
            self._is_running = self._shares_are_live = False
            for each in self.open.values():
                each.covered = False
        return self._is_running

    # The wire.

    def stream_changed(self, stream):
        self._stream, self._has_told_a_ready_broker = stream, False
        self._beats_sent_at, self._deals = {0: self._timeline.now}, {}

    def said(self, messages):
        for message in messages:
            if type(message) is Beat:
                self._beats_sent_at[message.number] = self._timeline.now
            elif type(message) is SharesHeld:
                deal = self._deals[message.version]
                self.shares, self._was_dealt, self._shares_are_live = deal.tokens, True, self._timer_runs()
                self._checker.check_shares(deal)

    def heard(self, messages, stream):
        self._timer_runs()
        grants = [each for each in messages if type(each) is Grant]
        slots = {(each.lease, each.replica): each for each in grants}
        slots |= {(each.lease + 1, each.prefill_replica): each for each in grants if each.prefill_replica}
        self._fresh_grants = slots, self._timeline.now
        self._refusals = [each for each in messages if type(each) is Refusal]
        for message in messages if stream is self._stream else ():
            if type(message) is Ack:
                self._lapses_at = self._beats_sent_at[message.beat] + TIMERS.timeout / self.worker.clock_rate
                self._is_running = self._timeline.now < self._lapses_at
                self._has_told_a_ready_broker = not message.recovering
            elif type(message) is Shares:
                self._deals[message.version] = message
            elif type(message) is Routes and self._is_running:
                self._pools = {pool.name for pool in message.pools}

    # The replicas.

    def was_just_granted(self, lease, url):
        grants, heard_at = self._fresh_grants
        return heard_at == self._timeline.now and (lease, url) in grants

    def opened(self, lease, pool, url):
        grants, heard_at = self._fresh_grants
        grant = grants.get((lease, url)) if heard_at == self._timeline.now else None
        covered = grant is not None and self._timer_runs()
        if not covered:
            self._check_may_start_alone(lease, pool, url)
        self.open[lease] = Open(url, covered)
        if covered:
            self._checker.check_covered(grant, url)

    def opened_on_fallback(self, lease, url):
        """It takes no slot and needs no share. But only the broker knows the tenant's rates."""
        if (lease, url) not in self._fresh_grants[0] and self.is_in_touch():
            raise Violation("rates skipped", f"{self.worker} opened lease {lease} on {url} without a grant")

    def asked_for_fallback(self, lease):
        if not (lease.replica or self._stream) and lease.acquire.pool in self._pools:
            raise Violation("fallback waits", f"{self.worker} has no stream, and holds back {lease}")

    def overflowed(self, lease, clock):
        """Only a request with a limit goes on. A session sends it on by itself only once that has passed."""
        max_wait_s, is_alone = lease.acquire.max_wait_s, lease.refusal not in self._refusals
        self._checker.overflows["session" if is_alone else "broker"] += 1
        if not max_wait_s or (is_alone and (self.is_in_touch() or lease.waited_s(clock) < max_wait_s)):
            raise Violation("needless overflow", f"{self.worker} sent {lease} on to its next target")

    def closed(self, lease):
        del self.open[lease]

    def died(self):
        del self._checker.watches[self.worker]
        self._checker.may_have_lost_usage = True

    def had_its_turn(self):
        """The worker has just looked at its clock."""
        if self._mode == "abort" and self.open:
            self._timer_runs()
            if late := [lease for lease, each in self.open.items() if not each.covered]:
                raise Violation("not aborted", f"{self.worker} still runs {late} after its timer lapsed")

    def _check_may_start_alone(self, lease, pool, url):
        what = f"{self.worker} opened lease {lease} on {url} uncovered"
        if self._checker.expects_no_faults or self.is_in_touch():
            raise Violation("cap not exact", f"{what}, while nothing was wrong")
        if self._mode != "share" or not self._was_dealt:
            raise Violation("over its share", f"{what}, though it was never dealt shares")
        urls, share = [each.url for each in self.open.values()], self.shares.get(url, 0)
        is_its_one_request = not share and {url, *self._checker.always_in[pool]}.isdisjoint(urls)
        if urls.count(url) >= share and not is_its_one_request:
            raise Violation("over its share", f"{what}, with a share of {share}, while it ran on {urls}")
