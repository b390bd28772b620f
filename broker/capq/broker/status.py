"""The broker's state as the messages of GetStatus. The CLI and the metrics read the same."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict
from typing import cast

from capq.broker.core.broker import Broker
from capq.broker.core.ledger import Replica
from capq.broker.core.pool import Pool
from capq.protocol.messages import ReplicaState
from capq.v1 import broker_pb2, session_pb2


def status(broker: Broker, now: float) -> broker_pb2.GetStatusResponse:
    return broker_pb2.GetStatusResponse(
        pools=[_pool(pool, now) for pool in broker.fleet.pools.values()],
        recovering=broker.recovering,
        sessions=len(broker.sessions),
        tenants=_tenants(broker),
        standby=broker.is_standby,
    )


def _tenants(broker: Broker) -> Iterator[broker_pb2.TenantStatus]:
    leases = (lease for pool in broker.fleet.pools.values() for lease in pool.waiting)
    accounts = broker.dispatcher.tenants.accounts
    waiting = Counter(lease.charge.account for lease in leases if lease.charge) if accounts else Counter()
    for name, account in accounts.items():
        if name or account.open or account.usage:
            yield broker_pb2.TenantStatus(
                name=name,
                weight=account.settings.weight,
                in_flight=len(account.open) - waiting[account],
                waiting=waiting[account],
                rate_limited=account.rate_limited,
                usage=[broker_pb2.ModelUsage(model=m, **asdict(usage)) for m, usage in account.usage.items()],
            )


def _pool(pool: Pool, now: float) -> broker_pb2.PoolStatus:
    # A removed replica is shown until this pool's last request on it ends.
    replicas = pool.replicas | {lease.replica: None for lease in pool.running if lease.replica}
    return broker_pb2.PoolStatus(
        name=pool.name,
        in_flight=len(pool.running),
        waiting=len(pool.waiting),
        replicas=map(_replica, replicas),
        capacity=sum(replica.capacity for replica in pool.replicas if replica.state is ReplicaState.UP),
        route_prefix=pool.settings.route_prefix,
        longest_wait_s=pool.longest_wait_s(now),
        most_waiting=pool.most_waiting,
        grants=pool.grants,
        releases=pool.releases,
        timeouts=pool.timeouts,
        refusals=pool.refusals,
        managed_by=pool.settings.managed_by,
        discovery_trouble=pool.discovery_trouble,
    )


def _replica(replica: Replica) -> broker_pb2.ReplicaStatus:
    return broker_pb2.ReplicaStatus(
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
    )
