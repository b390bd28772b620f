"""Says how a lease ended for its client."""

from __future__ import annotations

from enum import IntEnum

from capq.broker.core.ledger import NO_RELEASE, LeaseRecord
from capq.protocol.enums import Outcome, RefusalReason
from capq.protocol.messages import CLIENT_LEFT, Release


class Ending(IntEnum):
    """How a request ended for its client. It mirrors the enum in broker.proto."""

    UNSPECIFIED = 0
    SERVED = 1
    FAILED = 2
    TIMED_OUT = 3
    REFUSED = 4
    BAD_REQUEST = 5
    CANCELLED = 6
    MOVED = 7
    LOST = 8


_OUTCOMES = {
    Outcome.SERVED: (Ending.SERVED, ""),
    Outcome.FAILED: (Ending.FAILED, "its replica gave a server error, or its answer broke off"),
    Outcome.REFUSED: (Ending.REFUSED, "its replica said that it is full or shutting down"),
    Outcome.UNREACHABLE: (Ending.FAILED, "its frontend could not connect to the replica"),
}


def ending(lease: LeaseRecord) -> tuple[Ending, str]:
    """Gives the kind of its end, and the cause in words."""
    if refusal := lease.refusal:
        if refusal.reason is RefusalReason.OVERFLOW:
            return Ending.MOVED, refusal.message
        is_timeout = refusal.reason is RefusalReason.QUEUE_TIMEOUT
        return Ending.TIMED_OUT if is_timeout else Ending.REFUSED, refusal.message
    if not (release := lease.release):
        return Ending.UNSPECIFIED, "it needed no slot, so its end is not reported" * (
            lease.state == "finished"
        )
    if release is NO_RELEASE and (lease.replica or lease.session.generation):  # Else a unary call has ended.
        return Ending.LOST, "the broker lost touch with its frontend or client"
    kind, cause = _released(lease, release)
    details = [f"status {release.status}" * (release.status not in (0, CLIENT_LEFT)), release.error]
    return kind, f"{cause} ({', '.join(filter(None, details))})" if any(details) else cause


def _released(lease: LeaseRecord, release: Release) -> tuple[Ending, str]:
    status = release.status
    if status == CLIENT_LEFT:
        return Ending.CANCELLED, "its client left"
    if release.error.endswith("_timeout"):
        timer = release.error.removesuffix("_timeout")
        return (
            Ending.TIMED_OUT,
            "its deadline passed" if timer == "deadline" else f"the {timer} timer ran out",
        )
    if not lease.replica and release.error:
        return Ending.REFUSED, "its frontend refused it"
    if 400 <= status < 500 and release.outcome in (Outcome.UNSPECIFIED, Outcome.SERVED):
        return Ending.BAD_REQUEST, "it was answered with a client error"
    if release.outcome is Outcome.REFUSED and lease.replica and lease.replica.allowance:
        return Ending.REFUSED, "its provider asked for a pause, or refused the account"
    if release.outcome is not Outcome.UNSPECIFIED:
        return _OUTCOMES[release.outcome]
    if release.continues and lease.is_preempted:
        return Ending.MOVED, "it gave its slot to a request of a higher class, and queued again"
    if release.continues:
        return Ending.MOVED, "it went on elsewhere"
    if status:
        return Ending.FAILED, "it was answered with an error"
    return (Ending.UNSPECIFIED, "") if lease.replica else (Ending.CANCELLED, "its caller stopped waiting")
