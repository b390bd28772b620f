"""The broker's gRPC service. Each module holds the methods of one kind, under their names in the protocol."""

from __future__ import annotations

import grpc

from capq.protocol.channels import STANDING_BY


class RpcError(Exception):
    """Ends a call with a status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def standing_by() -> RpcError:
    return RpcError(grpc.StatusCode.UNAVAILABLE, STANDING_BY)
