"""Copies of requests and sessions, a page at a time. Their fields are named as in broker.proto.

A page ends with the sort key of its last entry. Keys never change, so whatever stays in a list is shown
exactly once, and the broker keeps nothing between pages.
"""

from __future__ import annotations

import heapq
import math
import operator
from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from xxhash import xxh3_64_hexdigest

from capq.broker.core.devices.turns import DeviceTurns
from capq.broker.core.dispatcher import Dispatcher
from capq.broker.core.fleet.registry import Fleet
from capq.broker.core.history import EndedLeases
from capq.broker.core.ledger import LeaseRecord, SessionRecord
from capq.broker.core.sessions import Sessions
from capq.broker.core.targets import Targets
from capq.broker.core.views.endings import ending
from capq.broker.core.views.explain import Fields, explanation, legs, tokens_in
from capq.broker.core.views.waits import how_it_came, why_waited
from capq.broker.core.waiting import WaitingLeases
from capq.protocol.enums import Outcome, RefusalReason

MAX_TEXT_LENGTH = 256

SortKey = tuple[Any, ...]

# After one of these a request tries no other target.
_FINAL_REFUSALS = (
    RefusalReason.INVALID,
    RefusalReason.RATE_LIMITED,
    RefusalReason.FORBIDDEN,
    RefusalReason.NOT_FOUND,
)

_Entry = TypeVar("_Entry")
_session_key = operator.attrgetter("name", "id")


class Listing(Enum):
    WAITING = auto()
    RUNNING = auto()
    ENDED = auto()


class Order(Enum):
    ARRIVAL = auto()  # The oldest first.
    END = auto()  # The last to end first.
    DURATION = auto()  # The longest first. Only an ended lease has a duration that stays as it is.


_LegsBefore = dict[LeaseRecord, LeaseRecord]


class RequestQuery(NamedTuple):
    listing: Listing
    order: Order
    size: int
    after: SortKey | None
    pool: str = ""
    tenant: str = ""
    replica: str = ""
    ending: int = 0


class Page(NamedTuple):
    entries: list[Fields]
    last_key: SortKey | None  # None if no entry is left.
    total: int
    earlier: int = 0  # The entries before the page.


