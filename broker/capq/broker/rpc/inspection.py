"""Calls that only read. None returns a secret or a prompt."""

from __future__ import annotations

from itertools import chain
from time import monotonic

from grpc import StatusCode

from capq.broker.core.broker import Broker
from capq.broker.core.dispatcher import RECENT_LEASES
from capq.broker.explain import explain
from capq.broker.rpc import RpcError
from capq.broker.status import status
from capq.v1 import broker_pb2 as pb


class InspectionMethods:
    def __init__(self, core: Broker) -> None:
        self._core = core

    async def GetStatus(self, _: pb.GetStatusRequest) -> pb.GetStatusResponse:
        return status(self._core, monotonic())

    async def Explain(self, request: pb.ExplainRequest) -> pb.ExplainResponse:
        core, wanted = self._core, request.request_id.strip()
        still_open = (lease for pool in core.fleet.pools.values() for lease in (*pool.waiting, *pool.running))
        for lease in chain(still_open, reversed(core.dispatcher.recent)):  # the last attempt first
            if wanted and lease.acquire.request_id == wanted:
                return explain(core, lease, monotonic())
        cause = f"no open request, and none of the last {RECENT_LEASES:,}, has the id {wanted[:200]!r}"
        raise RpcError(StatusCode.NOT_FOUND, f"{cause}; it is the `x-request-id` header of the answer")
