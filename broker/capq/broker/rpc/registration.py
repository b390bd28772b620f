"""Calls by which replicas put themselves in a pool."""

from __future__ import annotations

from time import monotonic

from grpc import StatusCode

from capq.broker.discovery import Discovery
from capq.broker.discovery.registrations import Registrations
from capq.broker.discovery.source import DiscoveryError
from capq.broker.errors import RpcError
from capq.broker.rpc.arguments import canonical_url, checked_ttl_s
from capq.config.pools import ReplicaConfig
from capq.config.quantities import MAX_COUNT
from capq.protocol.messages import DECODE, PREFILL
from capq.v1 import broker_pb2 as pb

MAX_PLACE_LENGTH = 256  # Of a zone or a device.


class RegistrationMethods:
    def __init__(self, discovery: Discovery) -> None:
        self._discovery = discovery

    async def RegisterReplica(self, request: pb.RegisterReplicaRequest) -> pb.RegisterReplicaResponse:
        registrations, ttl_s = self._registrations(request.pool), checked_ttl_s(request.ttl_s)
        url, capacity = canonical_url(request.url), request.capacity if request.HasField("capacity") else None
        if not (registrations.protocol == "none" or url.startswith(("http://", "https://"))):
            raise RpcError(StatusCode.INVALID_ARGUMENT, f"url: {url!r} must start with http:// or https://")
        for field, name in (("zone", request.zone), ("device", request.device)):
            if len(name) > MAX_PLACE_LENGTH:
                raise RpcError(StatusCode.INVALID_ARGUMENT, f"{field}: at most {MAX_PLACE_LENGTH} characters")
        if (role := request.role or "both") not in (PREFILL, DECODE, "both"):
            raise RpcError(StatusCode.INVALID_ARGUMENT, "role: prefill, decode or both")
        if request.device and (role != "both" or registrations.protocol != "http"):
            raise RpcError(StatusCode.INVALID_ARGUMENT, "device: that is for HTTP engines with no `role`")
        try:
            replica = ReplicaConfig.model_validate(
                {
                    "url": url,
                    "capacity": capacity,
                    "zone": request.zone,
                    "role": role,
                    "device": request.device,
                }
            )
            has_changed = registrations.add(replica, ttl_s, monotonic())
        except ValueError:
            raise RpcError(StatusCode.INVALID_ARGUMENT, f"capacity: from 1 to {MAX_COUNT:,}") from None
        except DiscoveryError as error:
            raise RpcError(StatusCode.RESOURCE_EXHAUSTED, str(error)) from None
        if has_changed:
            await self._discovery.until_applied()
        return pb.RegisterReplicaResponse(ttl_s=ttl_s)

    async def DeregisterReplica(self, request: pb.DeregisterReplicaRequest) -> pb.DeregisterReplicaResponse:
        self._registrations(request.pool).remove(canonical_url(request.url))
        await self._discovery.until_applied()
        return pb.DeregisterReplicaResponse()

    def _registrations(self, pool: str) -> Registrations:
        pools = self._discovery.registrations()
        if pool in pools or (not pool and len(pools) == 1):
            return pools[pool or next(iter(pools))]
        if not pools:
            cause = "no pool takes registrations; set `discovery: {registration: true}` on one"
            raise RpcError(StatusCode.FAILED_PRECONDITION, cause)
        cause = f"there is no pool {pool[:256]!r} that takes registrations" if pool else "name a pool"
        raise RpcError(StatusCode.NOT_FOUND, f"{cause}; those that take them are: {', '.join(pools)}")