class RequestViews:
    """Lists and explains leases, and lists the sessions that hold them."""

    def __init__(
        self,
        fleet: Fleet,
        waiting: WaitingLeases,
        history: EndedLeases,
        dispatcher: Dispatcher,
        sessions: Sessions,
        turns: DeviceTurns,
        targets: Targets,
    ) -> None:
        self._fleet = fleet
        self._waiting = waiting
        self._history = history
        self._dispatcher = dispatcher
        self._sessions = sessions
        self._turns = turns
        self._targets = targets

    def has_unary_lease(self, lease_id: str) -> bool:
        return lease_id in self._sessions.unary

    def page(self, query: RequestQuery, now: float) -> Page:
        leases = self._matching(self._leases(query.listing), query)
        before = self._legs_before() if query.listing is Listing.ENDED else {}
        page, last_key, earlier = _next_page(leases, query, _sort_time(query.order, before))
        if query.listing is not Listing.ENDED and any(each.acquire.is_retry for each in page):
            before = self._legs_before()
        retried = set(before.values())
        entries = [_summary(lease, before, now, retried=lease in retried) for lease in page]
        return Page(entries, last_key, len(leases), earlier)

    def explain(self, request_id: str, now: float, key: str = "") -> Fields | None:
        """Explains the leg with that key, or else the latest leg of an open or recent request."""
        running, ended = self._leases(Listing.RUNNING), self._leases(Listing.ENDED)
        leases = [*self._leases(Listing.WAITING), *running, *reversed(ended)]
        if key:  # The id may come from a list, where it was cut.
            start = request_id[:MAX_TEXT_LENGTH]
            named = [e for e in leases if e.acquire.request_id.startswith(start) and _key(e) == key]
        else:
            named = [each for each in leases if each.acquire.request_id == request_id]
        named = [each for each in named if not each.acquire.is_prefill]
        if not (lease := max(named, key=lambda each: _until(each, math.inf), default=None)):
            return None
        queue = self._waiting.queue_of(lease)
        fields, before = explanation(lease, queue, now), self._legs_before()
        others = [each for each in chain(running, ended) if not each.acquire.is_prefill]
        origin = how_it_came(lease, before[lease], self._targets) if lease in before else ""
        recovering = not self._dispatcher.granting
        fields["why_waited"] = why_waited(
            lease, queue, others, self._turns, now, recovering=recovering, origin=origin
        )
        fields["summary"] = _summary(lease, before, now, retried=lease in before.values())
        earlier = fields["earlier_attempts"] = []
        while lease in before:
            lease = before[lease]
            earlier.insert(0, _summary(lease, before, now, retried=True))
        return fields

    def sessions(self, size: int, after: SortKey | None, now: float) -> Page:
        sessions = self._sessions.streaming.values()
        later = heapq.nsmallest(
            size + 1, (s for s in sessions if _session_key(s) > (after or ())), key=_session_key
        )
        page, last_key = _cut(later, size, _session_key)
        waiting = Counter((each.session, each.is_batch) for each in self._leases(Listing.WAITING))
        entries = [_session(each, waiting[each, False], waiting[each, True], now) for each in page]
        return Page(entries, last_key, len(sessions))

    def _leases(self, listing: Listing) -> list[Any]:
        if listing is Listing.WAITING:
            return list(chain.from_iterable(queue.waiting for queue in self._waiting.all_queues()))
        if listing is Listing.RUNNING:
            return [
                each for session in self._sessions.all() for each in session.leases.values() if each.replica
            ]
        return [*self._history.rejected, *self._history.recent]

    def _matching(self, leases: list[LeaseRecord], query: RequestQuery) -> list[LeaseRecord]:
        if url := query.replica:
            replica = self._fleet.find(url)
            url = replica.url if replica else url  # One that was removed still has recent requests.
            leases = [lease for lease in leases if lease.replica and lease.replica.url == url]
        if query.pool:
            leases = [lease for lease in leases if lease.acquire.pool == query.pool]
        if query.tenant:
            leases = [lease for lease in leases if lease.acquire.tenant == query.tenant]
        if query.ending:
            leases = [lease for lease in leases if ending(lease)[0] == query.ending]
        return leases

    def _legs_before(self) -> _LegsBefore:
        """Finds the leg before each recent one. Callers may reuse an id, so that alone does not tell."""
        before: _LegsBefore = {}
        unmatched: dict[tuple[SessionRecord, str], LeaseRecord] = {}
        open_leases = chain(self._leases(Listing.WAITING), self._leases(Listing.RUNNING))
        for lease in chain(open_leases, reversed(self._history.recent)):
            may_follow = lease.acquire.is_retry or lease.acquire.target
            if unmatched or may_follow:
                key = lease.session, lease.acquire.request_id
                if key in unmatched and _leads_to(lease, unmatched[key]):
                    before[unmatched.pop(key)] = lease
                if may_follow and not lease.acquire.is_prefill:
                    unmatched[key] = lease
        return before


def _leads_to(lease: LeaseRecord, later: LeaseRecord) -> bool:
    """Says whether a lease ended so that its request went on, to another target or as a retry."""
    if lease.refusal:
        return lease.acquire.has_next_target and lease.refusal.reason not in _FINAL_REFUSALS
    release = lease.release if lease.replica else None
    return bool(later.acquire.is_retry and release and release.outcome is not Outcome.SERVED)


def _began_at(lease: LeaseRecord, before: _LegsBefore) -> float:
    """Says when a lease's request arrived. Its own arrival leaves out the time that earlier legs ran."""
    while lease in before:
        lease = before[lease]
    return lease.arrived_at


def _sort_time(order: Order, before: _LegsBefore) -> Callable[[LeaseRecord], float]:
    if order is Order.DURATION:
        return lambda lease: _began_at(lease, before) - lease.ended_at
    return operator.attrgetter("arrived_at") if order is Order.ARRIVAL else lambda lease: -lease.ended_at


