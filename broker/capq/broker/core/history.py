"""The leases that have lately ended, which are kept for inspection and for a trace."""

from __future__ import annotations

import math
from collections import deque
from typing import Final, NamedTuple

from capq.broker.core.ledger import LeaseRecord, SessionRecord, without_hashes
from capq.broker.core.targets import Targets
from capq.broker.core.tenants.accounts import served_model
from capq.protocol.messages import MAX_NAME_LENGTH, Acquire, Rejection, Release

RECENT_LEASES: Final = 10_000
RECENT_REJECTIONS: Final = 1000  # They are kept apart, so that strangers cannot push real requests out.
# An ended lease keeps so many, since dropping them would cost more than it saves.
KEPT_HASH_BYTES: Final = 256


class FinishedLease(NamedTuple):
    acquire: Acquire
    release: Release
    arrived_at: float
    model: str  # As its pool lists it.


class EndedLeases:
    def __init__(self, targets: Targets, *, records_trace: bool) -> None:
        self._targets = targets
        self.recent: deque[LeaseRecord] = deque(maxlen=RECENT_LEASES)  # In the order of their ends.
        self.rejected: deque[LeaseRecord] = deque(maxlen=RECENT_REJECTIONS)
        self.finished: list[FinishedLease] = []  # For the trace, until `take_finished`.
        self._records_trace = records_trace

    def add(self, lease: LeaseRecord) -> None:
        """Keeps a lease that has ended, without a long prompt's hashes. A prefill counts with its request."""
        acquire = lease.acquire
        if not acquire.is_prefill:
            self.recent.append(lease)
            if acquire.target:
                self._targets.count(lease)
            if self._records_trace and lease.plan and lease.replica and lease.release:
                model = served_model(acquire, lease.pool)
                self.finished.append(FinishedLease(acquire, lease.release, lease.arrived_at, model))
        if len(acquire.block_hashes) > KEPT_HASH_BYTES:
            lease.acquire = without_hashes(acquire)
            if lease.plan:
                lease.plan.acquire = lease.acquire

    def add_rejection(self, session: SessionRecord, rejection: Rejection, now: float) -> None:
        """Keeps a request that its frontend has refused by itself, as if it had been a lease."""
        if min(rejection.took_s, rejection.ago_s) < 0 or not math.isfinite(
            rejection.took_s + rejection.ago_s
        ):
            return
        texts = rejection.pool, rejection.model, rejection.request_id, rejection.tenant, rejection.error
        pool, model, request_id, tenant, error = (each[:MAX_NAME_LENGTH] for each in texts)
        acquire, ended_at = Acquire(0, pool, model, request_id, tenant=tenant), now - rejection.ago_s
        lease = LeaseRecord(session, acquire, None, ended_at - rejection.took_s)
        lease.state, lease.ended_at = "refused", ended_at
        lease.wait_ended_at, lease.release = lease.arrived_at, Release(status=rejection.status, error=error)
        self.rejected.append(lease)

    def take_finished(self) -> list[FinishedLease]:
        finished, self.finished = self.finished, []
        return finished
