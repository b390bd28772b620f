"""Keeps the pools and replicas, and derives each replica's state and limit from all that is known of it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from capq.broker.core.fleet.announcements import pool_route, replica_access
from capq.broker.core.fleet.health import Probe
from capq.broker.core.fleet.members import Pool, Replica, Replicas
from capq.broker.core.fleet.model_health import ModelHealth
from capq.broker.core.fleet.work import Work
from capq.config.pools import PoolConfig, ReplicaConfig
from capq.engines import engine_named
from capq.engines.engine import EngineFacts, EngineLoad
from capq.net.addresses import replica_key
from capq.protocol.messages import DECODE, PREFILL, Outcome, PoolRoute, Release, ReplicaState

MAX_EXPECTED_POOLS = 10_000
OCCUPANCY_LOOK_S = 0.25
MODELS_OF_A_BAD_REPLICA = 3  # If so many of its models fail, the fault is the replica's.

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
    """Holds the pools and replicas. What others must do about a change, they learn from `take_changes`."""

    def __init__(self) -> None:
        self.pools: dict[str, Pool] = {}
        self.replicas: dict[str, Replica] = {}  # By key. A removed one stays until its leases have ended.
        self.routes: dict[str, PoolRoute] = {}
        self.changes: FleetChanges | None = None
        self._expected: dict[str, Pool] = {}
        self._unsteady: Replicas = {}
        self._looked_at = -math.inf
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
        role = next((entry.role for _, entry in entries if entry.role != "both"), "")
        if (entries and role != replica.configured_role) or (replica.is_evacuated and not replica.drained):
            replica.configured_role, replica.is_evacuated = role, replica.is_evacuated and replica.drained
            self._changed(replica)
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

    def evacuate(self, replica: Replica) -> None:
        replica.is_evacuated = replica.drained
        self._changed(replica)

    # What the broker sees of a replica.

    def probed(self, replica: Replica, probe: Probe, detail: str, now: float) -> None:
        health = replica.health
        was_passing, was_away = health.passing, health.last_probe in (Probe.FAILED, Probe.LOADING)
        health.probed(probe, detail, now, is_last=probe is Probe.TIMED_OUT and _is_last(replica))
        if health.passing and was_passing is False:
            self._news().emptied[replica] = None
        if was_away and probe is Probe.PASSED:
            self._restarted(replica)
        self.review(replica, now)

    def described(self, replica: Replica, facts: EngineFacts, now: float) -> None:
        if facts == replica.facts:
            return
        old, replica.facts = replica.facts, facts
        replica.limiter.described(facts)
        self._news().described[replica] = None
        if facts.ranks != old.ranks or (old.started and facts.started and old.started != facts.started):
            self._news().emptied[replica] = None
            self._restarted(replica)
        if facts.engine != old.engine:
            replica.load = replica.loaded_models = None
        if _announced(facts) != _announced(old):
            self._changed(replica)
        self.review(replica, now)

    def load_read(self, replica: Replica, load: EngineLoad | None, now: float) -> None:
        """Takes what an engine says that it is doing, or None if it gave no answer in time."""
        old, health, stall = replica.load, replica.health, replica.stall
        if load:
            if old and (load.prompt_tokens or 0) < (old.prompt_tokens or 0):
                self._restarted(replica)
            if old and load.progress is not None and stall.compare(old, load):
                health.progress_at = now
            if load.is_asleep and not (old and old.is_asleep):
                self._news().emptied[replica] = None
            replica.cache_hits.read(old, load, is_decoder=replica.role == DECODE)
            replica.limiter.read(old, load, replica.slots_used, now)
            replica.load, replica.load_read_at = load, now
            self._set_loaded_models(replica, load.loaded_models)
        is_frozen = not load and health.last_probe is Probe.TIMED_OUT
        if replica.load and replica.load.progress is not None and (load or is_frozen):
            stall.look(replica.leases.values(), health.progress_at, now, is_frozen=is_frozen)
        self.review(replica, now)

    def passed_test(self, replica: Replica, now: float) -> None:
        replica.stall.lives()
        self.review(replica, now)

    def recall_slots(self, replica: Replica, slots: int, now: float) -> None:
        if not replica.limiter.learned_slots:
            replica.limiter.recall(slots)
            self.review(replica, now)

    def _set_loaded_models(self, replica: Replica, loaded: frozenset[str] | None) -> None:
        if (loaded is None) != (replica.loaded_models is None):
            self._news().regrouped.update(dict.fromkeys(replica.pools))
        replica.loaded_models = None if loaded is None else loaded.union(_models_in_use(replica))

    def _restarted(self, replica: Replica) -> None:
        """Gives a replica a fresh start, since what was seen of its last process says nothing of this one."""
        if replica.model_health.ejected_until:
            self._changed(replica)
        replica.model_health = ModelHealth()
        replica.health.readmit()
        replica.stall.lives()
        replica.limiter.restarted()

    # What its requests show.

    def take_token(self, replica: Replica, lease: Hashable, work: Work, *, is_granted: bool) -> None:
        """Counts a lease on a replica. One that is granted on an ejected replica is its trial."""
        replica.leases[lease] = work
        replica.slots_used += work.slots
        replica.cache_hits.has_fetched |= work.is_handed_over
        replica.update_free()
        if replica.loaded_models is not None and work.model:
            replica.loaded_models |= {work.model}
        if is_granted and replica.health.ejections:
            replica.health.trial = lease
        if replica.state is not ReplicaState.UP:
            self.review(replica, work.granted_at)

    def first_token(self, replica: Replica, lease: Hashable, after_s: float | None, now: float) -> None:
        replica.leases[lease].first_token_at = replica.health.progress_at = now
        if after_s is not None:
            replica.first_tokens.add(after_s)
            replica.limiter.occupancy.first_token(after_s)

    def return_token(self, replica: Replica, lease: Hashable, release: Release, now: float) -> None:
        """Frees a lease's token, and learns from its outcome."""
        had_room, work, health = replica.has_room, replica.leases.pop(lease), replica.health
        replica.slots_used -= work.slots
        replica.used_at = now
        replica.ended.append(lease)
        replica.cache_hits.released(release, work)
        if release.outcome is Outcome.SERVED:
            health.progress_at = now
            replica.model_health.served(work.model)
            replica.limiter.served(work, replica.leases.values(), release.output_tokens, now)
            if not health.ejections or lease is health.trial:
                health.readmit()
        elif release.outcome is not Outcome.UNSPECIFIED:
            self._failed(replica, lease, work, release, now)
        if lease is health.trial:
            health.trial = None
        is_routine = release.outcome is Outcome.SERVED and replica.state is ReplicaState.UP
        if not is_routine or replica.limiter.capacity != replica.capacity:
            self.review(replica, now)
        elif not had_room:
            replica.update_free()

    def blame(self, replica: Replica, model: str, now: float) -> None:
        """Ejects a replica in doubt, or one model of it, now that another has served what it failed."""
        health, models, listed = replica.health, replica.model_health, replica.facts.models
        errors = models.errors[model]
        if errors < health.settings.eject_after or health.ejections or model in models.ejected_until:
            return
        if model in listed and len(models.ejected_until) + 1 < min(len(listed), MODELS_OF_A_BAD_REPLICA):
            models.eject(model, health.settings, now)
            self._changed(replica)
        elif not _is_last(replica):
            health.eject(f"{errors} requests in a row failed", now)
        self.review(replica, now)

    def _failed(self, replica: Replica, lease: Hashable, work: Work, release: Release, now: float) -> None:
        health, outcome = replica.health, release.outcome
        replica.failures += 1
        if outcome is Outcome.UNREACHABLE:
            health.unreachable()
            self._news().suspects[replica] = None
        elif release.is_leaving:
            health.leaving(lease, now)
        elif outcome is Outcome.REFUSED and (replica.leases or not replica.is_probed):
            # Without a queue, a lower limit would only refuse more.
            if any(pool.settings.max_waiting for pool in replica.pools):
                replica.limiter.refused(replica.slots_used, now)
        elif release.is_in_doubt and lease is not health.trial:
            replica.model_health.errors[work.model] += 1
        else:  # That includes an idle replica that refuses, which is not full but broken.
            health.failed(lease, now, is_last=_is_last(replica))

    # What follows from all that.

    def tick(self, now: float) -> None:
        for replica in list(self._unsteady):
            self.review(replica, now)
        if now - self._looked_at >= OCCUPANCY_LOOK_S:
            self._looked_at = now
            for replica in [each for each in self.replicas.values() if each.leases]:
                if replica.limiter.needs_occupancy:
                    replica.limiter.look(replica.leases.values(), now)
                    self.review(replica, now)

    def review(self, replica: Replica, now: float) -> None:
        """Derives a replica's state, capacity and limit. Nothing else sets them."""
        health, limiter = replica.health, replica.limiter
        was_halted, health.halted_for = health.halted_for, _halted_for(replica)
        if was_halted and not health.halted_for:
            health.readmit()  # The halt explains the requests that it failed.
        if replica.model_health.ejected_until and replica.model_health.readmit_due(now):
            self._changed(replica)
        state = health.state
        if replica.drained:
            state = ReplicaState.DRAINING if replica.leases else ReplicaState.DRAINED
        if state is ReplicaState.UP and replica.state is not state and self._joins_busy_pool(replica):
            limiter.start_slowly(now, health.settings.slow_start)
        limit = 0 if replica.drained else health.allowed(limiter.limit(now), replica.slots_used, now)
        if (state, limit > 0) != (replica.state, replica.limit > 0):
            self._changed(replica)
        elif limiter.capacity != replica.capacity:
            self._news().replicas[replica] = None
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
        elif health.ejections or replica.model_health.ejected_until or not limiter.is_steady(now):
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
    model = next(iter(replica.facts.models), "")
    prefilling = replica.role == PREFILL and not engine_named(replica.facts.engine).decodes_alone
    peers = (pool.serving(model, prefilling=prefilling) for pool in replica.pools)
    return any(
        not any(other is not replica and other.state is ReplicaState.UP for other in each) for each in peers
    )


def _halted_for(replica: Replica) -> str:
    if replica.load and replica.load.is_asleep:
        return "its engine is asleep"
    return "its engine has requests, and makes no tokens" if replica.stall.is_stalled else ""


def _models_in_use(replica: Replica) -> set[str]:
    return {work.model for work in replica.leases.values() if work.model}


def _announced(facts: EngineFacts) -> tuple[object, ...]:
    """Picks the facts that frontends route by. A model's entry has the time in it, so only names count."""
    return (
        facts.engine,
        facts.ranks,
        facts.role,
        facts.bootstrap_port,
        set(facts.models),
        facts.lists_models,
        facts.context_length,
        facts.listings,
    )
