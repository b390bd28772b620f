"""Ties a slot to the one call that uses it.

This uses private parts of Ray, so pyproject.toml has an upper bound on it. If one moves, the import fails.

Ray's `on_request_completed` names a call by its replica and request id. Calls that fan out from one request
share that id, as do a rejected attempt and its retry, so a release by it could free another call's slot.
It is also never called for a reservation that goes unused.
"""

from __future__ import annotations

import asyncio
from typing import Any

from ray.serve._private.common import ReplicaQueueLengthInfo, RequestMetadata
from ray.serve._private.replica_result import ReplicaResult
from ray.serve.request_router import PendingRequest, RunningReplica

from capq.protocol.enums import Outcome
from capq.ray.broker_session import BrokerSession
from capq.session.leases import OwnLease


class GrantedReplica:
    """Stands in for a `RunningReplica` during one attempt, and releases the slot however that ends."""

    def __init__(self, replica: RunningReplica, lease: OwnLease, broker: BrokerSession) -> None:
        self._replica = replica
        self._lease = lease
        self._broker = broker
        self._loop = asyncio.get_running_loop()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replica, name)

    def try_send_request(self, pr: PendingRequest, with_rejection: bool) -> ReplicaResult:
        try:
            result = self._replica.try_send_request(pr, with_rejection)
        except BaseException:
            self._release()
            raise
        if with_rejection:
            self._intercept_verdict(result)
        else:
            result.add_done_callback(self._ended)
        return result

    async def reserve_slot(self, request_metadata: RequestMetadata) -> tuple[str, ReplicaQueueLengthInfo]:
        try:
            slot, verdict = await self._replica.reserve_slot(request_metadata)
        except BaseException:
            self._release()
            raise
        if not verdict.accepted:
            self._release(Outcome.REFUSED)
        return slot, verdict

    async def release_slot(self, slot_token: str) -> int:
        try:
            return await self._replica.release_slot(slot_token)
        finally:
            self._release()

    def _intercept_verdict(self, result: ReplicaResult) -> None:
        """Hooks Ray's read of whether the replica accepted the call, since that can be read only once.

        A rejected call ends too, perhaps before the verdict arrives, so the end is watched only afterwards.
        """

        async def read_verdict() -> ReplicaQueueLengthInfo | None:
            del result.get_rejection_response
            try:
                verdict = await result.get_rejection_response()
                if verdict and not verdict.accepted:
                    self._release(Outcome.REFUSED)
                return verdict
            finally:
                result.add_done_callback(self._ended)

        result.get_rejection_response = read_verdict  # type: ignore[method-assign]

    def _ended(self, value: object) -> None:
        """Releases the slot, from one of Ray's threads. An error may be the caller's, so none is blamed."""
        outcome = Outcome.UNSPECIFIED if isinstance(value, BaseException) else Outcome.SERVED
        self._loop.call_soon_threadsafe(self._release, outcome)

    def _release(self, outcome: Outcome = Outcome.UNSPECIFIED) -> None:
        self._broker.release(self._lease, outcome)
