"""Arguments that several calls take. Each check raises RpcError."""

from __future__ import annotations

from typing import Any

import msgspec
from grpc import StatusCode
from pydantic import ValidationError

from capq.broker.errors import RpcError
from capq.net.addresses import replica_url
from capq.protocol.messages import MAX_NAME_LENGTH

DEFAULT_TTL_S = 30.0
MAX_TTL_S = 3600.0


def canonical_url(text: str) -> str:
    try:
        return replica_url(text[:MAX_NAME_LENGTH])
    except ValueError as error:
        raise RpcError(StatusCode.INVALID_ARGUMENT, str(error)) from None


def checked_ttl_s(ttl_s: float) -> float:
    if not 0 <= ttl_s <= MAX_TTL_S:
        raise RpcError(StatusCode.INVALID_ARGUMENT, f"ttl_s must be between 0 and {MAX_TTL_S:g}")
    return ttl_s or DEFAULT_TTL_S


def settings_in(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text or "{}", type=dict[str, Any])
    except (msgspec.MsgspecError, RecursionError) as error:
        raise RpcError(StatusCode.INVALID_ARGUMENT, f"settings_json: {error}") from None


def invalid_setting(error: ValidationError, whole: str = "settings") -> RpcError:
    first = error.errors()[0]
    key = next(reversed(first["loc"]), whole)
    cause = first["msg"].removeprefix("Value error, ")
    return RpcError(StatusCode.INVALID_ARGUMENT, f"{'name' if key == '[key]' else key}: {cause}")
