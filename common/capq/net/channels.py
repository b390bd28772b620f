"""grpcio's channels and their options. Sessions have heartbeats, so pings only clear dead sockets."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import grpc

from capq.net.brokers import MAX_MESSAGE_BYTES, BrokerAddress
from capq.net.tls import TlsFiles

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


def broker_channel(api: ModuleType, broker: BrokerAddress, tls: TlsFiles) -> Any:
    """Opens a channel to a broker, with TLS if any file is named. Raises OSError."""
    if broker.name.startswith("unix:"):
        return open_channel(api, broker.target, None, CLIENT_OPTIONS)
    options = (*CLIENT_OPTIONS, ("grpc.default_authority", broker.name))
    return open_channel(api, broker.target, tls if any(tls) else None, options)


def open_channel(
    api: ModuleType, target: str, tls: TlsFiles | None, options: Sequence[tuple[str, object]]
) -> Any:
    """Opens a channel. `api` is `grpc` or `grpc.aio`. Raises OSError."""
    if tls is None:
        return api.insecure_channel(target, options)
    return api.secure_channel(target, grpc.ssl_channel_credentials(*tls.pem()), options)
