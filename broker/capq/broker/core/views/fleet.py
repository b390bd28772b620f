"""Copies of the pools and replicas. Running leases may be very many, so only batch work has them walked."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from operator import attrgetter

from capq.broker.core.devices.turns import DeviceTurns
from capq.broker.core.dispatcher import Dispatcher
from capq.broker.core.fleet.health import Probe
from capq.broker.core.fleet.members import Pool, Replica
from capq.broker.core.fleet.registry import Fleet
from capq.broker.core.fleet.stall import TEST_AFTER_S
from capq.broker.core.ledger import LeaseRecord
from capq.broker.core.placement.policy import Placement
from capq.broker.core.sessions import Sessions
from capq.broker.core.targets import Targets
from capq.broker.core.tenants.accounts import Tenants
from capq.broker.core.views.batch_load import batch_in_flight_on, has_ordinary_prefill
from capq.broker.core.views.batches import BatchViews
from capq.broker.core.views.devices import DeviceView, awaiting_turn, of_device, of_member
from capq.broker.core.views.lag import Lag, lags
from capq.broker.core.views.shapes import FleetView, PoolView, ReplicaView, TargetView
from capq.broker.core.views.tenants import TenantViews
from capq.broker.core.views.waits import awaiting_budget, obstacle
from capq.broker.core.waiting import WaitingLeases
from capq.config.pools import PoolConfig
from capq.protocol.enums import RefusalReason
from capq.protocol.messages import PoolRoute, TenantInfo


class FleetViews:
    """Makes the views of shapes.py, and answers the shell's questions about the fleet."""

    def __init__(
        self,
        fleet: Fleet,
        placement: Placement,
        tenants: Tenants,
        targets: Targets,
        waiting: WaitingLeases,
        dispatcher: Dispatcher,
        sessions: Sessions,
        turns: DeviceTurns,
    ) -> None:
        self._fleet = fleet
        self._placement = placement
        self._tenants = tenants
        self._targets = targets
        self._waiting = waiting
        self._dispatcher = dispatcher
        self._sessions = sessions
        self._turns = turns
        self._tenant_views = TenantViews(fleet, tenants, waiting)
        self.batches = BatchViews()

    def pool_settings(self) -> dict[str, PoolConfig]:
        return {name: pool.settings for name, pool in self._fleet.pools.items()}

    def route(self, pool: str, model: str) -> PoolRoute | None:
        """Finds a pool by its name. Without one, takes the only pool, or the first with the model."""
        pools = self._fleet.pools
        if not pool:
            pool = next((name for name in pools if len(pools) == 1 or pools[name].models.find(model)), "")
        return self._fleet.routes.get(pool)

    def unstored_requests(self) -> int:
        return self._tenants.book.unstored_requests

    def tenant(self, name: str) -> TenantInfo:
        return self._tenants.infos.get(name) or TenantInfo(name)

    def replica(self, url: str, now: float) -> ReplicaView | None:
        replica = self._fleet.find(url)
        return self.of_replica(replica, now) if replica else None

    def replicas(self, now: float) -> list[ReplicaView]:
        return [self.of_replica(replica, now) for replica in self._fleet.replicas.values()]

    def to_probe(self) -> dict[Hashable, str]:
        """Gives the URL of each replica that is probed, by its identity."""
        return {each: each.url for each in self._fleet.replicas.values() if each.pools and each.is_probed}

    def to_read(self) -> dict[str, bool]:
        """Lists the replicas whose load may have changed, each with whether its capacity is being learned."""
        return {
            replica.url: _is_learning_now(replica)
            for replica in self._fleet.replicas.values()
            if replica.leases
            or replica.used_at > replica.load_read_at
            or replica.health.halted_for
            or replica.stalled_ranks
        }

    def fleet(self, now: float) -> FleetView:
        return next(filter(None, self.fleet_in_steps(now)))

    def fleet_in_steps(self, now: float) -> Iterator[FleetView | None]:
        """Yields None wherever the caller may let the core work, and then the view.

        The view has the pools and replicas of the first step. Each has the figures of its own step.
        """
        members = {pool: list(pool.replicas) for pool in self._fleet.pools.values()}
        replicas, pools = {}, []
        for replica in list(self._fleet.replicas.values()):
            replicas[replica] = self.of_replica(replica, now)
            yield None
        leaving: dict[Pool | None, list[ReplicaView]] = {}
        for replica in (each for each in replicas if not each.pools):
            for pool in {lease.pool for lease in replica.leases if isinstance(lease, LeaseRecord)}:
                leaving.setdefault(pool, []).append(replicas[replica])
        for pool, own in members.items():
            pools.append(self._of_pool(pool, [replicas[each] for each in own], leaving.get(pool, []), now))
            yield None
        sessions = self._sessions.streaming.values()
        connected = [each for each in sessions if each.is_frontend and each.link]
        plain = sum(not each.is_compiled for each in connected)
        frontends = len(connected) if self._sessions.has_had_frontend else None
        tenants, targets = self._tenant_views.in_fleet(now), self._of_targets()
        yield FleetView(
            now, pools, list(replicas.values()), tenants, len(sessions), frontends, plain, targets
        )

    def lags(self, pool: PoolView, now: float) -> dict[str, Lag]:
        """Finds a pool's replicas that are silent or slow, by URL."""
        removed = filter(None, (self._fleet.find(each.url) for each in pool.leaving))
        return {each.url: lag for each, lag in lags(self._fleet.pools[pool.name], removed, now).items()}

    def devices(self, now: float) -> list[DeviceView]:
        return [of_device(device, now) for device in self._turns.shared.values()]

    def why_waiting(self, pool: str, now: float) -> str:
        """Says why a pool's oldest waiter waits."""
        if not ((queue := self._waiting.queues.get(self._fleet.pools[pool])) and queue.waiting):
            return ""
        oldest = min(queue.waiting, key=attrgetter("arrived_at"))
        return obstacle(oldest, queue, self._turns, now, recovering=not self._dispatcher.granting)

    def of_replica(self, replica: Replica, now: float) -> ReplicaView:
        health, pools = replica.health, replica.pools
        prefills = (self._placement.pending_prefill(replica, pool, now) for pool in pools if replica.leases)
        prefill_tokens, prefill_s = max(prefills, default=(0, 0.0))
        member = self._turns.members.get(replica) if replica.device else None
        batch_in_flight = batch_in_flight_on(replica)
        return ReplicaView(
            identity=replica,
            url=replica.url,
            pools=tuple(pool.name for pool in pools),
            settings=replica.settings,
            access=replica.access,
            facts=replica.facts,
            load=replica.load,
            load_age_s=now - replica.load_read_at,
            silent_s=max(each.seconds for each in replica.stalls.ranks),
            is_stalled=bool(replica.stalled_ranks or replica.stalled_models),
            ranks_to_test=_ranks_to_test(replica),
            ejected_models=tuple(replica.model_health.ejected_until),
            role=replica.role,
            zone=replica.zone,
            drained=replica.drained,
            state=replica.state,
            detail=(_stalled_parts(replica) or health.detail or _pause(replica, now)) if pools else "removed",
            is_passing=health.passing,
            is_loading=health.last_probe is Probe.LOADING,
            is_ejected=health.ejections > 0,
            is_answering=health.is_answering(now),
            was_ever_up=health.was_ever_up,
            probe_interval_s=health.probe_interval_s,
            capacity=replica.capacity,
            capacity_source=replica.limiter.source,
            configured_capacity=replica.limiter.configured,
            learned_slots=replica.limiter.learned_slots,
            limit=replica.limit,
            in_flight=len(replica.leases),
            batch_in_flight=batch_in_flight,
            pending_prefill_tokens=prefill_tokens,
            pending_prefill_s=prefill_s,
            is_prefilling=prefill_s > 0 and (not batch_in_flight or has_ordinary_prefill(replica, now)),
            prompt_tokens=replica.cache_hits.prompt_tokens,
            cached_tokens=replica.cache_hits.cached_tokens,
            cache_source=replica.cache_hits.source,
            failures=replica.failures,
            first_tokens=sum(replica.first_tokens.counts),
            first_token_sum_s=replica.first_tokens.sum_s,
            turn=of_member(member, now) if member else None,
        )

    def _of_pool(
        self, pool: Pool, replicas: list[ReplicaView], leaving: list[ReplicaView], now: float
    ) -> PoolView:
        queue = self._waiting.queues.get(pool)
        in_line, cache_shortfall = self._placement.line(pool)
        at = now + self._tenants.book.unix_offset
        held = awaiting_budget(queue, at) if queue else {}
        batch_queue = self._waiting.batch_queues.get(pool)
        return PoolView(
            identity=pool,
            name=pool.name,
            settings=pool.settings,
            replicas=replicas,
            leaving=leaving,
            capacity=sum(each.capacity for each in replicas if each.is_serving),
            in_flight=len(pool.leases) - len(pool.batch_leases),
            waiting=len(queue.waiting) if queue else 0,
            batch_in_flight=len(pool.batch_leases),
            batch_waiting=len(batch_queue.waiting) if batch_queue else 0,
            preemptions=pool.preemptions,
            most_waiting=queue.most_waiting if queue else 0,
            longest_wait_s=max(0.0, queue.longest_wait_s(now)) if queue else 0.0,
            grants=pool.grants,
            releases=pool.releases,
            timeouts=pool.timeouts,
            overflows=pool.refusals[RefusalReason.OVERFLOW],
            overflowed_s=pool.overflowed_s,
            refusals=pool.refusals.total() - pool.refusals[RefusalReason.OVERFLOW],
            queue_refusals=pool.refusals[RefusalReason.QUEUE_FULL] + pool.timeouts,
            no_replica_refusals=pool.refusals[RefusalReason.NO_REPLICA],
            tenants=self._tenant_views.in_pool(pool, held, at),
            queue_waits=pool.queue_waits.copy(),
            first_tokens=pool.first_tokens.copy(),
            cache_accuracy=self._placement.cache_accuracy(pool),
            in_line=in_line,
            cache_shortfall=cache_shortfall,
            awaiting_budget=sum(held.values()),
            awaiting_turn=awaiting_turn(queue) if queue and pool.has_devices else 0,
        )

    def _of_targets(self) -> list[TargetView]:
        views = []
        for name, route in ((model.name, each) for model in self._targets.routes for each in model.targets):
            its = self._targets.counts[route.key]
            figures = its.served, its.failed, its.overflowed, its.prompt_tokens, its.output_tokens
            views.append(TargetView(name, route, *figures, its.answer_s, its.first_tokens.copy()))
        return views


