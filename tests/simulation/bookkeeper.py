"""The promises of docs/usage.md, judged from the wire, from the work that was done, and from the store.

wrong stored usage   The store has each request that ended, once and in its own line. It may lack only those
                     that a killed worker had just ended, unless a broker that lives on had heard of them.
wrong budget         At rest, the leader's budgets are the store's, but for those same requests.
refused early        No request is refused for a budget that is not spent, whatever the faults.
over budget          The requests that had one stream from their grant until their usage was confirmed pass a
                     budget by at most one of them. Without faults, that is all requests.
over its part        In one absence of the broker, what a worker starts by itself passes its share of what it
                     was told is left by at most one request. Both bounds leave out a request whose lease
                     ends unpaid, since another may take its reservation before its usage is reported.
lost reservation     None remains at the end.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from capq.config.prices import PriceConfig
from capq.protocol.messages import Ack, Release, Spending, Usage
from tests.simulation.checker import Violation
from tests.simulation.store import SUMS

TENANT, CAPPED = "team", "capped"
USAGE = Usage(500, 0, 20)
COST = USAGE.prompt_tokens + USAGE.output_tokens  # in tokens, and in money
PRICES = {"*": PriceConfig(input=1e6, output=1e6)}
_AMOUNTS = dict(zip(SUMS, (1, *USAGE, COST), strict=True))


@dataclass(eq=False)
class Absence:
    allowed: float
    spent: int = 0


@dataclass(eq=False)
class Work:
    """One try of a request on a replica."""

    worker: object
    line: tuple
    stream: object  # on which it was granted
    absence: Absence | None
    ended_at: float = math.inf
    serial: int = 0
    is_undisturbed: bool = False
    is_at_risk: bool = False


class Bookkeeper:
    def __init__(self, timeline, limit):
        self.limit = limit
        self.seen = Counter()  # what the run has crossed
        self._timeline = timeline
        self._done = []
        self._unconfirmed = defaultdict(list)  # by stream
        self._heard_by = defaultdict(list)  # by worker and serial
        self._parts = Counter()  # by worker: its share of what is left
        self._told = {}  # by worker: what is spent
        self._absences = {}  # by worker

    def started(self, worker, acquire, *, is_granted):
        line, absence = (acquire.tenant, acquire.key, acquire.model, acquire.pool), None
        if acquire.tenant == CAPPED and not is_granted:
            absence = self._absences.setdefault(worker, Absence(self._parts[worker]))
        return Work(worker, line, worker.stream if is_granted else None, absence)

    def ended(self, work, serial):
        work.ended_at, work.serial = self._timeline.now, serial
        self._done.append(work)
        if serial and work.stream is work.worker.stream:
            self._unconfirmed[work.stream].append(work)
        if absence := work.absence:
            self.seen["started alone"] += 1
            if absence.spent >= absence.allowed:
                raise Violation("over its part", f"{work.worker} started another request after {absence}")
            absence.spent += COST

    def refused(self, worker):
        self.seen["refused"] += 1
        if (spent := self._spent(self._done)) < self.limit:
            raise Violation("refused early", f"at {worker}, with {spent} of {self.limit} spent")

    def worker_heard(self, worker, stream, messages, *, has_taken_all):
        for message in messages:
            if type(message) is Ack:
                for work in self._unconfirmed[stream]:
                    work.is_undisturbed |= work.serial <= message.stored_serial
                if not message.recovering:
                    self._absences.pop(worker, None)
            elif type(message) is Spending:
                told = self._told.get(worker, self.limit)
                spent = message.spent.get(CAPPED, told)
                self._told[worker] = spent if has_taken_all else min(spent, told)
                part = (self.limit - spent) / max(1, message.workers)
                self._parts[worker] = part if has_taken_all else max(part, self._parts[worker])

    def broker_took(self, broker, worker, messages):
        for release in (each for each in messages if type(each) is Release):
            self._heard_by[worker, release.serial].append(broker)
            self.seen["reported later"] += release.is_reported_later

    def killed(self, worker, safe_before):
        for work in self._done:
            work.is_at_risk |= work.worker is worker and work.ended_at >= safe_before

    def audit(self, store, budgets, *, had_faults):
        at_risk = [each for each in self._done if each.is_at_risk]
        may_be_lost = [
            each
            for each in at_risk
            if not (each.serial and any(broker.alive for broker in self._heard_by[each.worker, each.serial]))
        ]
        self._audit_lines(store, Counter(each.line for each in may_be_lost))
        for tenant in (TENANT, CAPPED):
            budget, leeway = budgets[tenant], self._spent(at_risk, tenant)
            for tally in budget.tallies:
                for counted, stored in zip((tally.tokens, tally.spend), store.spent(tenant), strict=True):
                    if abs(counted - stored) > leeway:
                        raise Violation("wrong budget", f"{tenant} has {counted}, and the store {stored}")
            if budget.reserved:
                raise Violation("lost reservation", f"{tenant} still has {budget.reserved} reserved")
        spent = self._spent([each for each in self._done if each.is_undisturbed or not had_faults])
        if spent >= self.limit + COST:
            raise Violation("over budget", f"{spent} are spent of {self.limit}")

    def _audit_lines(self, store, may_be_lost):
        done = Counter(each.line for each in self._done)
        for line in sorted({*done, *(place[:-1] for place in store.sums if place[0])}):
            sums = {name: store.sums[(*line, name)] for name in SUMS}
            count = sums["requests"]
            is_whole = sums == {name: count * amount for name, amount in _AMOUNTS.items()}
            if not (is_whole and done[line] - may_be_lost[line] <= count <= done[line]):
                detail = f"{line} has {sums} for {done[line]} requests, of which {may_be_lost[line]} may lack"
                raise Violation("wrong stored usage", detail)
            self.seen["lost"] += done[line] - count

    def _spent(self, works, tenant=CAPPED):
        return COST * sum(each.line[0] == tenant for each in works)
