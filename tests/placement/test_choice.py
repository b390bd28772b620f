"""Where requests go."""

import pytest

from capq.engines.engine import EngineFacts
from capq.protocol.messages import Acquire, Recall
from testbed.core.rig import Rig, prompt

SYSTEM = ("system", 20_000)
RULES = ["cache-aware", "least-loaded", "round-robin"]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("replicas", [8, 40])
def test_bursts_spread_and_ties_rotate(rule, replicas):
    rig = Rig([64] * replicas, placement=rule)
    assert set(rig.spread(rig.serve((n, 300)) for n in range(10 * replicas))) == {10}
    for n in range(8 * replicas):
        rig.acquire((f"burst {n}", 300))
    assert max(rig.open_counts()) - min(rig.open_counts()) <= (0 if replicas == 8 else 2)


def test_a_burst_of_one_prompt_spreads():
    rig = Rig([64] * 8)
    for _ in range(64):
        rig.acquire(SYSTEM)
    assert min(rig.open_counts()) >= 4


@pytest.mark.parametrize("rule", ["cache-aware", "least-loaded"])
def test_requests_without_a_prompt_fill_replicas_by_their_share(rule):
    rig = Rig([10, 30], placement=rule)
    for _ in range(20):
        rig.acquire()
    assert rig.open_counts() == [5, 15]


def test_round_robin_ignores_load_and_skips_what_is_full():
    rig = Rig([1, 9, 9], placement="round-robin")
    assert [rig.where(rig.acquire()) for _ in range(7)] == [0, 1, 2, 1, 2, 1, 2]


@pytest.mark.parametrize("together", [True, False])
def test_chats_with_one_system_prompt_spread_and_their_next_turns_stay(together):
    rig, first = Rig([64] * 4), []
    for chat in range(40):
        first.append(rig.acquire(SYSTEM, (chat, 200)))
        if not together:
            rig.release(first[-1])
    assert min(rig.spread(map(rig.where, first))) >= 7
    for lease in first:
        rig.release(lease)
    second = [rig.acquire(SYSTEM, (chat, 200), ("answer", 80), ("more", 80)) for chat in range(40)]
    assert list(map(rig.where, second)) == list(map(rig.where, first))


def test_a_conversation_whose_last_block_keeps_changing_stays():
    rig = Rig([8] * 4)
    assert len({rig.serve(SYSTEM, (f"tail {turn}", 50 * turn)) for turn in range(1, 20)}) == 1


def test_tokens_that_an_engine_adds_to_a_prompt_do_not_shrink_the_caches():
    rig = Rig([4, 4], facts=EngineFacts(kv_tokens=100_000))
    for number in range(5):
        rig.release(rig.acquire((f"next turn of a stored response {number}", 100)), prompt_tokens=90_000)

    homes = [rig.serve((chat, 5000)) for chat in range(8)]

    order = [0, 2, 4, 6, 1, 3, 5, 7]
    assert [rig.serve((chat, 5000), ("more", 100)) for chat in order] == [homes[chat] for chat in order]
    assert len(set(homes)) == 2


def test_a_document_that_few_ask_about_is_not_copied():
    rig, homes = Rig([8] * 4), {}
    for question in range(8):
        for document in range(30):
            where = rig.serve((document, 20_000), (question, 100))
            assert homes.setdefault(document, where) == where


@pytest.mark.parametrize("with_prompts", [True, False])
def test_a_session_id_is_a_preference(with_prompts):
    rig = Rig([8] * 3)

    def parts(n):
        return [(n, 100)] if with_prompts else []

    assert len({rig.serve(*parts(n), conversation=7) for n in range(6)}) == 1
    assert all(rig.where(rig.acquire(*parts(n), conversation=7)) is not None for n in range(10, 34))


def test_each_rank_has_a_cache_of_its_own():
    rig = Rig([64] * 2, facts=EngineFacts(ranks=4))
    first = [rig.grants[rig.acquire((chat, 5000))] for chat in range(8)]
    second = [rig.grants[rig.acquire((chat, 5000), ("more", 100))] for chat in reversed(range(8))]
    places = [(grant.replica, grant.rank) for grant in first]
    assert len(set(places)) == 8
    assert [(grant.replica, grant.rank) for grant in reversed(second)] == places


def test_ranks_are_granted_and_recalled_by_the_numbers_that_their_replica_gives_them():
    rig = Rig([64], facts=EngineFacts(ranks=4, first_rank=4))
    rig.says(Recall(Acquire(**prompt(SYSTEM)), rig.urls[0], 6))

    assert rig.grants[rig.acquire(SYSTEM, ("more", 100))].rank == 6
    assert {rig.grants[rig.acquire((chat, 5000))].rank for chat in range(8)} == {4, 5, 6, 7}


def test_a_recalled_prompt_is_found_in_a_large_pool_until_its_replica_restarts():
    rig = Rig([8] * 200, facts=EngineFacts(started="first"))
    rig.says(Recall(Acquire(**prompt(SYSTEM)), rig.urls[150]))
    assert rig.serve(SYSTEM, ("more", 100)) == 150
    rig.core.described(rig.urls[150], EngineFacts(started="second"), rig.now)
    assert rig.serve(SYSTEM, ("more", 100)) != 150


def test_explain_names_the_runners_up():
    rig = Rig([8] * 3).learn()
    home = rig.serve(SYSTEM)
    answer = rig.explain(rig.acquire(SYSTEM, ("more", 5000)))
    best, *others = answer.candidates
    assert (answer.state, answer.why_waited, answer.prompt_tokens) == ("running", "", 6250)
    assert "80% of the prompt cached" in answer.why_there
    assert (best.replica, best.cached_tokens) == (rig.urls[home], 5000)
    assert len(others) == 2 and all(other.cost_s > best.cost_s for other in others)
    assert best.cost_s == pytest.approx(best.wait_s + best.prefill_s + best.decode_s)


def test_explain_gives_a_waiter_its_place():
    rig = Rig([1])
    *_, last = [rig.acquire() for _ in range(4)]
    rig.wait(2)
    answer = rig.explain(last)
    assert (answer.state, answer.place_in_queue, answer.waited_s) == ("waiting", 3, 2)
    assert "capacity" in answer.why_waited
