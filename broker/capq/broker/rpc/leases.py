"""Unary leases, for grpcurl and simple clients."""

from __future__ import annotations

import secrets
from time import monotonic

import anyio
from grpc import StatusCode

from capq.broker.rpc import RpcError, standing_by
from capq.broker.rpc.arguments import canonical_url, checked_ttl_s
from capq.broker.runtime import Runtime
from capq.protocol import messages
from capq.protocol.keys import key_of
from capq.protocol.messages import LONGEST_NAME, BrokerMessage, Grant, Outcome, Refusal, RefusalReason
from capq.v1 import broker_pb2 as pb

_CODES = {
    RefusalReason.UNKNOWN_POOL: StatusCode.NOT_FOUND,
    RefusalReason.NO_REPLICA: StatusCode.UNAVAILABLE,
    RefusalReason.QUEUE_FULL: StatusCode.RESOURCE_EXHAUSTED,
    RefusalReason.RATE_LIMITED: StatusCode.RESOURCE_EXHAUSTED,
    RefusalReason.FORBIDDEN: StatusCode.PERMISSION_DENIED,
    RefusalReason.QUEUE_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
}


class LeaseMethods:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._core = runtime.core

    async def Acquire(self, request: pb.AcquireRequest) -> pb.AcquireResponse:
        lease_id, ttl_s = _lease_id(request.lease_id or secrets.token_hex(8)), checked_ttl_s(request.ttl_s)
        if lease_id in self._core.unary:
            raise RpcError(StatusCode.ALREADY_EXISTS, f"the lease {lease_id!r} exists; renew or release it")
        asked_at = monotonic()
        answer = await self._wait(lease_id, self._acquire(request, lease_id), ttl_s)
        if isinstance(answer, Refusal):
            raise RpcError(_CODES.get(answer.reason, StatusCode.INVALID_ARGUMENT), answer.message)
        if self._core.is_standby:
            raise standing_by(self._runtime.observer.standing)
        if not isinstance(answer, Grant):
            raise RpcError(StatusCode.ABORTED, "the lease was released while it waited")
        waited_s = monotonic() - asked_at
        return pb.AcquireResponse(lease_id=lease_id, replica=answer.replica, ttl_s=ttl_s, waited_s=waited_s)

    async def Renew(self, request: pb.RenewRequest) -> pb.RenewResponse:
        ttl_s, url = checked_ttl_s(request.ttl_s), request.replica and canonical_url(request.replica)
        if not self._core.renew_lease(_lease_id(request.lease_id), url, ttl_s, monotonic()):
            cause = f"there is no replica {url}" if url else "name its `replica` to declare it again"
            raise RpcError(StatusCode.NOT_FOUND, f"the lease {request.lease_id!r} holds no token; {cause}")
        self._runtime.flush()
        return pb.RenewResponse(ttl_s=ttl_s)

    async def Release(self, request: pb.ReleaseRequest) -> pb.ReleaseResponse:
        outcome = next((each for each in Outcome if each.value == request.outcome), Outcome.UNSPECIFIED)
        released = self._core.close_lease(_lease_id(request.lease_id), outcome, monotonic())
        self._runtime.flush()
        return pb.ReleaseResponse(released=released)

    def _acquire(self, request: pb.AcquireRequest, lease_id: str) -> messages.Acquire:
        fleet, model = self._core.fleet, request.model[:LONGEST_NAME]
        pool = fleet.pools.get(request.pool) if request.pool else fleet.pool_for(model)
        if pool is None:
            cause = f"there is no pool {request.pool[:LONGEST_NAME]!r}" if request.pool else "name a `pool`"
            raise RpcError(
                StatusCode.NOT_FOUND, f"{cause}; the pools are: {', '.join(fleet.pools) or 'none'}"
            )
        return messages.Acquire(
            pool=pool.name,
            model=pool.settings.aliases.get(model, model),
            request_id=lease_id,
            tenant=request.tenant[:LONGEST_NAME],
            conversation=key_of(request.conversation),
            exclude=tuple(map(canonical_url, request.exclude)),
        )

    async def _wait(self, lease_id: str, acquire: messages.Acquire, ttl_s: float) -> BrokerMessage | None:
        answers: list[BrokerMessage] = []
        answered = anyio.Event()

        def on_answer(batch: list[BrokerMessage]) -> None:
            answers.extend(batch)
            answered.set()

        with self._runtime.link(on_answer, answered.set) as link:
            self._core.open_lease(link, lease_id, acquire, monotonic())
            self._runtime.flush()
            is_kept = False
            try:
                await answered.wait()
                is_kept = not link.closed and self._core.renew_lease(lease_id, "", ttl_s, monotonic())
                return None if link.closed else answers[0]
            finally:
                if not is_kept and not link.closed:  # refused, or the caller left, perhaps at its grant
                    self._core.close_lease(lease_id, Outcome.UNSPECIFIED, monotonic())


def _lease_id(text: str) -> str:
    if not 0 < len(text) <= LONGEST_NAME:
        raise RpcError(StatusCode.INVALID_ARGUMENT, f"lease_id must have 1 to {LONGEST_NAME} characters")
    return text
