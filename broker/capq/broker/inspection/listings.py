"""Requests and frontends, page by page.

A page's token is the sort key of its last entry. Keys never change, so whatever stays in a list is
shown exactly once, and the broker keeps nothing between pages.
"""

from __future__ import annotations

import heapq
import json
import math
import operator
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from capq.broker.core.broker import Broker
from capq.broker.core.ledger import Lease, Session
from capq.broker.inspection.explain import outcome_of, tokens_in
from capq.protocol.messages import Outcome
from capq.v1 import broker_pb2 as pb

USUAL_PAGE = 100
LARGEST_PAGE = 1000
LONGEST_TEXT = 256

_Entry = TypeVar("_Entry")
_Key = tuple[Any, ...]

_OPEN = ("waiting", "running")
_lease_key = operator.attrgetter("arrived_at", "session.id", "acquire.lease")
_session_key = operator.attrgetter("name", "id")


class PagingError(ValueError):
    pass


class Paging(NamedTuple):
    size: int
    token: str

    def after(self, *kinds: type) -> _Key | None:
        if not self.token:
            return None
        try:
            key = tuple(json.loads(urlsafe_b64decode(self.token)))
        except (ValueError, TypeError, RecursionError):
            key = ()
        if tuple(map(type, key)) != kinds:
            raise PagingError("page_token must be the next_page_token of an answer to the same call")
        return key

    def cut(self, entries: Sequence[_Entry], key: Callable[[_Entry], _Key]) -> tuple[Sequence[_Entry], str]:
        """The first page of sorted entries, and a token if any are left."""
        page = entries[: self.size]
        if len(entries) <= self.size:
            return page, ""
        return page, urlsafe_b64encode(json.dumps(key(page[-1])).encode()).decode()


def paging(size: int, token: str) -> Paging:
    return Paging(min(size or USUAL_PAGE, LARGEST_PAGE), token)


def waiters(core: Broker) -> list[Lease]:
    return list(chain.from_iterable(pool.waiting for pool in core.fleet.pools.values()))


def holders(core: Broker) -> list[Lease]:
    """By replica, since a lease may have been declared for a pool that is gone."""
    return list(chain.from_iterable(replica.leases for replica in core.fleet.replicas.values()))


def ended(core: Broker) -> list[Lease]:
    return [lease for lease in reversed(core.dispatcher.recent) if lease.state not in _OPEN]


def attempts_before(core: Broker) -> dict[Lease, Lease]:
    """For each recent retry, the attempt before it. Callers may reuse an id, so that alone does not tell."""
    before: dict[Lease, Lease] = {}
    unmatched: dict[tuple[Session, str], Lease] = {}
    for lease in reversed(core.dispatcher.recent):
        if unmatched or lease.acquire.is_retry:
            key = lease.session, lease.acquire.request_id
            if key in unmatched and lease.release and lease.release.outcome is not Outcome.SERVED:
                before[unmatched.pop(key)] = lease
            if lease.acquire.is_retry:
                unmatched[key] = lease
    return before


def matching(core: Broker, leases: list[Lease], wanted: pb.RequestFilter) -> list[Lease]:
    if url := wanted.replica:
        replica = core.fleet.find(url)
        url = replica.url if replica else url  # one that was removed still has recent requests
        leases = [lease for lease in leases if lease.replica and lease.replica.url == url]
    if pool := wanted.pool:
        leases = [lease for lease in leases if lease.acquire.pool == pool]
    if tenant := wanted.tenant:
        leases = [lease for lease in leases if lease.acquire.tenant == tenant]
    return leases


def page_of_leases(leases: list[Lease], paging: Paging, *, newest_first: bool) -> tuple[Sequence[Lease], str]:
    """Each lease is read once, for its time, and that narrows the list: the cost is in cache misses."""
    after, sign = paging.after(float, str, int), -1 if newest_first else 1
    times = [sign * lease.arrived_at for lease in leases]
    start = sign * after[0] if after else -math.inf
    end = max(heapq.nsmallest(paging.size + 1, [time for time in times if time > start]), default=start)
    near = [leases[index] for index, time in enumerate(times) if start <= time <= end]
    if after:
        is_past = operator.lt if newest_first else operator.gt
        near = [lease for lease in near if is_past(_lease_key(lease), after)]
    return paging.cut(sorted(near, key=_lease_key, reverse=newest_first), _lease_key)


def summary(lease: Lease, now: float, *, retried: bool) -> pb.RequestSummary:
    acquire, plan, release = lease.acquire, lease.plan, lease.release
    if release and release.prompt_tokens:
        prompt_tokens, cached_tokens = release.prompt_tokens, release.cached_tokens
    elif plan and lease.pool:
        prompt_tokens = tokens_in(plan.size, lease.pool.estimates)
        cached_tokens = tokens_in(plan.cached, lease.pool.estimates)
    else:
        prompt_tokens = cached_tokens = 0
    return pb.RequestSummary(
        request_id=acquire.request_id[:LONGEST_TEXT],
        pool=acquire.pool[:LONGEST_TEXT],
        model=acquire.model[:LONGEST_TEXT],
        tenant=acquire.tenant[:LONGEST_TEXT],
        frontend=lease.session.name[:LONGEST_TEXT],
        state=lease.state,
        age_s=now - lease.arrived_at,
        waited_s=(now if lease.state == "waiting" else lease.wait_ended_at) - lease.arrived_at,
        replica=lease.replica.url if lease.replica else "",
        first_token_s=lease.first_token_s or None,
        prompt_tokens=prompt_tokens,
        cached_tokens=cached_tokens,
        outcome=outcome_of(lease),
        retried=retried,
        ran_s=(lease.ended_at or now) - lease.wait_ended_at if lease.replica else None,
        refusal=lease.refusal[:LONGEST_TEXT],
    )


def page_of_sessions(core: Broker, paging: Paging) -> tuple[Sequence[Session], str]:
    after = paging.after(str, str) or ()
    later = (session for session in core.sessions.values() if _session_key(session) > after)
    return paging.cut(heapq.nsmallest(paging.size + 1, later, key=_session_key), _session_key)


def frontends(core: Broker, sessions: Sequence[Session], now: float) -> Iterator[pb.FrontendStatus]:
    waiting = Counter(map(operator.attrgetter("session"), waiters(core)))
    for session in sessions:
        yield pb.FrontendStatus(
            name=session.name[:LONGEST_TEXT],
            zone=session.zone[:LONGEST_TEXT],
            is_frontend=session.is_frontend,
            connected=session.link is not None,
            expires_in_s=max(0.0, session.expires_at - now),
            in_flight=len(session.leases) - waiting[session],
            waiting=waiting[session],
        )
