"""What probes and requests show of a replica."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace
from typing import Final

from capq.broker.core.fleet import rooms
from capq.broker.core.fleet.allowance import AccountFault
from capq.broker.core.fleet.health import Probe
from capq.broker.core.fleet.members import Replica
from capq.broker.core.fleet.model_health import ModelHealth
from capq.broker.core.fleet.pace import timed_tokens
from capq.broker.core.fleet.stall import Stalls
from capq.broker.core.fleet.states import States
from capq.broker.core.fleet.work import Work
from capq.engines import engine_named
from capq.engines.engine import EngineFacts, EngineLoad
from capq.protocol.enums import Outcome, ReplicaState
from capq.protocol.messages import DECODE, PREFILL, ProviderLimits, Release

MODELS_OF_A_BAD_REPLICA: Final = 3  # If so many of its models fail, the fault is the replica's.
RUN_LEARNING: Final = 0.1


class Evidence:
    """Records each finding on its replica, and has the replica's state reviewed."""

    def __init__(self, states: States) -> None:
        self._states = states

    # What the broker sees of a replica.

    def probed(self, replica: Replica, probe: Probe, detail: str, now: float) -> None:
        health, was_unheard = replica.health, replica.is_unheard
        was_passing, was_away = health.passing, health.last_probe in (Probe.FAILED, Probe.LOADING)
        health.probed(probe, detail, now, is_last=probe is Probe.TIMED_OUT and _is_last(replica))
        if health.passing and was_passing is False:
            self._states.pending().emptied[replica] = None
        if was_unheard and not replica.is_unheard:  # One that is drained keeps its state.
            self._states.changed(replica)
        if was_away and probe is Probe.PASSED:
            self._restarted(replica)
        self._states.review(replica, now)

    def described(self, replica: Replica, facts: EngineFacts, now: float) -> None:
        if facts == replica.facts:
            return
        old, replica.facts = replica.facts, facts
        replica.limiter.described(facts)
        self._states.pending().described[replica] = None
        if facts.ranks != old.ranks or (old.started and facts.started and old.started != facts.started):
            self._states.pending().emptied[replica] = None
            self._restarted(replica)
        if facts.engine != old.engine:
            replica.load = replica.loaded_models = None
        if _announced(facts) != _announced(old):
            self._states.changed(replica)
        self._states.review(replica, now)

    def load_read(self, replica: Replica, load: EngineLoad | None, now: float) -> None:
        """Takes what an engine says that it is doing, or None if it gave no answer in time."""
        old, health, works = replica.load, replica.health, replica.leases.values()
        if load:
            if old and (load.prompt_tokens or 0) < (old.prompt_tokens or 0):
                self._restarted(replica)
            if replica.facts.first_rank is None:  # Nobody knows which rank has which request.
                load = replace(load, ranks=())
            if old and load.progress is not None and replica.stalls.compare(old, load, works, now):
                health.progress_at = now
            if load.is_asleep and not (replica.device or (old and old.is_asleep)):
                self._states.pending().emptied[replica] = None
            replica.cache_hits.read(old, load, is_decoder=replica.role == DECODE)
            replica.load, replica.load_read_at = load, now
            rooms.note_loaded(replica, load.loaded_models, old.loaded_models if old else None)
            if load.loaded_models is not None:
                self._look_at_models(replica, load.loaded_models, now)
        replica.limiter.read(load, replica.slots_used, now)
        is_frozen = not load and health.last_probe is Probe.TIMED_OUT
        if replica.may_be_asleep:
            replica.stalls = Stalls()
        elif replica.load and replica.load.progress is not None and (load or is_frozen):
            replica.stalls.look_at_ranks(works, replica.load, health.progress_at, now, is_frozen=is_frozen)
            replica.stalls.plan_trials(health.settings, now)
        self._states.review(replica, now)

    def tested(self, replica: Replica, rank: int, now: float, *, was_refused: bool) -> None:
        silence = replica.stalls.of_rank(rank)
        if was_refused:
            silence.refuses_test = True
        else:
            silence.reset()
        self._states.review(replica, now)

    def recall_slots(self, replica: Replica, slots: int, now: float) -> None:
        if not replica.limiter.learned_slots:
            replica.limiter.recall(slots)
            self._states.review(replica, now)

    def _look_at_models(self, replica: Replica, loaded: frozenset[str], now: float) -> None:
        """Ejects each model that has stalled, unless no other replica has it."""
        replica.stalls.look_at_models(replica.leases.values(), loaded, now)
        for model, silence in replica.stalls.models.items():
            is_news = silence.is_stalled and model not in replica.model_health.ejected_until
            if is_news and not _is_last(replica, model):
                replica.model_health.eject(model, replica.health.settings, now)
                self._states.changed(replica)

    def _restarted(self, replica: Replica) -> None:
        """Gives a replica a fresh start, since what was seen of its last process says nothing of this one."""
        if replica.model_health.ejected_until or replica.shared_contexts:
            self._states.changed(replica)
        replica.model_health, replica.stalls, replica.shared_contexts = ModelHealth(), Stalls(), frozenset()
        replica.health.readmit()
        replica.limiter.restarted()
        replica.pace.answers.clear()
        self._states.pending().restarted[replica] = None

    # What its requests show.

    def take_slot(self, replica: Replica, lease: Hashable, work: Work, *, is_granted: bool) -> None:
        """Counts a lease on a replica. One that is granted on an ejected replica is its trial."""
        replica.leases[lease] = work
        replica.slots_used += work.slots
        replica.pace.started(work)
        work.place = rooms.slots_beside(replica, work)
        replica.cache_hits.has_fetched |= work.is_handed_over
        replica.update_free()
        if replica.allowance:
            replica.allowance.take(work.acquire)
        if replica.loaded_models is not None:
            rooms.note_used(replica, work.model)
        if is_granted and replica.health.ejections:
            replica.health.trial = lease
        if is_granted and work.rank in replica.stalled_ranks:
            replica.stalls.of_rank(work.rank).put_off_trial(replica.health.settings, work.granted_at)
        if replica.state is not ReplicaState.UP or replica.takes_other_models or replica.stalled_ranks:
            self._states.review(replica, work.granted_at)

    def first_token(self, replica: Replica, lease: Hashable, after_s: float | None, now: float) -> None:
        replica.leases[lease].first_token_at = replica.health.progress_at = now
        replica.stalls.answered(replica.leases[lease])
        replica.pace.first_token(replica.leases[lease], now)
        if after_s is not None:
            replica.first_tokens.add(after_s)
            replica.limiter.first_token(replica.leases[lease], now)

    def limits_told(self, replica: Replica, lease: Hashable, limits: ProviderLimits, now: float) -> None:
        """Takes what a provider's answer has said. One that no pause would help is ejected."""
        health, work = replica.health, replica.leases.get(lease)
        if not (replica.allowance and work):
            return
        replica.allowance.told(work.acquire.model, limits, now)
        work.is_explained = limits.retry_after_s > 0 or limits.has_no_credit or limits.refuses_key
        if (limits.has_no_credit or limits.refuses_key) and (not health.ejections or lease is health.trial):
            replica.account_fault = AccountFault.NO_CREDIT if limits.has_no_credit else AccountFault.WRONG_KEY
            health.eject(replica.account_fault.value, now)
            self._states.review(replica, now)

    def return_slot(self, replica: Replica, lease: Hashable, release: Release, now: float) -> None:
        """Frees a lease's slot, and learns from its outcome."""
        had_room, work, health = replica.has_room, replica.leases.pop(lease), replica.health
        replica.slots_used -= work.slots
        replica.used_at = now
        replica.ended.append(lease)
        replica.cache_hits.released(release, work)
        replica.pace.ended(work, timed_tokens(work, release, replica.run_s, now), now)
        if is_served := release.outcome is Outcome.SERVED:
            health.progress_at = now
            if not work.acquire.is_preemptible:  # Nobody has to wait for the end of one that is.
                took_s = now - work.granted_at
                replica.run_s += RUN_LEARNING * (took_s - replica.run_s) if replica.run_s else took_s
            replica.stalls.answered(work)
            replica.model_health.served(work.model)
            replica.limiter.served(work, release.output_tokens, now)
            if not health.ejections or lease is health.trial:
                health.readmit()
                replica.account_fault = None
        elif release.outcome is not Outcome.UNSPECIFIED:
            self._failed(replica, lease, work, release, now)
        if release.was_crowded_out:
            self._crowded(replica, rooms.room_of(replica, work.model))
        if lease is health.trial:
            health.trial = None
        is_routine = is_served and replica.state is ReplicaState.UP
        if not is_routine:
            self._states.review(replica, now)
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
            self._states.changed(replica)
        elif replica.allowance or not _is_last(replica):
            health.eject(f"{errors} requests in a row failed", now)
        self._states.review(replica, now)

    def _crowded(self, replica: Replica, room: str) -> None:
        """Notes that a room's slots share one context, which llama.cpp tells in no other way."""
        if room not in replica.shared_contexts:
            replica.shared_contexts |= {room}
            self._states.changed(replica)

    def _failed(self, replica: Replica, lease: Hashable, work: Work, release: Release, now: float) -> None:
        health, outcome = replica.health, release.outcome
        replica.failures += 1
        if work.is_explained:
            return
        if replica.allowance and not release.is_in_doubt:  # No probe would take it out.
            health.failed(lease, now, is_last=False)
        elif outcome is Outcome.UNREACHABLE:
            health.unreachable()
            self._states.pending().suspects[replica] = None
        elif release.is_leaving:
            health.leaving(lease, now)
        elif outcome is Outcome.REFUSED and (replica.leases or not replica.is_probed):
            # Without a queue, a lower limit would only refuse more.
            if any(pool.settings.max_waiting for pool in replica.pools):
                replica.limiter.refused(rooms.slots_beside(replica, work), now)
        elif release.is_in_doubt and lease is not health.trial:
            replica.model_health.errors[work.model] += 1
        else:  # That includes an idle replica that refuses, which is not full but broken.
            health.failed(lease, now, is_last=_is_last(replica))


def _is_last(replica: Replica, model: str = "") -> bool:
    """Says whether one of its pools has no other replica up for a model, or for its first: the base model."""
    model = model or next(iter(replica.facts.models), "")
    prefilling = replica.role == PREFILL and not engine_named(replica.facts.engine).decodes_alone
    peers = (pool.serving(model, prefilling=prefilling) for pool in replica.pools)
    return any(
        not any(other is not replica and other.state is ReplicaState.UP for other in each) for each in peers
    )


def _announced(facts: EngineFacts) -> tuple[object, ...]:
    """Picks the facts that `replica_info` tells, or that pools group by.

    A model's entry has the time in it, so only names count.
    """
    return (
        facts.engine,
        facts.ranks,
        facts.first_rank,
        facts.lacking_routes,
        facts.refuses_key,
        facts.runs_models_apart,
        facts.role,
        facts.bootstrap_port,
        set(facts.models),
        facts.lists_models,
        facts.context_length,
        facts.listings,
        facts.unsalted_routes,
        facts.caches_nothing,
        facts.capacity,
    )
