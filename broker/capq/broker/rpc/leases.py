"""Unary leases, for grpcurl and simple clients."""

from __future__ import annotations

import secrets
from time import monotonic

import anyio
from grpc import StatusCode

from capq.broker.errors import RpcError, standing_by
from capq.broker.rpc.arguments import canonical_url, checked_ttl_s
from capq.broker.runtime import Runtime
from capq.protocol import messages
from capq.protocol.acquires import NO_PROMPT, build_acquire
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.keys import key_of
from capq.protocol.messages import MAX_NAME_LENGTH, BrokerMessage, Grant, Refusal
from capq.v1 import broker_pb2 as pb

_CODES = {
    RefusalReason.UNKNOWN_POOL: StatusCode.NOT_FOUND,
    RefusalReason.NO_REPLICA: StatusCode.UNAVAILABLE,
    RefusalReason.STORE_AWAY: StatusCode.UNAVAILABLE,
    RefusalReason.QUEUE_FULL: StatusCode.RESOURCE_EXHAUSTED,
    RefusalReason.RATE_LIMITED: StatusCode.RESOURCE_EXHAUSTED,
    RefusalReason.PROVIDER_LIMITED: StatusCode.RESOURCE_EXHAUSTED,
    RefusalReason.INSUFFICIENT_QUOTA: StatusCode.RESOURCE_EXHAUSTED,
    RefusalReason.FORBIDDEN: StatusCode.PERMISSION_DENIED,
    RefusalReason.QUEUE_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
}


class LeaseMethods:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._core = runtime.core

    async def Acquire(self, request: pb.AcquireRequest) -> pb.AcquireResponse:
        lease_id, ttl_s = _lease_id(request.lease_id or secrets.token_hex(8)), checked_ttl_s(request.ttl_s)
        if self._core.requests.has_unary_lease(lease_id):
            raise RpcError(StatusCode.ALREADY_EXISTS, f"the lease {lease_id!r} exists; renew or release it")
        asked_at = monotonic()
        answer = await self._wait(lease_id, self._acquire(request, lease_id), ttl_s)
        if isinstance(answer, Refusal):
            raise RpcError(_CODES.get(answer.reason, StatusCode.INVALID_ARGUMENT), answer.message)
        if self._core.is_standby:
            raise standing_by(self._runtime.observer.election)
        if not isinstance(answer, Grant):
            raise RpcError(StatusCode.ABORTED, "the lease was released while it waited")
        waited_s = monotonic() - asked_at
        return pb.AcquireResponse(lease_id=lease_id, replica=answer.replica, ttl_s=ttl_s, waited_s=waited_s)

    async def Renew(self, request: pb.RenewRequest) -> pb.RenewResponse:
        ttl_s, url = checked_ttl_s(request.ttl_s), request.replica and canonical_url(request.replica)
        if not self._core.renew_lease(_lease_id(request.lease_id), url, ttl_s, monotonic()):
            cause = f"there is no replica {url}" if url else "name its `replica` to declare it again"
            raise RpcError(StatusCode.NOT_FOUND, f"the lease {request.lease_id!r} holds no slot; {cause}")
        self._runtime.flush()
        return pb.RenewResponse(ttl_s=ttl_s)

    async def Release(self, request: pb.ReleaseRequest) -> pb.ReleaseResponse:
        outcome = next((each for each in Outcome if each.value == request.outcome), Outcome.UNSPECIFIED)
        released = self._core.close_lease(_lease_id(request.lease_id), outcome, monotonic())
        self._runtime.flush()
        return pb.ReleaseResponse(released=released)

    def _acquire(self, request: pb.AcquireRequest, lease_id: str) -> messages.Acquire:
        views, model = self._core.views, request.model[:MAX_NAME_LENGTH]
        pool = views.route(request.pool, model)
        if pool is None:
            asked, known = request.pool[:MAX_NAME_LENGTH], ", ".join(views.pool_settings()) or "none"
            cause = f"there is no pool {asked!r}" if asked else "name a `pool`"
            raise RpcError(StatusCode.NOT_FOUND, f"{cause}; the pools are: {known}")
        tenant = views.tenant(request.tenant[:MAX_NAME_LENGTH])
        acquire = build_acquire(pool, tenant, model, lease_id, NO_PROMPT, key_of(request.conversation))
        acquire.waits_out_stall = True
        acquire.exclude = tuple(map(canonical_url, request.exclude))
        return acquire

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
                if not is_kept and not link.closed:  # The lease was refused, or its caller has left.
                    self._core.close_lease(lease_id, Outcome.UNSPECIFIED, monotonic())


def _lease_id(text: str) -> str:
    if not 0 < len(text) <= MAX_NAME_LENGTH:
        raise RpcError(StatusCode.INVALID_ARGUMENT, f"lease_id must have 1 to {MAX_NAME_LENGTH} characters")
    return text
