"""The capq configuration that llm-engine's settings stand for."""

from __future__ import annotations

from capq.config.broker import NO_STORE, BrokerConfig
from capq.config.frontend import FrontendConfig
from capq.config.pools import DEFAULT_POOL, Health, PoolConfig, ReplicaConfig
from capq.config.schema import Config
from capq.forwarder.settings import Service, Settings
from capq.net.addresses import replica_key


def config_for(settings: Settings) -> Config:
    services = settings.services
    if len({replica_key(service.url) for service in services}) == 1:
        pools = {DEFAULT_POOL: _pool(settings, services[0], "/")}
    else:  # A replica that is in several pools still has one capacity.
        pools = {
            route: _pool(settings, service, route) for service in services for route in service.all_routes
        }
    return Config(
        pools=pools,
        broker=BrokerConfig(port=0, admin_port=0, store=NO_STORE),  # A pod may have several forwarders.
        frontend=FrontendConfig(**dict(settings.frontend)),
    )


def _pool(settings: Settings, service: Service, route_prefix: str) -> PoolConfig:
    return PoolConfig(
        replicas=(ReplicaConfig(url=service.url),),
        route_prefix=route_prefix,
        allow_paths=tuple(route for each in settings.services for route in each.all_routes),
        capacity=settings.max_concurrency,
        max_waiting=0,
        placement="least-loaded",
        timeouts=settings.timeouts,
        # Without a queue, a slow start would turn requests away.
        health=Health(path=service.healthcheck_route, interval=1, rise=1, slow_start=0),
    )
