"""Pools, replicas and tenants as the messages of GetStatus.

Messages are filled in place, since protobuf copies one that is passed in, and nothing here walks
the running leases: there may be tens of thousands.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import cast

from capq.broker.autoscaling import wanted_replicas
from capq.broker.core.broker import Broker
from capq.broker.core.ledger import Replica, capacity_up
from capq.broker.core.pool import Pool
from capq.broker.core.tenants import Account
from capq.broker.core.timings import BOUNDS_S, Timings
from capq.broker.inspection.activity import Subject, Tally
from capq.protocol.messages import ReplicaState
from capq.v1 import broker_pb2 as pb
from capq.v1 import session_pb2

_NOT_SERVING = (ReplicaState.DOWN, ReplicaState.EJECTED)


def status(core: Broker, recent: Mapping[Subject, Tally], span_s: float, now: float) -> pb.GetStatusResponse:
    answer = pb.GetStatusResponse(
        recovering=core.recovering, sessions=len(core.sessions), standby=core.is_standby
    )
    leaving = _leaving(core)
    for pool in core.fleet.pools.values():
        entry = _add_pool(answer, core, pool, now)
        recent[pool].describe(entry.recent, span_s)
        for replica in (*pool.replicas, *leaving.get(pool, ())):
            row, change = _add_replica(entry, replica), recent[replica]
            if replica.state in _NOT_SERVING:  # its cache and its speed may be gone with it
                change = Tally(failures=change.failures)
            else:
                prefill = core.placement.pending_prefill(replica, pool, now)
                row.pending_prefill_tokens, row.pending_prefill_s = prefill
            change.describe(row.recent, span_s)
    for account, waiting in waiting_by_tenant(core).items():
        recent[account].describe(_add_tenant(answer, account, waiting).recent, span_s)
    return answer


def waiting_by_tenant(core: Broker) -> dict[Account, int]:
    """The account of callers that name no tenant is left out until it is used."""
    queues = [pool for pool in core.fleet.pools.values() if pool.waiting]
    return {
        account: sum(pool.turns.of(account).waiting for pool in queues) if account.open else 0
        for account in core.dispatcher.tenants.accounts.values()
        if account.name or account.open or account.usage
    }


def _leaving(core: Broker) -> dict[Pool | None, list[Replica]]:
    """A removed replica is shown in a pool until that pool's last request on it ends."""
    leaving = defaultdict(list)
    for replica in core.fleet.replicas.values():
        if not replica.pools:
            for pool in {lease.pool for lease in replica.leases}:
                leaving[pool].append(replica)
    return leaving


def _add_pool(answer: pb.GetStatusResponse, core: Broker, pool: Pool, now: float) -> pb.PoolStatus:
    return answer.pools.add(
        name=pool.name,
        in_flight=len(pool.running),
        waiting=len(pool.waiting),
        capacity=capacity_up(pool.replicas),
        route_prefix=pool.settings.route_prefix,
        longest_wait_s=pool.longest_wait_s(now),
        most_waiting=pool.most_waiting,
        grants=pool.grants,
        releases=pool.releases,
        timeouts=pool.timeouts,
        refusals=pool.refusals,
        managed_by=pool.settings.managed_by,
        wanted_replicas=None if core.recovering or core.is_standby else wanted_replicas(pool),
        discovery_trouble=pool.discovery_trouble,
        queue_wait=_histogram(pool.queue_waits),
        first_token=_histogram(pool.first_tokens),
    )


def _add_replica(pool: pb.PoolStatus, replica: Replica) -> pb.ReplicaStatus:
    return pool.replicas.add(
        url=replica.url,
        capacity=replica.capacity,
        in_flight=len(replica.leases),
        state=cast("session_pb2.ReplicaState.ValueType", replica.state.value),
        detail=replica.health.detail if replica.pools else "removed",
        limit=replica.limit,
        engine=replica.facts.engine,
        models=replica.facts.models,
        prompt_tokens=replica.prompt_tokens,
        cached_tokens=replica.cached_tokens,
        zone=replica.zone,
        failures=replica.failures,
        first_tokens=sum(replica.first_tokens.counts),
        first_token_sum_s=replica.first_tokens.sum_s,
    )


def _add_tenant(answer: pb.GetStatusResponse, account: Account, waiting: int) -> pb.TenantStatus:
    tenant = answer.tenants.add(
        name=account.name,
        weight=account.settings.weight,
        in_flight=len(account.open) - waiting,
        waiting=waiting,
        rate_limited=account.rate_limited,
    )
    for model, usage in account.usage.items():
        tenant.usage.add(
            model=model,
            requests=usage.requests,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            output_tokens=usage.output_tokens,
        )
    return tenant


def _histogram(timings: Timings) -> pb.Histogram:
    return pb.Histogram(bounds_s=BOUNDS_S, counts=timings.counts, sum_s=timings.sum_s)
