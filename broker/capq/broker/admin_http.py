"""The broker's own HTTP port, which serves its Prometheus metrics."""

from __future__ import annotations

import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from time import monotonic

import anyio
from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from capq.broker.core.broker import Broker
from capq.broker.status import status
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


@asynccontextmanager
async def admin_server(core: Broker, listener: socket.socket) -> AsyncIterator[None]:
    async def metrics(_: web.Request) -> web.Response:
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
        for label, entries, fields in (("pool", pools, _POOL_FIELDS), ("replica", replicas, _REPLICA_FIELDS)):
            for field, (kind, name, meaning) in fields.items():
                family = kind(f"capq_{label}_{name}", meaning, labels=[label])
                for key, entry in entries.items():
                    family.add_metric([key], getattr(entry, field))
                yield family
        up = GaugeMetricFamily("capq_replica_up", "1 if it takes requests.", labels=["replica"])
        for url, replica in replicas.items():
            up.add_metric([url], replica.state == session_pb2.REPLICA_STATE_UP)
        yield up
        yield GaugeMetricFamily("capq_broker_sessions", "Workers and clients.", value=self._status.sessions)
        yield GaugeMetricFamily(
            "capq_broker_recovering", "1 in the recovery window.", value=self._status.recovering
        )
