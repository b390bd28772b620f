"""The errors of the broker's calls."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from capq.broker.changes.storage import StoreError
from capq.broker.election.state import ElectionState


class RpcError(Exception):
    """Ends a call with a status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def standing_by(election: ElectionState) -> RpcError:
    cause = f"this broker stands by; only the elected one takes this call; {election.who_leads()}"
    return RpcError(grpc.StatusCode.UNAVAILABLE, cause)


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except StoreError as error:
        raise RpcError(grpc.StatusCode.UNAVAILABLE, f"the store cannot be used: {error}") from None


def no_store() -> RpcError:
    cause = "this broker has no store; set `broker.store`, for elected brokers to one PostgreSQL database"
    return RpcError(grpc.StatusCode.FAILED_PRECONDITION, cause)
