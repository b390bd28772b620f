"""Gathers the facts from which `retry.decide` says what follows a failed leg."""

from __future__ import annotations

from capq.admission.ticket import Suits, Ticket
from capq.frontend.legs.begun import Begun
from capq.frontend.legs.leg import Leg
from capq.frontend.retry import Failure, RetryBudget, Situation


def situation_of(
    failure: Failure, ticket: Ticket, leg: Leg | None, begun: Begun | None, runs: int, budget: RetryBudget
) -> Situation:
    assert ticket.lease
    is_committed = bool(begun and begun.resumer.obstacle())
    if failure.is_of_prefill:
        has_other_replica = bool(ticket.other_replicas(prefilling=True))
    else:
        has_other_replica = ticket.next_target(what_suits(failure, leg, begun)) is not None
    return Situation(
        runs=runs,
        replicas_tried=len(ticket.tried) + 1,
        is_committed=is_committed,
        is_inference=ticket.is_known_route,
        has_whole_body=ticket.request.body.is_whole,
        names_replica=bool(ticket.acquire.replica),
        is_pinned=bool(ticket.acquire.pin),
        may_wait=not (begun or ticket.target.is_fallback)
        and ticket.queued_s < ticket.target.pool.queue_timeout_s,
        has_other_replica=has_other_replica,
        has_other_rank=failure is Failure.STALLED and ticket.has_other_rank,
        has_fallback=ticket.has_fallback,
        is_replica_doubted=ticket.lease.is_doubted or begun is not None,
        has_budget=begun is not None or budget.has_room(ticket.target.pool, ticket.request.tenant.name),
    )


def what_suits(failure: Failure, leg: Leg | None, begun: Begun | None) -> Suits:
    """Gives the test for the replicas that could do better than the leg's."""
    length = leg.replica.info.context_length if leg and failure is Failure.TOO_LONG else -1
    return lambda info: info.context_length > length and (not begun or begun.resumer.suits(info))
