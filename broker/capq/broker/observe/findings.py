"""Says whether slowness is the queue, a replica, a tenant or the cache. docs/inspection.md lists the rules.

It reads only the status, so whatever it says can be checked there.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from statistics import median_low

from capq.broker.core import BOUNDS_S
from capq.v1 import broker_pb2 as pb
from capq.v1 import session_pb2

MAX_FOR_A_SUSPECT = 5
LONG_WAIT_S = 1.0
SLOWER = 3  # times the first-token time of its pool's median replica
NOTICEABLY_SLOWER_S = 0.25
ENOUGH_FIRST_TOKENS = 5
MOST_OF_THE_QUEUE = 2 / 3
USEFUL_CACHE_HITS = 0.2
FALLEN_HITS = 0.5  # of the usual share
ENOUGH_REQUESTS = 10

_LOST = {session_pb2.REPLICA_STATE_DOWN: "down", session_pb2.REPLICA_STATE_EJECTED: "ejected"}


def findings(status: pb.GetStatusResponse) -> list[pb.Finding]:
    pools = status.pools
    if status.standby:  # it probes and discovers, but sees no requests
        return _gravest(each for pool in pools for each in _replicas(pool))
    rate_limited = sum(tenant.recent.refusals for tenant in status.tenants)
    found = [
        *_gravest(each for pool in pools for each in _replicas(pool)),
        *_gravest(each for pool in pools for each in _queue(pool, rate_limited, status.recovering)),
        *_gravest(_tenants(status)),
        *_gravest(each for pool in pools for each in _cache(pool)),
    ]
    return sorted(found, key=lambda each: not each.severe)


def _gravest(found: Iterable[pb.Finding]) -> list[pb.Finding]:
    once = {each.text: each for each in found}  # a replica may be in several pools
    ordered = sorted(once.values(), key=lambda each: not each.severe)
    if len(ordered) <= MAX_FOR_A_SUSPECT:
        return ordered
    shown, rest = ordered[: MAX_FOR_A_SUSPECT - 1], ordered[MAX_FOR_A_SUSPECT - 1 :]
    suspect, severe = rest[0].suspect, rest[0].severe
    noun = pb.Suspect.Name(suspect).removeprefix("SUSPECT_").lower()
    return [*shown, pb.Finding(suspect=suspect, text=f"{len(rest):,} more {noun} findings.", severe=severe)]


def _queue(pool: pb.PoolStatus, rate_limited: int, recovering: bool) -> Iterator[pb.Finding]:
    def finding(text: str, severe: bool = False) -> pb.Finding:
        text = f"Pool {pool.name}{text}"
        return pb.Finding(suspect=pb.SUSPECT_QUEUE, subject=pool.name, text=text, severe=severe)

    recent = pool.recent
    if recent.refusals > rate_limited:  # those are a tenant's doing
        yield finding(f" refused {_lately(recent.refusals, recent)}.", severe=True)
    if pool.longest_wait_s > LONG_WAIT_S:
        why = "The broker has just started." if recovering else _why_they_wait(pool)
        yield finding(f" has {pool.waiting:,} waiting, for up to {pool.longest_wait_s:.1f} s. {why}")
    elif recent.queue_wait_p95_s > LONG_WAIT_S:
        # The estimate may be longer than any request waited. The start of its bucket is certain.
        at_least_s = max(bound for bound in BOUNDS_S if bound < recent.queue_wait_p95_s)
        yield finding(f" had waits of over {at_least_s:g} s (p95) {_span(recent)}.")


def _why_they_wait(pool: pb.PoolStatus) -> str:
    if not pool.capacity:
        return "No replica is up."
    if all(replica.in_flight >= replica.limit for replica in pool.replicas):
        return "Every slot is in use."
    return "Slots are free: they wait for prefill, KV memory or a certain replica."


def _replicas(pool: pb.PoolStatus) -> Iterator[pb.Finding]:
    def finding(subject: str, text: str, severe: bool = False) -> pb.Finding:
        return pb.Finding(suspect=pb.SUSPECT_REPLICA, subject=subject, text=text, severe=severe)

    if pool.discovery_trouble:
        # Then it may be why replicas are lost, and their findings must not crowd it out.
        is_short = not pool.capacity or any(replica.state in _LOST for replica in pool.replicas)
        yield finding(pool.name, f"Discovery for pool {pool.name}: {pool.discovery_trouble}", severe=is_short)
    timed: list[tuple[float, str]] = []
    for replica in pool.replicas:
        url, recent = replica.url, replica.recent
        if state := _LOST.get(replica.state):
            yield finding(url, f"{url} is {state}: {replica.detail}", severe=True)
        elif recent.failures:
            yield finding(url, f"{url} failed {_lately(recent.failures, recent)}.")
        if recent.first_tokens >= ENOUGH_FIRST_TOKENS:
            timed.append((recent.first_token_mean_s, url))
    usual_s = median_low(took_s for took_s, _ in timed) if timed else 0.0
    for took_s, url in sorted(timed, reverse=True):
        if took_s > max(SLOWER * usual_s, usual_s + NOTICEABLY_SLOWER_S):
            yield finding(url, f"{url} takes {took_s:.2f} s to a first token; others take {usual_s:.2f} s.")


def _tenants(status: pb.GetStatusResponse) -> Iterator[pb.Finding]:
    def finding(name: str, text: str) -> pb.Finding:
        text = f"Tenant {name or '(unnamed)'} {text}"
        return pb.Finding(suspect=pb.SUSPECT_TENANT, subject=name, text=text)

    waiting = sum(pool.waiting for pool in status.pools)
    is_contested = len(status.tenants) > 1 and any(pool.longest_wait_s > LONG_WAIT_S for pool in status.pools)
    for tenant in status.tenants:
        if is_contested and tenant.waiting >= MOST_OF_THE_QUEUE * waiting:
            yield finding(tenant.name, f"sent {tenant.waiting:,} of the {waiting:,} that wait.")
    for tenant in sorted(status.tenants, key=lambda each: -each.recent.refusals):
        if refusals := tenant.recent.refusals:
            yield finding(tenant.name, f"was over its limits with {_lately(refusals, tenant.recent)}.")


def _cache(pool: pb.PoolStatus) -> Iterator[pb.Finding]:
    recent = pool.recent
    if recent.requests < ENOUGH_REQUESTS or not recent.HasField("cache_hits"):
        return
    prompt_tokens = sum(replica.prompt_tokens for replica in pool.replicas)
    usual = sum(replica.cached_tokens for replica in pool.replicas) / prompt_tokens
    if usual >= USEFUL_CACHE_HITS and recent.cache_hits < FALLEN_HITS * usual:
        text = f"Cache hits in pool {pool.name} fell to {recent.cache_hits:.0%}, from a usual {usual:.0%}."
        yield pb.Finding(suspect=pb.SUSPECT_CACHE, subject=pool.name, text=text)


def _lately(requests: int, recent: pb.Activity) -> str:
    return f"{requests:,} request{'s' * (requests != 1)} {_span(recent)}"


def _span(recent: pb.Activity) -> str:
    """The span grows and shrinks by a sample, which would make the sentence flicker."""
    return f"in the last {max(10, round(recent.span_s, -1)):.0f} s"
