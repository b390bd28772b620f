"""Prices usage, counts it against budgets, and keeps it until the store has it.

Each session numbers its reports, and keeps them until it hears that they are stored. The store adds a report
only if its serial is above the session's mark, which it raises in the same transaction. So any broker may
write any report any number of times, and it is counted once.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Final, NamedTuple

from capq.limits.budgets import PERIODS, Budget
from capq.limits.prices import Prices
from capq.protocol.messages import UsageReport
from capq.protocol.usage import Lines, add_line

MAX_MODELS: Final = 1000  # With their own lines of usage, for each tenant. Clients can make up names.
OTHER_MODELS: Final = ""
MAX_SESSIONS_REMEMBERED: Final = 20_000

Reports = dict[str, list[UsageReport]]
"""Numbered reports by session, in the order of their serials."""


class Spent(NamedTuple):
    """What the store has of one tenant in one day, week or month."""

    tenant: str
    period: str
    starts_at: int
    tokens: int
    spend: float


class _Serials:
    def __init__(self) -> None:
        self.received = self.stored = 0


class UsageBook:
    """Holds each tenant's budget, and the usage that waits for the next write."""

    def __init__(self, broker_name: str, *, has_store: bool) -> None:
        self.prices = Prices()
        self.unix_offset = 0.0  # From the broker's clock to Unix time.
        self.budgets: dict[str, Budget] = {}  # They outlast their tenants, which may be added again.
        self.changed_budgets: dict[Budget, None] = {}  # Since frontends were last told.
        self.is_known = True  # Else the budgets lack what is in the store.
        self.unstored_requests = 0
        self._has_store = has_store
        self._serials: OrderedDict[str, _Serials] = OrderedDict()  # They outlast a session's expiry.
        self._models: dict[str, set[str]] = {}  # By tenant.
        self._unwritten: Reports = {}
        # No session keeps these, as with unary leases. So the broker numbers them as a session of its own.
        self._unnumbered: Lines = {}
        self._name, self._own_serial = broker_name, 0
        self._reported_later: dict[str, Lines] = {}  # By session. Only the budgets have them so far.

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten or self._unnumbered)

    def budget_of(self, tenant: str) -> Budget:
        if (budget := self.budgets.get(tenant)) is None:
            budget = self.budgets[tenant] = Budget(tenant)
            budget.is_known = self.is_known
        return budget

    def is_new(self, session_id: str, serial: int) -> bool:
        """Notes a session's serial, and says whether that is the first time."""
        serials = self._serials_of(session_id)
        if serial <= serials.received:
            return False
        serials.received = serial
        if not self._has_store:
            serials.stored = serial
        return True

    def stored_serial(self, session_id: str) -> int:
        serials = self._serials.get(session_id)
        return serials.stored if serials else 0

    def add(self, session_id: str, report: UsageReport, *, is_reported_later: bool = False) -> None:
        """Takes over a report that is new, and sets its spend."""
        report.spend = self.prices.of(report.model).of(report) if self.prices.listed else 0.0
        if (models := self._models.get(report.tenant)) is None:
            models = self._models[report.tenant] = set()
        if len(models) < MAX_MODELS:
            models.add(report.model)
        elif report.model not in models:
            report.model = OTHER_MODELS
        if report.was_released:  # A session reports all of those at once.
            for line in self._reported_later.pop(session_id, {}).values():
                self._count(line, -1.0)
        self._count(report, 1.0)
        if is_reported_later:
            add_line(self._reported_later.setdefault(session_id, {}), report)
        elif self._has_store:
            self.unstored_requests += report.requests
            if report.serial:
                self._unwritten.setdefault(session_id, []).append(report)
            else:
                add_line(self._unnumbered, report)

    def take_unwritten(self) -> Reports:
        reports, lines = self._unwritten, self._unnumbered
        self._unwritten, self._unnumbered = {}, {}
        for line in lines.values():
            self._own_serial = line.serial = self._own_serial + 1
            reports.setdefault(self._name, []).append(line)
        return reports

    def stored(self, reports: Reports) -> None:
        for session_id, own in reports.items():
            self._mark(session_id, own[-1].serial)
            self.unstored_requests -= sum([each.requests for each in own])

    def await_store(self) -> None:
        """Begins a term. Frontends may have given another broker what they were to report later."""
        self._reported_later = {}
        self._set_known(False)

    def read(self, spent: Iterable[Spent], marks: Mapping[str, int], being_written: Reports) -> None:
        """Sets the budgets to what the store has, plus what its marks show that it lacks."""
        for budget in self.budgets.values():
            budget.forget_spent()
        for each in spent:
            tally = self.budget_of(each.tenant).tallies[PERIODS.index(each.period)]
            tally.add(float(each.tokens), each.spend, float(each.starts_at))
        for reports in (being_written, self._unwritten):
            for session_id, own in reports.items():
                for report in [each for each in own if each.serial > marks.get(session_id, 0)]:
                    self._count(report, 1.0)
        for line in chain(
            self._unnumbered.values(), *[each.values() for each in self._reported_later.values()]
        ):
            self._count(line, 1.0)
        for session_id, serial in marks.items():
            self._mark(session_id, serial)
        self._set_known(True)
        self.changed_budgets = {each: None for each in self.budgets.values() if each.is_set}

    def _set_known(self, is_known: bool) -> None:
        self.is_known = is_known
        for budget in self.budgets.values():
            budget.is_known = is_known

    def _count(self, report: UsageReport, sign: float) -> None:
        budget = self.budget_of(report.tenant)
        budget.add(sign * (report.prompt_tokens + report.output_tokens), sign * report.spend, report.ended_at)
        if budget.is_set:
            self.changed_budgets[budget] = None

    def _mark(self, session_id: str, stored: int) -> None:
        serials = self._serials_of(session_id)
        serials.received, serials.stored = max(serials.received, stored), max(serials.stored, stored)
        self._serials.move_to_end(session_id)

    def _serials_of(self, session_id: str) -> _Serials:
        if (serials := self._serials.get(session_id)) is None:
            serials = self._serials[session_id] = _Serials()
            if len(self._serials) > MAX_SESSIONS_REMEMBERED:
                self._serials.popitem(last=False)
        return serials


def unstored_lines(reports: Reports, marks: Mapping[str, int]) -> list[UsageReport]:
    """Adds up the reports that are above their sessions' marks."""
    lines: Lines = {}
    for session_id, own in reports.items():
        mark = marks.get(session_id, 0)
        for report in own:
            if report.serial > mark:
                add_line(lines, report)
    return list(lines.values())
