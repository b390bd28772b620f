"""Decides whether a request is sent again after a leg has failed. `decide` is the only place that does.

1. Once the client has a byte of the answer, never, unless another replica can resume that stream.
2. A request that a replica may have worked on is repeated only if it is inference, which has no side effects.
   That happens once, since the request itself may be what kills replicas.
3. A replica may close an idle connection just as it is reused. That is no failure of the replica, so the
   request is sent again on a new connection.
4. A server error goes to the client, unless its replica has given many in a row. Repeating the request
   elsewhere then tells whether the replica or the requests are to blame.
5. A replica that is gone is only not yet known to be down. So a request that cannot move from it does what it
   would do in a pool that is down: it goes to the fallback, or it waits.
6. A request that others have crowded out of a shared context, or whose rank has stalled, may return to the
   same replica. It queues again, since only the broker knows when and where there is room.
7. If its model has a later target, it goes on there after any failure that is not its own fault. That adds no
   load where the trouble is, so it costs none of the worker's budget. It counts among the request's retries.
8. A provider is many servers behind one URL, so it may get a request again, after the pause that it asks for.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import Final, NamedTuple

from capq.protocol.enums import Outcome
from capq.protocol.messages import PoolRoute

MAX_RUNS: Final = 2
BUDGET_RESERVE: Final = 100.0


class Failure(Enum):
    """How a leg failed, and so what its replica may have done."""

    UNREACHABLE = auto()  # No connection was made.
    REFUSED = auto()  # The replica said that it did no work.
    LEAVING = auto()  # The same, since it is shutting down.
    TOO_LONG = auto()  # The request does not fit its context length.
    DIED = auto()  # The connection or the answer broke off.
    ERRORED = auto()  # It answered inference with a server error.
    SILENT = auto()  # It is down, and sends nothing.
    STALLED = auto()  # It sends nothing, and the broker guesses that the rank or the model has stopped.
    CROWDED = auto()  # Its slots share one context, and the requests in them did not fit together.
    EVACUATED = auto()  # It works, but is to be emptied at once.
    PREFILL_FAILED = auto()  # It waits for a prompt that its prefill replica will never send.
    PREFILL_UNREACHABLE = auto()  # The same, since no connection was made to that replica.
    NOT_FETCHED = auto()  # It could not fetch the prompt from its prefill replica, but can compute it.
    UNFIT = auto()  # It cannot resume the stream, though another replica might.
    DIVERGED = auto()  # Its run did not take up the stream, though another run might.
    TIMED_OUT = auto()  # Its first byte did not come in time.
    NO_CREDIT = auto()  # It is a provider, and the account has run out.
    WRONG_KEY = auto()  # It is a provider, and has refused capq's key.
    MISUNDERSTOOD = auto()  # It lacks the request's API or one of its fields, but may take another version.
    INEXPRESSIBLE = auto()  # The request has something that this server lacks, so it was not sent.
    # The rest are of a pooled connection on which no answer came.
    STALE = auto()  # It was closed before the request had arrived.
    RESET_AT_ONCE = auto()  # It was reset within a round trip, as when it is closed with the request unread.
    CLOSED_AT_ONCE = auto()  # It was closed within a round trip, but the request had arrived.

    @property
    def may_have_run(self) -> bool:
        return self in _MAY_HAVE_RUN

    @property
    def is_of_prefill(self) -> bool:
        return self in (Failure.PREFILL_FAILED, Failure.PREFILL_UNREACHABLE)

    @property
    def is_of_account(self) -> bool:
        """Whether the provider's words are about the company's account, and so are not for the client."""
        return self in (Failure.NO_CREDIT, Failure.WRONG_KEY)

    @property
    def cause(self) -> str:
        """Words for the client, where the leg has none."""
        return _CAUSES.get(self, "it aborted the request")

    @property
    def setting(self) -> str:
        """Its name in a pool's `retry_on`."""
        return _UNLIKE_A_DEATH[self][0] if self in _UNLIKE_A_DEATH else "died"

    @property
    def outcome(self) -> Outcome:
        return _UNLIKE_A_DEATH[self][1] if self in _UNLIKE_A_DEATH else Outcome.FAILED


