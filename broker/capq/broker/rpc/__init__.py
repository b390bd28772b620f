"""The broker's gRPC service. Each module holds the methods of one kind, under their names in the protocol."""

from __future__ import annotations

import grpc

from capq.broker.election.standing import Standing
from capq.protocol.channels import STANDING_BY
from capq.protocol.leadership import who_leads


class RpcError(Exception):
    """Ends a call with a status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def standing_by(standing: Standing) -> RpcError:
    return RpcError(
        grpc.StatusCode.UNAVAILABLE, f"{STANDING_BY}; {who_leads(standing.leader, standing.trouble)}"
    )