def _is_learning_now(replica: Replica) -> bool:
    load, learner = replica.load, replica.limiter.learner
    if not (learner and load and load.waiting):
        return False
    return any(load.waiting) or replica.slots_used >= learner.slots * replica.facts.ranks


def _stalled_parts(replica: Replica) -> str:
    first = replica.facts.first_rank or 0
    ranks = () if replica.stalls.is_whole else replica.stalled_ranks
    parts = [
        *(f"rank {first + rank}" for rank in ranks),
        *(f"model {each}" for each in replica.stalled_models),
    ]
    return f"it makes no tokens for the requests on {', '.join(parts)}" if parts else ""


def _pause(replica: Replica, now: float) -> str:
    if not (pauses_s := replica.allowance.pauses_s(now) if replica.allowance else {}):
        return ""
    model = max(pauses_s, key=pauses_s.__getitem__)
    others = f" and {len(pauses_s) - 1} more" if len(pauses_s) > 1 else ""
    return f"paused for {math.ceil(pauses_s[model])} s by its rate limits, for model {model!r}{others}"


def _ranks_to_test(replica: Replica) -> tuple[int, ...]:
    """Lists the silent ranks that should get a test request. That must not take one past its capacity."""
    load, stalls = replica.load, replica.stalls
    if not load or replica.may_be_asleep or (load.is_asleep and not replica.device):
        return ()
    return tuple(
        number
        for number, (silence, own) in enumerate(zip(stalls.ranks, load.by_rank, strict=False))
        if silence.seconds >= TEST_AFTER_S
        and not silence.refuses_test
        and min(len(replica.leases), (own.running + own.waiting) * len(stalls.ranks)) < replica.capacity
    )
