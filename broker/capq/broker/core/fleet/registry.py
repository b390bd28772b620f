"""Keeps the pools and replicas, and makes them match the settings."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

from capq.broker.core.fleet.allowance import Allowance
from capq.broker.core.fleet.announcements import pool_route, replica_access
from capq.broker.core.fleet.evidence import Evidence
from capq.broker.core.fleet.health import Probe
from capq.broker.core.fleet.members import Pool, Replica
from capq.broker.core.fleet.states import States
from capq.config.pools import PoolConfig, ReplicaConfig
from capq.engines import PROVIDER
from capq.engines.engine import EngineFacts
from capq.net.addresses import replica_key
from capq.protocol.messages import PoolRoute

MAX_EXPECTED_POOLS: Final = 10_000

_EXPECTED: Final = PoolConfig(when_down="wait")


class Fleet:
    """Holds the pools and replicas. What is seen of them goes to `evidence`."""

    def __init__(self) -> None:
        self.pools: dict[str, Pool] = {}
        self.replicas: dict[str, Replica] = {}  # By key. A removed one stays until its leases have ended.
        self.routes: dict[str, PoolRoute] = {}
        self.states = States(self.replicas)
        self.evidence = Evidence(self.states)
        self._expected: dict[str, Pool] = {}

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
        self.states.pending().removed += self._expected.values()
        self._expected = {}

    def configure(self, settings: Mapping[str, PoolConfig], now: float) -> None:
        """Makes the fleet match the settings. A pool whose settings are the same object is left alone."""
        old, changes = self.pools, self.states.pending()
        removed = [pool for name, pool in old.items() if name not in settings]
        self.pools = {
            name: old.get(name) or self._expected.pop(name, None) or Pool(name, each)
            for name, each in settings.items()
        }
        # A replica follows the first of its pools, so their order counts too.
        is_in_order = [name for name in old if name in settings] == [name for name in settings if name in old]
        changed = {
            pool: None
            for name, pool in self.pools.items()
            if not (is_in_order and name in old and pool.settings is settings[name])
        }
        entries: dict[Replica, list[tuple[Pool, ReplicaConfig]]] = {
            replica: [] for pool in (*removed, *changed) for replica in pool.replicas
        }
        for pool in changed:
            pool.settings, pool.free, pool.starting = settings[pool.name], {}, set()
            pool.replicas = {self.find_or_add(entry.url): None for entry in pool.settings.replicas}
            pool.declared_models = _declared_models(pool)
            entries |= {replica: [] for replica in pool.replicas}
        for pool in self.pools.values():
            for entry in () if entries.keys().isdisjoint(pool.replicas) else pool.settings.replicas:
                if (replica := self.find_or_add(entry.url)) in entries:
                    entries[replica].append((pool, entry))
        for replica, its_entries in entries.items():
            self._configure_replica(replica, its_entries, now)
        self.routes = {
            name: pool_route(pool) if pool in changed else self.routes[name]
            for name, pool in self.pools.items()
        }
        changes.removed += removed
        changes.regrouped |= changed
        if self.states.first_urls is None:
            self.states.first_urls = {replica.url for replica in entries}

    def _configure_replica(
        self, replica: Replica, entries: list[tuple[Pool, ReplicaConfig]], now: float
    ) -> None:
        replica.pools = list(dict.fromkeys(pool for pool, _ in entries))
        replica.drained = any(e.drained for _, e in entries) or all(p.settings.drained for p in replica.pools)
        role = next((entry.role for _, entry in entries if entry.role != "both"), "")
        if (entries and role != replica.configured_role) or (replica.is_evacuated and not replica.drained):
            replica.configured_role, replica.is_evacuated = role, replica.is_evacuated and replica.drained
            self.states.changed(replica)
        if entries:
            own = [entry.capacity for _, entry in entries if entry.capacity]
            pooled = [pool.settings.capacity for pool in replica.pools if pool.settings.capacity]
            replica.limiter.configured = min(own or pooled, default=0)
            replica.zone = next((entry.zone for _, entry in entries if entry.zone), "")
            if (device := next((entry.device for _, entry in entries if entry.device), "")) != replica.device:
                replica.device, replica.is_resting, replica.may_be_asleep = device, bool(device), bool(device)
                self.states.changed(replica)
            replica.settings = replica.pools[0].settings
            replica.health.settings = replica.settings.health
            if (access := replica_access(replica, entries)) != replica.access:
                if replica.account_fault and access.headers != replica.access.headers:  # It has a new key.
                    replica.account_fault = None
                    replica.health.readmit()
                replica.access = access
                self.states.pending().replicas[replica] = None
            is_provider = any(pool.settings.provider for pool in replica.pools)
            if is_provider != (replica.allowance is not None):
                replica.allowance, replica.account_fault = Allowance() if is_provider else None, None
                self.evidence.described(replica, EngineFacts(PROVIDER.name if is_provider else ""), now)
            if not replica.is_probed:
                replica.health.probed(Probe.PASSED, "", now, is_last=False)
        self.states.review(replica, now)

    def evacuate(self, replica: Replica) -> None:
        replica.is_evacuated = replica.drained
        self.states.changed(replica)


def _declared_models(pool: Pool) -> tuple[str, ...]:
    """Lists what a pool serves without its replicas' word. One that is scaled to zero keeps its last."""
    settings = pool.settings
    is_scaled_to_zero = not pool.replicas and (settings.discovery or settings.when_down == "wait")
    return settings.models or (tuple(sorted(pool.models.listed)) if is_scaled_to_zero else ())
