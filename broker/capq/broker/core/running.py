"""The leases that hold a slot or run on a fallback server, from their start to their end."""

from __future__ import annotations

import math
from functools import lru_cache

from msgspec.structs import replace

from capq.broker.core.devices.turns import DeviceTurns
from capq.broker.core.fleet.members import Replica
from capq.broker.core.fleet.registry import Fleet
from capq.broker.core.fleet.work import Work
from capq.broker.core.history import EndedLeases
from capq.broker.core.ledger import NO_RELEASE, LeaseRecord
from capq.broker.core.placement.plan import Place
from capq.broker.core.placement.policy import Placement
from capq.broker.core.tenants.accounts import served_model
from capq.broker.core.tenants.usage import UsageBook
from capq.broker.core.waiting import WaitingLeases
from capq.engines import engine_named
from capq.protocol.acquires import is_free
from capq.protocol.enums import Outcome
from capq.protocol.messages import RESUMING_PRIORITY, Release
from capq.protocol.usage import report_of


class RunningLeases:
    """Tells a lease's replica, pool, tenant and placement when it starts, has its first token, and ends."""

    def __init__(
        self,
        fleet: Fleet,
        placement: Placement,
        book: UsageBook,
        waiting: WaitingLeases,
        history: EndedLeases,
        turns: DeviceTurns,
    ) -> None:
        self.preemptible: dict[LeaseRecord, None] = {}  # Those that can be asked back.
        self._fleet = fleet
        self._placement = placement
        self._book = book
        self._waiting = waiting
        self._history = history
        self._turns = turns
        self._fallback_at = lru_cache(Replica)  # These only carry a URL, and the fleet never has them.

    def start(self, lease: LeaseRecord, place: Place, now: float, *, is_granted: bool) -> None:
        """Counts a lease on its replica. If it is not granted, its frontend has declared it."""
        assert lease.plan
        lease.state, lease.replica, lease.wait_ended_at = "running", place.replica, now
        acquire, replica = lease.acquire, place.replica
        work = Work(now, lease.listed_model(), place.rank, acquire)
        if acquire.sequences > 1 and (acquire.generates or engine_named(replica.facts.engine).counts_inputs):
            work.slots = acquire.sequences
        if lease.plan.decoding:
            work.first_token_at = now
        work.is_handed_over, work.byte_s = bool(lease.prefill), self._placement.slowest_byte_s(lease.plan)
        self._fleet.evidence.take_slot(replica, lease, work, is_granted=is_granted)
        if lease.pool:
            lease.pool.leases.add(lease)
            if lease.is_batch:
                lease.pool.batch_leases.add(lease)
                if acquire.is_preemptible:
                    replica.preemptible[lease] = self.preemptible[lease] = None
            if lease.charge:
                lease.pool.tenants[acquire.tenant].in_flight += 1
        self._placement.started(lease.plan, place, work.slots, now)
        if replica.takes_turns:
            self._turns.started(lease, replica, now)
        if lease.charge:
            lease.charge.reserve(acquire, replica.facts.context_length or 0)
            self._waiting.pass_budget_on(lease)

    def start_on_fallback(self, lease: LeaseRecord, url: str, now: float) -> None:
        """Starts a lease that only its tenant and its session count, whichever pool may list that URL."""
        lease.state, lease.replica, lease.wait_ended_at = "running", self._fallback_at(url), now
        lease.session.leases[lease.acquire.lease] = lease
        if lease.charge:
            lease.charge.reserve(lease.acquire, 0)

    def first_token(self, lease: LeaseRecord, after_s: float | None, now: float) -> None:
        """Notes that a lease's answer has begun, `after_s` from its grant if that is known."""
        if not lease.replica or (lease.plan and lease.plan.decoding):
            return
        if after_s is not None and 0 <= after_s < math.inf:
            lease.first_token_s = after_s
        else:
            after_s = None
        if not lease.plan:
            return
        if after_s is not None:
            if lease.prefill and lease.prefill.first_token_s:
                self._placement.handed_over(lease.plan, after_s - lease.prefill.first_token_s)
            is_apart = (
                lease.is_batch or lease.acquire.is_prefill or lease.acquire.priority == RESUMING_PRIORITY
            )
            if lease.pool and not is_apart:
                lease.pool.first_tokens.add(lease.wait_ended_at - lease.arrived_at + after_s)
        self._fleet.evidence.first_token(lease.replica, lease, after_s, now)
        if lease.replica.takes_turns:
            self._turns.answered(lease, lease.replica, now, is_first_token=True)
        if lease.acquire.doubted or lease.prefill:
            self._settle_doubt(lease, now)
        self._waiting.eased(self._placement.first_token(lease.plan, after_s, now))

    def end(self, lease: LeaseRecord, release: Release, now: float) -> None:
        """Frees a lease's slot, and settles its charge."""
        if lease.state == "finished":  # A prefill ends with its request, which may have come first.
            return
        if lease.prefill:
            self.end(lease.prefill, NO_RELEASE, now)  # Its frontend may never have heard of that one.
        del lease.session.leases[lease.acquire.lease]
        lease.state, lease.release, lease.ended_at = "finished", release, now
        self._settle(lease, release, now)
        if not lease.acquire.to_fallback:
            self._free_slot(lease, release, now)
        self._history.add(lease)

    def _settle(self, lease: LeaseRecord, release: Release, now: float) -> None:
        acquire, charge, book = lease.acquire, lease.charge, self._book
        # Without a release, its frontend declares it again, or reports its usage.
        if is_free(acquire, release) or (release is NO_RELEASE and lease.session.generation):
            if charge:
                charge.account.refund(charge, now)
        else:
            report = report_of(acquire, release, now + book.unix_offset)
            report.model = report.model or served_model(acquire, lease.pool)
            book.add(lease.session.id, report, is_reported_later=release.is_reported_later)
            if charge:
                charge.account.settle(charge, acquire, release, report, now)
        self._waiting.pass_budget_on(lease)

    def _free_slot(self, lease: LeaseRecord, release: Release, now: float) -> None:
        replica, pool = lease.replica, lease.pool
        assert replica and lease.plan
        if release.outcome is Outcome.SERVED and not lease.plan.decoding:
            self._settle_doubt(lease, now)
        if pool:
            pool.leases.remove(lease)
            if lease.is_batch:
                pool.batch_leases.remove(lease)
                replica.preemptible.pop(lease, None)
                self.preemptible.pop(lease, None)
            pool.releases += not lease.acquire.is_prefill
            if lease.charge:
                pool.tenants[lease.acquire.tenant].ended(lease.acquire, release)
        # The cached tokens of a split request were those of its prefill replica.
        own = replace(release, cached_tokens=0) if lease.prefill else release
        self._fleet.evidence.return_slot(replica, lease, own, now)
        if replica.takes_turns:
            self._turns.answered(lease, replica, now, is_first_token=False)
        self._waiting.eased(self._placement.ended(lease.plan, own, now))
        if lease.charge and (queue := self._waiting.queue_of(lease)):
            queue.fairness.settled(lease.charge)

    def _settle_doubt(self, lease: LeaseRecord, now: float) -> None:
        """Blames the replica that answered a request with a server error, since the request works here."""
        if lease.acquire.doubted and (replica := self._fleet.find(lease.acquire.doubted)):
            self._fleet.evidence.blame(replica, lease.listed_model(), now)
        if (prefill := lease.prefill) and prefill.replica and prefill.release and prefill.release.is_in_doubt:
            self._fleet.evidence.blame(prefill.replica, lease.listed_model(), now)
