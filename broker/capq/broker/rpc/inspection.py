"""Calls that only read. None returns a secret or a prompt."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from itertools import chain
from typing import Any

import grpc
from grpc import StatusCode

from capq.broker.core.dispatcher import RECENT_LEASES
from capq.broker.core.ledger import Lease
from capq.broker.inspection import listings
from capq.broker.inspection.explain import explain
from capq.broker.inspection.observer import WHOLE_FLEET, Observer
from capq.broker.rpc import RpcError, standing_by
from capq.v1 import broker_pb2 as pb

MOST_WATCHERS = 100

_ListRequest = pb.ListWaitersRequest | pb.ListLeasesRequest | pb.ListRecentRequestsRequest


class InspectionMethods:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._watchers = 0

    async def GetStatus(self, _: pb.GetStatusRequest) -> pb.GetStatusResponse:
        return self._observer.status()

    async def WatchStatus(
        self, _: pb.WatchStatusRequest, context: grpc.aio.ServicerContext[Any, pb.WatchStatusResponse]
    ) -> None:
        if self._watchers >= MOST_WATCHERS:
            raise RpcError(StatusCode.RESOURCE_EXHAUSTED, f"{MOST_WATCHERS} callers watch already")
        self._watchers += 1
        try:
            with suppress(grpc.aio.BaseError):  # the caller left in the middle of a write
                async with aclosing(self._observer.watch()) as answers:
                    async for answer in answers:
                        await context.write(answer)
        finally:
            self._watchers -= 1

    async def GetHistory(self, request: pb.GetHistoryRequest) -> pb.GetHistoryResponse:
        if request.pool != WHOLE_FLEET and request.pool not in self._observer.core.fleet.pools:
            raise RpcError(StatusCode.NOT_FOUND, f"there is no pool {request.pool[:200]!r}")
        return self._observer.history(request.pool)

    async def ListWaiters(self, request: pb.ListWaitersRequest) -> pb.ListWaitersResponse:
        page, token, total = self._list(listings.waiters(self._observer.core), request)
        return pb.ListWaitersResponse(waiters=page, next_page_token=token, total=total)

    async def ListLeases(self, request: pb.ListLeasesRequest) -> pb.ListLeasesResponse:
        page, token, total = self._list(listings.holders(self._observer.core), request)
        return pb.ListLeasesResponse(leases=page, next_page_token=token, total=total)

    async def ListRecentRequests(
        self, request: pb.ListRecentRequestsRequest
    ) -> pb.ListRecentRequestsResponse:
        page, token, total = self._list(listings.ended(self._observer.core), request, newest_first=True)
        return pb.ListRecentRequestsResponse(requests=page, next_page_token=token, total=total)

    async def ListFrontends(self, request: pb.ListFrontendsRequest) -> pb.ListFrontendsResponse:
        core = self._observer.core
        with _paging(request) as paging:
            sessions, token = listings.page_of_sessions(core, paging)
        page = listings.frontends(core, sessions, self._observer.now())
        return pb.ListFrontendsResponse(frontends=page, next_page_token=token, total=len(core.sessions))

    async def Explain(self, request: pb.ExplainRequest) -> pb.ExplainResponse:
        core, wanted = self._observer.core, request.request_id.strip()
        last_attempt_first = reversed(core.dispatcher.recent)
        for lease in chain(listings.waiters(core), listings.holders(core), last_attempt_first):
            if wanted and lease.acquire.request_id == wanted:
                return self._explain(lease)
        if core.is_standby:
            raise standing_by(self._observer.standing)
        cause = f"no open request, and none of the last {RECENT_LEASES:,}, has the id {wanted[:200]!r}"
        raise RpcError(StatusCode.NOT_FOUND, f"{cause}; it is the `x-request-id` header of the answer")

    def _explain(self, lease: Lease) -> pb.ExplainResponse:
        core, now = self._observer.core, self._observer.now()
        answer, before = explain(core, lease, now), listings.attempts_before(core)
        while lease in before:
            lease = before[lease]
            answer.earlier_attempts.insert(0, listings.summary(lease, now, retried=True))
        return answer

    def _list(
        self, leases: list[Lease], request: _ListRequest, *, newest_first: bool = False
    ) -> tuple[list[pb.RequestSummary], str, int]:
        leases, now = listings.matching(self._observer.core, leases, request.filter), self._observer.now()
        with _paging(request) as paging:
            page, token = listings.page_of_leases(leases, paging, newest_first=newest_first)
        has_ended = any(lease.release for lease in page)
        retried = set(listings.attempts_before(self._observer.core).values() if has_ended else ())
        return [listings.summary(lease, now, retried=lease in retried) for lease in page], token, len(leases)


@contextmanager
def _paging(request: _ListRequest | pb.ListFrontendsRequest) -> Iterator[listings.Paging]:
    try:
        yield listings.paging(request.page_size, request.page_token)
    except listings.PagingError as error:
        raise RpcError(StatusCode.INVALID_ARGUMENT, str(error)) from None
