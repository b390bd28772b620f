"""Derives each replica's state and limit from all that is known of it, and collects what has changed."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Final

from capq.broker.core.fleet import rooms
from capq.broker.core.fleet.health import Probe
from capq.broker.core.fleet.members import Pool, Replica, Replicas
from capq.broker.core.fleet.slowness import find_slow
from capq.engines import engine_named
from capq.net.addresses import replica_key
from capq.protocol.enums import ReplicaState

WATCHED_S: Final = 30.0  # Even in a large fleet, a busy engine's load is read more often than this.
LOOK_S: Final = 0.25
COMPARE_S: Final = 1.0


@dataclass(slots=True)
class FleetChanges:
    """What has changed since the last `States.take_changes`."""

    replicas: Replicas = field(default_factory=dict)  # They changed in any way that is shown, or are gone.
    described: Replicas = field(default_factory=dict)  # Their facts changed.
    emptied: Replicas = field(default_factory=dict)  # They restarted or were removed, and lost their caches.
    restarted: Replicas = field(default_factory=dict)
    suspects: Replicas = field(default_factory=dict)  # A frontend could not reach them.
    regrouped: dict[Pool, None] = field(default_factory=dict)  # Other replicas now serve their models.
    roomier: dict[Pool, None] = field(default_factory=dict)  # Their replicas may have more room.
    removed: list[Pool] = field(default_factory=list)


class States:
    """Keeps each replica's state up to date. The rest of the core learns of changes from `take_changes`."""

    def __init__(self, replicas: dict[str, Replica]) -> None:
        """`replicas` is the fleet's own table. `review` deletes a removed replica once it has no lease."""
        self.changes: FleetChanges | None = None
        self.first_urls: set[str] | None = None  # The replicas that the broker started with.
        self._replicas = replicas
        self._unsteady: Replicas = {}
        self._looked_at = self._compared_at = -math.inf

    def take_changes(self) -> FleetChanges | None:
        changes, self.changes = self.changes, None
        for pool in changes.regrouped if changes else ():
            pool.regroup()
        return changes

    def tick(self, now: float) -> None:
        for replica in list(self._unsteady):
            self.review(replica, now)
        if now - self._looked_at >= LOOK_S:
            self._looked_at = now
            for replica in [each for each in self._replicas.values() if each.leases]:
                if replica.limiter.goes_by_timings:
                    replica.limiter.look(rooms.fullest(replica), now)
                    self.review(replica, now)
        if now - self._compared_at >= COMPARE_S:
            self._compared_at = now
            for pool in {pool for replica in self._replicas.values() for pool in replica.pools}:
                pool.slow = find_slow(pool, now)

    def review(self, replica: Replica, now: float) -> None:
        """Derives a replica's state, capacity and limit. Nothing else sets them."""
        health, limiter = replica.health, replica.limiter
        was_halted, health.halted_for = health.halted_for, _halted_for(replica)
        if was_halted and not health.halted_for:
            health.readmit()  # The halt explains the requests that it failed.
        if replica.model_health.ejected_until and replica.model_health.readmit_due(now):
            self.changed(replica)
        state = health.state
        if replica.drained:
            state = ReplicaState.DRAINING if replica.leases else ReplicaState.DRAINED
        elif state is ReplicaState.DOWN and _is_finishing(replica, now):
            state = ReplicaState.EJECTED  # Frontends would take their requests away from one that is down.
        if state is ReplicaState.UP and replica.state is not state and self._joins_busy_pool(replica):
            limiter.start_slowly(now, health.settings.slow_start)
        self._note_stalls(replica, now)
        capacity, replica.room_limit = rooms.total(replica, limiter.capacity), limiter.limit(now)
        limit = _limit(replica, now)
        if (state, limit > 0) != (replica.state, replica.limit > 0):
            self.changed(replica)
        elif capacity != replica.capacity:
            self.pending().replicas[replica] = None
        if limit > replica.limit:
            self.pending().roomier.update(dict.fromkeys(replica.pools))
        replica.state, replica.capacity, replica.limit = state, capacity, limit
        replica.takes_other_models = state is ReplicaState.UP and rooms.grows_by_model(replica)
        replica.update_free()
        for pool in replica.pools:
            (pool.starting.add if state is ReplicaState.STARTING else pool.starting.discard)(replica)
        self._unsteady.pop(replica, None)
        if not replica.pools and not replica.leases:
            self.pending().emptied[replica] = self.pending().replicas[replica] = None
            self._replicas.pop(replica_key(replica.url), None)
        elif health.ejections or replica.model_health.ejected_until or not limiter.is_steady(now):
            self._unsteady[replica] = None

    def set_resting(self, replica: Replica, *, is_resting: bool) -> None:
        replica.is_resting = is_resting
        replica.update_free()
        self.pending().roomier.update(dict.fromkeys(replica.pools))

    def changed(self, replica: Replica) -> None:
        """Notes a change that frontends must hear of, and that may alter which requests a replica serves."""
        self.pending().replicas[replica] = None
        self.pending().regrouped.update(dict.fromkeys(replica.pools))

    def pending(self) -> FleetChanges:
        """Gives the changes that have yet to be taken, for the caller to add to."""
        if self.changes is None:
            self.changes = FleetChanges()
        return self.changes

    def _note_stalls(self, replica: Replica, now: float) -> None:
        """Lists the parts that have stalled. There are none on a replica that is down for certain."""
        stalls = replica.stalls
        is_asleep = replica.may_be_asleep or _is_asleep(replica)
        is_guess = (replica.health.passing or _may_be_draining(replica)) and not is_asleep
        ranks = tuple(n for n in range(replica.facts.ranks) if is_guess and stalls.of_rank(n).is_stalled)
        models = tuple(model for model, each in stalls.models.items() if is_guess and each.is_stalled)
        if (ranks, models) != (replica.stalled_ranks, replica.stalled_models):
            self.changed(replica)
        replica.stalled_ranks, replica.stalled_models = ranks, models
        replica.shut_ranks = tuple(number for number in ranks if now < stalls.of_rank(number).trial_at)

    def _joins_busy_pool(self, replica: Replica) -> bool:
        if replica.state is ReplicaState.STARTING and replica.url in (self.first_urls or ()):
            return False  # It was there before this broker.
        return any(
            pool.leases and any(other.state is ReplicaState.UP for other in pool.replicas)
            for pool in replica.pools
        )


