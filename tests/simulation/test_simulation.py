"""The quick set. `python -m tests.simulation` runs as many seeds as you like."""

import itertools
from collections import Counter

import pytest

from tests.simulation.checker import Violation
from tests.simulation.mutants import MUTANTS
from tests.simulation.world import has_devices, world_of

SEEDS = 300
SEEDS_THAT_FOUND_FAULTS = (5145, 6565)
MAX_SEEDS_FOR_A_MUTANT = 3000

# The rule that each shortcut must be seen to break. It may break others first.
BREAKS = {
    "half_the_recovery_window": "over capacity",
    "using_a_grant_from_an_old_stream": "over its share",
    "timing_from_the_acknowledgement": "not aborted",
    "no_generation_check": "over capacity",
    "a_hello_that_merges": "lost slot",
    "a_release_that_only_dequeues": "lost slot",
    "a_broken_stream_frees_slots": "over capacity",
    "expiring_late": "lost slot",
    "raising_a_share_before_the_answer": "shares over capacity",
    "one_request_on_each_replica": "over its share",
    "a_limit_that_never_falls": "over capacity",
    "a_release_that_leaves_the_prefill": "lost slot",
    "a_prefill_that_is_never_declared": "over capacity",
    "a_declared_fallback_that_stays_unknown": "wrong usage",
    "a_fallback_that_needs_a_share": "fallback waits",
    "a_report_that_is_sent_only_once": "wrong usage",
    "confirming_what_is_only_received": "wrong stored usage",
    "a_store_without_marks": "wrong stored usage",
    "a_spool_without_the_lines": "wrong stored usage",
    "storing_a_release_that_is_reported_later": "wrong stored usage",
    "paying_for_a_grant_that_crossed_a_cancel": "wrong stored usage",
    "reading_no_marks": "wrong budget",
    "budgets_from_zero_after_a_restart": "wrong budget",
    "granting_on_what_is_spent_alone": "over budget",
    "refusing_for_reservations": "refused early",
    "a_refund_that_keeps_the_reservation": "lost reservation",
    "each_worker_spends_all_that_is_left": "over its part",
    "ignoring_the_end_of_its_own_lease": "two leaders",
    "timing_the_lease_from_the_answer": "two leaders",
    "a_recovery_window_from_start_up": "over capacity",
    "waiting_for_batch_work_to_end": "behind batch",
    "freeing_a_slot_as_it_is_asked_back": "over capacity",
}
BREAKS_ON_DEVICES = {
    "trusting_an_engine_that_says_it_sleeps": "two awake",
    "checking_no_sleeper_before_a_wake": "woke unconfirmed",
    "sleeping_without_a_drain": "aborted",
    "granting_as_the_wake_begins": "granted on a sleeper",
    "sleeping_once_the_engine_is_idle": "sent to a sleeper",
    "using_a_share_of_a_sleeper": "started alone",
    "keeping_a_removed_replica_on_its_device": "needless action",
    "waking_only_for_those_in_the_queue": "not served",
    "leaving_a_restarted_engine_awake": "two stay awake",
}
# Few seeds catch these, so the search begins at one that last did. If it no longer does, the search goes on.
FIRST_SEEDS = {
    "no_generation_check": 1102,
    "a_recovery_window_from_start_up": 1059,
    "trusting_an_engine_that_says_it_sleeps": 278,
    "sleeping_once_the_engine_is_idle": 908,
    "waking_only_for_those_in_the_queue": 473,
}


def broken_rule(seed):
    try:
        world_of(seed).run()
    except Violation as violation:
        return violation.rule
    return None


def test_the_promise_holds():
    seeds = (*range(SEEDS), *SEEDS_THAT_FOUND_FAULTS)
    broken = {seed: rule for seed in seeds if (rule := broken_rule(seed))}

    assert broken == {}, "replay one with `python -m tests.simulation --seed SEED`"


def test_the_quick_set_has_overflows_from_the_broker_and_from_a_session_without_one():
    overflows = Counter()
    for seed in range(SEEDS):
        (world := world_of(seed)).run()
        overflows += world.checker.overflows
        if min(overflows["broker"], overflows["session"]) >= 5:
            return

    pytest.fail(f"there were only {overflows}")


@pytest.mark.plain
@pytest.mark.parametrize("name", MUTANTS)
def test_the_checker_catches(name):
    first = FIRST_SEEDS.get(name, 0)
    seeds = range(first, first + MAX_SEEDS_FOR_A_MUTANT)
    seeds = [seed for seed in seeds if has_devices(seed) == (name in BREAKS_ON_DEVICES)]

    with MUTANTS[name]():
        assert (BREAKS | BREAKS_ON_DEVICES)[name] in map(broken_rule, seeds)


def test_a_seed_replays_exactly():
    def trace(seed):
        world = world_of(seed)
        world.run()
        return world.timeline.trace()

    traces = [trace(seed) for seed in range(20)]

    assert [trace(seed) for seed in range(20)] == traces
    assert all(one != other for one, other in itertools.pairwise(traces))
