"""KEDA's external scaler: tells it the replicas that a pool wants, as autoscaling.py counts them.

KEDA sends no secret. So an answer holds only that number, for a pool that the caller names, and comes from
the latest sample, so that callers cannot make the broker survey its fleet.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import anyio
import grpc
from grpc import StatusCode

from capq.broker.errors import RpcError
from capq.broker.observe.observer import Observer
from capq.protocol.messages import DECODE, PREFILL
from capq.v1.keda import scaler_pb2 as pb

METRIC = "capq-wanted-replicas"
MAX_STREAMS = 1000


class _Workload(NamedTuple):
    """The pods that one ScaledObject scales."""

    pool: str
    role: str  # Empty for the whole pool.


class ScalerMethods:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._waits: set[anyio.CancelScope] = set()  # One for each open stream.

    def end_streams(self) -> None:
        """Ends them without an error, after which KEDA calls again sooner."""
        for wait in self._waits:
            wait.cancel()

    async def IsActive(self, request: pb.ScaledObjectRef) -> pb.IsActiveResponse:
        return pb.IsActiveResponse(result=self._known_demand(_workload(request)) > 0)

    async def StreamIsActive(
        self, request: pb.ScaledObjectRef, context: grpc.aio.ServicerContext[Any, pb.IsActiveResponse]
    ) -> None:
        workload, told = _workload(request), None
        if len(self._waits) >= MAX_STREAMS:
            raise RpcError(StatusCode.RESOURCE_EXHAUSTED, f"{MAX_STREAMS} streams are open already")
        with anyio.CancelScope() as wait:
            self._waits.add(wait)
            try:
                while True:
                    wanted = self._demand(workload)
                    if wanted is not None and (wanted > 0) != told:
                        await context.write(pb.IsActiveResponse(result=(told := wanted > 0)))
                    await self._observer.until_demand_sampled()
            except grpc.aio.BaseError:  # The caller left in the middle of a write.
                return
            finally:
                self._waits.discard(wait)

    async def GetMetricSpec(self, request: pb.ScaledObjectRef) -> pb.GetMetricSpecResponse:
        self._demand(_workload(request))  # It raises for an unknown pool.
        spec = pb.MetricSpec(metric_name=METRIC, target_size=1, target_size_float=1)
        return pb.GetMetricSpecResponse(metric_specs=[spec])

    async def GetMetrics(self, request: pb.GetMetricsRequest) -> pb.GetMetricsResponse:
        wanted = self._known_demand(_workload(request.scaled_object_ref))
        value = pb.MetricValue(metric_name=METRIC, metric_value=wanted, metric_value_float=wanted)
        return pb.GetMetricsResponse(metric_values=[value])

    def _known_demand(self, workload: _Workload) -> int:
        """Gives the replicas that are wanted, or raises. KEDA then keeps the pods, which a 0 would end."""
        if (wanted := self._demand(workload)) is None:
            raise RpcError(StatusCode.UNAVAILABLE, "this broker does not know the demand yet")
        return wanted

    def _demand(self, workload: _Workload) -> int | None:
        observer = self._observer
        if not (pool := observer.demand_pools.get(workload.pool)):
            if workload.pool in observer.core.views.pool_settings():  # It is newer than the sample.
                return None
            raise RpcError(StatusCode.NOT_FOUND, f"there is no pool {workload.pool!r}; see `capq status`")
        if (wanted := observer.wanted_replicas(pool)) is None:
            return None
        # A pool that has had no replica yet has no roles, and needs pods of both.
        return observer.wanted_by_role(pool).get(workload.role, wanted)


def _workload(reference: pb.ScaledObjectRef) -> _Workload:
    pool, role = (reference.scaler_metadata.get(key, "") for key in ("pool", "role"))
    if not pool:
        raise RpcError(StatusCode.INVALID_ARGUMENT, "set `pool` in the trigger's `metadata`")
    if role not in ("", PREFILL, DECODE):
        raise RpcError(StatusCode.INVALID_ARGUMENT, f"`role` is `{PREFILL}` or `{DECODE}`, or is left out")
    return _Workload(pool, role)
