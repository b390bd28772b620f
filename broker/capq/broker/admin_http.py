"""The broker's own HTTP port, which serves its Prometheus metrics."""

from __future__ import annotations

import socket
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any

import anyio
from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from capq.broker.access import may_scrape
from capq.broker.core.broker import Broker
from capq.broker.status import status
from capq.config.broker import BrokerConfig
from capq.v1 import broker_pb2, session_pb2

# Fields of the status, and what they mean.
_POOL_FIELDS = {
    "in_flight": (GaugeMetricFamily, "in_flight", "Requests that hold a capacity token."),
    "waiting": (GaugeMetricFamily, "waiting", "Requests in the queue."),
    "capacity": (GaugeMetricFamily, "capacity", "Capacity of the replicas that are up."),
    "longest_wait_s": (GaugeMetricFamily, "longest_wait_seconds", "Age of the oldest waiter."),
    "grants": (CounterMetricFamily, "grants", "Tokens granted."),
    "refusals": (CounterMetricFamily, "refusals", "Acquires refused, timeouts included."),
    "timeouts": (CounterMetricFamily, "timeouts", "Waiters whose queue timer ran out."),
}
_REPLICA_FIELDS = {
    "in_flight": (GaugeMetricFamily, "in_flight", "Requests that hold one of its tokens."),
    "capacity": (GaugeMetricFamily, "capacity", "Its capacity."),
    "prompt_tokens": (CounterMetricFamily, "prompt_tokens", "Prompt tokens, by the answers' usage."),
    "cached_tokens": (CounterMetricFamily, "cached_tokens", "Those that came from its cache."),
}
_TENANT_FIELDS = {
    "in_flight": (GaugeMetricFamily, "in_flight", "Its requests that hold a capacity token."),
    "waiting": (GaugeMetricFamily, "waiting", "Its requests in a queue."),
    "rate_limited": (CounterMetricFamily, "rate_limited", "Its requests that were over a rate."),
}
_USAGE_FIELDS = {
    "requests": (CounterMetricFamily, "requests", "Its requests that a replica worked on."),
    "prompt_tokens": (CounterMetricFamily, "prompt_tokens", "Tokens of its prompts."),
    "cached_tokens": (CounterMetricFamily, "cached_tokens", "Those that came from a cache."),
    "output_tokens": (CounterMetricFamily, "output_tokens", "Tokens of its answers."),
}


@asynccontextmanager
async def admin_server(core: Broker, settings: BrokerConfig, listener: socket.socket) -> AsyncIterator[None]:
    async def metrics(request: web.Request) -> web.Response:
        if not may_scrape(settings, request.headers.get("authorization", "")):
            raise web.HTTPUnauthorized(text="send one of the broker's tokens as `authorization: Bearer`")
        body = generate_latest(_StatusCollector(status(core, monotonic())))
        return web.Response(body=body, headers={"content-type": "text/plain; version=0.0.4; charset=utf-8"})

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


class _StatusCollector(Collector):
    def __init__(self, snapshot: broker_pb2.GetStatusResponse) -> None:
        self._status = snapshot

    def collect(self) -> Iterator[Metric]:
        pools = {pool.name: pool for pool in self._status.pools}
        replicas = {replica.url: replica for pool in pools.values() for replica in pool.replicas}
        tenants = self._status.tenants
        yield from _families(["pool"], _POOL_FIELDS, {(name,): each for name, each in pools.items()})
        yield from _families(["replica"], _REPLICA_FIELDS, {(url,): each for url, each in replicas.items()})
        yield from _families(["tenant"], _TENANT_FIELDS, {(each.name,): each for each in tenants})
        usage = {(tenant.name, each.model): each for tenant in tenants for each in tenant.usage}
        yield from _families(["tenant", "model"], _USAGE_FIELDS, usage)
        up = GaugeMetricFamily("capq_replica_up", "1 if it takes requests.", labels=["replica"])
        for url, replica in replicas.items():
            up.add_metric([url], replica.state == session_pb2.REPLICA_STATE_UP)
        yield up
        yield GaugeMetricFamily("capq_broker_sessions", "Workers and clients.", value=self._status.sessions)
        yield GaugeMetricFamily(
            "capq_broker_recovering", "1 in the recovery window.", value=self._status.recovering
        )


def _families(
    labels: list[str], fields: Mapping[str, Any], entries: Mapping[Any, object]
) -> Iterator[Metric]:
    for field, (kind, name, meaning) in fields.items():
        family = kind(f"capq_{labels[0]}_{name}", meaning, labels=labels)
        for values, entry in entries.items():
            family.add_metric(values, getattr(entry, field))
        yield family
