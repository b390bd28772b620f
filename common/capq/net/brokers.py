"""How brokers are addressed and called. It does not import grpcio, which callers do without."""

from __future__ import annotations

import socket
from typing import NamedTuple

from grpc_health.v1.health_pb2 import HealthCheckResponse

from capq.net.addresses import join

SERVICE = "capq.v1.BrokerService"
HEALTH_CHECK = "/grpc.health.v1.Health/Check"
SERVING = HealthCheckResponse(status=HealthCheckResponse.SERVING).SerializeToString()
# This trailer of each health check tells two brokers apart from two addresses of one broker.
BROKER_ID = "capq-broker-id"
MAX_ADDRESSES_PER_NAME = 16
MAX_MESSAGE_BYTES = 64 << 20


class BrokerAddress(NamedTuple):
    """One broker. A name may stand for several, as that of a headless Kubernetes Service does."""

    name: str  # This is the address as given, which the broker's certificate must match.
    target: str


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


def secret_metadata(secret: str | None) -> tuple[tuple[str, str], ...]:
    """Makes a call's metadata. Raises ValueError for a secret that gRPC would refuse without a reason."""
    if not (secret := (secret or "").strip()):
        return ()
    if not (secret.isascii() and secret.isprintable()):
        raise ValueError("CAPQ_TOKEN may hold only printable ASCII: no accents or line breaks")
    return (("authorization", f"Bearer {secret}"),)
