"""Whether a request is sent again, for each way in which a leg can fail."""

import itertools

import pytest

from capq.frontend.retry import Decision, Failure, Situation, decide
from capq.protocol.messages import PoolRoute

GIVE_UP, RESEND, MOVE = Decision.GIVE_UP, Decision.RESEND, Decision.MOVE
FALL_BACK, WAIT, GO_ON = Decision.FALL_BACK, Decision.WAIT, Decision.GO_ON

POOL = {"retry_on": ("unreachable", "refused", "died"), "when_down": "refuse"}
FIRST_TRY = Situation(
    runs=0,
    retries_left=3,
    has_begun=False,
    is_committed=False,
    is_inference=True,
    has_whole_body=True,
    names_replica=False,
    is_pinned=False,
    may_wait=True,
    has_other_replica=True,
    has_other_rank=False,
    has_later_target=False,
    has_fallback=False,
    is_at_provider=False,
    is_replica_doubted=True,
    has_budget=True,
)
COLUMNS = [
    Failure.UNREACHABLE,
    Failure.REFUSED,
    Failure.DIED,
    Failure.STALE,
    Failure.RESET_AT_ONCE,
    Failure.CLOSED_AT_ONCE,
]
LIKE = {
    Failure.TOO_LONG: Failure.REFUSED,
    Failure.EVACUATED: Failure.REFUSED,
    Failure.SILENT: Failure.DIED,
    Failure.STALLED: Failure.DIED,
    Failure.PREFILL_FAILED: Failure.DIED,
    Failure.NOT_FETCHED: Failure.STALE,
    Failure.ERRORED: Failure.DIED,
    Failure.DIVERGED: Failure.STALE,
    Failure.MISUNDERSTOOD: Failure.STALE,
    Failure.NO_CREDIT: Failure.REFUSED,
    Failure.WRONG_KEY: Failure.REFUSED,
    Failure.INEXPRESSIBLE: Failure.REFUSED,
}
ALONE, WAITS = {"has_other_replica": False}, {"when_down": "wait"}
# What differs from a first try, and the decision for each column. `runs` leaves out the leg that failed.
TABLE = [
    ({}, [MOVE, MOVE, MOVE, RESEND, RESEND, MOVE]),
    ({"is_committed": True}, [GIVE_UP] * 6),
    ({"has_whole_body": False}, [GIVE_UP] * 6),
    ({"is_inference": False}, [MOVE, MOVE, GIVE_UP, RESEND, RESEND, GIVE_UP]),
    ({"runs": 1}, [MOVE, MOVE, GIVE_UP, RESEND, GIVE_UP, GIVE_UP]),
    ({"runs": 1, "is_inference": False}, [GIVE_UP, GIVE_UP, GIVE_UP, RESEND, GIVE_UP, GIVE_UP]),
    ({"runs": 1, "retry_on": ("unreachable",)}, [GIVE_UP, GIVE_UP, GIVE_UP, RESEND, GIVE_UP, GIVE_UP]),
    ({"runs": 1, "has_budget": False}, [GIVE_UP, GIVE_UP, GIVE_UP, RESEND, GIVE_UP, GIVE_UP]),
    ({"has_budget": False}, [MOVE, GIVE_UP, GIVE_UP, RESEND, RESEND, RESEND]),
    ({"retries_left": 1}, [MOVE, MOVE, MOVE, RESEND, RESEND, MOVE]),
    ({"retries_left": 0}, [GIVE_UP, GIVE_UP, GIVE_UP, RESEND, RESEND, RESEND]),
    ({"retry_on": ()}, [GIVE_UP, GIVE_UP, GIVE_UP, RESEND, RESEND, GIVE_UP]),
    ({"retry_on": ("unreachable",)}, [MOVE, GIVE_UP, GIVE_UP, RESEND, RESEND, GIVE_UP]),
    ({"retry_on": ("refused",)}, [GIVE_UP, MOVE, GIVE_UP, RESEND, RESEND, GIVE_UP]),
    ({"retry_on": ("died",)}, [GIVE_UP, GIVE_UP, MOVE, RESEND, RESEND, MOVE]),
    ({"names_replica": True}, [GIVE_UP, GIVE_UP, GIVE_UP, RESEND, RESEND, RESEND]),
    ({"is_pinned": True}, [MOVE, GIVE_UP, GIVE_UP, RESEND, RESEND, RESEND]),
    ({"has_other_replica": False}, [GIVE_UP, GIVE_UP, GIVE_UP, RESEND, RESEND, RESEND]),
    (ALONE | {"has_fallback": True}, [FALL_BACK, GIVE_UP, GIVE_UP, RESEND, RESEND, RESEND]),
    (ALONE | WAITS, [WAIT, GIVE_UP, GIVE_UP, RESEND, RESEND, RESEND]),
]
# The same for a replica that is gone.
GONE = [
    ({"has_fallback": True} | WAITS, MOVE),
    (ALONE, GIVE_UP),
    (ALONE | {"has_fallback": True} | WAITS, FALL_BACK),
    ({"retries_left": 0, "has_fallback": True}, FALL_BACK),
    ({"retries_left": 0} | WAITS, WAIT),
    ({"names_replica": True} | WAITS, WAIT),
    (ALONE | WAITS | {"may_wait": False}, GIVE_UP),
    (ALONE | WAITS | {"is_pinned": True}, GIVE_UP),
    (ALONE | WAITS | {"has_fallback": True, "retry_on": ("died",)}, GIVE_UP),
]


