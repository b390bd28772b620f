"""Probes a gRPC replica by calling a method with an empty request."""

from __future__ import annotations

from urllib.parse import urlsplit

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from capq.broker.core.health import Probe
from capq.config.pools import Health
from capq.protocol.addresses import DEFAULT_PORTS, join
from capq.protocol.closing import closing
from capq.protocol.messages import ReplicaInfo
from capq.protocol.proxies import proxy_for
from capq.protocol.tls import replica_files

STANDARD_CHECK = "/grpc.health.v1.Health/Check"
_SERVING = HealthCheckResponse(status=HealthCheckResponse.SERVING).SerializeToString()


async def probe_grpc(access: ReplicaInfo, settings: Health) -> tuple[Probe, str]:
    method = settings.path or STANDARD_CHECK
    try:
        async with closing(_channel(access)) as channel:
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
            answer = await call(b"", timeout=settings.timeout, metadata=tuple(access.headers.items()))
    except OSError as error:
        return Probe.FAILED, f"its pool's tls files cannot be used: {error}"
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.UNIMPLEMENTED and not settings.path:
            return Probe.PASSED, ""
        probe = Probe.TIMED_OUT if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED else Probe.FAILED
        return probe, f"{method} ended with {error.code().name}"
    if method == STANDARD_CHECK and answer != _SERVING:
        return Probe.FAILED, f"{method} says that it is not serving"
    return Probe.PASSED, ""


def _channel(access: ReplicaInfo) -> grpc.aio.Channel:
    url = access.advertised_url or access.url
    parts, proxy = urlsplit(url), proxy_for(url, access.proxy)
    target = join(parts.hostname or "", parts.port or DEFAULT_PORTS[parts.scheme])
    options = [
        ("grpc.use_local_subchannel_pool", 1),  # or it would inherit the last probe's back-off
        ("grpc.http_proxy", proxy) if proxy else ("grpc.enable_http_proxy", 0),
    ]
    if parts.scheme == "https":
        return grpc.aio.secure_channel(
            target, grpc.ssl_channel_credentials(*replica_files(access).pem()), options
        )
    return grpc.aio.insecure_channel(target, options)
