"""Samples the core on a timer, and shares one status among all watchers."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, Callable, Hashable, Mapping
from itertools import count
from time import monotonic
from typing import NamedTuple

import anyio
from msgspec.structs import asdict

from capq.broker.core import Broker, FleetView, Lag, PoolView
from capq.broker.election.state import ElectionState
from capq.broker.observe.activity import ActivityCounts, FleetReading, changes_since, of_fleet
from capq.broker.observe.autoscaling import DEMAND_SAMPLE_S, Demand
from capq.broker.observe.findings import findings, unchecked
from capq.broker.observe.status import add_pool, add_replica, add_target, add_tenant
from capq.broker.pacer import give_way, in_turns
from capq.broker.store.keeper import Keeper
from capq.config.form import is_compiled
from capq.v1 import broker_pb2 as pb

WATCH_S = 1.0
SAMPLE_S = 2.0
RECENT_SAMPLES = 15  # the span of `recent` in the status
SMOOTHING_SAMPLES = 5  # the span of `recent` in the history
KEPT_SAMPLES = 150
MAX_POOLS_SAMPLED = 100
WHOLE_FLEET = ""


class _Point(NamedTuple):
    in_flight: int
    waiting: int
    capacity: int
    longest_wait_s: float
    batch_in_flight: int
    change: ActivityCounts


class _Sample(NamedTuple):
    at: float
    span_s: float
    points: dict[str, _Point]  # by pool


class Observer:
    """Joins the core's views with their past, and with what the shell knows of elections and discovery."""

    def __init__(
        self,
        core: Broker,
        clock: Callable[[], float] = monotonic,
        discovery_troubles: Mapping[str, str] | None = None,
    ) -> None:
        self.core = core
        self.now = clock
        self.election = ElectionState()
        self.keeper: Keeper | None = None  # The runtime sets it, if there is a store.
        self.discovery_troubles = {} if discovery_troubles is None else discovery_troubles
        self._demand = Demand()
        self.demand_pools: dict[str, PoolView] = {}  # As they were when the demand was last sampled.
        self._demand_sampled = anyio.Event()
        self._readings = deque([FleetReading(self.fleet())], maxlen=RECENT_SAMPLES)
        self._samples: deque[_Sample] = deque(maxlen=KEPT_SAMPLES)
        self._shared: dict[str, tuple[float, pb.WatchStatusResponse]] = {}  # By pool.
        self._closed = anyio.Event()

    async def run(self) -> None:
        """Samples while nobody looks too, so that a chart has a past when it is opened.

        It has a timer of its own. The core's ticks come when holds end, so they would see too long a queue.
        """
        for number in count(1):
            await anyio.sleep(DEMAND_SAMPLE_S)
            fleet = await in_turns(self.core.views.fleet_in_steps(self.now()))
            await give_way()
            self.sample_demand(fleet)
            if number % round(SAMPLE_S / DEMAND_SAMPLE_S) == 0:
                await give_way()
                self.sample(fleet)

    def close(self) -> None:
        """Ends every `watch`."""
        self._closed.set()

    def fleet(self) -> FleetView:
        return self.core.views.fleet(self.now())

    @property
    def _knows_all_leases(self) -> bool:
        return not (self.core.recovering or self.core.is_standby)

    def wanted_replicas(self, pool: PoolView) -> int | None:
        return self._demand.wanted_replicas(pool) if self._knows_all_leases else None

    def wanted_by_role(self, pool: PoolView) -> dict[str, int]:
        return self._demand.wanted_by_role(pool)

    def sample_demand(self, fleet: FleetView) -> None:
        self._demand.sample(fleet.pools if self._knows_all_leases else [])
        self.demand_pools = {pool.name: pool for pool in fleet.pools}
        self._demand_sampled.set()
        self._demand_sampled = anyio.Event()

    async def until_demand_sampled(self) -> None:
        await self._demand_sampled.wait()

    def sample(self, fleet: FleetView) -> None:
        readings = self._readings
        reading, old = FleetReading(fleet), readings[-min(SMOOTHING_SAMPLES, len(readings))]
        changes, pools = changes_since(old, reading, fleet), fleet.pools
        points = {
            pool.name: _Point(
                pool.in_flight,
                pool.waiting,
                pool.capacity,
                pool.longest_wait_s,
                pool.batch_in_flight,
                changes[pool.identity],
            )
            for pool in pools[:MAX_POOLS_SAMPLED]
        }
        points[WHOLE_FLEET] = _Point(
            sum(pool.in_flight for pool in pools),
            sum(pool.waiting for pool in pools),
            sum(replica.capacity for replica in fleet.replicas if replica.is_serving),
            max((pool.longest_wait_s for pool in pools), default=0.0),
            sum(pool.batch_in_flight for pool in pools),
            of_fleet(changes, fleet),
        )
        readings.append(reading)
        self._samples.append(_Sample(reading.at, reading.at - old.at, points))

    def history(self, pool: str) -> pb.GetHistoryResponse:
        answer, now = pb.GetHistoryResponse(), self.now()
        for at, span_s, points in self._samples:
            if point := points.get(pool):
                sample = answer.samples.add(
                    age_s=now - at, in_flight=point.in_flight, waiting=point.waiting, capacity=point.capacity
                )
                sample.longest_wait_s, sample.batch_in_flight = point.longest_wait_s, point.batch_in_flight
                point.change.describe(sample.recent, span_s)
        return answer

    def status(self, only_pool: str = WHOLE_FLEET) -> pb.GetStatusResponse:
        fleet, old = self.fleet(), self._readings[0]
        recent, span_s = changes_since(old, FleetReading(fleet), fleet), fleet.at - old.at
        answer = pb.GetStatusResponse(
            recovering=self.core.recovering,
            sessions=fleet.sessions,
            frontends=fleet.frontends,
            plain_frontends=fleet.plain_frontends,
            is_compiled=is_compiled(),
            standby=self.core.is_standby,
            leader=self.election.leader,
            election_trouble=self.election.trouble,
            pool_names=[pool.name for pool in fleet.pools],
            store=self.store(),
        )
        pools = [pool for pool in fleet.pools if only_pool in (WHOLE_FLEET, pool.name)]
        for pool in pools:
            self._add_pool(answer, pool, recent, span_s)
        if only_pool == WHOLE_FLEET:
            of_fleet(recent, fleet).describe(answer.recent, span_s)
            for tenant in fleet.tenants:
                recent[tenant.identity].describe(add_tenant(answer, tenant).recent, span_s)
            for batch in self.core.views.batches.listed(fleet.at):
                answer.batches.add(**asdict(batch))
        elif pools:
            answer.recent.CopyFrom(answer.pools[0].recent)
            answer.tenants.extend(answer.pools[0].tenants)
        shown = {each.name for each in fleet.targets if only_pool in (WHOLE_FLEET, each.route.pool)}
        for target in (each for each in fleet.targets if each.name in shown):
            add_target(answer, target)
        self._add_devices(answer, pools)
        answer.findings.extend(findings(answer, has_rivals=len(fleet.tenants) > 1))
        answer.unchecked.extend(unchecked(answer, has_tenants=bool(fleet.tenants)))
        return answer

    def _add_pool(
        self,
        answer: pb.GetStatusResponse,
        pool: PoolView,
        recent: dict[Hashable, ActivityCounts],
        span_s: float,
    ) -> None:
        row = add_pool(answer, pool, self.wanted_replicas(pool), self.discovery_troubles.get(pool.name, ""))
        row.why_waiting, lags = self.core.views.why_waiting(pool.name, self.now()), self.lags(pool)
        recent[pool.identity].describe(row.recent, span_s)
        for replica in (*pool.replicas, *pool.leaving):
            add_replica(row, replica, lags.get(replica.url), recent[replica.identity], span_s)
        for tenant in pool.tenants:
            lately = recent[tenant.identity]
            has_open = tenant.in_flight or tenant.waiting or tenant.batch_in_flight or tenant.batch_waiting
            if has_open or lately.requests or lately.refusals:
                lately.describe(add_tenant(row, tenant).recent, span_s)

    def _add_devices(self, answer: pb.GetStatusResponse, pools: list[PoolView]) -> None:
        if devices := self.core.views.devices(self.now()):
            shown = {each.turn.device for pool in pools for each in pool.replicas if each.turn}
            for device in (each for each in devices if each.name in shown):
                answer.devices.add(**asdict(device))

    def store(self) -> pb.StoreStatus | None:
        if not (keeper := self.keeper):
            return None
        return pb.StoreStatus(
            place=keeper.database.shown,
            trouble=keeper.trouble,
            is_unread=self.core.lacks_store and not self.core.is_standby,
            is_lost=keeper.may_lack_tenants and not (self.core.lacks_store or self.core.is_standby),
            unstored_requests=self.core.views.unstored_requests(),
        )

    def lags(self, pool: PoolView) -> dict[str, Lag]:
        return self.core.views.lags(pool, self.now())

    async def watch(self, pool: str) -> AsyncGenerator[pb.WatchStatusResponse, None]:
        """Yields the status again and again. However many watch a pool, it is made once in `WATCH_S`."""
        while not self._closed.is_set():
            self._shared = {name: each for name, each in self._shared.items() if self.now() < each[0]}
            if pool not in self._shared:
                self._shared[pool] = self.now() + WATCH_S, pb.WatchStatusResponse(status=self.status(pool))
            stale_at, answer = self._shared[pool]
            yield answer
            while (left_s := stale_at - self.now()) > 0 and not self._closed.is_set():  # Timers may be early.
                with anyio.move_on_after(left_s):
                    await self._closed.wait()
