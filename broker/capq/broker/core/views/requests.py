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

from capq.broker.core.dispatcher import Dispatcher
from capq.broker.core.fleet.registry import Fleet
from capq.broker.core.ledger import Lease, Session
from capq.broker.core.sessions import Sessions
from capq.broker.core.views.explain import Fields, explanation, legs, tokens_in
from capq.protocol.messages import Outcome

MAX_TEXT_LENGTH = 256

SortKey = tuple[Any, ...]

_Entry = TypeVar("_Entry")
_lease_key = operator.attrgetter("arrived_at", "session.id", "acquire.lease")
_session_key = operator.attrgetter("name", "id")


class Listing(Enum):
    WAITING = auto()
    RUNNING = auto()
    ENDED = auto()  # The newest first.


class RequestQuery(NamedTuple):
    listing: Listing
    size: int
    after: SortKey | None
    pool: str = ""
    tenant: str = ""
    replica: str = ""


class Page(NamedTuple):
    entries: list[Fields]
    last_key: SortKey | None  # None if no entry is left.
    total: int


class RequestViews:
    """Lists and explains leases, and lists the sessions that hold them."""

    def __init__(self, fleet: Fleet, dispatcher: Dispatcher, sessions: Sessions) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._sessions = sessions

    def has_unary_lease(self, lease_id: str) -> bool:
        return lease_id in self._sessions.unary

    def page(self, query: RequestQuery, now: float) -> Page:
        leases = self._matching(self._leases(query.listing), query)
        page, last_key = _cut(_next_leases(leases, query), query.size, _lease_key)
        retried = set(self._legs_before().values() if query.listing is Listing.ENDED else ())
        return Page([_summary(lease, now, retried=lease in retried) for lease in page], last_key, len(leases))

    def explain(self, request_id: str, now: float) -> Fields | None:
        """Explains the latest leg of an open or recent request."""
        leases = chain(
            self._leases(Listing.WAITING), self._leases(Listing.RUNNING), reversed(self._dispatcher.recent)
        )
        named = (each for each in leases if each.acquire.request_id == request_id)
        if not (lease := next((each for each in named if not each.acquire.is_prefill), None)):
            return None
        queue = self._dispatcher.queues.get(lease.pool) if lease.pool else None
        fields = explanation(lease, queue, now, recovering=not self._dispatcher.granting)
        before, earlier = self._legs_before(), fields.setdefault("earlier_attempts", [])
        while lease in before:
            lease = before[lease]
            earlier.insert(0, _summary(lease, now, retried=True))
        return fields

    def sessions(self, size: int, after: SortKey | None, now: float) -> Page:
        sessions = self._sessions.streaming.values()
        later = heapq.nsmallest(
            size + 1, (s for s in sessions if _session_key(s) > (after or ())), key=_session_key
        )
        page, last_key = _cut(later, size, _session_key)
        waiting = Counter(map(operator.attrgetter("session"), self._leases(Listing.WAITING)))
        return Page([_session(each, waiting[each], now) for each in page], last_key, len(sessions))

    def _leases(self, listing: Listing) -> list[Any]:
        if listing is Listing.WAITING:
            return list(chain.from_iterable(queue.waiting for queue in self._dispatcher.queues.values()))
        if listing is Listing.RUNNING:  # These go by replica, since a lease's pool may be gone.
            return list(chain.from_iterable(replica.leases for replica in self._fleet.replicas.values()))
        return [lease for lease in self._dispatcher.recent if lease.state not in ("waiting", "running")]

    def _matching(self, leases: list[Lease], query: RequestQuery) -> list[Lease]:
        if url := query.replica:
            replica = self._fleet.find(url)
            url = replica.url if replica else url  # One that was removed still has recent requests.
            leases = [lease for lease in leases if lease.replica and lease.replica.url == url]
        if query.pool:
            leases = [lease for lease in leases if lease.acquire.pool == query.pool]
        if query.tenant:
            leases = [lease for lease in leases if lease.acquire.tenant == query.tenant]
        return leases

    def _legs_before(self) -> dict[Lease, Lease]:
        """Finds the leg before each recent retry. Callers may reuse an id, so that alone does not tell."""
        before: dict[Lease, Lease] = {}
        unmatched: dict[tuple[Session, str], Lease] = {}
        for lease in reversed(self._dispatcher.recent):
            if unmatched or lease.acquire.is_retry:
                key = lease.session, lease.acquire.request_id
                if key in unmatched and lease.release and lease.release.outcome is not Outcome.SERVED:
                    before[unmatched.pop(key)] = lease
                if lease.acquire.is_retry:
                    unmatched[key] = lease
        return before


def _next_leases(leases: list[Lease], query: RequestQuery) -> list[Lease]:
    """Sorts those that are near the page. Each lease is read once, since the cost is in cache misses."""
    newest_first, after = query.listing is Listing.ENDED, query.after
    sign = -1 if newest_first else 1
    times = [sign * lease.arrived_at for lease in leases]
    start = sign * after[0] if after else -math.inf
    end = max(heapq.nsmallest(query.size + 1, [time for time in times if time > start]), default=start)
    near = [leases[index] for index, time in enumerate(times) if start <= time <= end]
    if after:
        is_past = operator.lt if newest_first else operator.gt
        near = [lease for lease in near if is_past(_lease_key(lease), after)]
    return sorted(near, key=_lease_key, reverse=newest_first)


def _cut(
    entries: list[_Entry], size: int, key: Callable[[_Entry], SortKey]
) -> tuple[list[_Entry], SortKey | None]:
    return entries[:size], key(entries[size - 1]) if len(entries) > size else None


def _summary(lease: Lease, now: float, *, retried: bool) -> Fields:
    acquire, plan, release = lease.acquire, lease.plan, lease.release
    prompt_tokens, cached_tokens = (
        (tokens_in(plan.size, plan), tokens_in(plan.cached, plan)) if plan else (0, 0)
    )
    if release and release.prompt_tokens:
        prompt_tokens, cached_tokens = release.prompt_tokens, release.cached_tokens
    return {
        **legs(lease),
        "request_id": acquire.request_id[:MAX_TEXT_LENGTH],
        "pool": acquire.pool[:MAX_TEXT_LENGTH],
        "model": acquire.model[:MAX_TEXT_LENGTH],
        "tenant": acquire.tenant[:MAX_TEXT_LENGTH],
        "frontend": lease.session.name[:MAX_TEXT_LENGTH],
        "state": lease.state,
        "age_s": now - lease.arrived_at,
        "waited_s": lease.waited_s(now),
        "replica": lease.replica.url if lease.replica else "",
        "first_token_s": lease.first_token_s or None,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": cached_tokens,
        "outcome": release.outcome.value if release else 0,
        "retried": retried,
        "ran_s": (lease.ended_at or now) - lease.wait_ended_at if lease.replica else None,
        "refusal": lease.refusal[:MAX_TEXT_LENGTH],
    }


def _session(session: Session, waiting: int, now: float) -> Fields:
    return {
        "name": session.name[:MAX_TEXT_LENGTH],
        "zone": session.zone[:MAX_TEXT_LENGTH],
        "is_frontend": session.is_frontend,
        "connected": session.link is not None,
        "expires_in_s": max(0.0, session.expires_at - now),
        "in_flight": len(session.leases) - waiting,
        "waiting": waiting,
    }
