"""Gathers the facts from which `retry.decide` says what follows a failed leg."""

from __future__ import annotations

from capq.admission.ticket import Ticket
from capq.engines import engine_named
from capq.frontend.legs.leg import Leg
from capq.frontend.retry import Failure, Situation


def situation_of(
    ticket: Ticket,
    leg: Leg | None,
    failure: Failure,
    *,
    runs: int,
    resumes: bool,
    is_committed: bool,
    has_budget: bool,
) -> Situation:
    lease = ticket.lease
    assert lease
    if failure is Failure.PREFILL_FAILED:
        has_other_replica = bool(ticket.other_replicas(prefilling=True))
    else:
        unfit = unfit_replicas(ticket, leg, failure, resumes=resumes)
        has_other_replica = len(ticket.other_replicas()) > len(unfit)
    return Situation(
        runs=runs,
        replicas_tried=len(ticket.tried) + 1,
        is_committed=is_committed,
        is_inference=ticket.is_known_route,
        has_whole_body=ticket.body.is_whole,
        names_replica=bool(ticket.acquire.replica),
        is_pinned=bool(ticket.acquire.pin),
        has_other_replica=has_other_replica,
        is_on_fallback=lease.replica == ticket.pool.fallback,
        is_replica_doubted=lease.is_doubted or resumes,
        has_budget=has_budget,
    )


def unfit_replicas(ticket: Ticket, leg: Leg | None, failure: Failure, *, resumes: bool) -> list[str]:
    """Lists the other replicas that could not do better than the leg's."""
    length = leg.replica.info.context_length if leg else 0
    return [
        info.url
        for info in ticket.other_replicas()
        if (failure is Failure.TOO_LONG and info.context_length <= length)
        or (resumes and not engine_named(info.engine).continues)
    ]