def decision(failure, changes):
    situation = FIRST_TRY._replace(**{key: value for key, value in changes.items() if key not in POOL})
    pool = PoolRoute(**{key: changes.get(key, value) for key, value in POOL.items()})
    return decide(failure, situation._replace(runs=situation.runs + failure.may_have_run), pool)


def test_the_table_has_every_failure():
    assert {
        *COLUMNS,
        *LIKE,
        Failure.UNFIT,
        Failure.TIMED_OUT,
        Failure.CROWDED,
        Failure.LEAVING,
        Failure.PREFILL_UNREACHABLE,
    } == set(Failure)


@pytest.mark.parametrize("failure", [Failure.UNREACHABLE, Failure.PREFILL_UNREACHABLE, Failure.LEAVING])
@pytest.mark.parametrize(("changes", "wanted"), GONE, ids=str)
def test_a_request_that_cannot_move_from_a_replica_that_is_gone_acts_as_if_its_pool_were_down(
    failure, changes, wanted
):
    assert decision(failure, changes) is wanted


@pytest.mark.parametrize("failure", LIKE)
@pytest.mark.parametrize("changes", [changes for changes, _ in TABLE if "has_budget" not in changes], ids=str)
def test_the_other_failures_are_decided_like_one_in_the_table(failure, changes):
    assert decision(failure, changes) is decision(LIKE[failure], changes)


def test_a_server_error_moves_only_from_a_replica_in_doubt():
    assert decision(Failure.ERRORED, {"is_replica_doubted": False}) is GIVE_UP


@pytest.mark.parametrize(
    "failure", [Failure.UNREACHABLE, Failure.REFUSED, Failure.ERRORED, Failure.TIMED_OUT]
)
def test_a_later_target_needs_a_retry_but_no_budget(failure):
    later = ALONE | {"has_later_target": True}

    assert decision(failure, later | {"has_budget": False}) is GO_ON
    assert decision(failure, later | {"retries_left": 0}) is GIVE_UP
    assert decision(failure, later | {"is_pinned": True}) is GIVE_UP


def test_a_provider_gets_a_request_again_only_after_what_may_pass():
    alone = ALONE | {"is_at_provider": True}
    lasting = (Failure.TIMED_OUT, Failure.NO_CREDIT, Failure.WRONG_KEY, Failure.TOO_LONG)

    assert {decision(each, alone) for each in (Failure.REFUSED, Failure.ERRORED, Failure.DIED)} == {WAIT}
    assert {decision(each, alone) for each in lasting} == {GIVE_UP}
    assert decision(Failure.REFUSED, alone | {"may_wait": False}) is GIVE_UP


def test_its_own_replica_gets_it_again_only_if_it_was_crowded_out_or_another_rank_works():
    alone = {"has_other_replica": False}

    assert decision(Failure.CROWDED, alone) is Decision.REQUEUE
    assert decision(Failure.STALLED, alone | {"has_other_rank": True}) is Decision.REQUEUE
    assert decision(Failure.STALLED, {"has_other_rank": True}) is MOVE


@pytest.mark.parametrize("failure", [Failure.LEAVING, Failure.TOO_LONG, Failure.UNFIT])
def test_leaving_a_wrong_replica_needs_no_budget(failure):
    assert decision(failure, {"has_budget": False}) is MOVE


@pytest.mark.parametrize(("changes", "decisions"), TABLE, ids=[str(changes) for changes, _ in TABLE])
def test_each_failure_is_decided_as_the_table_says(changes, decisions):
    assert [decision(failure, changes) for failure in COLUMNS] == decisions


@pytest.mark.parametrize("is_inference", [False, True])
def test_no_series_of_failures_runs_a_request_more_than_twice(is_inference):
    for failures in itertools.product(Failure, repeat=4):
        runs = 0
        for failure in failures:
            changes = {"runs": runs, "is_inference": is_inference, "retries_left": 100}
            runs += failure.may_have_run
            if decision(failure, changes) is GIVE_UP:
                break
            assert runs < 2, failures
