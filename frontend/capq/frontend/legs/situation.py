"""Gathers the facts from which `retry.decide` says what follows a failed leg."""

from __future__ import annotations

from time import monotonic

from capq.admission.ticket import Suits, Ticket
from capq.frontend.legs.begun import Begun
from capq.frontend.legs.leg import Leg
from capq.frontend.retry import Failure, RetryBudget, Situation


def situation_of(
    failure: Failure,
    ticket: Ticket,
    leg: Leg | None,
    begun: Begun | None,
    runs: int,
    budget: RetryBudget,
    pause_s: float = 0.0,
) -> Situation:
    """Describes a request whose leg has failed. `pause_s` is what a provider has asked for."""
    assert ticket.lease
    pool = ticket.target.pool
    is_in_time = ticket.queued_s + pause_s < pool.queue_timeout_s and monotonic() + pause_s < ticket.leaves_at
    is_committed = bool(begun and begun.resumer.obstacle())
    if failure.is_of_prefill:
        has_other_replica = bool(ticket.other_replicas(prefilling=True))
    else:
        has_other_replica = ticket.next_target(what_suits(failure, leg, begun)) is not None
    return Situation(
        runs=runs,
        retries_left=ticket.retries - len(ticket.tried) - ticket.other_tries,
        has_begun=begun is not None,
        is_committed=is_committed,
        is_inference=ticket.is_known_route,
        has_whole_body=(begun.request if begun else ticket.request).body.is_whole,
        names_replica=bool(ticket.acquire.replica),
        is_pinned=bool(ticket.acquire.pin),
        may_wait=is_in_time and not (begun or ticket.target.is_fallback),
        has_other_replica=has_other_replica,
        has_other_rank=failure is Failure.STALLED and ticket.has_other_rank,
        has_later_target=ticket.later_target(what_may_suit(failure, leg, begun)) is not None,
        has_fallback=ticket.has_fallback,
        is_at_provider=pool.provider,
        is_replica_doubted=ticket.lease.is_doubted or begun is not None,
        has_budget=begun is not None or budget.has_room(pool, ticket.request.tenant.name),
    )


def what_suits(failure: Failure, leg: Leg | None, begun: Begun | None) -> Suits:
    """Gives the test for the replicas that could do better than the leg's."""
    length = leg.replica.info.context_length if leg and failure is Failure.TOO_LONG else -1
    return lambda info: info.context_length > length and (not begun or begun.resumer.suits(info))


def what_may_suit(failure: Failure, leg: Leg | None, begun: Begun | None) -> Suits:
    """Gives the same for a later target, where a context of unknown length is worth a try."""
    suits = what_suits(failure, leg, begun)
    return lambda info: suits(info) or (failure is Failure.TOO_LONG and not (info.context_length or begun))
