"""Which pools and replicas exist, and how many tokens each replica may have out."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from capq.broker.core.announcements import pool_route, replica_access
from capq.broker.core.health import Probe
from capq.broker.core.ledger import EngineFacts, Lease, Replica
from capq.broker.core.placement import Placement
from capq.broker.core.pool import Pool
from capq.config.pools import DEFAULT_CAPACITY, PoolConfig, ReplicaConfig
from capq.protocol.addresses import replica_key
from capq.protocol.messages import Outcome, ReplicaState, Routes

MOST_EXPECTED_POOLS = 10_000
_SERVED, _UP = Outcome.SERVED, ReplicaState.UP  # an enum's members are slow to look up
_EXPECTED = PoolConfig(when_down="wait")


class Fleet:
    def __init__(self, placement: Placement) -> None:
        self.pools: dict[str, Pool] = {}
        self.replicas: dict[str, Replica] = {}  # by key; a removed one stays until its leases end
        self.expected: dict[str, Pool] = {}  # named by frontends in the recovery window, and not yet added
        self.routes = Routes()
        self._placement = placement
        self._unsteady: dict[Replica, None] = {}
        self._first_urls: set[str] | None = None

        # Work for others, which each of them clears.
        self.to_dispatch: dict[Pool, None] = {}
        self.to_regroup: dict[Pool, None] = {}
        self.to_announce: dict[Replica, None] = {}
        self.to_probe: set[str] = set()

    def find(self, url: str) -> Replica | None:
        return self.replicas.get(url) or self.replicas.get(replica_key(url))

    def find_or_add(self, url: str) -> Replica:
        return self.find(url) or self.replicas.setdefault(replica_key(url), Replica(url))

    def expect(self, name: str) -> Pool | None:
        if name not in self.expected and len(self.expected) < MOST_EXPECTED_POOLS:
            self.expected[name] = Pool(name, _EXPECTED)
        return self.expected.get(name)

    def pool_for(self, model: str) -> Pool | None:
        """For callers that name no pool."""
        pools = list(self.pools.values())
        return pools[0] if len(pools) == 1 else next((p for p in pools if model in p.models), None)

    def configure(self, settings: Mapping[str, PoolConfig], now: float) -> list[Pool]:
        """Makes the fleet match the settings, without touching a lease. Returns the pools that are gone."""
        gone = [pool for name, pool in self.pools.items() if name not in settings]
        self.pools = {
            name: self.pools.get(name) or self.expected.pop(name, None) or Pool(name, each)
            for name, each in settings.items()
        }
        entries: dict[Replica, list[tuple[Pool, ReplicaConfig]]] = {r: [] for r in self.replicas.values()}
        for name, pool in self.pools.items():
            pool.settings, pool.replicas, pool.free, pool.starting = settings[name], {}, {}, set()
            for entry in pool.settings.replicas:
                replica = self.find_or_add(entry.url)
                pool.replicas[replica] = None
                entries.setdefault(replica, []).append((pool, entry))
            self.to_regroup[pool] = None
        for replica, its_entries in entries.items():
            self._configure_replica(replica, its_entries, now)
        self.routes = replace(self.routes, pools=tuple(map(pool_route, self.pools.values())))
        if self._first_urls is None:
            self._first_urls = {replica.url for replica in entries}
        return gone

    def _configure_replica(
        self, replica: Replica, entries: list[tuple[Pool, ReplicaConfig]], now: float
    ) -> None:
        replica.pools = list(dict.fromkeys(pool for pool, _ in entries))
        replica.drained = any(e.drained for _, e in entries) or all(p.settings.drained for p in replica.pools)
        if entries:
            own = [entry.capacity for _, entry in entries if entry.capacity]
            pooled = [pool.settings.capacity for pool in replica.pools if pool.settings.capacity]
            replica.configured_capacity = min(own or pooled, default=0)
            replica.zone = next((entry.zone for _, entry in entries if entry.zone), "")
            replica.health.settings = replica.pools[0].settings.health
            if (access := replica_access(replica.url, entries)) != replica.access:
                replica.access = access
                self.to_announce[replica] = None
            if not _is_called_by_capq(replica):
                replica.health.probed(Probe.PASSED, "", now, is_last=False)
        self.review(replica, now)

    def probed(self, url: str, probe: Probe, detail: str, now: float) -> None:
        if not (replica := self.find(url)):
            return
        health = replica.health
        was_passing = health.passing
        health.probed(probe, detail, now, is_last=probe is Probe.TIMED_OUT and self._is_last(replica))
        if health.passing and was_passing is False:
            self._placement.forget(replica)
        self.review(replica, now)

    def described(self, url: str, facts: EngineFacts, now: float) -> None:
        replica = self.find(url)
        if not replica or facts == replica.facts:
            return
        old, replica.facts = replica.facts, facts
        if old.started and facts.started and old.started != facts.started:
            self._placement.forget(replica)
        self._placement.described(replica)
        if facts.models.keys() != old.models.keys() or facts.ranks != old.ranks:
            self._changed(replica)
        self.review(replica, now)

    def judge(self, lease: Lease, replica: Replica, outcome: Outcome, now: float) -> None:
        """Learns from a lease that has left the replica."""
        health = replica.health
        if outcome is _SERVED and replica.state is _UP:  # the usual case: only its count changed
            health.progress_at, health.failures = now, 0
            if len(replica.leases) + 1 >= replica.limit:
                replica.restock()
        else:
            self._learn(lease, replica, outcome, now)
            self.review(replica, now)
        for pool in replica.pools:
            if pool.waiting:
                self.to_dispatch[pool] = None

    def _learn(self, lease: Lease, replica: Replica, outcome: Outcome, now: float) -> None:
        health = replica.health
        if outcome > Outcome.SERVED:
            replica.failures += 1
        if outcome is Outcome.SERVED:
            health.progress_at = now
            if not health.ejections:
                health.failures = 0
            elif lease is health.trial:
                health.readmit()
        elif outcome is Outcome.UNREACHABLE:
            health.unreachable()
            self.to_probe.add(replica.url)
        elif outcome is Outcome.REFUSED and (replica.leases or not _is_called_by_capq(replica)):
            # With no queue, a lower limit would only refuse more.
            if any(pool.settings.max_waiting for pool in replica.pools):
                health.refused(len(replica.leases), now)
        elif outcome is not Outcome.UNSPECIFIED:  # an idle replica that refuses is not full, but broken
            health.failed(lease, now, is_last=self._is_last(replica))
        if lease is health.trial:
            health.trial = None

    def tick(self, now: float) -> None:
        for replica in list(self._unsteady):
            self.review(replica, now)

    def review(self, replica: Replica, now: float) -> None:
        """Derives a replica's state and limit from all that is known of it."""
        health = replica.health
        state = health.state
        if replica.drained:
            state = ReplicaState.DRAINING if replica.leases else ReplicaState.DRAINED
        if state is ReplicaState.UP and replica.state is not state and self._joins_busy_pool(replica):
            health.start_slowly(now)
        capacity = replica.configured_capacity or replica.facts.capacity or DEFAULT_CAPACITY
        limit = 0 if replica.drained else health.limit(capacity, len(replica.leases), now)
        if (state, limit > 0, capacity) != (replica.state, replica.usable, replica.capacity):
            self._changed(replica)
        if limit > replica.limit:
            self.to_dispatch.update(dict.fromkeys(replica.pools))
        replica.state, replica.usable, replica.capacity, replica.limit = state, limit > 0, capacity, limit
        replica.restock()
        for pool in replica.pools:
            if state is ReplicaState.STARTING:
                pool.starting.add(replica)
            else:
                pool.starting.discard(replica)
        self._unsteady.pop(replica, None)
        if not replica.pools and not replica.leases:
            self._placement.forget(replica)
            self.replicas.pop(replica_key(replica.url), None)
        elif not health.is_steady(now):
            self._unsteady[replica] = None

    def _changed(self, replica: Replica) -> None:
        self.to_announce[replica] = None
        self.to_regroup.update(dict.fromkeys(replica.pools))

    def _is_last(self, replica: Replica) -> bool:
        """Whether one of its pools has no other replica up for its base model, which engines list first."""
        return any(
            not any(other is not replica and other.state is ReplicaState.UP for other in pool.serving(model))
            for pool in replica.pools
            for model in list(replica.facts.models)[:1] or [""]
        )

    def _joins_busy_pool(self, replica: Replica) -> bool:
        if replica.state is ReplicaState.STARTING and replica.url in (self._first_urls or ()):
            return False  # it was there before this broker
        return any(
            pool.running and any(other.state is ReplicaState.UP for other in pool.replicas)
            for pool in replica.pools
        )


def _is_called_by_capq(replica: Replica) -> bool:
    """If not, it is never probed, and callers that bypass the broker may fill it."""
    return not replica.pools or replica.pools[0].settings.protocol != "none"
