"""Probes a gRPC replica by calling a method with an empty request."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import anyio
import anyio.lowlevel
import grpc

from capq.broker.core import Probe
from capq.config.pools import Health
from capq.net.addresses import DEFAULT_PORTS, join
from capq.net.brokers import HEALTH_CHECK, SERVING
from capq.net.proxies import proxy_for
from capq.net.tls import replica_files
from capq.protocol.messages import ReplicaInfo


async def probe_grpc(access: ReplicaInfo, settings: Health) -> tuple[Probe, str]:
    method = settings.path or HEALTH_CHECK
    try:
        async with _closing(_channel(access)) as channel:
            call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(method)
            answer = await call(b"", timeout=settings.timeout, metadata=tuple(access.headers.items()))
    except OSError as error:
        return Probe.FAILED, f"its pool's tls files cannot be used: {error}"
    except grpc.aio.AioRpcError as error:
        if error.code() is grpc.StatusCode.UNIMPLEMENTED and not settings.path:
            return Probe.PASSED, ""
        probe = Probe.TIMED_OUT if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED else Probe.FAILED
        return probe, f"{method} ended with {error.code().name}"
    if method == HEALTH_CHECK and answer != SERVING:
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
    if access.tls_name:
        options.append(("grpc.ssl_target_name_override", access.tls_name))
    if parts.scheme != "https":
        return grpc.aio.insecure_channel(target, options)
    credentials = grpc.ssl_channel_credentials(*replica_files(access).pem())
    return grpc.aio.secure_channel(target, credentials, options)


@asynccontextmanager
async def _closing(channel: grpc.aio.Channel) -> AsyncIterator[grpc.aio.Channel]:
    """Makes a channel safe to use inside anyio's cancel scopes."""
    try:
        yield channel
    except asyncio.CancelledError:
        # A cancelled call raises gRPC's own CancelledError, which an anyio scope does not recognise and
        # which would silently end the whole task group. The checkpoint raises the scope's error instead.
        await anyio.lowlevel.checkpoint_if_cancelled()
        raise
    finally:
        with anyio.CancelScope(shield=True):
            await channel.close(None)
