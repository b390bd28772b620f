"""Builds the messages of GetStatus. Each is filled in place, since protobuf would copy it otherwise."""

from __future__ import annotations

from typing import cast

from msgspec.structs import asdict

from capq.broker.core import BOUNDS_S, Histogram, Lag, PoolView, ReplicaView, TargetView, TenantView
from capq.broker.observe.activity import ActivityCounts, quantile
from capq.protocol.messages import LOST_STATES
from capq.v1 import broker_pb2 as pb
from capq.v1 import session_pb2


def add_pool(
    answer: pb.GetStatusResponse, pool: PoolView, wanted_replicas: int | None, trouble: str
) -> pb.PoolStatus:
    return answer.pools.add(
        name=pool.name,
        in_flight=pool.in_flight,
        waiting=pool.waiting,
        capacity=pool.capacity,
        route_prefix=pool.settings.route_prefix,
        longest_wait_s=pool.longest_wait_s,
        most_waiting=pool.most_waiting,
        grants=pool.grants,
        releases=pool.releases,
        timeouts=pool.timeouts,
        refusals=pool.refusals,
        managed_by=pool.settings.managed_by,
        wanted_replicas=wanted_replicas,
        discovery_trouble=trouble,
        waits_when_down=pool.settings.when_down == "wait" and not pool.settings.drained,
        queue_wait=_histogram(pool.queue_waits),
        first_token=_histogram(pool.first_tokens),
        cache_accuracy=pool.cache_accuracy,
        in_line=pool.in_line,
        cache_shortfall=pool.cache_shortfall,
        awaiting_turn=pool.awaiting_turn,
        batch_in_flight=pool.batch_in_flight,
        batch_waiting=pool.batch_waiting,
        batch_preemptions=pool.preemptions,
    )


def add_replica(
    pool: pb.PoolStatus, replica: ReplicaView, lag: Lag | None, recent: ActivityCounts, span_s: float
) -> None:
    row = pool.replicas.add(
        url=replica.url,
        capacity=replica.capacity,
        in_flight=replica.ordinary_in_flight,
        batch_in_flight=replica.batch_in_flight,
        state=cast("session_pb2.ReplicaState.ValueType", replica.state.value),
        detail=replica.detail,
        limit=replica.limit,
        engine=replica.facts.engine,
        models=replica.facts.models,
        prompt_tokens=replica.prompt_tokens,
        cached_tokens=replica.cached_tokens,
        zone=replica.zone,
        role=replica.role,
        failures=replica.failures,
        first_tokens=replica.first_tokens,
        first_token_sum_s=replica.first_token_sum_s,
        capacity_source=replica.capacity_source,
        cache_source=replica.cache_source,
        context_length=replica.facts.context_length,
        stalled=replica.is_stalled,
        ejected_models=replica.ejected_models,
        load=_load(replica),
        lag=pb.Lag(**lag._asdict()) if lag else None,
        turn=pb.Turn(**asdict(replica.turn)) if replica.turn else None,
    )
    if replica.state in LOST_STATES:  # Its cache and its speed may be gone with it.
        recent = ActivityCounts(failures=recent.failures)
    else:
        row.pending_prefill_tokens = replica.pending_prefill_tokens
        row.pending_prefill_s = replica.pending_prefill_s
    recent.describe(row.recent, span_s)


def _load(replica: ReplicaView) -> pb.EngineLoad | None:
    if not (load := replica.shown_load):
        return None
    return pb.EngineLoad(
        source=load.source,
        age_s=replica.load_age_s,
        running=sum(load.running) if load.running else None,
        waiting=sum(load.waiting) if load.waiting else None,
        deferred=load.deferred,
        kv_use=load.kv_use,
        preemptions=load.preemptions,
        silent_s=None if load.progress is None else replica.silent_s,
        asleep=bool(load.is_asleep),
        loaded_models=sorted(load.loaded_models or ()),
    )


def add_tenant(answer: pb.GetStatusResponse | pb.PoolStatus, tenant: TenantView) -> pb.TenantStatus:
    row = answer.tenants.add(
        name=tenant.name,
        weight=tenant.weight,
        in_flight=tenant.in_flight,
        waiting=tenant.waiting,
        batch_in_flight=tenant.batch_in_flight,
        batch_waiting=tenant.batch_waiting,
        rate_limited=tenant.rate_limited,
    )
    if tenant.budget:
        row.budget.CopyFrom(pb.BudgetStatus(**asdict(tenant.budget)))
    for model, usage in tenant.usage.items() if isinstance(answer, pb.GetStatusResponse) else ():
        row.usage.add(
            model=model,
            requests=usage.requests,
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            output_tokens=usage.output_tokens,
        )
    return row


def add_target(answer: pb.GetStatusResponse, target: TargetView) -> None:
    route, served, first_tokens = target.route, target.served or 1, target.first_tokens
    answer.targets.add(
        name=target.name,
        pool=route.pool,
        model=route.model,
        weight=route.weight,
        served=target.served,
        failed=target.failed,
        overflowed=target.overflowed,
        prompt_tokens=target.prompt_tokens / served,
        output_tokens=target.output_tokens / served,
        answer_s=target.answer_s / served,
        first_token_mean_s=first_tokens.sum_s / (sum(first_tokens.counts) or 1),
        first_token_p95_s=quantile(first_tokens.counts, 0.95) if first_tokens.sum_s else 0.0,
    )


def _histogram(histogram: Histogram) -> pb.Histogram:
    return pb.Histogram(bounds_s=BOUNDS_S, counts=histogram.counts, sum_s=histogram.sum_s)
