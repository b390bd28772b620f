"""gRPC options for both ends. Sessions have their own heartbeat; pings only clear dead sockets."""

from __future__ import annotations

import re

SERVICE = "capq.v1.BrokerService"

_BOTH = (
    ("grpc.max_receive_message_length", 64 << 20),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.ping_timeout_ms", 20_000),  # this, and not keepalive_timeout_ms, detects a dead peer
    ("grpc.http2.max_pings_without_data", 0),
)
SERVER_OPTIONS = (
    *_BOTH,
    ("grpc.so_reuseport", 0),  # or a second broker would share the port, and grant the same tokens
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
)
CLIENT_OPTIONS = (
    *_BOTH,
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a new channel inherits the old one's back-off
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
)


def token_metadata(token: str | None) -> tuple[tuple[str, str], ...]:
    return (("authorization", f"Bearer {token}"),) if token else ()


def connect_failure(details: str | None) -> str:
    """The part of gRPC's message that says what went wrong."""
    return re.sub(r"^.*last error: \w+: (ipv[46]:\S+ )?", "", details or "no answer")[:300]