def _is_finishing(replica: Replica, now: float) -> bool:
    """Says whether an engine that fails its probe is draining. If it stops working, it is found stalled."""
    is_watched = now - replica.load_read_at < WATCHED_S
    return is_watched and not replica.health.halted_for and _may_be_draining(replica)


def _may_be_draining(replica: Replica) -> bool:
    drains = engine_named(replica.facts.engine).drains_while_unready
    return drains and bool(replica.leases) and replica.health.last_probe is not Probe.FAILED


def _limit(replica: Replica, now: float) -> int:
    if replica.drained or _is_asleep(replica):
        return 0
    ranks, used = replica.facts.ranks, replica.slots_used
    limit = replica.health.allowed(rooms.total(replica, replica.room_limit), used, now)
    for_working_ranks = math.ceil(limit * (ranks - len(replica.stalled_ranks)) / ranks)
    if replica.shut_ranks != replica.stalled_ranks:
        return min(limit, max(for_working_ranks, used + 1))
    return for_working_ranks


def _is_asleep(replica: Replica) -> bool:
    """Says whether an engine sleeps that nobody will wake."""
    return bool(replica.load and replica.load.is_asleep and not replica.device)


def _halted_for(replica: Replica) -> str:
    if _is_asleep(replica):
        return "its engine is asleep"
    return "its engine has requests, and makes no tokens" if replica.stalls.is_whole else ""
