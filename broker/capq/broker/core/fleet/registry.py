"""Keeps the pools and replicas, and derives each replica's state and limit from all that is known of it."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from capq.broker.core.fleet.announcements import pool_route, replica_access
from capq.broker.core.fleet.health import Probe
from capq.broker.core.fleet.members import Pool, Replica, Replicas
from capq.config.pools import PoolConfig, ReplicaConfig
from capq.engines.engine import EngineFacts
from capq.net.addresses import replica_key
from capq.protocol.messages import Outcome, PoolRoute, ReplicaState

MAX_EXPECTED_POOLS = 10_000

_EXPECTED = PoolConfig(when_down="wait")


@dataclass(slots=True)
class FleetChanges:
    """What has changed since the last `Fleet.take_changes`."""

    replicas: Replicas = field(default_factory=dict)  # Their state, capacity, access or models changed.
    described: Replicas = field(default_factory=dict)  # Their facts changed.
    emptied: Replicas = field(default_factory=dict)  # They restarted or were removed, and lost their caches.
    suspects: Replicas = field(default_factory=dict)  # A frontend could not reach them.
    regrouped: dict[Pool, None] = field(default_factory=dict)  # Other replicas now serve their models.
    roomier: dict[Pool, None] = field(default_factory=dict)  # A replica's limit rose.
    removed: list[Pool] = field(default_factory=list)


class Fleet:
    """It never touches a lease. What others must do about a change, they learn from `take_changes`."""

    def __init__(self) -> None:
        self.pools: dict[str, Pool] = {}
        self.replicas: dict[str, Replica] = {}  # By key. A removed one stays until its leases have ended.
        self.routes: dict[str, PoolRoute] = {}
        self.changes: FleetChanges | None = None
        self._expected: dict[str, Pool] = {}
        self._unsteady: Replicas = {}
        self._first_urls: set[str] | None = None

    def take_changes(self) -> FleetChanges | None:
        changes, self.changes = self.changes, None
        for pool in changes.regrouped if changes else ():
            pool.regroup()
        return changes

    def find(self, url: str) -> Replica | None:
        return self.replicas.get(url) or self.replicas.get(replica_key(url))

    def find_or_add(self, url: str) -> Replica:
        return self.find(url) or self.replicas.setdefault(replica_key(url), Replica(url))

    def expect(self, name: str) -> Pool | None:
        """Makes a stand-in for a pool that frontends name, which may be about to be added again."""
        if name not in self._expected and len(self._expected) < MAX_EXPECTED_POOLS:
            self._expected[name] = Pool(name, _EXPECTED)
        return self._expected.get(name)

    def stop_expecting(self) -> None:
        self._news().removed += self._expected.values()
        self._expected = {}

    def configure(self, settings: Mapping[str, PoolConfig], now: float) -> None:
        """Makes the fleet match the settings."""
        self._news().removed += [pool for name, pool in self.pools.items() if name not in settings]
        self.pools = {
            name: self.pools.get(name) or self._expected.pop(name, None) or Pool(name, each)
            for name, each in settings.items()
        }
        entries: dict[Replica, list[tuple[Pool, ReplicaConfig]]] = {r: [] for r in self.replicas.values()}
        for name, pool in self.pools.items():
            pool.settings, pool.replicas, pool.free, pool.starting = settings[name], {}, {}, set()
            for entry in pool.settings.replicas:
                replica = self.find_or_add(entry.url)
                pool.replicas[replica] = None
                entries.setdefault(replica, []).append((pool, entry))
            self._news().regrouped[pool] = None
        for replica, its_entries in entries.items():
            self._configure_replica(replica, its_entries, now)
        self.routes = {name: pool_route(pool) for name, pool in self.pools.items()}
        if self._first_urls is None:
            self._first_urls = {replica.url for replica in entries}

    def _configure_replica(
        self, replica: Replica, entries: list[tuple[Pool, ReplicaConfig]], now: float
    ) -> None:
        replica.pools = list(dict.fromkeys(pool for pool, _ in entries))
        replica.drained = any(e.drained for _, e in entries) or all(p.settings.drained for p in replica.pools)
        if entries:
            own = [entry.capacity for _, entry in entries if entry.capacity]
            pooled = [pool.settings.capacity for pool in replica.pools if pool.settings.capacity]
            replica.limiter.configured = min(own or pooled, default=0)
            replica.zone = next((entry.zone for _, entry in entries if entry.zone), "")
            replica.settings = replica.pools[0].settings
            replica.health.settings = replica.settings.health
            if (access := replica_access(replica, entries)) != replica.access:
                replica.access = access
                self._news().replicas[replica] = None
            if not replica.is_probed:
                replica.health.probed(Probe.PASSED, "", now, is_last=False)
        self.review(replica, now)

    def probed(self, replica: Replica, probe: Probe, detail: str, now: float) -> None:
        health = replica.health
        was_passing = health.passing
        health.probed(probe, detail, now, is_last=probe is Probe.TIMED_OUT and _is_last(replica))
        if health.passing and was_passing is False:
            self._news().emptied[replica] = None
        self.review(replica, now)

    def described(self, replica: Replica, facts: EngineFacts, now: float) -> None:
        if facts == replica.facts:
            return
        old, replica.facts, replica.limiter.told = replica.facts, facts, facts.capacity
        self._news().described[replica] = None
        if facts.ranks != old.ranks or (old.started and facts.started and old.started != facts.started):
            self._news().emptied[replica] = None
        if (facts.models.keys(), facts.ranks, facts.engine) != (old.models.keys(), old.ranks, old.engine):
            self._changed(replica)
        self.review(replica, now)

    def take_token(self, replica: Replica, lease: Hashable, now: float, *, is_granted: bool) -> None:
        """Counts a lease on a replica. One that is granted on an ejected replica is its trial."""
        replica.leases.add(lease)
        replica.update_free()
        if is_granted and replica.health.ejections:
            replica.health.trial = lease
        if replica.state is not ReplicaState.UP:
            self.review(replica, now)

    def return_token(self, replica: Replica, lease: Hashable, outcome: Outcome, now: float) -> None:
        """Frees a lease's token, and learns from its outcome."""
        replica.leases.remove(lease)
        if outcome is Outcome.SERVED and replica.state is ReplicaState.UP:  # Then only its count has changed.
            replica.health.progress_at, replica.health.failures = now, 0
            if len(replica.leases) + 1 >= replica.limit:
                replica.update_free()
        else:
            self._learn(replica, lease, outcome, now)
            self.review(replica, now)

    def _learn(self, replica: Replica, lease: Hashable, outcome: Outcome, now: float) -> None:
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
            self._news().suspects[replica] = None
        elif outcome is Outcome.REFUSED and (replica.leases or not replica.is_probed):
            if any(
                pool.settings.max_waiting for pool in replica.pools
            ):  # Else a lower limit only refuses more.
                replica.limiter.refused(len(replica.leases), now)
        elif outcome is not Outcome.UNSPECIFIED:  # An idle replica that refuses is not full, but broken.
            health.failed(lease, now, is_last=_is_last(replica))
        if lease is health.trial:
            health.trial = None

    def tick(self, now: float) -> None:
        for replica in list(self._unsteady):
            self.review(replica, now)

    def review(self, replica: Replica, now: float) -> None:
        """Derives a replica's state, capacity and limit. Nothing else sets them."""
        health, limiter, state = replica.health, replica.limiter, replica.health.state
        if replica.drained:
            state = ReplicaState.DRAINING if replica.leases else ReplicaState.DRAINED
        if state is ReplicaState.UP and replica.state is not state and self._joins_busy_pool(replica):
            limiter.start_slowly(now, health.settings.slow_start)
        limit = 0 if replica.drained else health.allowed(limiter.limit(now), len(replica.leases), now)
        if (state, limit > 0, limiter.capacity) != (replica.state, replica.limit > 0, replica.capacity):
            self._changed(replica)
        if limit > replica.limit:
            self._news().roomier.update(dict.fromkeys(replica.pools))
        replica.state, replica.capacity, replica.limit = state, limiter.capacity, limit
        replica.update_free()
        for pool in replica.pools:
            (pool.starting.add if state is ReplicaState.STARTING else pool.starting.discard)(replica)
        self._unsteady.pop(replica, None)
        if not replica.pools and not replica.leases:
            self._news().emptied[replica] = None
            self.replicas.pop(replica_key(replica.url), None)
        elif health.ejections or not limiter.is_steady(now):
            self._unsteady[replica] = None

    def _changed(self, replica: Replica) -> None:
        self._news().replicas[replica] = None
        self._news().regrouped.update(dict.fromkeys(replica.pools))

    def _news(self) -> FleetChanges:
        if self.changes is None:
            self.changes = FleetChanges()
        return self.changes

    def _joins_busy_pool(self, replica: Replica) -> bool:
        if replica.state is ReplicaState.STARTING and replica.url in (self._first_urls or ()):
            return False  # It was there before this broker.
        return any(
            pool.leases and any(other.state is ReplicaState.UP for other in pool.replicas)
            for pool in replica.pools
        )


def _is_last(replica: Replica) -> bool:
    """Says whether one of its pools has no other replica up for its base model, which engines list first."""
    return any(
        not any(other is not replica and other.state is ReplicaState.UP for other in pool.serving(model))
        for pool in replica.pools
        for model in list(replica.facts.models)[:1] or [""]
    )