def _next_page(
    leases: list[LeaseRecord], query: RequestQuery, time_of: Callable[[LeaseRecord], float]
) -> tuple[list[LeaseRecord], SortKey | None, int]:
    """Gives a page, its last key, and how many come before it.

    Only leases near the page are read twice, to avoid cache misses.
    """
    after = query.after
    sign = -1 if query.order is Order.END else 1

    def key(lease: LeaseRecord) -> SortKey:
        return time_of(lease), lease.session.id, sign * lease.acquire.lease

    times = list(map(time_of, leases))
    start = after[0] if after else -math.inf
    later = [time for time in times if time > start]
    end = max(heapq.nsmallest(query.size + 1, later), default=start)
    near = [leases[index] for index, time in enumerate(times) if start <= time <= end]
    unseen = sorted((each for each in near if key(each) > (after or ())), key=key)
    page, last_key = _cut(unseen, query.size, key)
    return page, last_key, len(leases) - len(later) - sum(time_of(each) == start for each in unseen)


def _until(lease: LeaseRecord, now: float) -> float:
    return now if lease.state in ("waiting", "running") else lease.ended_at


def _cut(
    entries: list[_Entry], size: int, key: Callable[[_Entry], SortKey]
) -> tuple[list[_Entry], SortKey | None]:
    return entries[:size], key(entries[size - 1]) if len(entries) > size else None


def _summary(lease: LeaseRecord, before: _LegsBefore, now: float, *, retried: bool) -> Fields:
    acquire, plan, release = lease.acquire, lease.plan, lease.release
    prompt_tokens, cached_tokens = (
        (tokens_in(plan.size, plan), tokens_in(plan.cached, plan)) if plan else (0, 0)
    )
    if release and release.prompt_tokens:
        prompt_tokens, cached_tokens = release.prompt_tokens, release.cached_tokens
    kind, why_ended = ending(lease)
    began_at, until = _began_at(lease, before), _until(lease, now)
    return {
        **legs(lease),
        "request_id": acquire.request_id[:MAX_TEXT_LENGTH],
        "pool": acquire.pool[:MAX_TEXT_LENGTH],
        "model": acquire.model[:MAX_TEXT_LENGTH],
        "tenant": acquire.tenant[:MAX_TEXT_LENGTH],
        "frontend": lease.session.name[:MAX_TEXT_LENGTH],
        "state": lease.state,
        "age_s": now - began_at,
        "waited_s": lease.waited_s(now),
        "replica": lease.replica.url if lease.replica else "",
        "first_token_s": lease.first_token_s or None,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": cached_tokens,
        "outcome": release.outcome.value if release else 0,
        "retried": retried,
        "ran_s": until - lease.wait_ended_at if lease.replica else None,
        "refusal": why_ended[:MAX_TEXT_LENGTH] if lease.state == "refused" else "",
        "key": _key(lease),
        "ending": kind.value,
        "why_ended": why_ended[:MAX_TEXT_LENGTH],
        "status": release.status if release else 0,
        "duration_s": until - began_at,
        "is_prefill": acquire.is_prefill,
        "is_batch": lease.is_batch,
    }


def _key(lease: LeaseRecord) -> str:
    """Names a lease. A prefill lease is numbered right after its request's, and has the same name."""
    number = lease.acquire.lease - lease.acquire.is_prefill
    return xxh3_64_hexdigest(f"{lease.session.id} {number} {lease.arrived_at}".encode())


def _session(session: SessionRecord, waiting: int, batch_waiting: int, now: float) -> Fields:
    return {
        "name": session.name[:MAX_TEXT_LENGTH],
        "zone": session.zone[:MAX_TEXT_LENGTH],
        "is_frontend": session.is_frontend,
        "connected": session.link is not None,
        "expires_in_s": max(0.0, session.expires_at - now),
        "in_flight": len(session.leases) - waiting - batch_waiting,
        "waiting": waiting,
        "batch_waiting": batch_waiting,
    }
