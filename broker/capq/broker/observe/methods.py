"""Calls that only read. None returns a secret or a prompt."""

from __future__ import annotations

import json
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import aclosing, suppress
from typing import Any

import grpc
from anyio import to_thread
from grpc import StatusCode
from msgspec.structs import asdict

from capq.broker.core import RECENT_LEASES, Listing, Order, RequestQuery
from capq.broker.errors import RpcError, no_store, standing_by, store_errors
from capq.broker.observe.observer import WHOLE_FLEET, Observer
from capq.broker.store.reports import BadQuery
from capq.protocol.codec import message_decoder
from capq.protocol.messages import UsageQuery, UsageTable
from capq.v1 import broker_pb2 as pb

MAX_WATCHERS = 100
USUAL_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000

_decode_query = message_decoder(UsageQuery)
_ListRequest = pb.ListWaitersRequest | pb.ListLeasesRequest | pb.ListRecentRequestsRequest


class InspectionMethods:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._watchers = 0

    async def GetStatus(self, request: pb.GetStatusRequest) -> pb.GetStatusResponse:
        return self._observer.status(self._known(request.pool))

    async def WatchStatus(
        self, request: pb.WatchStatusRequest, context: grpc.aio.ServicerContext[Any, pb.WatchStatusResponse]
    ) -> None:
        if self._watchers >= MAX_WATCHERS:
            raise RpcError(StatusCode.RESOURCE_EXHAUSTED, f"{MAX_WATCHERS} callers watch already")
        self._watchers += 1
        try:
            with suppress(grpc.aio.BaseError):  # the caller left in the middle of a write
                async with aclosing(self._observer.watch(self._known(request.pool))) as answers:
                    async for answer in answers:
                        await context.write(answer)
        finally:
            self._watchers -= 1

    async def GetHistory(self, request: pb.GetHistoryRequest) -> pb.GetHistoryResponse:
        return self._observer.history(self._known(request.pool))

    async def ListWaiters(self, request: pb.ListWaitersRequest) -> pb.ListWaitersResponse:
        page, place = self._list(Listing.WAITING, Order.ARRIVAL, request)
        return pb.ListWaitersResponse(waiters=page, **place)

    async def ListLeases(self, request: pb.ListLeasesRequest) -> pb.ListLeasesResponse:
        page, place = self._list(Listing.RUNNING, Order.ARRIVAL, request)
        return pb.ListLeasesResponse(leases=page, **place)

    async def ListRecentRequests(
        self, request: pb.ListRecentRequestsRequest
    ) -> pb.ListRecentRequestsResponse:
        order = Order.DURATION if request.order == pb.REQUEST_ORDER_DURATION else Order.END
        page, place = self._list(Listing.ENDED, order, request)
        return pb.ListRecentRequestsResponse(requests=page, **place)

    async def ListFrontends(self, request: pb.ListFrontendsRequest) -> pb.ListFrontendsResponse:
        after = _sort_key(request.page_token, str, str)
        page = self._observer.core.requests.sessions(
            _page_size(request.page_size), after, self._observer.now()
        )
        frontends = [pb.FrontendStatus(**fields) for fields in page.entries]
        return pb.ListFrontendsResponse(
            frontends=frontends, next_page_token=_token(page.last_key), total=page.total
        )

    async def Explain(self, request: pb.ExplainRequest) -> pb.ExplainResponse:
        core, wanted = self._observer.core, request.request_id.strip()
        if (wanted or request.key) and (
            fields := core.requests.explain(wanted, self._observer.now(), request.key)
        ):
            return pb.ExplainResponse(**fields)
        if core.is_standby:
            raise standing_by(self._observer.election)
        cause = f"no open request, and none of the last {RECENT_LEASES:,}, has the id {wanted[:200]!r}"
        raise RpcError(StatusCode.NOT_FOUND, f"{cause}; it is the x-request-id header of the answer")

    async def GetUsage(self, request: pb.GetUsageRequest) -> pb.GetUsageResponse:
        if self._observer.core.is_standby:  # It would leave out what the leader has yet to store.
            raise standing_by(self._observer.election)
        table = await usage_table(self._observer, _decode_query(request.query))
        return await to_thread.run_sync(_usage_response, table)

    def _known(self, pool: str) -> str:
        if pool != WHOLE_FLEET and pool not in self._observer.core.views.pool_settings():
            raise RpcError(StatusCode.NOT_FOUND, f"there is no pool {pool[:200]!r}")
        return pool

    def _list(
        self, listing: Listing, order: Order, request: _ListRequest
    ) -> tuple[list[pb.RequestSummary], dict[str, Any]]:
        """Gives a page, and the fields that tell its place in the list."""
        after, wanted = _sort_key(request.page_token, float, str, int), request.filter
        filters = wanted.pool, wanted.tenant, wanted.replica, wanted.ending
        query = RequestQuery(listing, order, _page_size(request.page_size), after, *filters)
        page = self._observer.core.requests.page(query, self._observer.now())
        place = {"next_page_token": _token(page.last_key), "total": page.total, "earlier": page.earlier}
        return [pb.RequestSummary(**fields) for fields in page.entries], place


async def usage_table(observer: Observer, query: UsageQuery) -> UsageTable:
    """Adds up the usage that a query asks for. Raises RpcError."""
    if not observer.keeper:
        raise no_store()
    try:
        with store_errors():
            return await observer.keeper.report(query)
    except BadQuery as error:
        raise RpcError(StatusCode.INVALID_ARGUMENT, str(error)) from None


def _usage_response(table: UsageTable) -> pb.GetUsageResponse:
    """Builds the answer row by row, so that its thread lets the event loop run."""
    answer = pb.GetUsageResponse()
    answer.table.start, answer.table.end = table.start, table.end
    for row in table.rows:
        answer.table.rows.add(**asdict(row))
    return answer


def _page_size(wanted: int) -> int:
    return min(wanted or USUAL_PAGE_SIZE, MAX_PAGE_SIZE)


def _token(key: tuple[Any, ...] | None) -> str:
    return urlsafe_b64encode(json.dumps(key).encode()).decode() if key else ""


def _sort_key(token: str, *kinds: type) -> tuple[Any, ...] | None:
    """Reads a page token, whose parts must be of these types."""
    if not token:
        return None
    with suppress(ValueError, TypeError, RecursionError):
        if tuple(map(type, key := tuple(json.loads(urlsafe_b64decode(token))))) == kinds:
            return key
    raise RpcError(
        StatusCode.INVALID_ARGUMENT, "page_token must be the next_page_token of an answer to the same call"
    )
