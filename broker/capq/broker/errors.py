"""The errors of the broker's calls."""

from __future__ import annotations

import grpc

from capq.broker.election.state import ElectionState


class RpcError(Exception):
    """Ends a call with a status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def standing_by(election: ElectionState) -> RpcError:
    cause = f"this broker stands by; only the elected one takes this call; {election.who_leads()}"
    return RpcError(grpc.StatusCode.UNAVAILABLE, cause)