_UNLIKE_A_DEATH: Final = {
    Failure.UNREACHABLE: ("unreachable", Outcome.UNREACHABLE),
    Failure.REFUSED: ("refused", Outcome.REFUSED),
    Failure.LEAVING: ("refused", Outcome.REFUSED),
    Failure.NO_CREDIT: ("refused", Outcome.REFUSED),
    Failure.WRONG_KEY: ("refused", Outcome.REFUSED),
    Failure.TOO_LONG: ("refused", Outcome.UNSPECIFIED),
    Failure.MISUNDERSTOOD: ("refused", Outcome.UNSPECIFIED),
    Failure.INEXPRESSIBLE: ("refused", Outcome.UNSPECIFIED),
    Failure.EVACUATED: ("refused", Outcome.UNSPECIFIED),
    Failure.PREFILL_FAILED: ("died", Outcome.UNSPECIFIED),
    Failure.PREFILL_UNREACHABLE: ("unreachable", Outcome.UNSPECIFIED),
    Failure.STALLED: ("died", Outcome.UNSPECIFIED),
    Failure.CROWDED: ("died", Outcome.UNSPECIFIED),
    Failure.UNFIT: ("died", Outcome.UNSPECIFIED),
    Failure.DIVERGED: ("died", Outcome.UNSPECIFIED),
}
_MAY_HAVE_RUN: Final = {
    *(Failure.DIED, Failure.ERRORED, Failure.SILENT, Failure.PREFILL_FAILED, Failure.TIMED_OUT),
    *(Failure.RESET_AT_ONCE, Failure.CLOSED_AT_ONCE, Failure.STALLED, Failure.CROWDED),
}
_GONE: Final = (Failure.UNREACHABLE, Failure.PREFILL_UNREACHABLE, Failure.LEAVING)
_WRONG_REPLICA: Final = (*_GONE, Failure.TOO_LONG, Failure.EVACUATED, Failure.UNFIT, Failure.INEXPRESSIBLE)
_RESENT: Final = (
    Failure.STALE,
    Failure.RESET_AT_ONCE,
    Failure.NOT_FETCHED,
    Failure.DIVERGED,
    Failure.MISUNDERSTOOD,
)
_PASSING: Final = (
    Failure.UNREACHABLE,
    Failure.REFUSED,
    Failure.DIED,
    Failure.ERRORED,
    Failure.CLOSED_AT_ONCE,
)
_CAUSES: Final = {
    Failure.REFUSED: "it is overloaded",
    Failure.LEAVING: "it is shutting down",
    Failure.WRONG_KEY: "it has refused the `api_key` of its pool",
    Failure.MISUNDERSTOOD: "it needs the request in another form, and there was no room to keep its body",
    Failure.ERRORED: "it answered with a server error",
    Failure.SILENT: "it is down, and has stopped answering",
    Failure.STALLED: "it has stalled",
    Failure.CROWDED: "its context was full of other requests",
    Failure.EVACUATED: "it is being drained",
    Failure.UNFIT: "it could not resume the stream that was cut",
    Failure.DIVERGED: "it could not resume the stream that was cut",
    Failure.PREFILL_FAILED: "it did not compute the prompt",
    Failure.PREFILL_UNREACHABLE: "it could not be reached",
}


class Decision(Enum):
    GIVE_UP = auto()
    RESEND = auto()  # To the same replica, on a new connection and under the same lease.
    REQUEUE = auto()  # To any replica, the same one included, under a new lease.
    MOVE = auto()  # To another replica.
    GO_ON = auto()  # To a later target of its model.
    FALL_BACK = auto()  # To a fallback server.
    WAIT = auto()  # For any replica of its pool, also one that it has tried.


class Situation(NamedTuple):
    """All that the decision depends on, besides the failure and the pool's settings."""

    # The request's progress, which only rises. The leg that has just failed is counted.
    runs: int  # Legs that a replica may have worked on.
    retries_left: int
    has_begun: bool
    is_committed: bool  # The client has part of an answer that cannot be resumed.
    # The request.
    is_inference: bool
    has_whole_body: bool
    names_replica: bool  # No other replica may take it.
    is_pinned: bool  # It names something that one replica stores.
    may_wait: bool  # It is at a pool's own replicas, its client has nothing, and a pause would end in time.
    # The fleet.
    has_other_replica: bool  # At this target or a later one. After TOO_LONG, one with a longer context.
    has_other_rank: bool  # Its own replica has one that works.
    has_later_target: bool
    has_fallback: bool
    is_at_provider: bool
    is_replica_doubted: bool
    has_budget: bool


