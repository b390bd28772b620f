"""What happened between two readings of the core's counters."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from operator import sub

from msgspec import Struct

from capq.broker.core import BOUNDS_S, FleetView, PoolView, ReplicaView, TenantView
from capq.v1 import broker_pb2 as pb


class ActivityCounts(Struct, gc=False):
    """Counts of one pool, replica or tenant. Only pools have buckets, since replicas may be thousands."""

    requests: int = 0
    refusals: int = 0
    failures: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    first_tokens: int = 0
    first_token_sum_s: float = 0.0
    queue_wait_sum_s: float = 0.0
    first_token_buckets: tuple[int, ...] = ()
    queue_wait_buckets: tuple[int, ...] = ()
    queue_refusals: int = 0
    no_replica_refusals: int = 0

    def since(self, old: ActivityCounts) -> ActivityCounts:
        return ActivityCounts(
            self.requests - old.requests,
            self.refusals - old.refusals,
            self.failures - old.failures,
            self.prompt_tokens - old.prompt_tokens,
            self.cached_tokens - old.cached_tokens,
            self.first_tokens - old.first_tokens,
            self.first_token_sum_s - old.first_token_sum_s,
            self.queue_wait_sum_s - old.queue_wait_sum_s,
            tuple(map(sub, self.first_token_buckets, old.first_token_buckets)),
            tuple(map(sub, self.queue_wait_buckets, old.queue_wait_buckets)),
            self.queue_refusals - old.queue_refusals,
            self.no_replica_refusals - old.no_replica_refusals,
        )

    def count_replicas(self, replicas: Iterable[ActivityCounts]) -> None:
        """Adds what the core counts only for replicas. Those come and go, so it sums their changes."""
        for replica in replicas:
            self.failures += replica.failures
            self.prompt_tokens += replica.prompt_tokens
            self.cached_tokens += replica.cached_tokens

    def describe(self, activity: pb.Activity, span_s: float) -> None:
        activity.span_s = span_s
        activity.requests, activity.refusals, activity.failures = self.requests, self.refusals, self.failures
        if self.refusals:
            activity.queue_refusals = self.queue_refusals
            activity.no_replica_refusals = self.no_replica_refusals
        if self.prompt_tokens:
            activity.cache_hits = min(1.0, self.cached_tokens / self.prompt_tokens)
        if self.first_tokens:
            activity.first_tokens = self.first_tokens
            activity.first_token_mean_s = self.first_token_sum_s / self.first_tokens
            if self.first_token_buckets:
                activity.first_token_p95_s = quantile(self.first_token_buckets, 0.95)
        if waits := sum(self.queue_wait_buckets):
            activity.queue_wait_mean_s = self.queue_wait_sum_s / waits
            activity.queue_wait_p95_s = quantile(self.queue_wait_buckets, 0.95)


class FleetReading:
    """Every counter of the fleet at one moment."""

    def __init__(self, fleet: FleetView) -> None:
        self.at = fleet.at
        self.totals: dict[Hashable, ActivityCounts] = {
            **{replica.identity: _of_replica(replica) for replica in fleet.replicas},
            **{pool.identity: _of_pool(pool) for pool in fleet.pools},
            **{tenant.identity: _of_tenant(tenant) for tenant in fleet.tenants},
            **{tenant.identity: _of_tenant(tenant) for pool in fleet.pools for tenant in pool.tenants},
        }


def changes_since(old: FleetReading, new: FleetReading, fleet: FleetView) -> dict[Hashable, ActivityCounts]:
    """Gives what each pool, replica and tenant did between two readings, by its identity."""
    changes = {
        identity: total.since(old.totals.get(identity, _NOTHING)) for identity, total in new.totals.items()
    }
    for pool in fleet.pools:
        changes[pool.identity].count_replicas(changes[replica.identity] for replica in pool.replicas)
    return changes


_NO_BUCKETS = (0,) * (len(BOUNDS_S) + 1)
_NOTHING = ActivityCounts(first_token_buckets=_NO_BUCKETS, queue_wait_buckets=_NO_BUCKETS)


def of_fleet(changes: dict[Hashable, ActivityCounts], fleet: FleetView) -> ActivityCounts:
    """Sums the changes. A replica that is in two pools counts once."""
    pools = [changes[pool.identity] for pool in fleet.pools]
    total = ActivityCounts(
        requests=sum(pool.requests for pool in pools),
        refusals=sum(pool.refusals for pool in pools),
        queue_refusals=sum(pool.queue_refusals for pool in pools),
        no_replica_refusals=sum(pool.no_replica_refusals for pool in pools),
        first_tokens=sum(pool.first_tokens for pool in pools),
        first_token_sum_s=sum(pool.first_token_sum_s for pool in pools),
        queue_wait_sum_s=sum(pool.queue_wait_sum_s for pool in pools),
        first_token_buckets=_summed(pool.first_token_buckets for pool in pools),
        queue_wait_buckets=_summed(pool.queue_wait_buckets for pool in pools),
    )
    total.count_replicas(changes[replica.identity] for replica in fleet.replicas)
    return total


def quantile(buckets: Sequence[int], share: float) -> float:
    """Estimates a quantile as Prometheus does: by interpolation in a bucket, and at most the last bound."""
    wanted, lower = share * sum(buckets), 0.0
    for upper, count in zip(BOUNDS_S, buckets, strict=False):
        if count >= wanted > 0:
            return lower + (upper - lower) * wanted / count
        wanted, lower = wanted - count, upper
    return lower


def _summed(buckets: Iterable[tuple[int, ...]]) -> tuple[int, ...]:
    return tuple(map(sum, zip(*buckets, strict=True)))


def _of_replica(replica: ReplicaView) -> ActivityCounts:
    return ActivityCounts(
        failures=replica.failures,
        prompt_tokens=replica.prompt_tokens if replica.cache_source else 0,
        cached_tokens=replica.cached_tokens,
        first_tokens=replica.first_tokens,
        first_token_sum_s=replica.first_token_sum_s,
    )


def _of_pool(pool: PoolView) -> ActivityCounts:
    return ActivityCounts(
        requests=pool.grants,
        refusals=pool.refusals,
        queue_refusals=pool.queue_refusals,
        no_replica_refusals=pool.no_replica_refusals,
        first_tokens=sum(pool.first_tokens.counts),
        first_token_sum_s=pool.first_tokens.sum_s,
        queue_wait_sum_s=pool.queue_waits.sum_s,
        first_token_buckets=tuple(pool.first_tokens.counts),
        queue_wait_buckets=tuple(pool.queue_waits.counts),
    )


def _of_tenant(tenant: TenantView) -> ActivityCounts:
    usage = tenant.usage.values()
    cached_tokens = sum(each.cached_tokens for each in usage)
    return ActivityCounts(
        requests=sum(each.requests for each in usage),
        refusals=tenant.rate_limited,
        prompt_tokens=sum(each.prompt_tokens for each in usage) if cached_tokens else 0,  # 0 may mean untold.
        cached_tokens=cached_tokens,
    )
