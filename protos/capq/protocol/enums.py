"""The enums of `capq/v1/session.proto`, which explains their members."""

from __future__ import annotations

from enum import IntEnum


class Outcome(IntEnum):
    UNSPECIFIED = 0
    SERVED = 1
    FAILED = 2
    REFUSED = 3
    UNREACHABLE = 4


class RefusalReason(IntEnum):
    UNSPECIFIED = 0
    UNKNOWN_POOL = 1
    NO_REPLICA = 2
    QUEUE_FULL = 3
    QUEUE_TIMEOUT = 4
    INVALID = 5
    RATE_LIMITED = 6
    FORBIDDEN = 7
    NOT_FOUND = 8
    OVERFLOW = 9
    PROVIDER_LIMITED = 10
    INSUFFICIENT_QUOTA = 11
    STORE_AWAY = 12


class ReplicaState(IntEnum):
    UNSPECIFIED = 0
    STARTING = 1
    UP = 2
    DOWN = 3
    EJECTED = 4
    DRAINING = 5
    DRAINED = 6