def decide(failure: Failure, situation: Situation, pool: PoolRoute) -> Decision:
    if situation.is_committed or not situation.has_whole_body or situation.runs >= MAX_RUNS:
        return Decision.GIVE_UP
    if failure is Failure.RESET_AT_ONCE and situation.has_later_target and situation.is_inference:
        failure = Failure.CLOSED_AT_ONCE  # Its one further run is better spent elsewhere.
    if failure in _RESENT:
        return Decision.RESEND
    if situation.runs and not (situation.is_inference and "died" in pool.retry_on):
        return Decision.GIVE_UP
    if failure is Failure.CROWDED:
        return Decision.REQUEUE
    may_go_on = _may_go_on(failure, situation, pool)
    if _may_move(failure, situation, pool) and not (may_go_on and situation.retries_left == 1):
        return Decision.MOVE
    if may_go_on:
        return Decision.GO_ON
    if situation.is_at_provider and failure in _PASSING and _may_retry(failure, situation, pool):
        if situation.retries_left > 0 and (situation.may_wait or situation.has_begun):
            return Decision.REQUEUE if situation.has_begun else Decision.WAIT
        return Decision.GIVE_UP
    if failure in _GONE and _may_retry(failure, situation, pool):
        if situation.has_fallback and not situation.names_replica:
            return Decision.FALL_BACK
        if pool.when_down == "wait" and situation.may_wait and not situation.is_pinned:
            return Decision.WAIT
    if failure is Failure.STALLED and situation.has_other_rank:
        return Decision.REQUEUE
    return Decision.RESEND if failure is Failure.CLOSED_AT_ONCE else Decision.GIVE_UP


def why_not(situation: Situation) -> str:
    """Says why `decide` gave up on a stream that could have been resumed."""
    if situation.runs >= MAX_RUNS:
        return "two replicas had failed on it"
    if situation.names_replica or situation.is_pinned:
        return "only its own replica can serve it"
    if not situation.has_other_replica:
        return "no other replica with its model was up, or none with its engine"
    return "its pool's retry settings forbid it"


def costs_budget(failure: Failure, runs: int) -> bool:
    """Says whether moving may add to an overload. It does not if the replica was merely a wrong one."""
    return failure not in _WRONG_REPLICA or runs > 0


def _may_retry(failure: Failure, situation: Situation, pool: PoolRoute) -> bool:
    is_affordable = situation.has_budget or not costs_budget(failure, situation.runs)
    return failure.setting in pool.retry_on and is_affordable


def _may_go_on(failure: Failure, situation: Situation, pool: PoolRoute) -> bool:
    if not situation.has_later_target or situation.names_replica or situation.is_pinned:
        return False
    is_untried = failure is Failure.INEXPRESSIBLE
    return is_untried or (situation.retries_left > 0 and failure.setting in pool.retry_on)


def _may_move(failure: Failure, situation: Situation, pool: PoolRoute) -> bool:
    if not _may_retry(failure, situation, pool) or situation.retries_left <= 0:
        return False
    if failure is Failure.TIMED_OUT or (failure is Failure.ERRORED and not situation.is_replica_doubted):
        return False
    if situation.names_replica or not situation.has_other_replica:
        return False
    # Only the replica that stores what a pinned request names can answer it, so its refusal is passed on.
    return failure is Failure.UNREACHABLE or not situation.is_pinned


class RetryBudget:
    """Keeps retries from multiplying the load on a fleet that is in trouble. Each tenant has its own."""

    def __init__(self) -> None:
        self._debts: dict[tuple[str, str], float] = {}  # How far each reserve is drawn down.

    def earn(self, pool: PoolRoute, tenant: str) -> None:
        if self._debts and (debt := self._debts.pop((pool.name, tenant), 0.0) - pool.retry_budget) > 0:
            self._debts[pool.name, tenant] = debt

    def has_room(self, pool: PoolRoute, tenant: str) -> bool:
        return self._debts.get((pool.name, tenant), 0.0) + 1 <= BUDGET_RESERVE

    def spend(self, pool: PoolRoute, tenant: str) -> None:
        self._debts[pool.name, tenant] = self._debts.get((pool.name, tenant), 0.0) + 1
