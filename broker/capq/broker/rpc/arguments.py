"""Arguments that several calls take. Each check raises RpcError."""

from __future__ import annotations

from grpc import StatusCode

from capq.broker.rpc import RpcError
from capq.protocol.addresses import replica_url
from capq.protocol.messages import LONGEST_NAME

DEFAULT_TTL_S = 30.0
LONGEST_TTL_S = 3600.0


def canonical_url(text: str) -> str:
    try:
        return replica_url(text[:LONGEST_NAME])
    except ValueError as error:
        raise RpcError(StatusCode.INVALID_ARGUMENT, str(error)) from None


def checked_ttl_s(ttl_s: float) -> float:
    if not 0 <= ttl_s <= LONGEST_TTL_S:
        raise RpcError(StatusCode.INVALID_ARGUMENT, f"ttl_s must be between 0 and {LONGEST_TTL_S:g}")
    return ttl_s or DEFAULT_TTL_S
