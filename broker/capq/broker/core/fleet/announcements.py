"""What frontends are told about pools and replicas."""

from __future__ import annotations

from typing import Any, Final

from msgspec.structs import replace

from capq.broker.core.fleet.members import Pool, Replica
from capq.config.pools import PoolConfig, ReplicaConfig
from capq.net.addresses import at_address
from capq.protocol.messages import PoolRoute, ReplicaInfo

_SHARED_SETTINGS: Final = PoolConfig.model_fields.keys() & set(PoolRoute.__struct_fields__)


def replica_info(replica: Replica) -> ReplicaInfo:
    facts, ejected = replica.facts, replica.model_health.ejected_until
    return replace(
        replica.access,
        url=replica.url,
        state=replica.state,
        models={name: card for name, card in facts.models.items() if name not in ejected},
        lists_models=facts.lists_models,
        listings=facts.listings,
        context_length=facts.context_length,
        learned_slots=replica.limiter.learned_slots,
        lacking_routes=facts.lacking_routes,
        refuses_key=facts.refuses_key,
        is_unheard=replica.is_unheard,
        ranks=1 if facts.first_rank is None else facts.ranks,  # The engine then chooses the rank itself.
        role=replica.role,
        bootstrap_port=facts.bootstrap_port,
        is_evacuated=replica.is_evacuated,
        engine=facts.engine,
        stalled_ranks=tuple((facts.first_rank or 0) + rank for rank in replica.stalled_ranks),
        stalled_models=replica.stalled_models,
        unsalted_routes=facts.unsalted_routes,
        caches_nothing=facts.caches_nothing,
        told_capacity=facts.capacity,
    )


def replica_access(replica: Replica, entries: list[tuple[Pool, ReplicaConfig]]) -> ReplicaInfo:
    """Says how to call a replica. Of its entries the first wins, and any of them wins over its pools."""
    own, pools = [entry for _, entry in entries], [pool.settings for pool, _ in entries]
    key = _first([each.api_key for each in own] + [each.api_key for each in pools])
    proxy = _first([each.proxy for each in own] + [each.proxy for each in pools])
    address = _first([each.advertised_address for each in own])
    url, tls = replica.url, replica.settings.tls
    headers = {"authorization": f"Bearer {key}"} if key else {}
    for entry in reversed(own):
        headers |= entry.headers
    is_tunnelled = "://" in proxy  # the far end of a tunnel knows the replica by its own address
    return ReplicaInfo(
        url=url,
        headers=headers,
        name=_first([each.name for each in own]),
        advertised_url=at_address(url, address) if address and not is_tunnelled else "",
        proxy=proxy,
        tls_ca=tls.ca,
        tls_cert=tls.cert,
        tls_key=tls.key,
        tls_name=_first([each.tls_name for each in own]),
        device=replica.device,
    )


def pool_route(pool: Pool) -> PoolRoute:
    """Copies each setting that a `PoolRoute` has under the same name, and derives the rest."""
    settings, timeouts, router = pool.settings, pool.settings.timeouts, pool.settings.outside_router
    fields: dict[str, Any] = {name: getattr(settings, name) for name in _SHARED_SETTINGS}
    fields |= {f"{name}_timeout_s": seconds or 0.0 for name, seconds in timeouts}
    fields.update(
        name=pool.name,
        models=pool.declared_models,
        replicas=tuple(replica.url for replica in pool.replicas),
        application=settings.application or pool.name,
        fallback=pool.fallback,
        when_down="refuse" if settings.drained else settings.when_down,
        outside_router=router.url if router else "",
        outside_router_gets_body=bool(router and router.send_body),
        outside_router_timeout_s=router.timeout if router else 0.0,
        never_resumes=not settings.resume,
        discovering=settings.is_discovering,
        stream_keep_alive_s=settings.stream_keep_alive or 0.0,
    )
    return PoolRoute(**fields)


def _first(values: list[str | None]) -> str:
    return next(filter(None, values), "")
