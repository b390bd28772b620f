"""Says what looks wrong in each pool, and what to do about it.

It reads only the status, so whatever it says can be checked there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from enum import IntEnum, auto
from typing import NamedTuple

from capq.broker.core import BOUNDS_S
from capq.broker.observe.budget_findings import advice_for_reservations, budget_findings
from capq.broker.observe.crowding import crowding
from capq.broker.observe.device_findings import (
    SLEEPLESS_ADVICE,
    SWAPPING_ADVICE,
    has_woken,
    long_turn_wait_s,
    sleepless,
    waits_for_swaps,
)
from capq.broker.observe.store_findings import store_findings
from capq.engines import PROVIDER
from capq.protocol.enums import ReplicaState
from capq.protocol.messages import DECODE, LOST_STATES, PREFILL
from capq.v1 import broker_pb2 as pb

MAX_FOR_A_SUSPECT = 5
LONG_WAIT_S = 1.0
MUCH_OF_A_POOL = 0.25  # The loss of this part of its replicas explains a queue.
USEFUL_CACHE_HITS = 0.2
FALLEN_HITS = 0.5  # This is a part of the usual share.
ENOUGH_REQUESTS = 10
RECONNECT_S = 5.0  # Frontends find a new broker within this time.

_UP: int = ReplicaState.UP
_SEE_PROVIDER = "See to the account with that provider: its credit, its key and its rates."
_DRAIN = "Restart it, or take it out with `capq replica drain {}`."
_MOVE = "Restart it, or move its requests with `capq replica drain --move {}`."
_RECOVERED = "Nothing waits now. If this comes back, see whether a burst or a lost replica causes it."


class _Kind(IntEnum):
    """What is found, with each cause before its symptoms."""

    DISCOVERY = auto()
    SLEEPLESS_REPLICA = auto()
    NO_REPLICA = auto()
    LOST_REPLICA = auto()
    LAGGING_REPLICA = auto()
    CROWDING_TENANT = auto()
    OUTGROWN_CACHE = auto()
    FALLEN_CACHE = auto()
    QUEUE = auto()
    FAILING_REPLICA = auto()
    LIMITED_TENANT = auto()


_SUSPECTS = {
    _Kind.CROWDING_TENANT: pb.SUSPECT_TENANT,
    _Kind.LIMITED_TENANT: pb.SUSPECT_TENANT,
    _Kind.OUTGROWN_CACHE: pb.SUSPECT_CACHE,
    _Kind.FALLEN_CACHE: pb.SUSPECT_CACHE,
    _Kind.QUEUE: pb.SUSPECT_QUEUE,
}


class _Found(NamedTuple):
    kind: _Kind
    subject: str
    text: str
    advice: str
    is_severe: bool = False


def findings(status: pb.GetStatusResponse, *, has_rivals: bool) -> list[pb.Finding]:
    """Lists what looks wrong, the most urgent first. A tenant is blamed for a queue only if it has rivals."""
    ranked: dict[str, tuple[bool, _Kind, pb.Finding]] = {}  # By text, since pools may share a replica.
    for pool in status.pools:
        found = [*_availability(pool), *(each for replica in pool.replicas for each in _replica(replica))]
        if not status.standby:  # It probes and discovers, but sees no requests.
            found += _requests(pool, has_rivals=has_rivals and not status.recovering)
        last_severe = max((each.kind for each in found if each.is_severe), default=0)
        for kind, subject, text, advice, is_severe in found:
            suspect = _SUSPECTS.get(kind, pb.SUSPECT_REPLICA)
            finding = pb.Finding(
                suspect=suspect, subject=subject, text=text, severe=is_severe, pool=pool.name, advice=advice
            )
            is_minor = kind > last_severe  # A cause is as urgent as its symptom.
            ranked.setdefault(text, (is_minor, kind, finding))
    ordered = [finding for *_, finding in sorted(ranked.values(), key=lambda each: each[:2])]
    return [*_frontends(status), *store_findings(status), *_cut([*ordered, *budget_findings(status)])]


def unchecked(status: pb.GetStatusResponse, *, has_tenants: bool) -> list[pb.Suspect.ValueType]:
    """Lists the suspects that have no finding only because there is nothing to judge them by."""
    sees_requests = not (status.standby or status.recovering or any(_frontends(status)))
    is_checked = {
        pb.SUSPECT_QUEUE: sees_requests,
        pb.SUSPECT_REPLICA: any(each.state == _UP for pool in status.pools for each in pool.replicas),
        pb.SUSPECT_TENANT: sees_requests and has_tenants,
        pb.SUSPECT_CACHE: sees_requests and any(map(_has_telling_hits, status.pools)),
    }
    found = {each.suspect for each in status.findings}
    return [suspect for suspect, checked in is_checked.items() if not (checked or suspect in found)]


def _cut(ordered: list[pb.Finding]) -> Iterator[pb.Finding]:
    """Keeps the first few for each suspect, and counts the rest."""
    totals, shown = Counter(each.suspect for each in ordered), Counter[int]()
    for index, finding in enumerate(ordered):
        suspect = finding.suspect
        shown[suspect] += 1
        if shown[suspect] < MAX_FOR_A_SUSPECT or totals[suspect] == MAX_FOR_A_SUSPECT:
            yield finding
        elif shown[suspect] == MAX_FOR_A_SUSPECT:
            rest = [each for each in ordered[index:] if each.suspect == suspect]
            noun = pb.Suspect.Name(suspect).removeprefix("SUSPECT_").lower()
            text = f"{len(rest):,} more {noun} findings."
            yield pb.Finding(suspect=suspect, text=text, severe=any(each.severe for each in rest))


def _frontends(status: pb.GetStatusResponse) -> Iterator[pb.Finding]:
    advice = "Check that the frontends run, and that they can reach this broker."
    is_settled = status.recent.span_s > RECONNECT_S and not (status.standby or status.recovering)
    if status.HasField("frontends") and not status.frontends:
        text = "No frontend is connected any more, so the broker sees no HTTP requests."
        yield pb.Finding(suspect=pb.SUSPECT_FRONTEND, text=text, advice=advice, severe=True)
    elif is_settled and not (status.sessions or any(pool.grants or pool.waiting for pool in status.pools)):
        # A new broker cannot know whether the one before it had frontends.
        text = "No frontend is connected, and no client has asked this broker for a slot."
        yield pb.Finding(suspect=pb.SUSPECT_FRONTEND, text=text, advice=advice)


def _availability(pool: pb.PoolStatus) -> Iterator[_Found]:
    states = Counter(ReplicaState(each.state) for each in pool.replicas)
    if pool.discovery_trouble:
        text = f"Discovery for pool {pool.name}: {pool.discovery_trouble}"
        is_short = not states[ReplicaState.UP] or any(each in LOST_STATES for each in states)
        yield _Found(_Kind.DISCOVERY, pool.name, text, "Check its source of replicas.", is_short)
    roles = {each.role for each in pool.replicas}
    roles_up = {each.role for each in pool.replicas if each.state == _UP}
    refused = pool.recent.no_replica_refusals
    is_asked = refused or pool.longest_wait_s > LONG_WAIT_S
    is_expected = states[ReplicaState.STARTING] or (pool.waits_when_down and not states)
    advice = "Bring one back, or add one with `capq replica add URL`."
    if not roles_up and (is_asked or not is_expected):
        counts = ", ".join(f"{count:,} {state.name.lower()}" for state, count in states.items())
        text = f"Pool {pool.name} has no replica" + (f" up: {counts}." if states else ".")
        if states[ReplicaState.DRAINED] or states[ReplicaState.DRAINING]:
            advice = "Undrain the pool, or one of its replicas."
        elif lost := [each for each in pool.replicas if each.state in LOST_STATES and each.detail]:
            advice = f"Start with {lost[0].url}: {lost[0].detail}."
        yield _Found(_Kind.NO_REPLICA, pool.name, text, advice, is_severe=True)
    elif (missing := (roles - roles_up) & {PREFILL, DECODE}) and not is_expected:
        text = f"Pool {pool.name} has no {missing.pop()} replica up."
        yield _Found(_Kind.NO_REPLICA, pool.name, text, advice, is_severe=True)
    elif refused:
        text = f"Pool {pool.name} had no replica up that could serve {_lately(refused, pool.recent)}."
        yield _Found(
            _Kind.QUEUE, pool.name, text, "Explain one of them, to see what it needed.", is_severe=True
        )


def _replica(replica: pb.ReplicaStatus) -> Iterator[_Found]:
    url, lag, recent = replica.url, replica.lag, replica.recent
    name = f"{replica.role.capitalize()} replica {url}" if replica.role else url
    is_provider = replica.engine == PROVIDER.name
    advice = _SEE_PROVIDER if is_provider else "Read its log, and restart it if need be."
    if text := sleepless(replica):
        yield _Found(_Kind.SLEEPLESS_REPLICA, url, text, SLEEPLESS_ADVICE)
    if replica.state in LOST_STATES:
        text = f"{name} is {ReplicaState(replica.state).name.lower()}: {replica.detail}"
        yield _Found(_Kind.LOST_REPLICA, url, text, advice, is_severe=True)
    elif replica.stalled:
        text = f"{name} has stalled in part: {replica.detail}."
        yield _Found(_Kind.LOST_REPLICA, url, text, advice, is_severe=True)
    elif replica.ejected_models:
        text = f"{name} gets no requests for {', '.join(replica.ejected_models)}, since those failed there."
        yield _Found(_Kind.LOST_REPLICA, url, text, "Read its log, and load the model again.")
    elif recent.failures:
        text = f"{name} failed {_lately(recent.failures, recent)}."
        yield _Found(_Kind.FAILING_REPLICA, url, text, advice if is_provider else "Read its log.")
    if lag.requests:
        # Without streams or peers to go by, silence may be only a long answer.
        is_hung = lag.unanswered == lag.requests and (lag.streams or lag.usual_s > 0)
        advice = (_DRAIN if replica.state == _UP and not lag.stopped else _MOVE).format(url)
        yield _Found(_Kind.LAGGING_REPLICA, url, f"{name} {_lateness(lag)}.", advice, is_hung)


def _lateness(lag: pb.Lag) -> str:
    what = "no first token" if lag.streams else "no answer"
    if lag.per_token:
        times = f"{lag.took_s * 1000:,.0f} ms or more a token; others take {lag.usual_s * 1000:,.0f} ms"
        return f"takes {times}, so it gets less work"
    if lag.stopped:
        return f"stopped in the middle of {_count(lag.requests)}, and has sent no more for {lag.took_s:.0f} s"
    if lag.given_up and lag.unanswered == lag.requests:
        return f"has given {what} to {_count(lag.requests)} in {lag.took_s:.0f} s; {lag.given_up:,} gave up"
    if not lag.usual_s:
        return f"has sent nothing for {lag.took_s:.0f} s, with {_count(lag.requests)} open"
    if lag.unanswered == lag.requests:
        own = f"has given {what} to {_count(lag.requests)} in {lag.took_s:.0f} s"
    else:
        at_least = "at least " * bool(lag.unanswered)
        own = f"takes {at_least}{lag.took_s:.1f} s to {'a first token' if lag.streams else 'answer'}"
    return f"{own}; others take {lag.usual_s:.2f} s"


def _requests(pool: pb.PoolStatus, *, has_rivals: bool) -> Iterator[_Found]:
    ailing = sum(each.state in LOST_STATES or each.HasField("lag") for each in pool.replicas)
    is_swapping = waits_for_swaps(pool, LONG_WAIT_S)
    long_wait_s = long_turn_wait_s(pool) if is_swapping else LONG_WAIT_S
    is_queueing = pool.longest_wait_s > long_wait_s or pool.recent.queue_refusals
    is_provider = any(each.engine == PROVIDER.name for each in pool.replicas)
    reservations = advice_for_reservations(pool)
    # Those who wait for a budget or a swap are in nobody's way.
    crowd = crowding(pool) if has_rivals and is_queueing and not (reservations or is_swapping) else None
    if crowd:
        text = f"Tenant {_tenant(crowd.tenant)} {crowd.behaviour}."
        yield _Found(_Kind.CROWDING_TENANT, crowd.tenant, text, crowd.advice)
    if not any(each.state == _UP for each in pool.replicas) or ailing >= MUCH_OF_A_POOL * len(pool.replicas):
        advice = _SEE_PROVIDER if is_provider else "See to its replicas first."
    elif reservations:
        advice = reservations
    elif is_swapping:
        advice = SWAPPING_ADVICE
    elif crowd:
        remedy = "see to the account with that provider" if is_provider else "add replicas"
        advice = f"See to tenant {_tenant(crowd.tenant)} first, or {remedy}."
    elif not (pool.waiting or ailing) and pool.in_flight < pool.capacity:
        advice = _RECOVERED
    elif is_provider:
        advice = f"{_SEE_PROVIDER} If those allow more, raise its `capacity`."
    else:
        advice = "See to its replicas first. " * bool(ailing) + _how_to_grow(pool)
    yield from _queue(pool, advice, long_wait_s)
    yield from _outgrown(pool, advice) if pool.in_line else _cache(pool)
    for tenant in sorted(pool.tenants, key=lambda each: -each.recent.refusals):
        if refusals := tenant.recent.refusals:
            text = f"Tenant {_tenant(tenant.name)} was over its limits in pool {pool.name}"
            text += f" with {_lately(refusals, tenant.recent)}."
            yield _Found(_Kind.LIMITED_TENANT, tenant.name, text, "Raise its limits, or have it slow down.")


def _how_to_grow(pool: pb.PoolStatus) -> str:
    if any(each.turn.phase == "asleep" for each in pool.replicas):
        return "Add devices if this goes on, so that more of its replicas can be awake."
    up = [each for each in pool.replicas if each.state == _UP]
    if (theirs := sum(each.in_flight for each in up) - pool.in_flight) > pool.in_flight:
        return f"Other pools hold {theirs:,} slots of its replicas. Give it replicas of its own."
    full = {each.role for each in up} - {each.role for each in up if each.in_flight < each.limit}
    if len(full) == 1 and (role := full.pop()):
        return f"Add {role} replicas."
    # That is a mean over time. Past this, it tells of a flood that is over.
    most = 2 * len(up) * (1 + pool.waiting / max(1, pool.in_flight) + pool.cache_shortfall)
    if len(up) < pool.wanted_replicas <= most:
        return f"Add replicas: its load calls for {pool.wanted_replicas:,}."
    return "Add replicas if this goes on."


def _queue(pool: pb.PoolStatus, advice: str, long_wait_s: float) -> Iterator[_Found]:
    recent = pool.recent
    if refused := recent.queue_refusals:
        text = f"Pool {pool.name} refused {_lately(refused, recent)}, as its queue was full or too slow."
        yield _Found(_Kind.QUEUE, pool.name, text, advice, is_severe=True)
    if pool.longest_wait_s > long_wait_s:
        oldest = f"The oldest has waited {pool.longest_wait_s:.1f} s: {pool.why_waiting}."
        yield _Found(
            _Kind.QUEUE, pool.name, f"Pool {pool.name} has {pool.waiting:,} waiting. {oldest}", advice
        )
    elif recent.queue_wait_p95_s > long_wait_s:
        # The estimate may be longer than any request waited. The start of its bucket is certain.
        at_least_s = max(bound for bound in BOUNDS_S if bound < recent.queue_wait_p95_s)
        text = f"Pool {pool.name} had waits of over {at_least_s:g} s (p95) {_span(recent)}."
        yield _Found(_Kind.QUEUE, pool.name, text, advice)


def _outgrown(pool: pb.PoolStatus, advice: str) -> Iterator[_Found]:
    shortfall = max(pool.cache_shortfall, 0.01)
    text = f"Conversations in pool {pool.name} have outgrown its caches by {shortfall:.0%}"
    text += f", and {pool.in_line:,} {'waits' if pool.in_line == 1 else 'wait'} in line for a place."
    yield _Found(_Kind.OUTGROWN_CACHE, pool.name, text, f"{advice} A cache in host memory helps too.")


def _has_telling_hits(pool: pb.PoolStatus) -> bool:
    recent = pool.recent
    if recent.requests < ENOUGH_REQUESTS or not recent.HasField("cache_hits"):
        return False
    if pool.batch_in_flight or pool.batch_waiting:  # The engines count its prompts with the others'.
        return False
    return not has_woken(pool, 2 * recent.span_s)  # A replica wakes with an empty cache.


def _cache(pool: pb.PoolStatus) -> Iterator[_Found]:
    if not _has_telling_hits(pool):
        return
    recent = pool.recent
    prompt_tokens = sum(replica.prompt_tokens for replica in pool.replicas)
    usual = sum(replica.cached_tokens for replica in pool.replicas) / prompt_tokens
    if usual >= USEFUL_CACHE_HITS and recent.cache_hits < FALLEN_HITS * usual:
        text = f"Cache hits in pool {pool.name} fell to {recent.cache_hits:.0%}, from a usual {usual:.0%}."
        advice = "Look for restarted replicas, or a prompt whose beginning has changed."
        yield _Found(_Kind.FALLEN_CACHE, pool.name, text, advice)


def _tenant(name: str) -> str:
    return name or "(unnamed)"


def _count(requests: int) -> str:
    return f"{requests:,} request{'s' * (requests != 1)}"


def _lately(requests: int, recent: pb.Activity) -> str:
    return f"{_count(requests)} {_span(recent)}"


def _span(recent: pb.Activity) -> str:
    """Rounds the span, since it grows and shrinks by a sample, which would make a sentence flicker."""
    return f"in the last {max(10, round(recent.span_s, -1)):.0f} s"
