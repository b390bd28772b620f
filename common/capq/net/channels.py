"""gRPC channels and their options. Sessions have their own heartbeat, so pings only clear dead sockets."""

from __future__ import annotations

import re
import socket
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from capq.net.addresses import join
from capq.net.tls import TlsFiles

SERVICE = "capq.v1.BrokerService"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
SERVING = HealthCheckResponse(status=HealthCheckResponse.SERVING).SerializeToString()
# This trailer of each health check tells two brokers apart from two addresses of one broker.
BROKER_ID = "capq-broker-id"
MAX_ADDRESSES_PER_NAME = 16
MAX_MESSAGE_BYTES = 64 << 20

_COMMON_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.ping_timeout_ms", 20_000),  # This, and not keepalive_timeout_ms, detects a dead peer.
    ("grpc.http2.max_pings_without_data", 0),
)
SERVER_OPTIONS = (
    *_COMMON_OPTIONS,
    ("grpc.so_reuseport", 0),  # A second broker on the same port would grant the same capacity again.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
)
CLIENT_OPTIONS = (
    *_COMMON_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit the old one's back-off.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
)


class BrokerAddress(NamedTuple):
    """One broker. A name may stand for several, as that of a headless Kubernetes Service does."""

    name: str  # This is the address as given, which the broker's certificate must match.
    target: str

    def channel(self, api: ModuleType, tls: TlsFiles) -> Any:
        """Opens a channel, with TLS if any file is named. Raises OSError."""
        if self.name.startswith("unix:"):
            return open_channel(api, self.target, None, CLIENT_OPTIONS)
        options = (*CLIENT_OPTIONS, ("grpc.default_authority", self.name))
        return open_channel(api, self.target, tls if any(tls) else None, options)


def resolve(address: str) -> list[BrokerAddress]:
    """Finds the brokers that an address stands for. It blocks on DNS, and raises OSError."""
    if address.startswith("unix:"):
        return [BrokerAddress(address, address)]
    host, _, port = address.rpartition(":")
    found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    targets = dict.fromkeys(
        f"{'ipv6' if family == socket.AF_INET6 else 'ipv4'}:{join(str(sockaddr[0]), int(port))}"
        for family, *_, sockaddr in found
    )
    return [BrokerAddress(address, target) for target in targets][:MAX_ADDRESSES_PER_NAME]


def open_channel(
    api: ModuleType, target: str, tls: TlsFiles | None, options: Sequence[tuple[str, object]]
) -> Any:
    """Opens a channel. `api` is `grpc` or `grpc.aio`. Raises OSError."""
    if tls is None:
        return api.insecure_channel(target, options)
    return api.secure_channel(target, grpc.ssl_channel_credentials(*tls.pem()), options)


def secret_metadata(secret: str | None) -> tuple[tuple[str, str], ...]:
    """Makes a call's metadata. Raises ValueError for a secret that gRPC would refuse without a reason."""
    if not (secret := (secret or "").strip()):
        return ()
    if not (secret.isascii() and secret.isprintable()):
        raise ValueError("CAPQ_TOKEN may hold only printable ASCII: no accents or line breaks")
    return (("authorization", f"Bearer {secret}"),)


def connect_failure(details: str | None) -> str:
    """Extracts the part of gRPC's message that says what went wrong."""
    return re.sub(r"^.*last error: \w+: (ipv[46]:\S+ )?", "", details or "no answer")[:300]
