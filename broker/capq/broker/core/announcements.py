"""What frontends are told about pools and replicas."""

from __future__ import annotations

from msgspec.structs import replace

from capq.broker.core.ledger import Replica
from capq.broker.core.pool import Pool
from capq.config.pools import ReplicaConfig
from capq.protocol.addresses import at_address
from capq.protocol.messages import PoolRoute, ReplicaInfo


def replica_info(replica: Replica) -> ReplicaInfo:
    facts = replica.facts
    return replace(
        replica.access, url=replica.url, state=replica.state, models=facts.models, ranks=facts.ranks
    )


def replica_access(url: str, entries: list[tuple[Pool, ReplicaConfig]]) -> ReplicaInfo:
    """How to call a replica. Of its entries the first wins, and any of them wins over its pools."""
    own, pools = [entry for _, entry in entries], [pool.settings for pool, _ in entries]
    key = _first([each.api_key for each in own] + [each.api_key for each in pools])
    proxy = _first([each.proxy for each in own] + [each.proxy for each in pools])
    address = _first([each.advertised_address for each in own])
    tls = pools[0].tls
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
    )


def pool_route(pool: Pool) -> PoolRoute:
    settings, timeouts, router = pool.settings, pool.settings.timeouts, pool.settings.outside_router
    return PoolRoute(
        name=pool.name,
        route_prefix=settings.route_prefix,
        replicas=tuple(replica.url for replica in pool.replicas),
        free_paths=settings.free_paths,
        allow_paths=settings.allow_paths,
        aliases=settings.aliases,
        max_waiting=settings.max_waiting,
        retries=settings.retries,
        retry_budget=settings.retry_budget,
        connect_timeout_s=timeouts.connect,
        queue_timeout_s=timeouts.queue,
        first_byte_timeout_s=timeouts.first_byte,
        gap_timeout_s=timeouts.gap,
        total_timeout_s=timeouts.total or 0.0,
        tunnel_timeout_s=timeouts.tunnel,
        protocol=settings.protocol,
        application=settings.application or pool.name,
        fallback="" if settings.drained else settings.fallback or "",
        when_down="refuse" if settings.drained else settings.when_down,
        affinity=settings.affinity,
        retry_on=settings.retry_on,
        named_replicas=settings.named_replicas,
        outside_router=router.url if router else "",
        outside_router_gets_body=bool(router and router.send_body),
        outside_router_timeout_s=router.timeout if router else 0.0,
        drained=settings.drained,
        discovering=settings.is_discovering,
    )


def _first(values: list[str | None]) -> str:
    return next(filter(None, values), "")
